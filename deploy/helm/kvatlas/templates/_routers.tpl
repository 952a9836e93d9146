{{/* What gateway and picker share. These take (list $ COMPONENT). */}}
{{- define "kvatlas.shutdownTimeout" -}}
{{- dig "shutdownTimeoutS" 600 (get (first .).Values (last .)) | int -}}
{{- end }}

{{- define "kvatlas.gracePeriod" -}}
# 5 s for the Service to stop sending, then the time for open requests, and some to stop.
terminationGracePeriodSeconds: {{ include "kvatlas.shutdownTimeout" . | int | add 30 }}
{{- end }}

{{- define "kvatlas.routerFlags" -}}
{{- $own := get (first .).Values (last .) -}}
- --http=[::]:7404
- --shutdown-timeout-s={{ include "kvatlas.shutdownTimeout" . }}
{{- if $own.listenTlsSecret }}
- --listen-cert=/etc/kvatlas/listen/tls.crt
- --listen-key=/etc/kvatlas/listen/tls.key
- --http-cert=/etc/kvatlas/listen/tls.crt
- --http-key=/etc/kvatlas/listen/tls.key
{{- end }}
{{- range $own.tokenizers }}
- {{ print "--tokenizer=" . | quote }}
{{- end }}
{{ include "kvatlas.callerFlags" . }}
{{- end }}
