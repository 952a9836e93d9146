{{- if .Values.gateway.enabled }}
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
    metadata:
      labels:
        {{- include "kvatlas.labels" $gateway | nindent 8 }}
        {{ $name }}-client: "true"
      {{- with .Values.gateway.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "kvatlas.pod" $gateway | nindent 6 }}
      {{- include "kvatlas.gracePeriod" $gateway | nindent 6 }}
      containers:
        - name: gateway
          {{- include "kvatlas.container" $gateway | nindent 10 }}
          args:
            - gateway
            - --listen=0.0.0.0:7402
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
      {{- with include "kvatlas.routerSecrets" $gateway | trim }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/kvatlas, readOnly: true}
      volumes:
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              {{- nindent 14 . }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "kvatlas.labels" $gateway | nindent 4 }}
spec:
  selector: {{- include "kvatlas.selector" $gateway | nindent 4 }}
  ports:
    - {name: http, port: 7402}
    - {name: metrics, port: 7404}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "kvatlas.labels" $gateway | nindent 4 }}
spec:
  maxUnavailable: 1
  # With no engine up no gateway is ready, which must not block a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvatlas.selector" $gateway | nindent 6 }}
{{- end }}
