# A cluster on one host with an NVIDIA GPU: etcd, three servers, a gateway, vLLM and its agent.
#
#     deploy/make-secrets.sh deploy/secrets
#     docker compose -f deploy/compose.yaml up --build
name: kvatlas

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-kvatlas: &kvatlas
  <<: *confined
  build: {context: .., dockerfile: deploy/Dockerfile}
  # A server takes up to 15 s to hand over.
  stop_grace_period: 30s

x-everyone: &everyone
  KVATLAS_KEY_SECRET_FILE: /run/secrets/key-secret
  KVATLAS_TLS_CA: /run/secrets/ca.crt
  KVATLAS_TLS_SERVER_NAME: kvatlas

x-caller: &caller
  <<: *everyone
  KVATLAS_SERVER: server-1:7400,server-2:7400,server-3:7400
  KVATLAS_ENGINE_API_KEY_FILE: /run/secrets/engine-api-key

x-server: &server
  <<: *kvatlas
  environment:
    <<: *everyone
    KVATLAS_LISTEN: 0.0.0.0:7400
    KVATLAS_HTTP: 0.0.0.0:7401
    KVATLAS_ETCD: https://etcd:2379
    KVATLAS_ETCD_CA: /run/secrets/etcd-ca.crt
    KVATLAS_ETCD_CERT: /run/secrets/etcd-client.crt
    KVATLAS_ETCD_KEY: /run/secrets/etcd-client.key
    KVATLAS_TLS_CERT: /run/secrets/server.crt
    KVATLAS_TLS_KEY: /run/secrets/server.key
    KVATLAS_HTTP_CERT: /run/secrets/server.crt
    KVATLAS_HTTP_KEY: /run/secrets/server.key
    KVATLAS_AGENT_TOKEN_FILE: /run/secrets/agent-token
    KVATLAS_ROUTER_TOKEN_FILE: /run/secrets/router-token
    KVATLAS_VIEWER_TOKEN_FILE: /run/secrets/viewer-token
    KVATLAS_ADMIN_TOKEN_FILE: /run/secrets/admin-token
  secrets:
    - agent-token
    - router-token
    - viewer-token
    - admin-token
    - key-secret
    - ca.crt
    - server.crt
    - server.key
    - etcd-ca.crt
    - etcd-client.crt
    - etcd-client.key
  networks: [servers, etcd]
  # Not needed to start, but etcd must outlast the servers so that they can leave.
  depends_on: [etcd]
  healthcheck:
    test: [CMD, python, -c, "import http.client as h, ssl; c = h.HTTPSConnection('127.0.0.1:7401', context=ssl._create_unverified_context()); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
    interval: 10s
    start_period: 30s

services:
  etcd:
    <<: *confined
    build:
      dockerfile_inline: |
        FROM debian:bookworm-slim
        RUN apt-get update && apt-get install --yes --no-install-recommends etcd-server \
            && rm -rf /var/lib/apt/lists && install -d -o etcd -g etcd -m 0700 /var/lib/etcd
        USER etcd
    command:
      - etcd
      - --data-dir=/var/lib/etcd/kvatlas
      - --listen-client-urls=https://0.0.0.0:2379
      - --advertise-client-urls=https://etcd:2379
      - --listen-peer-urls=http://127.0.0.1:2380
      - --initial-advertise-peer-urls=http://127.0.0.1:2380
      - --initial-cluster=default=http://127.0.0.1:2380
      - --client-cert-auth
      - --trusted-ca-file=/run/secrets/etcd-ca.crt
      - --cert-file=/run/secrets/etcd.crt
      - --key-file=/run/secrets/etcd.key
    secrets: [etcd-ca.crt, etcd.crt, etcd.key]
    volumes: ["etcd:/var/lib/etcd"]
    networks: [etcd]

  server-1:
    <<: *server
    command: [server, "--advertise=server-1:7400"]
    ports: ["127.0.0.1:7401:7401"]

  server-2:
    <<: *server
    command: [server, "--advertise=server-2:7400"]

  server-3:
    <<: *server
    command: [server, "--advertise=server-3:7400"]

  gateway:
    <<: *kvatlas
    command:
      - gateway
      - --listen=0.0.0.0:7402
      - --http=0.0.0.0:7404
      - --token-file=/run/secrets/router-token
      - --api-keys-file=/run/secrets/api-keys
    environment: *caller
    secrets: [router-token, api-keys, engine-api-key, key-secret, ca.crt]
    networks: [servers, engine]
    ports: ["127.0.0.1:7402:7402", "127.0.0.1:7404:7404"]
    # Open requests get 600 s to finish.
    stop_grace_period: 630s

  agent:
    <<: *kvatlas
    command:
      - agent
      - --engine-url=http://vllm:8000
      - --token-file=/run/secrets/agent-token
      - --data-dir=/var/lib/kvatlas/agent
    environment: *caller
    secrets: [agent-token, engine-api-key, key-secret, ca.crt]
    volumes: ["agent:/var/lib/kvatlas", "kv-events:/run/kv-events:ro"]
    networks: [servers, engine]

  vllm:
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
    restart: unless-stopped
    # vLLM reads its key from a variable, not from a file. The umask lets the agent, which
    # runs as another user, connect to the event sockets.
    entrypoint:
      - sh
      - -ec
      - VLLM_API_KEY=$$(cat /run/secrets/engine-api-key); export VLLM_API_KEY; umask 0; exec vllm serve "$$@"
      - vllm
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --port=8000
      - --enable-prefix-caching
      - --enable-prompt-tokens-details
      # Events carry prompts, so their sockets are on a volume that only the agent shares.
      - --kv-events-config
      - '{"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": "ipc:///run/kv-events/live", "replay_endpoint": "ipc:///run/kv-events/replay"}'
    secrets: [engine-api-key]
    volumes: ["models:/root/.cache/huggingface", "kv-events:/run/kv-events"]
    # Its key does not guard every route, so only agent and gateway share this.
    networks: [engine]
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

networks:
  servers:
  engine:
  etcd: {internal: true}

volumes:
  etcd:
  agent:
  kv-events:
  models:

secrets:
  agent-token: {file: secrets/tokens/agent-token}
  router-token: {file: secrets/tokens/router-token}
  viewer-token: {file: secrets/tokens/viewer-token}
  admin-token: {file: secrets/tokens/admin-token}
  key-secret: {file: secrets/tokens/key-secret}
  api-keys: {file: secrets/tokens/api-keys}
  engine-api-key: {file: secrets/tokens/engine-api-key}
  ca.crt: {file: secrets/server-tls/ca.crt}
  server.crt: {file: secrets/server-tls/tls.crt}
  server.key: {file: secrets/server-tls/tls.key}
  etcd-ca.crt: {file: secrets/etcd-tls/ca.crt}
  etcd.crt: {file: secrets/etcd-tls/tls.crt}
  etcd.key: {file: secrets/etcd-tls/tls.key}
  etcd-client.crt: {file: secrets/etcd-client-tls/tls.crt}
  etcd-client.key: {file: secrets/etcd-client-tls/tls.key}
