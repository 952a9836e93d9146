{{- /* Rules that span several values. The schema has the others. */}}
{{- with .Values }}
{{- if not .image.repository }}
{{- fail "set image.repository: build deploy/Dockerfile and push it to a registry of yours" }}
{{- end }}
{{- if not (or .tokens.secret .tokens.insecure) }}
{{- fail "set tokens.secret, or tokens.insecure=true to let every caller do everything" }}
{{- end }}
{{- if and .tokens.secret .tokens.insecure }}
{{- fail "set only one of tokens.secret and tokens.insecure" }}
{{- end }}
{{- if and .tokens.secret (not .tls.secret) (not .tls.insecure) }}
{{- fail "set tls.secret, or tls.insecure=true to let tokens travel unencrypted" }}
{{- end }}
{{- if and .tls.mutual (not .tls.secret) }}
{{- fail "tls.mutual needs tls.secret" }}
{{- end }}
{{- if and .tls.mutual (include "kvatlas.hasGateway" $) (not .gateway.tlsSecret) }}
{{- fail "with tls.mutual the gateway needs a certificate: set gateway.tlsSecret" }}
{{- end }}
{{- if and .tls.mutual .picker.enabled (not .picker.tlsSecret) }}
{{- fail "with tls.mutual the picker needs a certificate: set picker.tlsSecret" }}
{{- end }}
{{- if and .tls.mutual (.discovery).selector (not (.agent).tlsSecret) }}
{{- fail "with tls.mutual the agent needs a certificate: set agent.tlsSecret" }}
{{- end }}
{{- if and (.ingress).enabled (not (and .ingress.hosts (include "kvatlas.hasGateway" $))) }}
{{- fail "ingress.enabled needs ingress.hosts and the gateway" }}
{{- end }}
{{- if and .inferencePool.selector (not .picker.enabled) }}
{{- fail "inferencePool.selector needs picker.enabled" }}
{{- end }}
{{- if and .inferencePool.gateway (not .inferencePool.selector) }}
{{- fail "inferencePool.gateway needs inferencePool.selector" }}
{{- end }}
{{- if and .tokens.secret .picker.apiKeys (eq .inferencePool.failureMode "FailOpen") }}
{{- fail "with FailOpen no picker may be there to check API keys: set picker.apiKeys=false" }}
{{- end }}
{{- if and .etcd.clientCertificate (not .etcd.tlsSecret) }}
{{- fail "etcd.clientCertificate needs etcd.tlsSecret" }}
{{- end }}
{{- if and .server.storage.moveToEtcd (not .etcd.urls) }}
{{- fail "server.storage.moveToEtcd needs etcd.urls" }}
{{- end }}
{{- if and (.engines).clientCertificate (not (.engines).tlsSecret) }}
{{- fail "engines.clientCertificate needs engines.tlsSecret" }}
{{- end }}
{{- if and .etcd.tlsSecret (not .etcd.urls) }}
{{- fail "etcd.tlsSecret needs etcd.urls" }}
{{- end }}
{{- end }}
