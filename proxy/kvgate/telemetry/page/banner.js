// The lines at the top: what is wrong and for whom, or was a short while ago. Green means neither.

const RECENT_SECONDS = 900; // older trouble is still named, but no longer in colour
const STALE_SECONDS = 5;
const MAX_NAMES = 3;

const verdict = (tone, title, ...text) => el("p", { class: tone }, el("strong", {}, title), " ", text);

function some(items, words) {
  const shown = items.slice(0, MAX_NAMES).map((item, index) => [index > 0 && ", ", words(item)]);
  return [shown, items.length > MAX_NAMES && ` and ${count(items.length - MAX_NAMES)} more`];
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
    !status.ready && verdict("bad", "Not ready:", status.problem),
    status.ready && away.length && verdict("bad", ["Not serving: ", names(away), "."], away[0].problem),
    unread.length && verdict("warn", ["No fresh metrics from ", names(unread), "."], "kvgate admits by its ledger alone."),
    status.store_up === false && verdict("warn", "The shared store is down.", "Each proxy keeps limits by itself."),
    status.usage_problem && verdict("warn", "Usage is not being saved.", status.usage_problem),
  ];
}

function tenantLine(view, name, troubles) {
  const current = troubles.filter((trouble) => isGoingOn(view, trouble));
  const lastAt = Math.max(...troubles.map((trouble) => trouble.last_at));
  const shown = current.length ? current : troubles.filter((t) => lastAt - t.last_at <= view.lasting_seconds);
  // They began at different times, and one sentence with two totals would puzzle.
  const num_requests = Math.max(...shown.map((trouble) => trouble.num_requests));
  const text = `${shown.map((trouble) => troubleWords({ ...trouble, num_requests })).join("; ")}.`;
  if (!current.length) {
    const tone = view.now - lastAt <= RECENT_SECONDS ? "warn" : "plain";
    return verdict(tone, [named(name), `, until ${duration(view.now - lastAt)} ago:`], text);
  }
  const isBad = current.some((trouble) => TONES[groupOf(trouble.kind)] === "bad");
  return verdict(isBad ? "bad" : "warn", [named(name), ":"], text);
}

function limitLines({ status, limits, has_quota_waits }) {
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
    return verdict(limit === "no_replica" ? "bad" : "warn", [model, title], text, waiters(admission.tenants));
  });
  const forQuota = status.quota_waits.map(({ tenant, num_waiting }) => ({ name: tenant, num_waiting }));
  return [...lines, has_quota_waits && verdict("warn", ...LIMITS.quota.slice(1), waiters(forQuota))];
}

function showBanner(view) {
  const tenants = view.troubled.filter(([, troubles]) => troubles.length).map((each) => tenantLine(view, ...each));
  const numOthers = view.num_troubled - view.troubled.length;
  const faults = faultLines(view).filter(Boolean);
  const lost = view.events.find((event) => event.tone === "bad" && view.now - event.at <= RECENT_SECONDS);
  const lines = [
    ...faults,
    ...tenants,
    numOthers > 0 && verdict("plain", `${plural(numOthers, "more tenant")} had trouble in the last hour.`),
    ...limitLines(view),
    !faults.length && lost && verdict("warn", `At ${clock(view, lost.at)}:`, lost.text),
  ].filter(Boolean);
  const isCalm = lines.every((line) => line.className === "plain");
  const trial = ["plain", "Shadow mode.", "Tenants on trial are neither held nor refused."];
  show("verdict", isCalm && verdict(...(view.trial ? trial : ["good", ...LIMITS.nothing.slice(1)])), lines);
}
