# Sourced before a page's examples. The test sets CHECKOUT, BIN and DEFAULT_PORT.
set -euo pipefail
declare -A servers

# A reader would leave a server running in another terminal.
start_server() {
  local port=$DEFAULT_PORT flag=(--port "$DEFAULT_PORT")
  if [[ "$*" =~ --port[\ =]([0-9]+) ]]; then
    port=${BASH_REMATCH[1]} flag=()
  fi
  if [ -n "${servers[$port]:-}" ]; then
    kill "${servers[$port]}"
    wait "${servers[$port]}" || true
  fi
  (exec "$@" "${flag[@]}") &
  servers[$port]=$!
  until command curl --silent --fail --output /dev/null "http://127.0.0.1:$port/health"; do
    kill -0 "${servers[$port]}"
    sleep 0.2
  done
}

foreword() { if [ "$1" = serve ]; then start_server foreword "$@"; else command foreword "$@"; fi; }
llama-server() { start_server "$CHECKOUT/.cache/llama.cpp/bin/llama-server" "$@" --threads 1 --offline; }
curl() { command curl --silent --show-error --fail-with-body "$@"; }

make() {
  if [ "$*" = serve ]; then
    # The environment that runs the tests stands in for .venv, which other tests are using.
    start_server bash -c 'exec make -C "$CHECKOUT" -o .venv/.base serve BIN="$BIN" ARGS="$*"' make
  else
    echo "Only make serve can run here." >&2
    return 1
  fi
}

pip() {
  for extra in $(grep -oP '(?<=\[)[^]]+' <<<"$*" | tr , ' '); do
    grep -q "^$extra = \[" "$CHECKOUT/pyproject.toml"
  done
}
