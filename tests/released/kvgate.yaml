# Every key of release 0.1.0. Each later release must open it, so it is never edited.
version: 1
on_context_overflow: clamp
mode: enforce
overload_status: 429
tenant_header: x-team
allowed_fields: [chat_template]
allowed_media_domains: [images.example]
allowed_origins: ["https://app.example"]
extra_routes: ["/v1/audio/*"]
state_dir: /var/lib/kvgate
listen: {host: 0.0.0.0, port: 9080}
admin: {host: 127.0.0.1, port: 9081}
upstreams:
  - {url: "http://gpu-a:8000/v1", name: a, api_key: sk-vllm, kv_cache_tokens: 65_536, max_num_seqs: 32}
  - {url: "http://vllm.internal:8000", discover: dns}
models:
  base: {tokenizer: org/base, chat_template: kvgate.yaml, aliases: [gpt-4o]}
queue: {max_requests: 500, max_bytes: 64MiB}
limits:
  max_body_bytes: 8MiB
  max_memory_bytes: 1GB
  max_connections: 2000
  max_sequences: 16
  fallback_max_num_seqs: 8
timeouts:
  body_seconds: 10
  connect_seconds: 2
  stall_seconds: 20
  silence_seconds: 300
  client_write_seconds: 30
  drain_seconds: 100
store: {url: "redis://store:6379", key_prefix: team}
experimental:
tenant_defaults:
  max_output_tokens: 8192
  requests_per_minute: 600
  member_defaults: {weight: 2, requests_per_minute: 60, max_concurrent: 8}
tenants:
  support:
    api_keys: [sk-example-support]
    priority: interactive
    weight: 3
    min_share: 0.2
    max_wait_seconds: 6
    standing_wait_seconds: 2
    max_token_gap_ms: 40
    requests_per_minute: null
    tokens_per_minute: 200,000
    tokens_per_day: 1e6
    tokens_per_month: 20_000_000
    cached_token_weight: 0.1
    max_concurrent: 20
    max_kv_share: 0.5
    models: base
    on_context_overflow: reject
    mode: shadow
    cache_salt: true
    members:
      ci:
        api_keys: ["sha256:91ac91ac91ac91ac91ac91ac91ac91ac91ac91ac91ac91ac91ac91ac91ac91ac"]
        tokens_per_minute: 1000
        tokens_per_day: 2000
        tokens_per_month: 3000
        max_concurrent: ~
  nightly: {priority: batch, cache_salt: an example of a secret}
