# An example to copy. Only an upstream is needed; docs/settings.md has every setting.
#
#     kvgate serve --config config/kvgate.yaml
#
# kvgate reloads the file when it changes. Commented-out lines show further options.
version: 1

listen: {host: 127.0.0.1, port: 8080}
admin:  # metrics, probes and the status page
  host: 127.0.0.1
  port: 8081
  #api_keys: [sk-example-admin]  # for the status page, which needs a key from another machine

# The models, their windows and tokenizers, and the KV capacity are discovered from vLLM.
# Start vLLM 0.36 or later with --enable-prompt-token-ids, so that answers can be paused and moved.
upstreams:
  - url: http://127.0.0.1:8000
    #api_key: env:VLLM_API_KEY  # if vLLM was started with --api-key
  #- {url: "http://vllm.internal:8000", discover: dns}  # each address is a replica
  #- unix:///run/vllm.sock  # if vLLM was started with --uds

#models:
#  meta-llama/Llama-3.1-8B-Instruct:
#    aliases: [gpt-4o]
#    chat_template: ./chat.jinja  # if vLLM was started with --chat-template

#root_path: /llm  # if an ingress leaves this prefix on each path
#allowed_media_paths: [/data]  # if vLLM was started with --allowed-local-media-path /data
#timeouts: {keep_alive_seconds: 10}  # below the load balancer's idle time; 25 if not set
#allowed_origins: [https://app.example]  # pages that may call it from a browser
#extra_routes: [/v1/audio/transcriptions]  # passed on to vLLM without queueing
#mode: shadow  # forward everything at once, and record what would have been decided
#state_dir: ./state  # keeps usage and budgets, for one proxy
#store: {url: "redis://127.0.0.1:6379"}  # for several proxies that act as one

tenant_defaults:
  max_output_tokens: 8192

# Without this section everyone is the tenant `default`, and vLLM checks the keys.
# The keys below are public: replace them with hashes from `kvgate keygen`.
# A key can also be "env:NAME" or "file:PATH".
tenants:
  support:  # people are waiting, so it starts first or is refused within 4 s
    api_keys: [sk-example-support]
    priority: interactive
    #max_token_gap_ms: 30  # the mean time between its streams' tokens; about 50 if not set
    requests_per_minute: 600
    tokens_per_minute: 200_000
    #member_header: X-OpenWebUI-User-Email  # names the person behind a chat UI's one key
    #member_defaults: {requests_per_minute: 20, tokens_per_day: 500_000}  # for each person

  coding:
    api_keys: [{key: sk-example-coding, name: laptops}]  # `expires: 2027-03-01` gives it an end
    on_context_overflow: clamp  # coding agents ask for the whole window as output
    max_wait_seconds: 60  # with neither wait set, its requests would queue for up to 9 minutes
    standing_wait_seconds: 60  # a turn is worth waiting for, also under lasting overload
    tokens_per_minute: 2_000_000
    cached_token_weight: 0.1  # each turn resends the history, which is cheap to serve
    #min_share: 0.2  # of the service, even while `support` could use all of it
    #tokens_per_month: 500_000_000  # needs state_dir or a store
    #members: {ci: {api_keys: [sk-example-ci], weight: 0.5, tokens_per_day: 5_000_000}}

  nightly:  # takes what is left, and waits up to 9 minutes for room or quota
    api_keys: [sk-example-nightly]
    priority: batch
    #cache_salt: false  # shares one cache with others that say so; by default each has its own
    #max_concurrent: 32
    #max_kv_share: 0.5
