{{- if and (include "kvatlas.hasGateway" .) (.Values.ingress).enabled }}
{{- $name := include "kvatlas.name" . }}
{{- $own := .Values.ingress }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "kvatlas.labels" (list . "gateway") | nindent 4 }}
  {{- with $own.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $own.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $own.tls }}
  tls: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- range $own.hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: {{ $name }}-gateway, port: {name: http}}
    {{- end }}
{{- end }}
