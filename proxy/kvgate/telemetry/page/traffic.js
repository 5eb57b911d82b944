// The figures and charts of all traffic together.

const GROUP_COLOURS = { served: "blue", "given up": "amber", refused: "red", failed: "purple" };
const LIMIT_COLOURS = {
  kv_cache: "orange",
  prefill: "purple",
  pace: "teal",
  sequences: "blue",
  conversations: "green",
  tenant: "pink",
  no_replica: "red",
  inside_vllm: "amber",
  quota: "grey",
};

function showFigures(view) {
  const { levels, status, counts } = view;
  const ended = (...groups) => inGroups(counts, ...groups);
  const { waiting } = status;
  const waits = joined(
    waiting.count && `median ${duration(waiting.median_seconds)}, oldest ${duration(waiting.oldest_seconds)}`,
    levels.for_quota && `${count(levels.for_quota)} for quota`,
    levels.in_vllm && Object.values(view.limits).includes("inside_vllm") && `${count(levels.in_vllm)} inside vLLM`,
  );
  const figure = (name, value, note) => el("div", {}, el("dt", {}, name), el("dd", {}, value, el("small", {}, note)));
  const span = `last ${spanName(view.span_seconds)}`;
  show(
    "figures",
    figure("Running", count(levels.running), joined("now", levels.paused && `${count(levels.paused)} more paused`)),
    figure("Waiting", count(waiting.count), joined("now", waits)),
    figure("Demand", percent(levels.demand), "of the capacity, last 30 s"),
    figure("Served", count(ended("served")), span),
    figure("Refused", count(ended("refused", "failed")), `or failed, ${span}`),
    figure("Given up", count(ended("given up")), span),
  );
}

const resumeWords = ({ pauses = 0, moves = 0, recomputed_tokens = 0 }) =>
  pauses + moves > 0 && `${plural(pauses, "pause")}, ${plural(moves, "move")}, ${short(recomputed_tokens)} tokens computed again`;

function showTraffic(view) {
  const present = (series) => series.filter(([, , valueOf]) => peak(view, valueOf) > 0);
  const card = (title, options, note) =>
    el(
      "article",
      { class: "card" },
      el("div", { class: "heading" }, el("h2", {}, title), legend([...(options.bars ?? []), ...(options.lines ?? [])])),
      chart(view, title, options),
      note,
    );
  const quantiles = (key) => [
    ["median", "blue", (point) => point[key][0]],
    ["p95", "orange", (point) => point[key][1]],
  ];
  const ended = Object.entries(GROUP_COLOURS).map(([group, colour]) => [
    group,
    colour,
    (point) => inGroups(point.ended, group) / view.step_seconds,
  ]);
  const queues = [
    ["for room", "blue", (point) => point.for_room],
    ["for quota", "grey", (point) => point.for_quota],
    ["for the proxy", "pink", (point) => point.for_intake],
    ["paused", "teal", (point) => point.paused],
    ["inside vLLM", "amber", (point) => point.in_vllm],
  ];
  const strip = present(
    Object.entries(LIMIT_COLOURS).map(([limit, colour]) => [LIMITS[limit][0], colour, (point) => point.limits[limit]]),
  );
  const demand = [
    ["capacity", "grey", (point) => (point.demand == null ? null : 1)],
    ["offered", "blue", (point) => point.demand],
  ];
  const limits = strip.length > 0 && el("div", { class: "note" }, el("small", {}, "Limited by"), legend(strip));
  const note = (text) => text && el("div", { class: "note" }, el("small", {}, text));
  const resumed = resumeWords(view.counts);
  show(
    "traffic",
    card("Requests a second", { bars: present(ended), least: 1, format: short }, note(resumed && `Last ${spanName(view.span_seconds)}: ${resumed}`)),
    card("Waiting", { bars: present(queues), strip, least: 10, format: short }, limits),
    card("Demand", { lines: demand, least: 2, format: percent }),
    card("First token", { lines: quantiles("first_token"), least: 0.2, format: duration }, note("Streams that still wait count with their wait so far.")),
    card("Gap between tokens", { lines: quantiles("token_gap"), least: 0.02, format: duration }),
  );
}

function showEvents(view) {
  const item = ({ at, tone, text, details }) =>
    el("li", { class: tone }, el("time", {}, clock(view, at, "medium")), el("p", {}, text, details.map((line) => el("small", {}, line))));
  show("events", view.events.map(item));
}
