// Figures and codes, put into words.

const UNKNOWN = "–";
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const count = (number) => (number == null ? UNKNOWN : Math.round(number).toLocaleString("en"));
const short = (number) => (number == null ? UNKNOWN : SHORT.format(number).replace("K", "k"));
const percent = (fraction) => (Number.isFinite(fraction) ? `${Math.round(fraction * 100)}%` : UNKNOWN);
const joined = (...parts) => parts.filter(Boolean).join(" · ");

function duration(seconds) {
  if (seconds == null) return UNKNOWN;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

// For each `Limit` of the admission core: its tone, its name and what it means.
const LIMITS = {
  nothing: ["good", "Nothing limits admission.", "Requests start as they arrive."],
  kv_cache: ["warn", "Limited by the KV cache.", "The next request starts when running ones free enough room."],
  prefill: ["warn", "Limited by prefill.", "vLLM has all the prompts that it can read for now."],
  pace: ["warn", "Limited by the pace.", "Starting more now would slow running streams past their max_token_gap_ms."],
  sequences: ["warn", "Limited by sequence slots.", "vLLM seems to run all the sequences that it will take (see --max-num-seqs)."],
  conversations: ["warn", "Limited by conversations under way.", "The free cache is kept for their next turns."],
  tenant: ["warn", "Limited by a tenant's own cap.", "Those who wait are at their max_concurrent or max_kv_share."],
  no_replica: ["bad", "No replica can take requests.", "Those who wait are refused unless one comes back in time."],
};

// For each `Outcome` that is a refusal or a failure.
const REASONS = {
  context_length_exceeded: "longer than the model's window",
  invalid_request: "malformed request",
  field_not_allowed: "a field that the settings forbid",
  request_too_large_for_tenant: "can never fit the tenant's limits",
  invalid_api_key: "missing or unknown key",
  model_not_found: "no such model for this tenant",
  route_not_found: "no such route",
  method_not_allowed: "wrong HTTP method",
  body_timeout: "the body came too slowly",
  body_too_large: "the body is over the limit",
  rate_limit_exceeded: "over a tenant's limit",
  queue_full: "no room in the queue",
  wait_too_long: "predicted wait was too long",
  queue_timeout: "waited until its deadline",
  upstream_unavailable: "no replica was up",
  shutting_down: "the proxy was draining",
  upstream_refused: "vLLM refused it",
  internal_error: "a fault in kvgate",
  upstream_error: "vLLM failed",
  upstream_timeout: "vLLM went silent",
};
