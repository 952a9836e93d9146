{{- $name := include "kvatlas.name" . }}
{{- $server := list . "server" }}
{{- $etcd := .Values.etcd }}
{{- $tls := .Values.tls }}
{{- $secrets := or .Values.tokens.secret $tls.secret $etcd.tlsSecret }}
{{- $volume := or (not $etcd.urls) (include "kvatlas.movingToEtcd" .) }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "kvatlas.labels" $server | nindent 4 }}
spec:
  serviceName: {{ $name }}-members
  replicas: {{ if $volume }}1{{ else }}{{ int .Values.server.replicas }}{{ end }}
  # No server waits for another to start. Updates still go one pod at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "kvatlas.selector" $server | nindent 6 }}
  template:
    metadata: {{- include "kvatlas.podMetadata" $server | nindent 6 }}
    spec:
      {{- include "kvatlas.pod" $server | nindent 6 }}
      # A server takes up to 15 s to hand over its shards.
      terminationGracePeriodSeconds: 30
      containers:
        - name: server
          {{- include "kvatlas.container" $server | nindent 10 }}
          args:
            - server
            - --listen=[::]:7400
            - --http=[::]:7401
            - --max-index-mib={{ int .Values.server.maxIndexMib }}
            - --log-format=json
            {{- if $etcd.urls }}
            - {{ print "--etcd=" (join "," $etcd.urls) | quote }}
            - {{ print "--etcd-prefix=" ($etcd.prefix | default (print "/kvatlas/" .Release.Namespace "/" .Release.Name)) | quote }}
            - --advertise=$(POD_NAME).{{ $name }}-members.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:7400
            {{- end }}
            {{- if $volume }}
            - --data-dir=/var/lib/kvatlas/server
            {{- end }}
            {{- if $etcd.tlsSecret }}
            - --etcd-ca=/etc/kvatlas/etcd/ca.crt
            {{- end }}
            {{- if $etcd.clientCertificate }}
            - --etcd-cert=/etc/kvatlas/etcd/tls.crt
            - --etcd-key=/etc/kvatlas/etcd/tls.key
            {{- end }}
            {{- if .Values.tokens.secret }}
            - --agent-token-file=/etc/kvatlas/tokens/agent-token
            - --router-token-file=/etc/kvatlas/tokens/router-token
            - --admin-token-file=/etc/kvatlas/tokens/admin-token
            - --key-secret-file=/etc/kvatlas/tokens/key-secret
            {{- if .Values.tokens.viewer }}
            - --viewer-token-file=/etc/kvatlas/tokens/viewer-token
            {{- end }}
            {{- end }}
            {{- if not (and .Values.tokens.secret $tls.secret) }}
            - --insecure
            {{- end }}
            {{- if $tls.secret }}
            - --tls-cert=/etc/kvatlas/tls/tls.crt
            - --tls-key=/etc/kvatlas/tls/tls.key
            - --http-cert=/etc/kvatlas/tls/tls.crt
            - --http-key=/etc/kvatlas/tls/tls.key
            - --tls-ca=/etc/kvatlas/tls/ca.crt
            - --tls-server-name={{ $tls.serverName }}
            {{- end }}
            {{- if $tls.mutual }}
            - --tls-client-ca=/etc/kvatlas/tls/ca.crt
            {{- end }}
            {{- range .Values.server.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- with .Values.server.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: http, containerPort: 7401}
          readinessProbe:
            httpGet: {path: /readyz, {{ include "kvatlas.probed" $server }}}
            periodSeconds: 2
            timeoutSeconds: 2
            {{- if $etcd.urls }}
            # DNS may give a new pod's old address for 30 s. Until that is over, neither an
            # update nor a drain may take the next server.
            initialDelaySeconds: 35
            {{- end }}
          volumeMounts:
            {{- if $secrets }}
            - {name: secrets, mountPath: /etc/kvatlas, readOnly: true}
            {{- end }}
            {{- if $volume }}
            - {name: data, mountPath: /var/lib/kvatlas}
            {{- end }}
            {{- with .Values.server.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- with .Values.server.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if $secrets }}
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              {{- with .Values.tokens.secret }}
              {{- $source := list . "tokens" "agent-token" "router-token" "admin-token" "key-secret" }}
              {{- if $.Values.tokens.viewer }}
              {{- $source = append $source "viewer-token" }}
              {{- end }}
              {{- include "kvatlas.secret" $source | nindent 14 }}
              {{- end }}
              {{- with $tls.secret }}
              {{- include "kvatlas.secret" (list . "tls" "ca.crt" "tls.crt" "tls.key") | nindent 14 }}
              {{- end }}
              {{- with $etcd.tlsSecret }}
              {{- $keys := ternary (list "ca.crt" "tls.crt" "tls.key") (list "ca.crt") $etcd.clientCertificate }}
              {{- include "kvatlas.secret" (concat (list . "etcd") $keys) | nindent 14 }}
              {{- end }}
        {{- end }}
        {{- if $volume }}
        - name: data
          persistentVolumeClaim:
            claimName: {{ .Values.server.storage.existingClaim | default $name | quote }}
        {{- end }}
{{- if not $volume }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "kvatlas.labels" $server | nindent 4 }}
spec:
  # A shard has one standby.
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "kvatlas.selector" $server | nindent 6 }}
{{- else if not .Values.server.storage.existingClaim }}
---
# Not a claim template, which an upgrade could neither resize nor drop to form a cluster.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- include "kvatlas.labels" $server | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.server.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.server.storage.size | quote }}
{{- end }}
