// Who sends what, and what becomes of it.

const FEW_TENANTS = 12;
const NEARLY_SPENT = 0.9;
const TENANT_COLUMNS = {
  Tenant: "With its priority",
  Running: "Requests inside vLLM",
  Waiting: "Requests in the queue",
  "Wait p50": "The median wait of its latest requests",
  "Wait p95": "The 95th percentile wait of its latest requests",
  "Request quota": "The share of requests_per_minute in use",
  "Token quota": "The share of tokens_per_minute in use",
  "Prefix hits": "The share of prompt tokens found in the cache, since the start",
  Served: "Requests answered since the start",
  Refused: "Requests refused or failed since the start",
};

const refusals = (outcomes) => Object.entries(outcomes).filter(([outcome]) => outcome in REASONS);
const numRefused = (outcomes) => sum(refusals(outcomes).map(([, number]) => number));
const hitRate = ({ prompt_cached = 0, prompt_uncached = 0 }) => prompt_cached / (prompt_cached + prompt_uncached);
const tally = (number, tone = "") => el("span", { class: number ? tone : "zero" }, count(number ?? 0));

function showFigures({ models, totals }, recent) {
  const queues = models.map((model) => model.admission);
  const total = (key) => sum(queues.flatMap((queue) => queue.tenants.map((tenant) => tenant[key])));
  const wait = Math.max(0, ...queues.flatMap((queue) => Object.values(queue.predicted_wait_seconds)));
  const rate = (number = 0) => (recent.seconds ? `${short(+(number / recent.seconds).toFixed(1))}/s` : UNKNOWN);
  const figure = (name, value, note) => el("div", {}, el("dt", {}, name), el("dd", {}, value, el("small", {}, note)));
  show(
    "figures",
    figure("Running", count(total("num_running")), "requests in vLLM"),
    figure("Waiting", count(total("num_waiting")), wait ? `up to ${duration(wait)} predicted` : "no wait predicted"),
    figure("Served", rate(recent.outcomes.ok), `${short(totals.outcomes.ok ?? 0)} since the start`),
    figure("Refused or failed", rate(numRefused(recent.outcomes)), `${short(numRefused(totals.outcomes))} since the start`),
    figure("Prefix hits", percent(hitRate(recent.tokens)), `${percent(hitRate(totals.tokens))} since the start`),
  );
}

function showRefusals({ totals }, recent) {
  const rows = refusals(totals.outcomes)
    .sort(([, a], [, b]) => b - a)
    .map(([outcome, number]) => [
      [outcome, el("small", {}, REASONS[outcome])],
      tally(recent.outcomes[outcome], "bad"),
      count(number),
    ]);
  const columns = {
    Reason: "The outcome, as in the x-kvgate-outcome header",
    [`Last ${Math.round(recent.seconds)} s`]: "While this page was open",
    Total: "Since the start",
  };
  show("refusals", rows.length ? table(columns, rows) : empty("None since the start."));
}

function quotaMeter(fraction) {
  if (fraction == null) return el("span", { class: "zero" }, "none");
  const tone = fraction >= 1 ? "bad" : fraction >= NEARLY_SPENT ? "warn" : "";
  const bar = el("rect", { width: percent(Math.min(Math.max(fraction, 0), 1)), height: "100%" });
  return [percent(fraction), el("svg", { class: `meter ${tone}`, "aria-hidden": true }, bar)];
}

function tenantRow({ name, priority, mode, num_running, num_waiting, quota, totals }) {
  return [
    [el("bdi", {}, name), " ", el("small", {}, joined(priority, mode === "shadow" && mode))],
    tally(num_running),
    tally(num_waiting, "warn"),
    duration(totals.wait_p50_seconds),
    duration(totals.wait_p95_seconds),
    quotaMeter(quota.requests_used),
    quotaMeter(quota.tokens_used),
    percent(hitRate(totals.tokens)),
    tally(totals.outcomes.ok),
    tally(numRefused(totals.outcomes), "bad"),
  ];
}

// A few tenants keep the order of the settings, so that rows hold still. Of many, the busiest lead.
function showTenants({ tenants }) {
  const filter = document.getElementById("filter");
  filter.hidden = tenants.length <= FEW_TENANTS;
  if (!filter.hidden) {
    const numEnded = (tenant) => sum(Object.values(tenant.totals.outcomes));
    tenants = tenants
      .filter((tenant) => tenant.name.toLowerCase().includes(filter.value.trim().toLowerCase()))
      .sort((a, b) => b.num_waiting - a.num_waiting || b.num_running - a.num_running || numEnded(b) - numEnded(a));
  }
  show("tenants", tenants.length ? table(TENANT_COLUMNS, tenants.map(tenantRow)) : empty("No tenant has such a name."));
}
