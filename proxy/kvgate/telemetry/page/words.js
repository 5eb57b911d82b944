// Figures and codes, put into words.

const UNKNOWN = "–";
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const count = (number) => (number == null ? UNKNOWN : Math.round(number).toLocaleString("en"));
const short = (number) => (number == null ? UNKNOWN : SHORT.format(number).replace("K", "k"));
const percent = (fraction) => (Number.isFinite(fraction) ? `${Math.round(fraction * 100)}%` : UNKNOWN);
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds == null) return UNKNOWN;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

// The proxy's times are on a clock of its own, on which the present is `view.now`.
function clock(view, at, timeStyle = "short") {
  const date = new Date(view.receivedAt - (view.now - at) * 1000);
  const isOld = view.now - at > 43200;
  return date.toLocaleString([], isOld ? { dateStyle: "short", timeStyle: "short" } : { timeStyle });
}

const date = (text) => new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

const spanName = (seconds) => (seconds === 3600 ? "hour" : `${seconds / 60} min`);

// For each `Limit` that can hold a request, and two more: a short name, a title and what it means.
const LIMITS = {
  kv_cache: ["KV cache", "Limited by the KV cache.", "The next request starts when running ones free enough room."],
  prefill: ["prefill", "Limited by prefill.", "vLLM has all the prompts that it can read for now."],
  pace: ["pace", "Limited by the pace.", "Starting more now would slow running streams past their max_token_gap_ms."],
  sequences: ["slots", "Limited by sequence slots.", "vLLM seems to run all the sequences that it will take (see --max-num-seqs)."],
  conversations: ["conversations", "Limited by conversations under way.", "The free cache is kept for their next turns."],
  tenant: ["tenant's cap", "Limited by a tenant's own cap.", "Those who wait are at their max_concurrent or max_kv_share."],
  no_replica: ["no replica", "No replica can take requests.", "Those who wait are refused unless one comes back in time."],
  quota: ["quota", "Requests wait for quota.", "They start as their allowance refills."],
  inside_vllm: ["inside vLLM", "vLLM has more than it can start.", "Requests queue inside it, where kvgate cannot order or refuse them."],
};

// For each `Outcome` and `Harm`: the group in which it is counted, and its reason.
const KINDS = {
  ok: ["served", ""],
  context_length_exceeded: ["refused", "longer than the model's window"],
  invalid_request: ["refused", "malformed"],
  field_not_allowed: ["refused", "a field that the settings forbid"],
  request_too_large_for_tenant: ["refused", "too large for the tenant's limits"],
  invalid_api_key: ["refused", "missing or unknown key"],
  model_not_found: ["refused", "no such model for this tenant"],
  route_not_found: ["refused", "no such route"],
  method_not_allowed: ["refused", "wrong HTTP method"],
  body_timeout: ["refused", "the body came too slowly"],
  body_too_large: ["refused", "the body is over the limit"],
  rate_limit_exceeded: ["refused", "over its rate limit"],
  budget_exceeded: ["refused", "its budget, or a member's, has too little left"],
  queue_full: ["refused", "overload, with no room in the queue"],
  wait_too_long: ["refused", "overload, with too long a wait ahead"],
  queue_timeout: ["refused", "no room came before the deadline"],
  shutting_down: ["refused", "the proxy was shutting down"],
  upstream_refused: ["refused", "vLLM would not take it"],
  upstream_unavailable: ["failed", "no replica was up"],
  internal_error: ["failed", "a fault in kvgate"],
  upstream_error: ["failed", "an error in vLLM"],
  upstream_timeout: ["failed", "vLLM went silent"],
  gave_up: ["given up", "the client left before any output"],
  client_closed: ["given up", "the client left mid-answer"],
  late: ["slow", "a first token later than the tenant allows"],
  stalled: ["slow", "the stream stalled for over 1 s"],
};
// What to do next, by the cause of an overload or by an outcome.
const SEE_LOG = "The request log names the replica, and vLLM's own log has the error.";
const ADVICE = {
  overload: "Add a replica, or have less important work wait: give it a batch tenant or a quota.",
  on_trial: "Set mode: enforce to order the queue, or add a replica.",
  inside_vllm: "Send all of vLLM's traffic through kvgate, or add a replica.",
  sequences: "Raise vLLM's --max-num-seqs, or add a replica.",
  pace: "Raise max_token_gap_ms, or add a replica.",
  intake: "The proxy itself is short of memory or CPU. Raise limits.max_memory_bytes, or add a proxy.",
  no_replica: "Bring a replica up. Each one's card has its state.",
  upstream_unavailable: "Bring a replica up. Each one's card has its state.",
  upstream_error: SEE_LOG,
  upstream_timeout: SEE_LOG,
  upstream_refused: "The callers' replies have vLLM's reason.",
  internal_error: "kvgate's stderr has the cause.",
  invalid_api_key: "Check that the callers' keys are among a tenant's api_keys.",
  model_not_found: "Check the model's name in the clients, and the tenant's models.",
  route_not_found: "Check the clients' base URL, and root_path.",
  method_not_allowed: "Check the clients' base URL.",
  invalid_request: "The callers' replies name the field.",
  field_not_allowed: "The callers' replies name the field.",
  context_length_exceeded: "Have callers send less, or set on_context_overflow: clamp.",
  request_too_large_for_tenant: "Raise the tenant's limits, or have it send less.",
  body_too_large: "Raise the limit on bodies, or have callers send less.",
  body_timeout: "Check the network between the callers and kvgate.",
  rate_limit_exceeded: "If that is not meant, raise its quota.",
  budget_exceeded: "Its row shows who used it.",
};
const TONES = { refused: "bad", failed: "bad", "given up": "warn", slow: "warn" };

const groupOf = (kind) => KINDS[kind]?.[0];
const inGroups = (counts, ...groups) =>
  sum(Object.entries(counts).map(([kind, number]) => (groups.includes(groupOf(kind)) ? number : 0)));
const kindWords = (kind) => `${groupOf(kind)}: ${KINDS[kind][1]}`;
const isGoingOn = (view, lastAt) => view.now - lastAt <= view.lasting_seconds;
