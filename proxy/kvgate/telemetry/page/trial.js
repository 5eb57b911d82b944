// A shadow trial: what vLLM did by itself, what kvgate's checks said, and what follows.

const MIN_REQUESTS = 50;
const NOTABLE_HARM = 0.01;
const NOTABLE_HELD = 0.02;
const NOTABLE_LOSS = 0.1; // of the prompts' tokens
const MIN_HARMED = 3; // people stop the odd answer even on an idle server
const HELD_NOTE =
  "Each request was checked as it arrived, beside all that the trial had let in. Enforcing would have let in less, so it might have held fewer. How long they would have waited is unknown.";

const causeWords = (cause) => LIMITS[cause === "cap" ? "tenant" : cause][0];

function conclusion(trial, lostShare) {
  const { num_requests, num_harmed, in_vllm } = trial;
  if (num_requests < MIN_REQUESTS) return ["plain", "Too early to say.", `It takes ${MIN_REQUESTS} requests.`];
  // kvgate cannot time the first token of a plain request, but vLLM does.
  const unseen = Math.min(num_requests - trial.num_streams, in_vllm.late_first_tokens ?? 0);
  const harmed = Math.max(num_harmed, unseen);
  const harm = harmed < MIN_HARMED ? 0 : Math.min(1, harmed / num_requests);
  const reasons = [
    harm >= NOTABLE_HARM && `${percent(harm)} of requests were late, stalled, failed or given up`,
    lostShare >= NOTABLE_LOSS && `${percent(lostShare)} of prompt tokens were computed again`,
  ].filter(Boolean);
  if (reasons.length) return ["warn", "Enforcing is worth trying.", `Without it, ${reasons.join(", and ")}.`];
  const held = sum(Object.values(trial.would_wait_for)) / num_requests;
  if (held < NOTABLE_HELD) return ["good", "vLLM has coped by itself.", "At this load, enforcing would add little but the tenants' limits."];
  return ["plain", "vLLM has coped by itself.", `Enforcing would have held ${percent(held)} of requests, perhaps only briefly.`];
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
  const rules = Object.entries(trial.would_refuse);
  const holds = Object.entries(trial.would_wait_for);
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
        ["Late first token", ofAll(harms.late)],
        trial.num_streams < num_requests && ["Over 5 s by vLLM's clock, plain requests too", count(in_vllm.late_first_tokens)],
        ["Stalled for over 1 s", ofAll(harms.stalled)],
        ["Given up before any output", ofAll(harms.gave_up)],
        ["Failed in vLLM", ofAll(trial.num_failed)],
        ["Preemptions", count(in_vllm.preemptions)],
        ["Prefix hits lost", `${short(lost)} tokens (${percent(lostShare)})`],
      ]),
      column("Enforcing would have", [
        ...holds.map(([cause, number]) => [`Held: ${causeWords(cause)}`, ofAll(number)]),
        !holds.length && ["Held", "0"],
        ...rules.map(([kind, number]) => [`Refused: ${KINDS[kind][1]}`, ofAll(number)]),
        !rules.length && ["Refused by its settings", "0"],
      ], holds.length > 0 && HELD_NOTE),
    ),
  );
}
