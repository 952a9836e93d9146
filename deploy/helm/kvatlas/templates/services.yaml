{{- $name := include "kvatlas.name" . }}
{{- $server := list . "server" }}
# Where agents and routers first call. In a cluster they then dial each server by its own name.
{{ include "kvatlas.service" $server }}
  ports:
    - {name: grpc, port: 7400{{ include "kvatlas.nodePort" $server }}}
    {{- if include "kvatlas.isInternal" $server }}
    - {name: http, port: 7401}
    {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-members
  labels: {{- include "kvatlas.labels" $server | nindent 4 }}
spec:
  clusterIP: None
  # A server must be reachable while it loads its shards, and while it hands them over.
  publishNotReadyAddresses: true
  selector: {{- include "kvatlas.selector" $server | nindent 4 }}
  ports:
    - {name: grpc, port: 7400}
