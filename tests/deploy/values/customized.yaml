image: {repository: example/kvatlas}
tokens: {secret: kvatlas-tokens}
tls: {secret: kvatlas-tls, mutual: true}
commonLabels: {team: inference}
discovery: {selector: "app in (a, b)", port: http, namespace: engines, podDeletionCost: false}
server:
  podLabels: {cost-centre: "7"}
  priorityClassName: high
  extraVolumes: [{name: policy, configMap: {name: policy}}]
  extraVolumeMounts: [{name: policy, mountPath: /opt/policy, readOnly: true}]
agent: {tlsSecret: kvatlas-client-tls, envFrom: [{configMapRef: {name: settings}}]}
gateway:
  tlsSecret: kvatlas-client-tls
  tokenizers: [llama=/models/llama]
  service: {type: LoadBalancer, annotations: {internal: "true"}, nodePort: 30402}
  extraVolumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
  extraVolumeMounts: [{name: models, mountPath: /models, readOnly: true}]
  podSecurityContext: {runAsNonRoot: true}
  securityContext: {runAsGroup: 0}
  topologySpreadConstraints: [{topologyKey: rack, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}]
ingress: {enabled: true, className: nginx, hosts: [llm.example.com]}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
