image: {repository: example/kvatlas, tag: "1.10", pullPolicy: Always, pullSecrets: [pull]}
tokens: {secret: kvatlas-tokens}
tls: {secret: kvatlas-tls, mutual: true}
etcd:
  urls: ["https://etcd-1:2379", "https://etcd-2:2379"]
  prefix: "/a: b #c"
  tlsSecret: kvatlas-etcd
engines: {tlsSecret: kvatlas-client-tls, clientCertificate: true}
server:
  replicas: 5
  maxIndexMib: 2000000
  args: [--forget-after-s, "60"]
  env: [{name: KVATLAS_LOG_LEVEL, value: debug}]
  podAnnotations: {team: inference}
  nodeSelector: {pool: cpu}
  tolerations: [{key: dedicated, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: gpu, operator: DoesNotExist}]}]
gateway:
  enabled: true
  engineApiKey: false
  listenTlsSecret: kvatlas-gateway-tls
  shutdownTimeoutS: 1000
  tlsSecret: kvatlas-client-tls
  args: [--exact-cache]
  env: [{name: KVATLAS_ZONE, value: east}]
  podAnnotations: {team: inference}
networkPolicy:
  clients: [{namespaceSelector: {matchLabels: {team: inference}}}]
  monitoring: [{namespaceSelector: {matchLabels: {team: monitoring}}}]
  gatewayCallers: []
