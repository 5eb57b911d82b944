# vLLM on one GPU, with two proxies that share a store. See docs/deploy.md.
#
#     KVGATE_APP_KEY=sk-... docker compose -f config/compose.yaml up --build
#
# `docker compose logs proxy-a` shows the link that opens the status page.
name: kvgate

x-proxy: &proxy
  build: ..
  command: [serve, --config, /etc/kvgate/kvgate.yaml]
  configs:
    - {source: kvgate, target: /etc/kvgate/kvgate.yaml}
  environment:
    KVGATE_APP_KEY: ${KVGATE_APP_KEY:?set it to a key from kvgate keygen}
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8081/ready", timeout=2)
    interval: 10s
    start_period: 15m  # vLLM may be downloading its model
  stop_grace_period: 310s  # timeouts.drain_seconds, and 10 s to save usage and exit
  restart: unless-stopped
  cap_drop: [ALL]
  # A proxy can start before these. Naming them makes it stop first, so that it can drain.
  depends_on: [vllm, store]

services:
  proxy-a:
    <<: *proxy
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]

  proxy-b:
    <<: *proxy
    ports: ["127.0.0.1:8090:8080", "127.0.0.1:8091:8081"]

  # It saves to a volume, since budgets and usage live in it.
  store:
    image: valkey/valkey:8-alpine
    command: [valkey-server, --save, "", --appendonly, "yes"]
    volumes: ["store:/data"]
    restart: unless-stopped

  # It publishes no port, so that all traffic passes a proxy.
  vllm:
    image: vllm/vllm-openai:v0.36.0
    command:
      - "${MODEL:-Qwen/Qwen2.5-7B-Instruct}"
      - --enable-prompt-token-ids  # so that answers can be paused and moved; vLLM 0.36 and later
      - --enable-prompt-tokens-details  # so that cached tokens are reported
    ipc: host
    volumes: ["models:/root/.cache/huggingface"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
    restart: unless-stopped

configs:
  kvgate:
    content: |
      upstreams:
        - url: http://vllm:8000
      store: {url: "redis://store:6379"}
      tenants:
        app:
          api_keys: ["env:KVGATE_APP_KEY"]

volumes:
  store:
  models:
