"""What vLLM's metrics add to the ledger: others' load, headroom and the sequence cap."""

import math

from kvgate.admission.messages import Reading

STALE_SECONDS = 5.0
HEADROOM_PER_PREEMPTION = 0.005
MAX_HEADROOM = 0.10
CALM_SECONDS = 20.0
# A level number of running requests means a cap only after this many steps: a long prefill also
# keeps it level, but for few steps.
CAP_EVIDENCE_STEPS = 64
CAP_MEMORY_SECONDS = 30.0  # keeping under a cap hides it, so it is tested again
CAP_MAX_KV_USAGE = 0.8


class Correction:
    def __init__(self) -> None:
        self.reading = Reading()
        self.read_at = -math.inf
        self.headroom = 0.0  # a share of the capacity
        self.max_num_seqs: int | None = None
        self._foreign_tokens = 0
        self._foreign_waiting = 0
        self._level_steps = 0.0
        self._cap_seen_at = -math.inf

    def fresh(self, now: float) -> bool:
        return now - self.read_at <= STALE_SECONDS

    def foreign_tokens(self, now: float) -> int:
        return self._foreign_tokens if self.fresh(now) else 0

    def foreign_waiting(self, now: float) -> int:
        """Sequences in vLLM's queue that are not our newcomers: preempted, or someone else's."""
        return self._foreign_waiting if self.fresh(now) else 0

    def increase(self, counter: str, reading: Reading, now: float) -> float | None:
        """How much a counter has grown since the last scrape; None if that is unknown."""
        before, after = getattr(self.reading, counter), getattr(reading, counter)
        if before is None or after is None or after < before or not self.fresh(now):
            return None
        return float(after - before)

    def observe(
        self, reading: Reading, now: float, foreign_tokens: int, num_pending: int, steps: float
    ) -> None:
        self.headroom *= math.exp((self.read_at - now) / CALM_SECONDS)
        if preemptions := self.increase("preemptions_total", reading, now):
            self.headroom = min(MAX_HEADROOM, self.headroom + HEADROOM_PER_PREEMPTION * preemptions)
        self._foreign_tokens = max(0, foreign_tokens)
        self._foreign_waiting = max(0, (reading.num_waiting or 0) - num_pending)
        self._learn_cap(reading, steps, now)
        self.reading, self.read_at = reading, now

    def _learn_cap(self, reading: Reading, steps: float, now: float) -> None:
        running, usage = reading.num_running, reading.kv_usage
        if running is None or usage is None:
            return
        if running > (self.max_num_seqs or 0) or now - self._cap_seen_at > CAP_MEMORY_SECONDS:
            self.max_num_seqs = None
        # Sequences that have just finished are missing from the gauge for one step.
        level = abs(running - (self.reading.num_running or 0)) <= 1 + running // 32
        if not (running and level and reading.num_waiting and usage < CAP_MAX_KV_USAGE):
            self._level_steps = 0.0
            return
        self._level_steps += steps
        if self._level_steps >= CAP_EVIDENCE_STEPS:
            self._cap_seen_at = now
            self.max_num_seqs = max(running, self.reading.num_running or 0, self.max_num_seqs or 0)
