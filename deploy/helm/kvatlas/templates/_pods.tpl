{{/* What all our pods share. These four take (list $ COMPONENT). */}}
{{- define "kvatlas.podMetadata" -}}
{{- $own := get (first .).Values (last .) -}}
{{- $labels := merge (include "kvatlas.labels" . | fromYaml) ($own.podLabels | default dict) -}}
{{- if ne (last .) "server" }}
{{- $_ := set $labels (print (include "kvatlas.name" (first .)) "-client") "true" }}
{{- end -}}
labels: {{- toYaml $labels | nindent 2 }}
{{- with $own.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "kvatlas.pod" -}}
{{- $root := first . -}}
{{- $own := get $root.Values (last .) -}}
# Every flag also reads KVATLAS_<FLAG>, and a Service's name must not set one.
enableServiceLinks: false
{{- if eq (last .) "agent" }}
serviceAccountName: {{ $own.serviceAccountName | default (print (include "kvatlas.name" $root) "-agent") | quote }}
automountServiceAccountToken: true
{{- else }}
{{- with $own.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
automountServiceAccountToken: false
{{- end }}
{{- with $own.podSecurityContext }}
securityContext: {{- toYaml . | nindent 2 }}
{{- else }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- end }}
topologySpreadConstraints:
  {{- with $own.topologySpreadConstraints }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "kvatlas.selector" $ | nindent 8 }}
  {{- end }}
  {{- end }}
{{- with $own.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "initContainers" }}
{{- with get $own $field }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* The port and scheme of the probes. */}}
{{- define "kvatlas.probed" -}}
{{- $values := (first .).Values -}}
{{- if eq (last .) "server" -}}
port: 7401, scheme: {{ if $values.tls.secret }}HTTPS{{ else }}HTTP{{ end }}
{{- else if eq (last .) "agent" -}}
port: 7403, scheme: HTTP
{{- else -}}
port: 7404, scheme: {{ if (get $values (last .)).listenTlsSecret }}HTTPS{{ else }}HTTP{{ end }}
{{- end -}}
{{- end }}

{{- define "kvatlas.container" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
{{- $own := get $root.Values (last .) -}}
{{- $confined := dict "readOnlyRootFilesystem" true "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) -}}
{{- range $field, $value := $own.securityContext }}{{ $_ := set $confined $field $value }}{{ end -}}
image: {{ print $image.repository ":" ($image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{- toYaml $own.resources | nindent 2 }}
securityContext: {{- toYaml $confined | nindent 2 }}
{{- with $own.envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
startupProbe:
  httpGet: {path: /healthz, {{ include "kvatlas.probed" . }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /healthz, {{ include "kvatlas.probed" . }}}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{/*
One source of a projected volume: (list SECRET FOLDER KEY...). A pod gets only the keys that it
needs. They are files and not variables, and no subPath, so that they follow the Secret.
*/}}
{{- define "kvatlas.secret" -}}
- secret:
    name: {{ first . | quote }}
    items:
      {{- range slice . 2 }}
      - {key: {{ . }}, path: {{ index $ 1 }}/{{ . }}}
      {{- end }}
{{- end }}
