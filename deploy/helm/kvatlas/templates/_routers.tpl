{{/* What gateway and picker share. These take (list $ COMPONENT). */}}
{{- define "kvatlas.shutdownTimeout" -}}
{{- dig "shutdownTimeoutS" 600 (get (first .).Values (last .)) | int -}}
{{- end }}

{{- define "kvatlas.gracePeriod" -}}
# 5 s for the Service to stop sending, then the time for open requests, and some to stop.
terminationGracePeriodSeconds: {{ include "kvatlas.shutdownTimeout" . | int | add 30 }}
{{- end }}

{{- define "kvatlas.routerFlags" -}}
{{- $values := (first .).Values -}}
{{- $own := get $values (last .) -}}
- --server={{ include "kvatlas.name" (first .) }}:7400
- --http=0.0.0.0:7404
- --shutdown-timeout-s={{ include "kvatlas.shutdownTimeout" . }}
- --log-format=json
{{- if $own.listenTlsSecret }}
- --listen-cert=/etc/kvatlas/listen/tls.crt
- --listen-key=/etc/kvatlas/listen/tls.key
- --http-cert=/etc/kvatlas/listen/tls.crt
- --http-key=/etc/kvatlas/listen/tls.key
{{- end }}
{{- if ($values.engines).tlsSecret }}
- --engine-ca=/etc/kvatlas/engines/ca.crt
{{- end }}
{{- if ($values.engines).clientCertificate }}
- --engine-cert=/etc/kvatlas/engines/tls.crt
- --engine-key=/etc/kvatlas/engines/tls.key
{{- end }}
{{- if $values.tokens.secret }}
- --token-file=/etc/kvatlas/tokens/router-token
- --key-secret-file=/etc/kvatlas/tokens/key-secret
{{- if dig "apiKeys" true $own }}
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

{{- define "kvatlas.routerSecrets" -}}
{{- $values := (first .).Values -}}
{{- $own := get $values (last .) -}}
{{- with $values.tokens.secret }}
{{- $source := list . "tokens" "router-token" "key-secret" }}
{{- if dig "apiKeys" true $own }}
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
