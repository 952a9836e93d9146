{{- if include "kvatlas.hasGateway" . }}
{{- $name := include "kvatlas.name" . }}
{{- $gateway := list . "gateway" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "kvatlas.labels" $gateway | nindent 4 }}
spec:
  replicas: {{ int .Values.gateway.replicas }}
  selector:
    matchLabels: {{- include "kvatlas.selector" $gateway | nindent 6 }}
  template:
    metadata: {{- include "kvatlas.podMetadata" $gateway | nindent 6 }}
    spec:
      {{- include "kvatlas.pod" $gateway | nindent 6 }}
      {{- include "kvatlas.gracePeriod" $gateway | nindent 6 }}
      containers:
        - name: gateway
          {{- include "kvatlas.container" $gateway | nindent 10 }}
          args:
            - gateway
            - --listen=[::]:7402
            {{- if not .Values.tokens.secret }}
            - --insecure
            {{- end }}
            {{- include "kvatlas.routerFlags" $gateway | nindent 12 }}
          {{- with .Values.gateway.env }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 7402}
            - {name: metrics, containerPort: 7404}
          readinessProbe:
            httpGet: {path: /readyz, {{ include "kvatlas.probed" $gateway }}}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
      {{- include "kvatlas.callerVolumes" $gateway | nindent 6 }}
---
{{ include "kvatlas.service" $gateway }}
  ports:
    - {name: http, port: 7402{{ include "kvatlas.nodePort" $gateway }}}
    {{- if include "kvatlas.isInternal" $gateway }}
    - {name: metrics, port: 7404}
    {{- end }}
---
{{ include "kvatlas.disruptionBudget" $gateway }}
{{- end }}
