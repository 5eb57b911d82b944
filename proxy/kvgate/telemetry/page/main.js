// Asks for /status once a second, and shows it. The other scripts are joined in front of this one.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const MAX_NAMES = 5;
const NOTABLE_LAG_SECONDS = 0.25;

const main = document.querySelector("main");
const timeline = new Timeline();
let latest = null;

const verdict = (tone, title, text) => el("p", { class: tone }, el("strong", {}, title), " ", text);

// Quotas refuse and delay requests before the queue, so the core does not report them as a limit.
function quotaVerdict(tenants) {
  const names = tenants
    .filter(({ mode, quota }) => mode !== "shadow" && Math.max(quota.requests_used, quota.tokens_used) >= NEARLY_SPENT)
    .map((tenant) => tenant.name);
  if (!names.length) return null;
  const who = names.length > MAX_NAMES ? `${names.length} tenants` : names.join(", ");
  return verdict("warn", "Only quotas limit admission.", `Spent, or nearly: ${who}.`);
}

// One line, or one for each model that is held back.
function verdicts({ ready, problem, models, tenants }) {
  if (!ready) return [verdict("bad", "Not ready:", problem)];
  const limitOf = ({ admission }) => (admission.pools.some((pool) => pool.available) ? admission.limit : "no_replica");
  const limited = models.filter((model) => limitOf(model) !== "nothing");
  if (!limited.length) return [quotaVerdict(tenants) ?? verdict(...LIMITS.nothing)];
  return limited.map((model) => {
    const [tone, title, text] = LIMITS[limitOf(model)];
    return verdict(tone, models.length > 1 ? `${model.name}: ${title}` : title, text);
  });
}

function showProcess({ uptime_seconds, event_loop_lag_seconds: lag, store_up, num_log_lines_dropped: dropped }) {
  const troubles = joined(
    store_up === false && "the shared store is down",
    lag >= NOTABLE_LAG_SECONDS && `the event loop lagged by ${duration(lag)}`,
    dropped > 0 && `${count(dropped)} log lines dropped`,
  );
  show("process", `up ${duration(uptime_seconds)}`, troubles && [" · ", el("span", { class: "warn" }, troubles)]);
}

function showStatus(status) {
  const recent = timeline.recent();
  show("verdict", verdicts(status));
  showProcess(status);
  showFigures(status, recent);
  showReplicas(status, timeline);
  showRefusals(status, recent);
  showTenants(status);
  showModels(status);
  main.hidden = false;
}

function showAbsence() {
  const since = latest ? `These figures are from ${latest.at.toLocaleTimeString()}. ` : "";
  show("verdict", verdict("bad", "kvgate does not answer.", `${since}The page keeps trying.`));
  show("process");
}

async function fetchStatus() {
  // A relative address, so that the page also works under a reverse proxy's path prefix.
  const reply = await fetch("status", { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  return reply.ok ? reply.json() : null;
}

async function poll() {
  const status = await fetchStatus().catch(() => null);
  setTimeout(poll, POLL_MS);
  main.classList.toggle("stale", !status);
  if (!status) return showAbsence();
  latest = { status, at: new Date() };
  timeline.add(status, latest.at / 1000);
  showStatus(status);
}

document.getElementById("filter").addEventListener("input", () => showTenants(latest.status));
poll();
