{{/* Short enough for the suffixes that we and the StatefulSet's controller add. */}}
{{- define "kvatlas.name" -}}
{{- $chart := .Values.nameOverride | default "kvatlas" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-" $chart) (contains $chart .Release.Name) -}}
{{- $name = .Values.fullnameOverride | default $name -}}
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
{{- $root := first . -}}
{{- $ours := dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{ merge (include "kvatlas.selector" . | fromYaml) $ours ($root.Values.commonLabels | default dict) | toYaml }}
{{- end }}
