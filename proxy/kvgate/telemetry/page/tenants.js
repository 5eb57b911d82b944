// Who sends what, and what becomes of it. The proxy chooses the order. A row opens to show the rest.

const FEW_TENANTS = 12;
const NEARLY_SPENT = 0.9;
// A narrow screen leaves out Running, Served and Wait p95, which an opened row has too.
const TENANT_COLUMNS = {
  Tenant: "With its priority, and its trouble if it has had any",
  Running: "Requests inside vLLM",
  Waiting: "Requests that wait for room or for quota",
  "Wait p95": "The 95th percentile wait of its latest requests",
  Served: "Requests answered in the time shown",
  Refused: "Requests refused or failed in the time shown",
  "Given up": "Requests whose client left, in the time shown",
};
const MEMBER_COLUMNS = {
  Member: "Those seen lately, and those with a budget",
  Requests: "That ended in the time shown",
  Harmed: "Refused, failed, slow, or given up before any output",
  Last: "When its last request ended",
};

const hitRate = ({ prompt_cached = 0, prompt_uncached = 0 }) => prompt_cached / (prompt_cached + prompt_uncached);
const tally = (number, tone = "") => el("span", { class: number ? tone : "zero" }, count(number));

function meter(fraction, words) {
  const tone = fraction >= 1 ? "bad" : fraction >= NEARLY_SPENT ? "warn" : "";
  const bar = el("rect", { width: percent(Math.min(Math.max(fraction, 0), 1)), height: "100%" });
  return [el("svg", { class: `meter ${tone}`, "aria-hidden": true }, bar), words];
}

function budgetMeter({ limit_tokens, left_tokens }) {
  return meter(1 - left_tokens / limit_tokens, `${short(left_tokens)} of ${short(limit_tokens)} tokens left`);
}

function budgetFact(budget) {
  const when = new Date(budget.resets_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return [`Budget for the ${budget.period}`, [budgetMeter(budget), `, until ${when}`]];
}

// Those seen in the time shown, and then those that only have a budget. The harmed come first.
function membersTable(view, budgets) {
  const members = new Map(view.members.map((member) => [member.name, member]));
  for (const { member: name } of budgets) if (name != null && !members.has(name)) members.set(name, { name });
  const memberRow = ({ name, num_requests = 0, num_harmed = 0, last_at }) => {
    const own = budgets.filter(({ member }) => member === name);
    const lines = own.map((budget) => el("small", { class: "budget" }, budgetMeter(budget), ` for the ${budget.period}`));
    return row([named(name), lines], tally(num_requests), tally(num_harmed, "warn"), last_at == null ? UNKNOWN : clock(view, last_at));
  };
  const rows = [...members.values()].sort((a, b) => !a.num_harmed - !b.num_harmed).map(memberRow);
  return [
    rows.length > 0 && el("div", { class: "members" }, table(MEMBER_COLUMNS, rows)),
    view.num_named_members > rows.length && el("small", {}, `The settings name ${plural(view.num_named_members, "member")}.`),
  ];
}

function reasonFacts(counts) {
  const kinds = Object.keys(KINDS).filter((kind) => counts[kind] && kind !== "ok");
  return kinds.map((kind) => [`${count(counts[kind])} ${groupOf(kind)}`, [KINDS[kind][1], " ", el("code", {}, kind)]]);
}

function tenantDetails(view, { num_running, quota, totals, counts }) {
  const used = (name, fraction) => fraction != null && [name, meter(fraction, `${percent(fraction)} in use`)];
  const budgets = quota.budgets.filter(({ member }) => member == null);
  return [
    facts([
      [`${count(counts.ok ?? 0)} served`, `in the last ${spanName(view.span_seconds)}, and ${count(num_running)} running`],
      ...reasonFacts(counts),
      totals.wait_p50_seconds != null &&
        ["Latest waits", `median ${duration(totals.wait_p50_seconds)}, p95 ${duration(totals.wait_p95_seconds)}`],
      ["Prefix hits", `${percent(hitRate(totals.tokens))} since the start`],
      used("Request quota", quota.requests_used),
      used("Token quota", quota.tokens_used),
      ...(budgets.length ? budgets.map(budgetFact) : [["Budget", "none"]]),
      !view.members.length && ["Members", "none seen"],
    ]),
    membersTable(view, quota.budgets),
  ];
}

function tenantRows(view, tenant) {
  const { name, counts, troubles } = tenant;
  const current = troubles.filter((trouble) => isGoingOn(view, trouble));
  // Only what is going on is in colour.
  const column = (tone, ...groups) =>
    tally(inGroups(counts, ...groups), current.some(({ kind }) => groups.includes(groupOf(kind))) ? tone : "");
  const reason = (trouble) =>
    isGoingOn(view, trouble)
      ? el("small", { class: "reason" }, el("span", { class: TONES[groupOf(trouble.kind)] }, kindWords(trouble.kind)))
      : el("small", { class: "reason" }, `until ${clock(view, trouble.last_at)}, ${kindWords(trouble.kind)}`);
  const isOpen = name === view.opened;
  const title = [
    el("button", { "data-tenant": name, "aria-expanded": isOpen }, named(name)),
    " ",
    el("small", {}, joined(tenant.priority, tenant.mode === "shadow" && "shadow")),
    troubles.map(reason),
  ];
  return [
    row(
      title,
      tally(tenant.num_running),
      tally(tenant.num_waiting, "warn"),
      duration(tenant.totals.wait_p95_seconds),
      column("", "served"),
      column("bad", "refused", "failed"),
      column("warn", "given up"),
    ),
    isOpen && el("tr", { class: "details" }, el("td", { colspan: 7 }, tenantDetails(view, tenant))),
  ];
}

function showTenants(view) {
  const { tenants, num_found, nobody } = view;
  filter.hidden = view.num_tenants <= FEW_TENANTS && !filter.value;
  const strangers = reasonFacts(nobody);
  show(
    "tenants",
    tenants.length ? table(TENANT_COLUMNS, tenants.map((tenant) => tenantRows(view, tenant))) : empty("No tenant has such a name."),
    num_found > tenants.length && empty(`${count(num_found - tenants.length)} more. The filter finds them.`),
    strangers.length > 0 && el("div", { id: "nobody" }, el("h3", {}, "Without a tenant"), facts(strangers)),
  );
}
