{{/* Short enough for the suffixes that we and the StatefulSet's controller add. */}}
{{- define "kvatlas.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-kvatlas") (contains "kvatlas" .Release.Name) -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,43}$" $name -}}
{{- $name -}}
{{- else -}}
{{- print "kvatlas-" (sha256sum .Release.Name | trunc 12) -}}
{{- end -}}
{{- end }}

{{/* These two take (list $ COMPONENT). */}}
{{- define "kvatlas.selector" -}}
app.kubernetes.io/name: kvatlas
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvatlas.labels" -}}
{{ include "kvatlas.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}
