image:
  # Required. Build deploy/Dockerfile and push it to a registry of yours.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

tokens:
  # A Secret with agent-token, router-token, admin-token and key-secret. For gateway and picker it
  # also needs api-keys and engine-api-key.
  secret: ""
  # That Secret also has viewer-token, which can read the status and change nothing.
  viewer: true
  # Do without that Secret: whoever reaches a port may then do everything.
  insecure: false

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it.
  secret: ""
  # Do without that Secret: tokens then travel unencrypted.
  insecure: false
  # The name in that certificate. Callers expect it whichever server they dial.
  serverName: kvatlas
  # Demand a certificate of every caller. The servers' own must then allow client authentication.
  mutual: false

etcd:
  # Empty for a lone server with a volume; otherwise the servers form a cluster in this etcd.
  urls: []
  # By default /kvatlas/NAMESPACE/RELEASE.
  prefix: ""
  # A Secret with ca.crt, and with tls.crt and tls.key if `clientCertificate` is set.
  tlsSecret: ""
  clientCertificate: false

# How gateway and picker check engines at https:// URLs. By default, with the system's authorities.
engines:
  # A Secret with ca.crt, and with tls.crt and tls.key if `clientCertificate` is set.
  tlsSecret: ""
  clientCertificate: false

server:
  # Of a cluster. A lone server is always one.
  replicas: 3
  # Keep it well below the memory limit, so that a node is refused before the pod is killed.
  maxIndexMib: 2048
  # Of a lone server.
  storage:
    size: 1Gi
    className: ""
    existingClaim: ""
    # Run one server with both this volume and etcd.urls, so that its registry moves to etcd.
    # `helm upgrade` does that by itself. Set it for one rollout if you use `helm template`.
    moveToEtcd: false
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {memory: 4Gi}
  # More flags, and more variables in the form of a container's `env`.
  args: []
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

gateway:
  enabled: false
  replicas: 2
  # Present engine-api-key to the engines.
  engineApiKey: true
  # A Secret with the tls.crt and tls.key to show to callers and Prometheus. Empty for plain text.
  listenTlsSecret: ""
  # How long open requests get to finish when a pod stops.
  shutdownTimeoutS: 600
  # With tls.mutual, a Secret with the tls.crt and tls.key to show to the servers.
  tlsSecret: ""
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 1Gi}
  args: []
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The endpoint picker, for an inference gateway or an Envoy of your own.
picker:
  enabled: false
  replicas: 2
  # The pool to pick in. Set it if the servers know of engines that the proxy cannot reach.
  model: ""
  # Demand one of api-keys of each caller. Turn it off if the proxy checks callers itself.
  apiKeys: true
  # Present engine-api-key to the engines.
  engineApiKey: true
  # A Secret with the tls.crt and tls.key to show to the proxy and Prometheus. Empty for plain text.
  listenTlsSecret: ""
  # How long open requests get to finish when a pod stops.
  shutdownTimeoutS: 600
  # With tls.mutual, a Secret with the tls.crt and tls.key to show to the servers.
  tlsSecret: ""
  resources:
    requests: {cpu: "1", memory: 256Mi}
    limits: {memory: 1Gi}
  args: []
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# An InferencePool that asks the picker. It needs the Gateway API Inference Extension.
inferencePool:
  # The labels of the engines' pods. Empty for no InferencePool.
  selector: {}
  ports: [8000]
  # FailOpen serves while no picker answers, so it cannot go with picker.apiKeys.
  failureMode: FailClose
  # A Gateway of this namespace to route from. Empty for no HTTPRoute.
  gateway: ""

# Each list holds the peers of a NetworkPolicy's `from`. An empty one admits nobody.
networkPolicy:
  enabled: true
  # To the servers' gRPC port, beside this namespace's pods with the label NAME-client: "true".
  clients: []
  # To the servers' status page and metrics, and to the metrics of gateway and picker.
  monitoring: []
  # To the gateway.
  gatewayCallers:
    - podSelector: {}
  # To the picker, which tells them the engines' key. By default the pods of this namespace's Gateways.
  proxies:
    - podSelector:
        matchExpressions: [{key: gateway.networking.k8s.io/gateway-name, operator: Exists}]

clusterDomain: cluster.local
