# The tenants of the built-in workloads, with the keys that `kvgate load` sends unless told otherwise.
# For benchmarks on loopback only: these keys are public.
on_context_overflow: clamp  # as vLLM does, so that a run with the proxy serves the same requests
tenants:
  chat:
    api_keys: [sk-chat]
    priority: interactive
  rag:
    api_keys: [sk-rag]
    priority: interactive
  agents:
    api_keys: [sk-agents]
    max_wait_seconds: 300
    standing_wait_seconds: 300
  batch:
    api_keys: [sk-batch]
    priority: batch
