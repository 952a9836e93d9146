{{- if (.Values.discovery).selector }}
{{- $name := include "kvatlas.name" . }}
{{- $agent := list . "agent" }}
{{- $own := required "upgrade with --reset-then-reuse-values to get the agent's defaults" .Values.agent }}
{{- $discovery := .Values.discovery }}
{{- $namespace := $discovery.namespace | default .Release.Namespace }}
{{- $selector := $discovery.selector }}
{{- if kindIs "map" $selector }}
{{- $terms := list }}
{{- range $label, $value := $selector }}
{{- $terms = append $terms (print $label "=" $value) }}
{{- end }}
{{- $selector = join "," $terms }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-agent
  labels: {{- include "kvatlas.labels" $agent | nindent 4 }}
spec:
  replicas: {{ int $own.replicas }}
  # A new replica gets time to mirror the engines before an old one stops.
  minReadySeconds: 10
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "kvatlas.selector" $agent | nindent 6 }}
  template:
    metadata: {{- include "kvatlas.podMetadata" $agent | nindent 6 }}
    spec:
      {{- include "kvatlas.pod" $agent | nindent 6 }}
      containers:
        - name: agent
          {{- include "kvatlas.container" $agent | nindent 10 }}
          args:
            - agent
            - {{ print "--discover=k8s:" $namespace "/" $selector ":" $discovery.port | quote }}
            - --allow-no-events
            {{- if $discovery.podDeletionCost }}
            - --pod-deletion-cost
            {{- end }}
            - --data-dir=/var/lib/kvatlas/agent
            - --http=[::]:7403
            {{- include "kvatlas.callerFlags" $agent | nindent 12 }}
          {{- with $own.env }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 7403}
          readinessProbe:
            httpGet: {path: /readyz, {{ include "kvatlas.probed" $agent }}}
            periodSeconds: 2
            timeoutSeconds: 2
      {{- include "kvatlas.callerVolumes" $agent | nindent 6 }}
---
{{ include "kvatlas.disruptionBudget" $agent }}
{{- if not $own.serviceAccountName }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-agent
  labels: {{- include "kvatlas.labels" $agent | nindent 4 }}
{{- end }}
{{- if $discovery.createRole }}
{{- /* Releases of one name in several namespaces may look at the same engines' namespace. */}}
{{- $role := ternary (print $name "-agent") (print $name "-agent." .Release.Namespace) (eq $namespace .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ quote $namespace }}
  labels: {{- include "kvatlas.labels" $agent | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch{{ if $discovery.podDeletionCost }}, patch{{ end }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ quote $namespace }}
  labels: {{- include "kvatlas.labels" $agent | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects:
  - kind: ServiceAccount
    name: {{ $own.serviceAccountName | default (print $name "-agent") | quote }}
    namespace: {{ quote .Release.Namespace }}
{{- end }}
{{- end }}
