// Each replica's KV cache over time. A data-parallel replica has one chart for each engine.

const GAP_SECONDS = 10;
const STATE_TONES = { up: "good", warming: "warn", asleep: "warn" };

// Splits a series where it is unknown or the page was not looking: a line there would be a guess.
function unbrokenRuns(series) {
  const runs = [[]];
  for (const point of series) {
    if (point.value == null || runs.at(-1).at(-1)?.ageSeconds - point.ageSeconds > GAP_SECONDS) runs.push([]);
    if (point.value != null) runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

function chart(pool, timeline) {
  const reserved = timeline.series(pool.name, "reserved_tokens");
  const observed = timeline.series(pool.name, "observed_tokens");
  const top = Math.max(pool.capacity_tokens ?? 1000, ...[...reserved, ...observed].map((p) => p.value));
  const x = (point) => (100 - (100 * point.ageSeconds) / CHART_SECONDS).toFixed(2);
  const y = (point) => (100 - (100 * point.value) / top).toFixed(2);
  const line = (run) => `M${run.map((point) => `${x(point)},${y(point)}`).join("L")}`;
  const area = (run) => `${line(run)}V100H${x(run[0])}Z`;
  const path = (name, series, draw) => el("path", { class: name, d: unbrokenRuns(series).map(draw).join("") });
  const axis = (name, ...labels) => el("div", { class: name }, labels.map((text) => el("span", {}, text)));
  const label = "Reserved and observed KV tokens over time";
  return el(
    "div",
    { class: "chart" },
    axis("y", short(top), short(top / 2), "0"),
    el(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
      el("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" }),
      path("area", reserved, area),
      path("reserved", reserved, line),
      path("observed", observed, line),
    ),
    axis("x", `${CHART_SECONDS / 60} min ago`, `${CHART_SECONDS / 120} min ago`, "now"),
  );
}

function engineFacts({ pool, vllm_running, vllm_waiting, vllm_preemptions }) {
  return joined(
    pool.capacity_tokens == null ? "Capacity unknown" : `Holds ${count(pool.capacity_tokens)} tokens`,
    pool.foreign_tokens > 0 && `${short(pool.foreign_tokens)} used by others`,
    vllm_running != null && `in vLLM: ${count(vllm_running)} running, ${count(vllm_waiting)} waiting`,
    vllm_preemptions != null && `${count(vllm_preemptions)} preempted`,
    pool.token_gap_seconds != null && `keeps tokens ${duration(pool.token_gap_seconds)} apart`,
    pool.token_gap_unreachable && "cannot reach a tenant's max_token_gap_ms",
  );
}

function cacheUse(pool) {
  const amount = (tokens) =>
    pool.capacity_tokens && tokens != null ? percent(tokens / pool.capacity_tokens) : short(tokens);
  const key = (name, tokens) => el("span", { class: `key ${name}` }, `${amount(tokens)} ${name}`);
  return el("p", {}, key("reserved", pool.reserved_tokens), " ", key("observed", pool.observed_tokens));
}

function replicaView(upstream, engine, timeline) {
  const tone = STATE_TONES[upstream.state] ?? "bad";
  return el(
    "article",
    {},
    el(
      "div",
      { class: "heading" },
      el("h3", {}, joined(upstream.name, upstream.engines.length > 1 && `engine ${engine.rank}`)),
      upstream.model && el("small", {}, upstream.model),
      el("span", { class: `state ${tone}` }, upstream.state),
      engine && cacheUse(engine.pool),
    ),
    upstream.problem && el("p", {}, el("span", { class: tone }, upstream.problem)),
    engine
      ? [chart(engine.pool, timeline), el("small", {}, engineFacts(engine))]
      : empty("Its cache is shown once it answers."),
  );
}

function showReplicas(status, timeline) {
  const views = status.upstreams.flatMap((upstream) =>
    (upstream.engines.length ? upstream.engines : [null]).map((engine) => replicaView(upstream, engine, timeline)),
  );
  for (const { name, num_running } of status.draining) {
    const heading = el("div", { class: "heading" }, el("h3", {}, name), el("span", { class: "state warn" }, "draining"));
    views.push(el("article", {}, heading, empty(`Removed, with ${count(num_running)} still running.`)));
  }
  show("replicas", views.length ? views : empty("No replica has been found yet."));
}

function showModels(status) {
  const facts = (model) =>
    joined(
      model.name,
      model.window && `window of ${count(model.window)} tokens`,
      model.counting && `prompts counted by ${model.counting.split(": ")[0]}`,
    );
  show("models", status.models.map((model) => el("p", { title: model.counting ?? "" }, facts(model))));
}
