{{- if .Values.picker.enabled }}
{{- $name := include "kvatlas.name" . }}
{{- $picker := list . "picker" }}
{{- $own := .Values.picker }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-picker
  labels: {{- include "kvatlas.labels" $picker | nindent 4 }}
spec:
  replicas: {{ int $own.replicas }}
  selector:
    matchLabels: {{- include "kvatlas.selector" $picker | nindent 6 }}
  template:
    metadata: {{- include "kvatlas.podMetadata" $picker | nindent 6 }}
    spec:
      {{- include "kvatlas.pod" $picker | nindent 6 }}
      {{- include "kvatlas.gracePeriod" $picker | nindent 6 }}
      containers:
        - name: picker
          {{- include "kvatlas.container" $picker | nindent 10 }}
          args:
            - picker
            - --listen=[::]:9002
            # Gateways present no certificate, so it is the network policy that keeps others out.
            - --insecure
            {{- with $own.model }}
            - {{ print "--model=" . | quote }}
            {{- end }}
            {{- include "kvatlas.routerFlags" $picker | nindent 12 }}
          {{- with $own.env }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: http, containerPort: 7404}
          readinessProbe:
            httpGet: {path: /readyz, {{ include "kvatlas.probed" $picker }}}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
      {{- include "kvatlas.callerVolumes" $picker | nindent 6 }}
---
{{ include "kvatlas.service" $picker }}
  ports:
    - {name: grpc, port: 9002, appProtocol: http2{{ include "kvatlas.nodePort" $picker }}}
    {{- if include "kvatlas.isInternal" $picker }}
    - {name: http, port: 7404}
    {{- end }}
---
{{ include "kvatlas.disruptionBudget" $picker }}
{{- end }}
