# What a reader of the guides has at hand. test_guides.py runs this in namespaces of its own,
# where the usual ports are free, and follows it with the commands of one page.
set -euo pipefail
trap 'tail -n 20 ./*.log' ERR
ip link set lo up
hostname gpu-3
echo 127.0.0.1 localhost gpu-3 atlas atlas-0 etcd-0 etcd-1 collector vllm.serving.svc >hosts
mount --bind hosts /etc/hosts

curl() { command curl --fail --silent --show-error --retry 5 --retry-connrefused "$@"; }
answers() { until command curl --fail --silent --output /dev/null "$1"; do sleep 0.1; done; }

chat() {
  curl -i http://127.0.0.1:7402/v1/chat/completions -H 'Content-Type: application/json' "$@" \
    -d '{"model": "llama", "max_tokens": 2, "messages": [{"role": "user", "content": "'"$(seq -s ' ' 99)"'"}]}'
}

# A simulated engine stands in for vLLM, at the port and the event sockets that vLLM was given.
vllm() {
  local port
  port=$(grep -oP -- '--port \K\d+' <<<"$*" || echo 8000)
  python -m kvatlas_sim.engine --model llama --port "$port" \
    --events "$(grep -oP '"endpoint": "\K[^"]+' <<<"$*")" \
    --replay "$(grep -oP '"replay_endpoint": "\K[^"]+' <<<"$*")" &>"engine-$port.log" &
  answers "http://127.0.0.1:$port/health"
}

engine() {
  vllm --port "800$1" "\"endpoint\": \"tcp://*:555$1\", \"replay_endpoint\": \"tcp://*:565$1\""
}

# A daemon gets a terminal of its own, in place of the last of its kind, and must become ready.
# A gateway must also serve a chat.
declare -A http_ports=([server]=7401 [gateway]=7404 [agent]=7403 [picker]=7404) running=()
kvatlas() {
  local port=${http_ports[$1]:-}
  [ -n "$port" ] || { command kvatlas "$@"; return; }
  stop "$1"
  KVATLAS_HTTP=127.0.0.1:$port env kvatlas "$@" &>"$1.log" &
  running[$1]=$!
  until command curl --fail --silent --output /dev/null "http://127.0.0.1:$port/readyz"; do
    kill -0 "${running[$1]}" || { cat "$1.log"; return 1; }
    sleep 0.1
  done
  [ "$1" != gateway ] || chat
}

stop() {
  [ -z "${running[$1]:-}" ] || { kill "${running[$1]}" && wait "${running[$1]}"; }
  running[$1]=
}

fleet() {
  [ -e engine-8000.log ] || engine 0
  kvatlas server
  kvatlas agent --server 127.0.0.1:7400 --engine-url http://127.0.0.1:8000
}

secrets() {
  deploy/make-secrets.sh secrets "$1"
  for role in agent router admin viewer; do cp "secrets/tokens/$role-token" "$role.tokens"; done
  cp secrets/server-tls/ca.crt ca.pem
  cp secrets/server-tls/tls.crt server.pem
  cp secrets/server-tls/tls.key server.key
  cp secrets/client-tls/tls.crt agent.pem
  cp secrets/client-tls/tls.key agent.key
}
