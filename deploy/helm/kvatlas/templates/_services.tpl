{{/* A Service up to its ports: (list $ COMPONENT). */}}
{{- define "kvatlas.service" -}}
{{- $own := (get (first .).Values (last .)).service | default dict -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvatlas.name" (first .) }}{{ if ne (last .) "server" }}-{{ last . }}{{ end }}
  labels: {{- include "kvatlas.labels" . | nindent 4 }}
  {{- with $own.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with omit $own "annotations" "nodePort" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  selector: {{- include "kvatlas.selector" . | nindent 4 }}
{{- end }}

{{- define "kvatlas.nodePort" -}}
{{ with ((get (first .).Values (last .)).service).nodePort }}, nodePort: {{ int . }}{{ end }}
{{- end }}

{{/* Metrics take no credentials and name tenants, so only a Service inside the cluster has them. */}}
{{- define "kvatlas.isInternal" -}}
{{ if eq (((get (first .).Values (last .)).service).type | default "ClusterIP") "ClusterIP" }}true{{ end }}
{{- end }}

{{/* By default there is a gateway if there are engines to find, and no picker. */}}
{{- define "kvatlas.hasGateway" -}}
{{- $chosen := .Values.gateway.enabled -}}
{{- $byDefault := and (.Values.discovery).selector (not .Values.picker.enabled) -}}
{{ if ternary $chosen $byDefault (kindIs "bool" $chosen) }}true{{ end }}
{{- end }}

{{/* The components that run, and each one's port for metrics, as JSON. */}}
{{- define "kvatlas.metricsPorts" -}}
{{- $ports := dict "server" 7401 -}}
{{- if (.Values.discovery).selector }}{{ $_ := set $ports "agent" 7403 }}{{ end -}}
{{- if include "kvatlas.hasGateway" . }}{{ $_ := set $ports "gateway" 7404 }}{{ end -}}
{{- if .Values.picker.enabled }}{{ $_ := set $ports "picker" 7404 }}{{ end -}}
{{ toJson $ports }}
{{- end }}
