# vLLM with the agent as its sidecar, for Kubernetes 1.29 or later. It expects the chart's release
# "kvatlas" and the secrets of docs/guides/deploy.md in its namespace. Put your image for KVATLAS_IMAGE.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm
        kvatlas-client: "true"  # Passes the servers' network policy.
    spec:
      # Engine and agent both take settings from variables that a Service's name could shadow.
      enableServiceLinks: false
      automountServiceAccountToken: false
      initContainers:
        # A sidecar outlasts the engine, so it can report that the engine has gone.
        - name: agent
          restartPolicy: Always
          image: KVATLAS_IMAGE
          args:
            - agent
            - --server=kvatlas:7400
            - --node=$(POD_NAME)
            - --engine-url=http://127.0.0.1:8000
            - --advertise-url=http://$(POD_IP):8000
            - --data-dir=/var/lib/kvatlas/agent
            - --http=[::]:7403
            - --token-file=/etc/kvatlas/agent-token
            - --key-secret-file=/etc/kvatlas/key-secret
            - --engine-api-key-file=/etc/kvatlas/engine-api-key
            - --tls-ca=/etc/kvatlas/ca.crt
            - --tls-server-name=kvatlas
            - --log-format=json
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: agent, containerPort: 7403}
          # No readiness probe: the engine must stay in service while no server answers.
          livenessProbe:
            httpGet: {path: /healthz, port: 7403}
            initialDelaySeconds: 30
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: agent-store, mountPath: /var/lib/kvatlas}
            - {name: agent-secrets, mountPath: /etc/kvatlas, readOnly: true}
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --port=8000
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            # Events carry prompts, so they stay on loopback. The agent binds the first port.
            - --kv-events-config
            - '{"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:5657"}'
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: kvatlas-tokens, key: engine-api-key}}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # Survives a restart of the agent and goes with the pod, like the cache that it mirrors.
        - name: agent-store
          emptyDir: {}
        - name: agent-secrets
          projected:
            sources:
              - secret:
                  name: kvatlas-tokens
                  items:
                    - {key: agent-token, path: agent-token}
                    - {key: key-secret, path: key-secret}
                    - {key: engine-api-key, path: engine-api-key}
              - secret:
                  name: kvatlas-tls
                  items:
                    - {key: ca.crt, path: ca.crt}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
# The engine's key does not guard every route, and the agent's metrics take no credentials.
# Add your own routers and your Prometheus here.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vllm}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kvatlas
              app.kubernetes.io/component: gateway
        # The picker has prompts tokenized, and a Gateway's pods carry the requests.
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kvatlas
              app.kubernetes.io/component: picker
        - podSelector:
            matchExpressions: [{key: gateway.networking.k8s.io/gateway-name, operator: Exists}]
      ports:
        - port: 8000
