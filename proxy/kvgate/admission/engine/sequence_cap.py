"""Learns vLLM's `max_num_seqs`, which it does not tell."""

import math

from kvgate.admission.messages import Reading

# A level number of running requests means a cap only after this many steps: a long prefill also
# keeps it level, but for few steps.
EVIDENCE_STEPS = 64
# Steps are estimated from a counter and a gauge that may not agree, so no reading counts for much.
MAX_STEPS_PER_READING = 16
MEMORY_SECONDS = 30.0  # keeping under a cap hides it, so it is tested again
MAX_KV_USAGE = 0.8
MAX_SPARE = 64


class SequenceCap:
    def __init__(self) -> None:
        self.max_num_seqs: int | None = None
        self.has_held = False  # a request, since the last reading
        self._num_spare = 0
        self._num_running = 0
        self._level_steps = 0.0
        self._seen_at = -math.inf

    @property
    def num_extra(self) -> int:
        """How many to send beyond the cap: some are on their way, and a wrong cap must show."""
        return 1 + (self.max_num_seqs or 0) // 16 + self._num_spare

    def observe(
        self, reading: Reading, now: float, steps: float, num_queued: int, next_share: float
    ) -> None:
        """`num_queued` wait for their turn, and the first would take `next_share` of the cache."""
        running, usage = reading.num_running, reading.kv_usage
        if running is None or usage is None:
            return
        if self.has_held and not num_queued:  # a slot may have stood empty
            self._num_spare = min(2 * self._num_spare + 1, MAX_SPARE)
        elif num_queued > self.num_extra // 2:
            self._num_spare //= 2
        self.has_held = False
        before, self._num_running = self._num_running, running
        if running > (self.max_num_seqs or 0) or now - self._seen_at > MEMORY_SECONDS:
            self.max_num_seqs = None
        # Sequences that have just finished are missing from the gauge for one step.
        level = abs(running - before) <= 1 + running // 32
        if not (running and level and num_queued and usage + next_share < MAX_KV_USAGE):
            self._level_steps = 0.0
            return
        self._level_steps += min(steps, MAX_STEPS_PER_READING)
        if self._level_steps >= EVIDENCE_STEPS:
            self._seen_at = now
            self.max_num_seqs = max(running, before, self.max_num_seqs or 0)
