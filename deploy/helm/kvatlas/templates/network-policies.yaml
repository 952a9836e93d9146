{{- $name := include "kvatlas.name" . }}
{{- $policy := .Values.networkPolicy }}
{{- $monitoring := $policy.monitoring }}
{{- if and (not $monitoring) (.Values.serviceMonitor).enabled }}
{{- $namespace := .Values.serviceMonitor.prometheusNamespace | default "monitoring" }}
{{- $monitoring = list (dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" $namespace))) }}
{{- end }}
{{- $gatewayCallers := $policy.gatewayCallers }}
{{- $isPublished := or (.Values.ingress).enabled (ne ((.Values.gateway.service).type | default "ClusterIP") "ClusterIP") }}
{{- if and $isPublished (deepEqual $gatewayCallers (list (dict "podSelector" dict))) }}
{{- $gatewayCallers = list (dict "namespaceSelector" dict) (dict "ipBlock" (dict "cidr" "0.0.0.0/0")) (dict "ipBlock" (dict "cidr" "::/0")) }}
{{- end }}
{{- $ours := list (include "kvatlas.selector" (list . "server") | fromYaml) (dict (print $name "-client") "true") }}
{{- $clients := list }}
{{- range $ours }}
{{- $clients = append $clients (dict "podSelector" (dict "matchLabels" .)) }}
{{- end }}
{{- $callers := dict "server" (list 7400 (concat $clients ($policy.clients | default list))) "gateway" (list 7402 $gatewayCallers) "picker" (list 9002 $policy.proxies) }}
{{- if $policy.enabled }}
{{- range $component, $metricsPort := include "kvatlas.metricsPorts" . | fromJson }}
{{- $of := list $ $component }}
{{- $rules := list }}
{{- range list (get $callers $component | default (list 0 nil)) (list $metricsPort $monitoring) }}
{{- /* A rule with an empty `from` admits everyone, so such a rule is left out. */}}
{{- if last . }}
{{- $rules = append $rules (dict "ports" (list (dict "port" (first .))) "from" (last .)) }}
{{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}{{ if ne $component "server" }}-{{ $component }}{{ end }}
  labels: {{- include "kvatlas.labels" $of | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvatlas.selector" $of | nindent 6 }}
  policyTypes: [Ingress]
  {{- with $rules }}
  ingress: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
