{{- $name := include "kvatlas.name" . }}
{{- $policy := .Values.networkPolicy }}
{{- /* A rule with an empty `from` admits everyone, so such a rule is left out. */}}
{{- if $policy.enabled }}
{{- $server := list . "server" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "kvatlas.labels" $server | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvatlas.selector" $server | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7400}]
      from:
        - podSelector:
            matchLabels: {{- include "kvatlas.selector" $server | nindent 14 }}
        - podSelector:
            matchLabels:
              {{ $name }}-client: "true"
        {{- with $policy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- with $policy.monitoring }}
    - ports: [{port: 7401}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- if .Values.gateway.enabled }}
{{- $gateway := list . "gateway" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "kvatlas.labels" $gateway | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvatlas.selector" $gateway | nindent 6 }}
  policyTypes: [Ingress]
  {{- if or $policy.gatewayCallers $policy.monitoring }}
  ingress:
    {{- with $policy.gatewayCallers }}
    - ports: [{port: 7402}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with $policy.monitoring }}
    - ports: [{port: 7404}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if .Values.picker.enabled }}
{{- $picker := list . "picker" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-picker
  labels: {{- include "kvatlas.labels" $picker | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvatlas.selector" $picker | nindent 6 }}
  policyTypes: [Ingress]
  {{- if or $policy.proxies $policy.monitoring }}
  ingress:
    {{- with $policy.proxies }}
    - ports: [{port: 9002}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with $policy.monitoring }}
    - ports: [{port: 7404}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
