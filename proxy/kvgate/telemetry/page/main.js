// Asks for /history once a second, and shows it. The other scripts are joined in front of this one.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const NOTABLE_LAG_SECONDS = 0.25;
const SPANS = [300, 3600];
const LOCKED = Symbol("a key is needed");

const main = document.querySelector("main");
const filter = document.getElementById("filter");
// The span and the opened tenant are kept in the address, so that they outlive a reload.
const choices = new URLSearchParams(location.hash.slice(1));
let latest = null;
let timer = null;
let numAsked = 0;

function showProcess({ uptime_seconds, event_loop_lag_seconds: lag, num_log_lines_dropped: dropped }) {
  const troubles = joined(
    lag >= NOTABLE_LAG_SECONDS && `the event loop lagged by ${duration(lag)}`,
    dropped > 0 && `${count(dropped)} log lines dropped`,
  );
  show("process", `up ${duration(uptime_seconds)}`, troubles && [" · ", el("span", { class: "warn" }, troubles)]);
}

function showView(view) {
  const button = (span) => el("button", { "data-seconds": span, "aria-pressed": span === view.span_seconds }, `Last ${spanName(span)}`);
  show("spans", SPANS.map(button));
  for (const part of [showBanner, showFigures, showTrial, showTraffic, showReplicas, showTenants, showEvents]) part(view);
  showProcess(view.status);
  showModels(view.status);
  main.hidden = false;
}

function showAbsence() {
  const since = latest ? `These figures are from ${clock(latest, latest.now, "medium")}. ` : "";
  showVerdict(verdict("bad", "kvgate does not answer.", `${since}The page keeps trying.`));
  show("process");
}

// Until someone chooses: the hour, unless the proxy had only just started when the page opened.
function wantedSpan() {
  const chosen = Number(choices.get("seconds"));
  if (SPANS.includes(chosen)) return chosen;
  return latest?.span_seconds ?? SPANS.at(-1);
}

async function fetchView(seconds) {
  const opened = choices.get("tenant");
  const focused = document.activeElement?.dataset.tenant ?? "";
  const query = new URLSearchParams({ seconds, find: filter.value, tenant: opened ?? "", focused });
  const reply = await fetchWithKey(`history?${query}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (reply.status === 401) return LOCKED;
  if (!reply.ok) return null;
  const view = { ...(await reply.json()), opened, receivedAt: Date.now() };
  const isYoung = !latest && !choices.has("seconds") && view.status.uptime_seconds < SPANS[0];
  return isYoung && seconds !== SPANS[0] ? fetchView(SPANS[0]) : view;
}

async function poll() {
  clearTimeout(timer);
  const number = ++numAsked;
  const view = await fetchView(wantedSpan()).catch(() => null);
  if (number !== numAsked) return; // a choice was made meanwhile, and asked again
  timer = setTimeout(poll, POLL_MS);
  if (view === LOCKED) {
    main.hidden = true;
    latest = null;
    return askForKey();
  }
  main.classList.toggle("stale", !view);
  if (!view) return showAbsence();
  signIn.hidden = true;
  showView((latest = view));
}

document.addEventListener("click", async ({ target }) => {
  const { seconds, tenant, goto } = target.closest("button")?.dataset ?? {};
  if (seconds) choices.set("seconds", seconds);
  else if (!tenant && !goto) return;
  else if (tenant === choices.get("tenant")) choices.delete("tenant");
  else choices.set("tenant", tenant ?? goto);
  if (goto) filter.value = "";
  history.replaceState(null, "", `#${choices}`);
  await poll();
  if (goto) document.querySelector("[data-tenant][aria-expanded=true]")?.focus();
});
filter.addEventListener("input", poll);
signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  keepKey(signIn.elements.key.value);
  signIn.reset();
  poll();
});
poll();
