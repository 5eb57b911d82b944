// The lines at the top. The first says how the service is, for whom, and what to do. The rest give
// the particulars. It is green only if none of them is about the present.

const RECENT_SECONDS = 900; // older trouble is still named, but no longer in colour
const STALE_SECONDS = 5;
const NOTICED_SECONDS = 1;
const LATE_SECONDS = 5;
const MAX_NAMES = 3;

const verdict = (tone, title, ...text) => el("p", { class: tone }, el("strong", {}, title), " ", text);
const advice = (text) => text && el("span", { class: "advice" }, " ", text);
const tenantLink = (name) => el("button", { "data-goto": name }, named(name));

function some(items, words, total = items.length) {
  const shown = items.slice(0, MAX_NAMES).map((item, index) => [index > 0 && ", ", words(item)]);
  return [shown, total > MAX_NAMES && ` and ${count(total - MAX_NAMES)} more`];
}

const waitingWords = ({ count: number, median_seconds, oldest_seconds }) =>
  number === 1
    ? `1 request has waited ${duration(oldest_seconds)} so far`
    : `${count(number)} requests have waited a median of ${duration(median_seconds)} so far, and the oldest ${duration(oldest_seconds)}`;

function headline(view, needsAttention) {
  const { health, status, levels, trial } = view;
  const whom = health.num_tenants ? some(health.tenants, tenantLink, health.num_tenants) : "every caller";
  const isOnTrial = trial && !trial.after;
  if (health.state === "failing") {
    const cause = KINDS[health.cause] ? `Cause: ${KINDS[health.cause][1]}.` : status.ready ? LIMITS.no_replica[1] : `Not ready: ${status.problem}`;
    return verdict("bad", ["Failing for ", whom, "."], cause, advice(ADVICE[health.cause]));
  }
  if (health.state === "overloaded") {
    const demand = levels.demand > 1 && `Demand was ${percent(levels.demand)} of the capacity in the last 30 s. `;
    const next = isOnTrial && health.cause === "inside_vllm" ? ADVICE.on_trial : ADVICE[health.cause] ?? ADVICE.overload;
    const waits =
      health.waiting.oldest_seconds > LATE_SECONDS
        ? `${health.cause === "inside_vllm" ? "Inside vLLM, " : ""}${waitingWords(health.waiting)}. `
        : "In the last minute, requests were refused or late for lack of room. ";
    return verdict("bad", ["Overloaded for ", whom, "."], waits, demand, advice(next));
  }
  if (needsAttention) return verdict("warn", "Needs attention.", "There is no overload, but not all is well:");
  const isPrompt = !(status.waiting.oldest_seconds >= NOTICED_SECONDS);
  const text = isPrompt ? "Requests start as they arrive." : "Nobody has waited too long for room.";
  return verdict("good", "Healthy.", isOnTrial ? "In shadow mode, tenants are neither held nor refused." : text);
}

function faultLines({ status }) {
  const away = status.upstreams.filter(({ state, problem }) => state !== "up" && problem);
  const names = (upstreams) => some(upstreams, ({ name }) => named(name));
  // An engine whose figures were never known, as with --disable-log-stats, has none to go stale.
  const unread = status.upstreams.filter(
    (upstream) =>
      upstream.state === "up" &&
      upstream.scrape_age_seconds > STALE_SECONDS &&
      upstream.engines.some(({ admission }) => admission.capacity_tokens),
  );
  return [
    away.slice(0, MAX_NAMES).map(({ name, problem }) => verdict("bad", ["Not serving: ", named(name), "."], problem)),
    away.length > MAX_NAMES && verdict("bad", ["Not serving: ", names(away.slice(MAX_NAMES)), "."], "Each one's card has its cause."),
    unread.length && verdict("warn", ["No fresh metrics from ", names(unread), "."], "kvgate admits by its ledger alone."),
    status.store_up === false && verdict("warn", "The shared store is down.", "Each proxy keeps limits by itself."),
    status.usage_problem && verdict("warn", "Usage is not being saved.", status.usage_problem),
  ];
}

function budgetLines({ low_budgets, num_low_budgets }) {
  const line = ([name, { left_tokens, limit_tokens, period, resets_at }]) =>
    verdict(
      left_tokens ? "warn" : "bad",
      [tenantLink(name), left_tokens ? " has nearly spent" : " has spent", ` its budget for the ${period}.`],
      `${short(left_tokens)} of ${short(limit_tokens)} tokens are left until ${date(resets_at)}.`,
      advice(`Its row shows who used it. To let it go on, raise tokens_per_${period}.`),
    );
  const numMore = num_low_budgets - low_budgets.length;
  return [low_budgets.map(line), numMore > 0 && verdict("warn", `${plural(numMore, "more tenant")} spent 90% of a budget.`)];
}

// Its counts are those of the tenant's row, unless it names another period.
function tenantLine(view, { name, last_at, counts, period_seconds, enforced_at }) {
  const kinds = Object.keys(last_at).filter((kind) => counts[kind]);
  const current = kinds.filter((kind) => isGoingOn(view, last_at[kind]));
  const period = enforced_at == null ? `in the last ${spanName(period_seconds)}` : `since it was enforced at ${clock(view, enforced_at)}`;
  const parts = kinds.map((kind) => `${count(counts[kind])} ${groupOf(kind)} (${KINDS[kind][1]})`).join(", ");
  const text = name ? `Of ${plural(counts.requests, "request")} ${period}, ${parts}.` : `${parts} ${period}.`;
  const who = name ? tenantLink(name) : "Callers without a tenant";
  if (current.length) {
    const isBad = current.some((kind) => TONES[groupOf(kind)] === "bad");
    const next = view.health.state === "healthy" && current.map((kind) => ADVICE[kind]).find(Boolean);
    return verdict(isBad ? "bad" : "warn", [who, ":"], text, advice(next));
  }
  const ago = view.now - Math.max(...Object.values(last_at));
  return kinds.length && verdict(`${ago <= RECENT_SECONDS ? "warn" : "plain"} past`, [who, `, until ${duration(ago)} ago:`], text);
}

function limitLines({ status, health, limits, has_quota_waits }) {
  const waiters = (tenants) => {
    const waiting = tenants.filter((each) => each.num_waiting).sort((a, b) => a.name.localeCompare(b.name));
    const words = ({ name, num_waiting }) => [named(name), ` (${count(num_waiting)})`];
    return waiting.length > 0 && [" Waiting: ", some(waiting, words), "."];
  };
  const lines = status.models.map(({ name, admission }) => {
    const limit = admission.engines.some((engine) => engine.available) ? limits[name] : "no_replica";
    if (!limit || !status.ready) return null;
    const [, title, text] = LIMITS[limit];
    const model = status.models.length > 1 && [named(name), ": "];
    const tone = limit === "no_replica" ? "bad" : health.state === "healthy" ? "plain" : "warn";
    const unstarted = admission.tenants.map((each) => ({ ...each, num_waiting: each.num_waiting - each.num_paused }));
    return verdict(tone, [model, title], text, waiters(unstarted));
  });
  const forQuota = status.quota_waits.map(({ tenant, num_waiting }) => ({ name: tenant, num_waiting }));
  return [...lines, has_quota_waits && verdict("plain", ...LIMITS.quota.slice(1), waiters(forQuota))];
}

// A screen reader is told the first line's title alone, since the figures change every second.
function showVerdict(first, ...rest) {
  show("announced", first.firstChild.textContent);
  show("verdict", first, rest);
}

function showBanner(view) {
  const numOthers = view.num_troubled - view.troubled.filter(({ name }) => name).length;
  const lines = [
    faultLines(view),
    budgetLines(view),
    view.troubled.map((troubles) => tenantLine(view, troubles)),
    numOthers > 0 && verdict("plain", `${plural(numOthers, "more tenant")} had trouble in the last hour.`),
    limitLines(view),
  ].flat(Infinity).filter(Boolean);
  showVerdict(headline(view, lines.some((line) => !line.matches(".plain, .past"))), lines);
}
