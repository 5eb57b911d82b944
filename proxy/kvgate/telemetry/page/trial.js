// A shadow trial: what vLLM did by itself, what enforcing would have done, and what follows.

const MIN_REQUESTS = 50;
const NOTABLE_HARM = 0.01;
const NOTABLE_LOSS = 0.1; // of the prompts' tokens
// The estimate is not good enough for a count. These are the bounds of its shares, with their words.
const ROUGH_SHARES = [
  [0.02, "none, or almost none"],
  [0.25, "some"],
  [0.7, "many"],
  [Infinity, "most"],
];
const ROUGH_NOTE = 'The first two are rough estimates: "some" is under a quarter, and "most" is over 70%.';

const roughly = (share) => ROUGH_SHARES.find(([bound]) => share < bound)[1];

function conclusion(trial, lostShare) {
  const { num_requests, num_harmed, in_vllm } = trial;
  if (num_requests < MIN_REQUESTS) return ["plain", "Too early to say.", `It takes ${MIN_REQUESTS} requests.`];
  // kvgate cannot time the first token of a plain request, but vLLM does.
  const unseen = Math.min(num_requests - trial.num_streams, in_vllm.late_first_tokens ?? 0);
  const harm = Math.min(1, Math.max(num_harmed, unseen) / num_requests);
  const reasons = [
    harm >= NOTABLE_HARM && `${percent(harm)} of requests were late, stalled or given up`,
    lostShare >= NOTABLE_LOSS && `${percent(lostShare)} of prompt tokens were computed again`,
  ].filter(Boolean);
  if (reasons.length) return ["warn", "Enforcing is worth trying.", `Without it, ${reasons.join(", and ")}.`];
  const wouldShed = trial.num_shed / num_requests >= ROUGH_SHARES[0][0];
  const advice = wouldShed
    ? "Enforcing might still refuse requests: allow longer waits, or leave it off."
    : "At this load, enforcing would add little but the tenants' limits.";
  return [wouldShed ? "plain" : "good", "vLLM has coped by itself.", advice];
}

function showTrial(view) {
  const { trial } = view;
  document.getElementById("trial").hidden = !trial;
  if (!trial) return;
  const { num_requests, harms, in_vllm } = trial;
  const share = (number) => number / Math.max(1, num_requests);
  const ofAll = (number = 0) => `${count(number)} (${percent(share(number))})`;
  const lost = Math.max(0, in_vllm.repeated_tokens - in_vllm.found_tokens) || 0;
  const lostShare = Math.min(1, lost / Math.max(1, trial.prompt_tokens));
  const rules = Object.entries(trial.refused_by_rule);
  const [tone, title, text] = conclusion(trial, lostShare);
  const caution = rules.length > 0 && ` First check the ${plural(sum(rules.map(([, n]) => n)), "request")} that the settings would refuse.`;
  const column = (heading, pairs, note) => el("div", {}, el("h3", {}, heading), facts(pairs), note && el("small", {}, note));
  show(
    "trial",
    el("div", { class: "heading" }, el("h2", {}, "Shadow trial"), el("p", {}, `${plural(num_requests, "request")} since ${clock(view, trial.began_at)}`)),
    el("div", { class: "conclusion" }, verdict(tone, title, text, caution)),
    el(
      "div",
      { class: "columns" },
      column("Observed, without admission control", [
        ["First token over 5 s", ofAll(harms.late)],
        trial.num_streams < num_requests && ["The same by vLLM's clock, plain requests too", count(in_vllm.late_first_tokens)],
        ["Stalled for over 1 s", ofAll(harms.stalled)],
        ["Given up before any output", ofAll(harms.gave_up)],
        ["Preemptions", count(in_vllm.preemptions)],
        ["Prefix hits lost", `${short(lost)} tokens (${percent(lostShare)})`],
      ]),
      column("Enforcing would have", [
        ["Refused for overload", roughly(share(trial.num_shed))],
        ["Held for over 1 s", roughly(share(trial.num_delayed))],
        ...rules.map(([kind, number]) => [`Refused: ${KINDS[kind][1]}`, ofAll(number)]),
        !rules.length && ["Refused by its settings", "0"],
      ], ROUGH_NOTE),
    ),
  );
}
