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

const spanName = (seconds) => (seconds === 3600 ? "hour" : `${seconds / 60} min`);

// For each `Limit` of the admission core, and two more: a short name, a title and what it means.
const LIMITS = {
  nothing: ["nothing", "Nothing limits admission.", "Requests start as they arrive."],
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
  late: ["slow", "over 5 s to the first token"],
  stalled: ["slow", "the stream stalled for over 1 s"],
};
const TONES = { refused: "bad", failed: "bad", "given up": "warn", slow: "warn" };

const groupOf = (kind) => KINDS[kind][0];
const inGroups = (counts, ...groups) =>
  sum(Object.entries(counts).map(([kind, number]) => (groups.includes(groupOf(kind)) ? number : 0)));
const kindWords = (kind) => `${groupOf(kind)}: ${KINDS[kind][1]}`;
const troubleWords = ({ kind, count: number, num_requests }) =>
  `${count(number)} of ${plural(num_requests, "request")} ${kindWords(kind)}`;
const isGoingOn = (view, trouble) => view.now - trouble.last_at <= view.lasting_seconds;
