"""How much prefill may be inside vLLM before the next request waits here.

A request in our queue can still be overtaken, grouped or refused; one in vLLM's cannot. So the
window is as small as keeps the engine busy. It is a time, so it fits any engine's speed.
"""

from kvgate.admission.engine.speed import StepClock
from kvgate.admission.messages import Limit, Reading

# With room in the cache, bursts go straight through.
ROOMY_SECONDS = 0.1
ROOMY_STEPS = 2.0
# A window of several steps lengthens the next step, and so itself, until the batch is full. Where
# that takes seconds, every first token waits them out. So a long step gets one step's window.
LONG_WINDOW_SECONDS = 0.5
# With the cache filling up, prompts go one to a step: a decode step is bound by memory, and has
# arithmetic to spare for some prefill.
HALF_FULL_STEPS = 0.5
# While the window alone holds the queue, steps should be this much longer than decoding takes.
BUSY_STEP_RATIO = 2.0
# vLLM tokenizes a prompt on its CPU first, cached or not, so a long one has to leave sooner.
TOKENIZE_SECONDS_PER_TOKEN = 3e-6


class PrefillWindow:
    def __init__(self, steps: StepClock) -> None:
        self._steps = steps
        self._latency_seconds = 0.0
        self._slack_seconds = 0.0
        self._last_limit = Limit.NOTHING
        self._only_limit = False  # nothing else has held a request since the last scrape

    def seconds(self, num_prompt_tokens: int, *, half_full: bool) -> float:
        """For a request with this prompt."""
        step = self._steps.seconds_per_token
        roomy = max(ROOMY_SECONDS, step, min(ROOMY_STEPS * step, LONG_WINDOW_SECONDS))
        base = HALF_FULL_STEPS * step if half_full else roomy
        on_its_way = self._latency_seconds + TOKENIZE_SECONDS_PER_TOKEN * num_prompt_tokens
        return base + on_its_way + self._slack_seconds

    def decided(self, limit: Limit) -> None:
        self._last_limit = limit
        self._only_limit &= limit in (Limit.NOTHING, Limit.PREFILL)

    def observe(
        self, has_queue: bool, reading: Reading, steps: float | None, seconds: float
    ) -> None:
        """A request takes the same way as a scrape. Other delays show as an underused engine."""
        self._latency_seconds += 0.2 * (reading.round_trip_seconds - self._latency_seconds)
        decode_seconds = self._steps.decode_seconds
        if steps is None:
            underused = reading.num_running == 0
        else:
            underused = seconds < BUSY_STEP_RATIO * decode_seconds * steps
        holding = self._only_limit and self._last_limit is Limit.PREFILL
        if holding and underused and not has_queue:
            self._slack_seconds = 1.25 * self._slack_seconds + decode_seconds / 2
        else:
            self._slack_seconds *= 0.9
        self._last_limit, self._only_limit = Limit.NOTHING, True
