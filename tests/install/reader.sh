# What a reader of the guides has at hand. test_guides.py runs this in namespaces of its own,
# where the usual ports are free, and follows it with the commands of one page.
set -Eeuo pipefail
trap 'tail -n 20 ./*.log' ERR
ip link set lo up
ip address add 192.0.2.3/32 dev lo
hostname gpu-3
echo 127.0.0.1 localhost gpu-3 atlas atlas-0 etcd-0 etcd-1 collector llm.west.example >hosts
echo 192.0.2.3 vllm.serving.svc >>hosts
mount --bind hosts /etc/hosts

curl() { command curl --fail --silent --show-error --retry 20 --retry-delay 2 --retry-connrefused "$@"; }
# Waits for the process $1 to answer at the URL $2.
answers() {
  until command curl --fail --silent --output /dev/null "$2"; do
    kill -0 "$1"
    sleep 0.1
  done
}

chat() {
  curl -i http://127.0.0.1:7402/v1/chat/completions -H 'Content-Type: application/json' "$@" \
    -d '{"model": "llama", "max_tokens": 2, "messages": [{"role": "user", "content": "'"$(seq -s ' ' 99)"'"}]}'
}

# A simulated engine stands in for vLLM, at the port and the event sockets that vLLM was given.
vllm() {
  local port
  port=$(grep -oP -- '--port \K\d+' <<<"$*" || echo 8000)
  python -m kvatlas_sim.engine --model llama --host 0.0.0.0 --port "$port" \
    --events "$(grep -oP '"endpoint": "\K[^"]+' <<<"$*")" \
    --replay "$(grep -oP '"replay_endpoint": "\K[^"]+' <<<"$*")" &>"engine-$port.log" &
  answers $! "http://127.0.0.1:$port/health"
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
  answers $! "http://127.0.0.1:$port/readyz"
  [ "$1" != gateway ] || chat
}

stop() {
  if [ -n "${running[$1]:-}" ]; then
    kill "${running[$1]}"
    wait "${running[$1]}"
  fi
  running[$1]=
}

# Fails if a daemon has ended by itself, or does not end well.
finish() { for daemon in gateway picker agent server; do stop $daemon; done; }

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
