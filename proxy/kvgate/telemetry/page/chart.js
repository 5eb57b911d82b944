// Charts of the history's points. A series is a name, a colour's class, and a function of a point.
// It is drawn only where it is known: a line across a gap would be a guess.

const xOf = (view, at) => Math.min(100, Math.max(0, 100 - (100 * (view.now - at)) / view.span_seconds)).toFixed(2);
const shownPoints = (view) => view.points.filter((point) => point.at >= view.since);
const peak = (view, valueOf) => Math.max(-1, ...shownPoints(view).map((point) => valueOf(point) ?? -1));

function roundUp(number) {
  const unit = 10 ** Math.floor(Math.log10(number));
  return unit * [1, 2, 4, 6, 8, 10].find((factor) => factor * unit >= number);
}

function linePath(view, valueOf, y) {
  let before = -Infinity;
  const known = shownPoints(view).filter((point) => valueOf(point) != null);
  const moves = known.map((point) => {
    const place = `${xOf(view, point.at + view.step_seconds / 2)},${y(valueOf(point))}`;
    const isJoined = point.at - before < 1.5 * view.step_seconds;
    before = point.at;
    return isJoined ? `L${place}` : `M${place}h0`; // with round ends, a lone point is a dot
  });
  return moves.join("");
}

function barsPath(view, lowOf, highOf, y) {
  const bar = (point) =>
    `M${xOf(view, point.at)},${y(lowOf(point))}V${y(highOf(point))}H${xOf(view, point.at + view.step_seconds)}V${y(lowOf(point))}Z`;
  return shownPoints(view).filter((point) => highOf(point) > lowOf(point)).map(bar).join("");
}

const stackOf = (series) => (point) => sum(series.map(([, , valueOf]) => valueOf(point) ?? 0));

function stackedBars(view, series, y) {
  return series.map(([, colour], index) => {
    const [lowOf, highOf] = [index, index + 1].map((end) => stackOf(series.slice(0, end)));
    return el("path", { class: `bar ${colour}`, d: barsPath(view, lowOf, highOf, y) });
  });
}

const drawing = (label, name, ...paths) =>
  el("svg", { class: name, viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label }, paths);

const legend = (series) =>
  el("p", { class: "legend" }, series.map(([name, colour]) => el("span", { class: `key ${colour}` }, name)));

// `bars` are stacked, and `lines` drawn over them. `strip` is a thin stack of shares beneath.
function chart(view, label, { bars = [], lines = [], strip = [], least, format }) {
  const highest = Math.max(peak(view, stackOf(bars)), ...lines.map(([, , valueOf]) => peak(view, valueOf)));
  const top = highest > least ? roundUp(highest) : least;
  const y = (value) => (100 - (100 * value) / top).toFixed(2);
  const axis = (name, labels) => el("div", { class: name }, labels.map((text) => el("span", {}, text)));
  return el(
    "div",
    { class: "chart" },
    axis("y", [format(top), format(top / 2), "0"]),
    drawing(
      label,
      "plot",
      el("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" }),
      stackedBars(view, bars, y),
      lines.map(([, colour, valueOf]) => el("path", { class: `line ${colour}`, d: linePath(view, valueOf, y) })),
    ),
    strip.length > 0 && drawing("What limited admission", "strip", stackedBars(view, strip, (share) => 100 - 100 * Math.min(1, share))),
    axis("x", [clock(view, view.now - view.span_seconds), "now"]),
  );
}
