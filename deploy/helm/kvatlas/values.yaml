image:
  # Required. Build deploy/Dockerfile and push it to a registry of yours.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

nameOverride: ""
fullnameOverride: ""
# On every object and pod.
commonLabels: {}

# The engines to serve. With a selector, the chart runs agents that find them, and the gateway.
discovery:
  # The labels of their pods, as a map or as the text of a label selector.
  selector: null
  # A number, or the name of a container's port.
  port: 8000
  # By default the release's.
  namespace: ""
  # Annotate each pod with what its cache is worth, so that scaling down takes the coldest. The
  # agents then get `patch` on the namespace's pods, beside `list` and `watch`.
  podDeletionCost: true
  # Turn it off to grant those rights yourself.
  createRole: true

tokens:
  # A Secret with agent-token, router-token, admin-token and key-secret. For agent, gateway and
  # picker it also needs engine-api-key, and for the last two api-keys.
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

# How engines at https:// URLs are checked. By default, with the system's authorities. With a
# tlsSecret, discovered engines are called over TLS.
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
  # Agent, gateway and picker take all of the values from here to `service` too.
  # More flags, and more variables in the form of a container's `env` and `envFrom`.
  args: []
  env: []
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  initContainers: []
  podLabels: {}
  podAnnotations: {}
  serviceAccountName: ""
  priorityClassName: ""
  # The first replaces our user 10001. The second changes single fields of the container's.
  podSecurityContext: {}
  securityContext: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # By default, pods are spread over hosts and zones where possible.
  topologySpreadConstraints: []
  # Not for the agent. It also takes nodePort, externalTrafficPolicy, ipFamilyPolicy and the
  # loadBalancer fields. Only a ClusterIP has the port for metrics.
  service:
    type: ClusterIP
    annotations: {}

# It runs only with discovery.selector.
agent:
  # Two of them mirror each engine, and one reports it.
  replicas: 2
  # Present engine-api-key to the engines.
  engineApiKey: true
  # With tls.mutual, a Secret with the tls.crt and tls.key to show to the servers.
  tlsSecret: ""
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 4Gi}

gateway:
  # By default it runs if there is a discovery.selector and no picker.
  enabled: null
  # Each is a model's id on the Hugging Face Hub or a mounted folder, as for --tokenizer.
  tokenizers: []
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
  service:
    type: ClusterIP
    annotations: {}

# To the gateway's /v1.
ingress:
  enabled: false
  className: ""
  annotations: {}
  hosts: []
  tls: []

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # The network policies admit this namespace to the metrics, unless networkPolicy.monitoring is set.
  prometheusNamespace: monitoring

# The endpoint picker, for an inference gateway or an Envoy of your own.
picker:
  enabled: false
  replicas: 2
  # The pool to pick in. Set it if the servers know of engines that the proxy cannot reach.
  model: ""
  tokenizers: []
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
  service:
    type: ClusterIP
    annotations: {}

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
  # To the servers' status page and metrics, and to the metrics of the other programs.
  monitoring: []
  # To the gateway. With an Ingress, a NodePort or a LoadBalancer, this default admits everyone.
  gatewayCallers:
    - podSelector: {}
  # To the picker, which tells them the engines' key. By default the pods of this namespace's Gateways.
  proxies:
    - podSelector:
        matchExpressions: [{key: gateway.networking.k8s.io/gateway-name, operator: Exists}]

clusterDomain: cluster.local
