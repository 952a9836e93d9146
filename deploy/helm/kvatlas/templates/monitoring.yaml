{{- if (.Values.serviceMonitor).enabled }}
{{- $name := include "kvatlas.name" . }}
{{- $own := .Values.serviceMonitor }}
{{- range $component, $port := include "kvatlas.metricsPorts" . | fromJson }}
{{- $of := list $ $component }}
---
# A Service of its own, so that a LoadBalancer for callers never carries the metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $component }}-metrics
  labels:
    {{- include "kvatlas.labels" $of | nindent 4 }}
    kvatlas/metrics: "true"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kvatlas.selector" $of | nindent 4 }}
  ports:
    - {name: metrics, port: {{ $port }}}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- include "kvatlas.labels" $of | fromYaml | merge (deepCopy ($own.labels | default dict)) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "kvatlas.selector" $of | nindent 6 }}
      kvatlas/metrics: "true"
  endpoints:
    - port: metrics
      interval: {{ $own.interval | default "15s" | quote }}
      {{- if and (eq $component "server") $.Values.tls.secret }}
      scheme: https
      tlsConfig:
        serverName: {{ $.Values.tls.serverName }}
        ca: {secret: {name: {{ quote $.Values.tls.secret }}, key: ca.crt}}
      {{- else if (get $.Values $component).listenTlsSecret }}
      scheme: https
      # The certificate is for the callers' name, which is not known here. No credential is sent.
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
{{- end }}
{{- end }}
