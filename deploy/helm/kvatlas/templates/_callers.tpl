{{/* What the servers' callers share: agent, gateway and picker. These take (list $ COMPONENT). */}}
{{- define "kvatlas.token" -}}
{{ ternary "agent-token" "router-token" (eq (last .) "agent") }}
{{- end }}

{{- define "kvatlas.checksApiKeys" -}}
{{ if and (ne (last .) "agent") (dig "apiKeys" true (get (first .).Values (last .))) }}true{{ end }}
{{- end }}

{{- define "kvatlas.callerFlags" -}}
{{- $values := (first .).Values -}}
{{- $own := get $values (last .) -}}
- --server={{ include "kvatlas.name" (first .) }}:7400
- --log-format=json
{{- if ($values.engines).tlsSecret }}
- --engine-ca=/etc/kvatlas/engines/ca.crt
{{- end }}
{{- if ($values.engines).clientCertificate }}
- --engine-cert=/etc/kvatlas/engines/tls.crt
- --engine-key=/etc/kvatlas/engines/tls.key
{{- end }}
{{- if $values.tokens.secret }}
- --token-file=/etc/kvatlas/tokens/{{ include "kvatlas.token" . }}
- --key-secret-file=/etc/kvatlas/tokens/key-secret
{{- if include "kvatlas.checksApiKeys" . }}
- --api-keys-file=/etc/kvatlas/tokens/api-keys
{{- end }}
{{- if $own.engineApiKey }}
- --engine-api-key-file=/etc/kvatlas/tokens/engine-api-key
{{- end }}
{{- end }}
{{- if $values.tls.secret }}
- --tls-ca=/etc/kvatlas/tls/ca.crt
- --tls-server-name={{ $values.tls.serverName }}
{{- end }}
{{- if $values.tls.mutual }}
- --tls-cert=/etc/kvatlas/tls/tls.crt
- --tls-key=/etc/kvatlas/tls/tls.key
{{- end }}
{{- range $own.args }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "kvatlas.callerSecrets" -}}
{{- $values := (first .).Values -}}
{{- $own := get $values (last .) -}}
{{- with $values.tokens.secret }}
{{- $source := list . "tokens" (include "kvatlas.token" $) "key-secret" }}
{{- if include "kvatlas.checksApiKeys" $ }}
{{- $source = append $source "api-keys" }}
{{- end }}
{{- if $own.engineApiKey }}
{{- $source = append $source "engine-api-key" }}
{{- end }}
{{ include "kvatlas.secret" $source }}
{{- end }}
{{- with $values.tls.secret }}
{{ include "kvatlas.secret" (list . "tls" "ca.crt") }}
{{- end }}
{{- if $values.tls.mutual }}
{{ include "kvatlas.secret" (list $own.tlsSecret "tls" "tls.crt" "tls.key") }}
{{- end }}
{{- with $own.listenTlsSecret }}
{{ include "kvatlas.secret" (list . "listen" "tls.crt" "tls.key") }}
{{- end }}
{{- with ($values.engines).tlsSecret }}
{{ include "kvatlas.secret" (list . "engines" "ca.crt") }}
{{- end }}
{{- if ($values.engines).clientCertificate }}
{{ include "kvatlas.secret" (list $values.engines.tlsSecret "engines" "tls.crt" "tls.key") }}
{{- end }}
{{- end }}

{{/* The last container's mounts, and the pod's volumes. */}}
{{- define "kvatlas.callerVolumes" -}}
{{- $own := get (first .).Values (last .) -}}
{{- $secrets := include "kvatlas.callerSecrets" . | trim -}}
# The home directory holds the agent's mirrors, and the tokenizers that a router downloads.
    volumeMounts:
      - {name: home, mountPath: /var/lib/kvatlas}
      - {name: tmp, mountPath: /tmp}
      {{- if $secrets }}
      - {name: secrets, mountPath: /etc/kvatlas, readOnly: true}
      {{- end }}
      {{- with $own.extraVolumeMounts }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
volumes:
  - {name: home, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
  {{- with $secrets }}
  - name: secrets
    projected:
      defaultMode: 0440
      sources:
        {{- nindent 8 . }}
  {{- end }}
  {{- with $own.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "kvatlas.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvatlas.name" (first .) }}-{{ last . }}
  labels: {{- include "kvatlas.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  # With no engine or no server up, none of these pods is ready, which must not block a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvatlas.selector" . | nindent 6 }}
{{- end }}
