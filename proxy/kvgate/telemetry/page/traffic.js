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
  const { levels, status } = view;
  const ended = (...groups) => sum(shownPoints(view).map((point) => inGroups(point.ended, ...groups)));
  const wait = Math.max(0, ...status.models.flatMap(({ admission }) => Object.values(admission.predicted_wait_seconds)));
  const waits = joined(
    levels.for_quota && `${count(levels.for_quota)} for quota`,
    wait && `up to ${duration(wait)} predicted`,
    levels.in_vllm && `${count(levels.in_vllm)} more inside vLLM`,
  );
  const figure = (name, value, note) => el("div", {}, el("dt", {}, name), el("dd", {}, value, el("small", {}, note)));
  const span = `last ${spanName(view.span_seconds)}`;
  show(
    "figures",
    figure("Running", count(levels.running), "requests in vLLM"),
    figure("Waiting", count(levels.for_room + levels.for_quota), waits || "no wait predicted"),
    figure("Demand", percent(levels.demand), "of the capacity, last 30 s"),
    figure("Served", count(ended("served")), span),
    figure("Refused", count(ended("refused", "failed")), `or failed, ${span}`),
    figure("Given up", count(ended("given up")), span),
  );
}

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
  show(
    "traffic",
    card("Requests a second", { bars: present(ended), least: 1, format: short }),
    card("Waiting", { bars: present(queues), strip, least: 10, format: short }, limits),
    card("Demand", { lines: demand, least: 2, format: percent }),
    card("First token", { lines: quantiles("first_token"), least: 0.2, format: duration }),
    card("Gap between tokens", { lines: quantiles("token_gap"), least: 0.02, format: duration }),
  );
}

function showEvents(view) {
  const item = ({ at, tone, text, details }) =>
    el("li", { class: tone }, el("time", {}, clock(view, at, "medium")), el("p", {}, text, details.map((line) => el("small", {}, line))));
  show("events", view.events.map(item));
}
