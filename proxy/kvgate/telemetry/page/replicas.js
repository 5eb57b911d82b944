// Each replica's KV cache over time. A data-parallel replica has one chart for each engine.

const STATE_TONES = { up: "good", warming: "warn", asleep: "warn" };

function engineFacts(upstream, { admission, vllm_running, vllm_waiting, vllm_preemptions }) {
  const age = upstream.scrape_age_seconds;
  return joined(
    admission.capacity_tokens == null ? "Capacity unknown" : `Holds ${count(admission.capacity_tokens)} tokens`,
    admission.foreign_tokens > 0 && admission.available && `${short(admission.foreign_tokens)} used by others`,
    vllm_running != null && `in vLLM: ${count(vllm_running)} running, ${count(vllm_waiting)} waiting`,
    vllm_preemptions != null && `${count(vllm_preemptions)} preempted since its start`,
    (age > STALE_SECONDS || !admission.available) && `no reading for ${duration(Math.max(1, age))}`,
    admission.token_gap_seconds != null && `keeps tokens ${duration(admission.token_gap_seconds)} apart`,
    admission.token_gap_unreachable && "cannot reach a tenant's max_token_gap_ms",
  );
}

function cacheView(view, upstream, engine) {
  const { admission } = engine;
  const unit = admission.capacity_tokens ?? 1;
  const format = admission.capacity_tokens ? percent : short;
  const series = (key, colour, tokens) => [
    tokens == null ? key : `${format(tokens / unit)} ${key}`,
    colour,
    (point) => (point[key][admission.name] == null ? null : point[key][admission.name] / unit),
  ];
  const lines = [
    series("reserved", "blue", admission.available ? admission.reserved_tokens : null),
    series("observed", "orange", admission.observed_tokens),
  ];
  return [
    chart(view, "Reserved and observed KV cache", { lines, least: admission.capacity_tokens ? 1 : 1000, format }),
    el("div", { class: "note" }, legend(lines), el("small", {}, engineFacts(upstream, engine))),
  ];
}

function stateOf({ state, is_drained, num_running }) {
  if (!is_drained || state !== "up") return [state, STATE_TONES[state] ?? "bad"];
  return num_running ? [`draining, ${count(num_running)} running`, "warn"] : ["drained and empty", "plain"];
}

const resumeNote = ({ state, resume_problem }) =>
  state === "up" && el("small", {}, resume_problem ? `Cannot continue answers: ${resume_problem}` : "Can continue paused and moved answers.");

function replicaCard(name, model, state, tone, ...content) {
  const heading = [el("h2", {}, "KV cache of ", named(name)), model && el("small", {}, model)];
  const badge = el("span", { class: `state ${tone}` }, state);
  return el("article", { class: "card" }, el("div", { class: "heading" }, heading, badge), content);
}

function showReplicas(view) {
  const cards = view.status.upstreams.flatMap((upstream) =>
    (upstream.engines.length ? upstream.engines : [null]).map((engine) => {
      const name = joined(upstream.name, upstream.engines.length > 1 && `engine ${engine.rank}`);
      const [state, tone] = stateOf(upstream);
      const problem = upstream.problem && el("p", {}, el("span", { class: tone }, upstream.problem));
      const cache = engine ? cacheView(view, upstream, engine) : empty("It is shown once the replica answers.");
      return replicaCard(name, upstream.model, state, tone, problem, cache, resumeNote(upstream));
    }),
  );
  for (const { name, num_running } of view.status.draining) {
    cards.push(replicaCard(name, null, "draining", "warn", empty(`Removed, with ${count(num_running)} still running.`)));
  }
  show("replicas", cards.length ? cards : el("article", { class: "card" }, empty("No replica has been found yet.")));
}

function showModels(status) {
  const about = (model) =>
    joined(
      model.name,
      model.window && `window of ${count(model.window)} tokens`,
      model.counting && `prompts counted by ${model.counting.split(": ")[0]}`,
    );
  show("models", status.models.map((model) => el("p", { title: model.counting ?? "" }, about(model))));
}
