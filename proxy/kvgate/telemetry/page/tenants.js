// Who sends what, and what becomes of it. The proxy chooses the order. A row opens to show the rest.

const FEW_TENANTS = 12;
const NEARLY_SPENT = 0.9;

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
  return [`Budget for the ${budget.period}`, [budgetMeter(budget), `, until ${date(budget.resets_at)}`]];
}

// With a budget, the share is of that. Without, it is of the tenant's tokens in the time shown.
function membersTable(view) {
  const { rows, rest, num_more, budget } = view.members;
  const span = `last ${spanName(view.span_seconds)}`;
  const total = sum([...rows, rest].map(({ tokens }) => tokens));
  const memberRow = (title, { tokens, spent, requests, harmed }) => {
    const share = budget ? [percent(spent / budget.limit_tokens), el("small", {}, short(spent))] : percent(tokens / total);
    return row(title, share, short(tokens), tally(requests), tally(harmed, "warn"));
  };
  const title = ({ name, budgets }) => [
    name ? named(name) : el("i", {}, "No name given"),
    budgets.map((own) => el("small", { class: "budget" }, budgetMeter(own), ` for the ${own.period}`)),
  ];
  const share = budget ? ["Of the budget", budget.period === "day" ? "today" : "this month"] : ["Share", span];
  const columns = [["Member"], share, ["Tokens", span], ["Requests", span], ["Harmed", span]];
  const others = (num_more > 0 || rest.requests > 0) && memberRow(el("i", {}, num_more ? `${count(num_more)} or more others` : "Others"), rest);
  const content = table(columns, [rows.map((member) => memberRow(title(member), member)), others]);
  return rows.length > 0 && el("div", { class: "members", tabindex: 0, role: "group", "aria-label": "Members" }, content);
}

function reasonFacts(counts) {
  const kinds = Object.keys(KINDS).filter((kind) => counts[kind] && kind !== "ok");
  return kinds.map((kind) => [`${count(counts[kind])} ${groupOf(kind)}`, [KINDS[kind][1], " ", el("code", {}, kind)]]);
}

function tenantDetails(view, { num_running, num_paused, waiting, quota, totals, counts }) {
  const used = (name, fraction) => fraction != null && [name, meter(fraction, `${percent(fraction)} in use`)];
  const budgets = quota.budgets.filter(({ member }) => member == null);
  const span = `in the last ${spanName(view.span_seconds)}`;
  return [
    facts([
      ["Now", joined(`${count(num_running)} running`, num_paused && `${count(num_paused)} paused`, waiting.count && waitingWords(waiting))],
      [`${count(counts.ok ?? 0)} served`, span],
      ...reasonFacts(counts).map(([name, reason]) => [name, [`${span}: `, reason]]),
      resumeWords(counts) && ["Answers continued", `${span}: ${resumeWords(counts)}`],
      totals.wait_p50_seconds != null && [
        "Waits",
        `median ${duration(totals.wait_p50_seconds)}, p95 ${duration(totals.wait_p95_seconds)} in the last minute, with those who still wait`,
      ],
      ["Prefix hits", `${percent(hitRate(totals.tokens))} since the start`],
      used("Request quota", quota.requests_used),
      used("Token quota", quota.tokens_used),
      ...(budgets.length ? budgets.map(budgetFact) : [["Budget", "none"]]),
    ]),
    membersTable(view),
  ];
}

function tenantRows(view, tenant) {
  const { name, counts, waiting } = tenant;
  const troubles = Object.entries(tenant.troubles?.last_at ?? {});
  const current = troubles.filter(([, at]) => isGoingOn(view, at));
  // Only what is going on is in colour.
  const column = (tone, ...groups) =>
    tally(inGroups(counts, ...groups), current.some(([kind]) => groups.includes(groupOf(kind))) ? tone : "");
  const reason = ([kind, at]) =>
    isGoingOn(view, at)
      ? el("small", { class: "reason" }, el("span", { class: TONES[groupOf(kind)] }, kindWords(kind)))
      : el("small", { class: "reason" }, `until ${clock(view, at)}, ${kindWords(kind)}`);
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
      [tally(waiting.count, "warn"), waiting.oldest_seconds >= NOTICED_SECONDS && el("small", {}, `oldest ${duration(waiting.oldest_seconds)}`)],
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
  const span = `last ${spanName(view.span_seconds)}`;
  // A narrow screen leaves out Running, Wait p95 and Served, which an opened row has too.
  const columns = [["Tenant"], ["Running", "now"], ["Waiting", "now"], ["Wait p95", "last min"], ["Served", span], ["Refused", span], ["Given up", span]];
  const strangers = reasonFacts(nobody);
  show(
    "tenants",
    tenants.length ? table(columns, tenants.map((tenant) => tenantRows(view, tenant))) : empty("No tenant has such a name."),
    num_found > tenants.length && empty(`${count(num_found - tenants.length)} more. The filter finds them.`),
    strangers.length > 0 && el("div", { id: "nobody" }, el("h3", {}, `Without a tenant, ${span}`), facts(strangers)),
  );
}
