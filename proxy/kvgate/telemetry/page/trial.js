// A shadow trial: what vLLM did by itself, what kvgate's checks said, and how enforcing compares.

const NOTABLE_HELD = 0.02;
const NOTABLE_LOSS = 0.1;
const UNLIKE_LOAD = 1.5;
const HELD_NOTE =
  "Each request was checked as it arrived, beside all that the trial had let in. Enforcing would have let in less, so it might have held fewer. How long they would have waited is unknown.";

const causeWords = (cause) => LIMITS[cause === "cap" ? "tenant" : cause][0];
const shareOf = (side, number) => number / Math.max(1, side.requests);
const ofAll = (side, number) => `${count(number)} (${percent(shareOf(side, number))})`;
const perMinute = (side, number) => (side.busy_seconds >= 1 ? (60 * number) / side.busy_seconds : null);

function trialConclusion({ conclusion, before, failures, would_wait_for, min_requests }) {
  const [kind] = Object.entries(failures).sort((a, b) => b[1] - a[1])[0] ?? [];
  const failed = kind && `${ofAll(before, before.failed)} failed. The commonest cause: ${KINDS[kind][1]}.`;
  if (conclusion === "too_early") return ["plain", "Too early to say.", `It takes ${min_requests} requests.`];
  if (conclusion === "failing") return ["bad", "Requests have failed.", `${failed} That is no evidence for enforcing, so find its cause first.`];
  if (conclusion === "worth_trying") {
    const reasons = [
      before.harmed > 0 && `${percent(shareOf(before, before.harmed))} of requests were late, stalled or given up`,
      before.lost_share >= NOTABLE_LOSS && `at least ${percent(before.lost_share)} of prompt tokens were computed again`,
    ];
    return ["warn", "Enforcing is worth trying.", `Without it, ${reasons.filter(Boolean).join(", and ")}.`, failed && ` Also, ${failed}`];
  }
  const held = shareOf(before, sum(Object.values(would_wait_for)));
  const agreed = before.slow - before.late;
  return [
    held < NOTABLE_HELD && !(agreed > 0) ? "good" : "plain",
    "vLLM has coped by itself.",
    agreed > 0 && `${count(agreed)} took over 5 s to begin, but within the wait that their tenant allows. `,
    held < NOTABLE_HELD
      ? "At this load, enforcing would add little but the tenants' limits."
      : `Enforcing would have held ${percent(held)} of requests, perhaps only briefly.`,
  ];
}

function comparison({ conclusion, before, after }) {
  if (conclusion === "too_early") return ["plain", "Too early to compare.", "Enforcing has seen too few requests."];
  const [tone, title] = {
    better: ["good", "Better with enforcing."],
    same: ["plain", "Much the same with enforcing."],
    worse: ["warn", "Worse with enforcing."],
  }[conclusion];
  const good = (side) => `${count(side.good)} of ${count(side.requests)}`;
  const [old, now] = [before, after].map((side) => perMinute(side, side.requests));
  const isUnlike = old && now && Math.max(old / now, now / old) > UNLIKE_LOAD;
  return [
    tone,
    title,
    `${good(after)} requests were good, against ${good(before)} in the trial.`,
    isUnlike && ` The loads differ: ${count(now)} requests a busy minute, retries included, against ${count(old)}.`,
    conclusion === "worse" && " The tenants' rows say why requests are refused or late.",
  ];
}

const TRIAL_ROWS = [
  ["Requests", (side) => count(side.requests)],
  ["Good: in time, and without a stall", (side) => ofAll(side, side.good)],
  ["Good, per busy minute", (side) => count(perMinute(side, side.good))],
  ["Over 5 s to the first token", (side) => ofAll(side, side.slow)],
  ["Of those, later than the tenant allows", (side) => ofAll(side, side.late)],
  ["Stalled for over 1 s", (side) => ofAll(side, side.stalled)],
  ["Given up before any output", (side) => ofAll(side, side.gave_up)],
  ["Refused by kvgate", (side) => ofAll(side, side.refused)],
  ["Failed", (side) => ofAll(side, side.failed)],
  ["Preemptions in vLLM", (side) => count(side.preemptions)],
];

function wouldHave({ before, would_refuse, would_wait_for }) {
  const [rules, holds] = [would_refuse, would_wait_for].map(Object.entries);
  const pairs = [
    ...holds.map(([cause, number]) => [`Held: ${causeWords(cause)}`, ofAll(before, number)]),
    !holds.length && ["Held", "0"],
    ...rules.map(([kind, number]) => [`Refused: ${KINDS[kind][1]}`, ofAll(before, number)]),
    !rules.length && ["Refused by its settings", "0"],
  ];
  return el("div", {}, el("h3", {}, "Enforcing would have"), facts(pairs), holds.length > 0 && el("small", {}, HELD_NOTE));
}

function showTrial(view) {
  const { trial } = view;
  const card = document.getElementById("trial");
  card.hidden = !trial;
  if (!trial) return;
  const { before, after } = trial;
  // The comparison stays for a week, and soon matters less than the present.
  const isOld = after && view.wall_time - after.began_at > 3600;
  const next = document.querySelector(isOld ? "#models" : ".charts");
  if (card.nextElementSibling !== next) next.before(card);
  const when = (side) => clock(view, view.now - (view.wall_time - side.began_at));
  const sides = after ? [before, after] : [before];
  const columns = [["Observed"], ["Shadow", after ? `${when(before)} to ${when(after)}` : `since ${when(before)}`], after && ["Enforced", `since ${when(after)}`]];
  const rows = TRIAL_ROWS.map(([name, text]) => row(name, ...sides.map(text)));
  const lost = row("Prefix hits lost, in tokens, at least", `${short(before.lost_tokens)} (${percent(before.lost_share)})`, ...(after ? [UNKNOWN] : []));
  const numRefused = sum(Object.values(trial.would_refuse));
  const caution = numRefused > 0 && ` First check the ${plural(numRefused, "request")} that the settings would refuse.`;
  show(
    "trial",
    el("div", { class: "heading" }, el("h2", {}, after ? "Before and after enforcing" : "Shadow trial")),
    el(
      "div",
      { class: "conclusion" },
      after ? verdict(...comparison(trial)) : verdict(...trialConclusion(trial), caution),
      !after && view.trial_problem && el("small", {}, view.trial_problem),
    ),
    el("div", { class: "columns" }, el("div", { class: "sides" }, table(columns.filter(Boolean), [rows, lost])), !after && wouldHave(trial)),
  );
}
