{{/* What the pods of server, gateway and picker share. These three take (list $ COMPONENT). */}}
{{- define "kvatlas.pod" -}}
{{- $root := first . -}}
{{- $own := get $root.Values (last .) -}}
# Every flag also reads KVATLAS_<FLAG>, and a Service's name must not set one.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "kvatlas.selector" $ | nindent 8 }}
  {{- end }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" }}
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
{{- else -}}
port: 7404, scheme: {{ if (get $values (last .)).listenTlsSecret }}HTTPS{{ else }}HTTP{{ end }}
{{- end -}}
{{- end }}

{{- define "kvatlas.container" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
image: {{ print $image.repository ":" ($image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{- toYaml (get $root.Values (last .)).resources | nindent 2 }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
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
