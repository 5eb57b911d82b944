"""How much of one engine's capacity is in use.

A GPU with one request is busy all the time, so busy time alone says little. Each step reads the
weights once, however few sequences share it, and a fuller batch would have done the same work in
fewer steps. The time of the steps that could be saved is spare, and the rest is used.
"""

import math

from kvgate.admission.engine.interval import Interval
from kvgate.admission.engine.state import EngineState

SHARE_MEMORY_SECONDS = 10.0


class Utilisation:
    def __init__(self, engine: EngineState, now: float, held_seconds: float) -> None:
        self.max_num_seqs = math.inf  # kept after the engine's own belief in it has lapsed
        self.our_share = 1.0  # of the sequences; the rest came from other proxies, or past them
        self._engine = engine
        self._counted_at = self._taken_at = now
        self._held_seconds = held_seconds
        self._busy_seconds = 0.0
        self._our_sequences = self._all_sequences = 0.0

    def count_time(self, now: float) -> None:
        """Call before a request starts or stops."""
        if self._engine.ledger.runs:
            self._busy_seconds += now - self._counted_at
        self._counted_at = now

    def take(self, interval: Interval, now: float, held_seconds: float) -> float:
        """The seconds that our requests have used since the last call.

        `held_seconds` is a running total of the time in which our queue waited for the engines.
        """
        self.count_time(now)
        engine, seconds = self._engine, now - self._taken_at
        busy, held = self._busy_seconds, held_seconds - self._held_seconds
        self._taken_at, self._busy_seconds, self._held_seconds = now, 0.0, held_seconds
        self.max_num_seqs = engine.status(now).max_num_seqs or self.max_num_seqs
        reading = interval.reading
        num_running, num_waiting = reading.num_running or 0, reading.num_waiting or 0
        self._learn_share(num_running + num_waiting, seconds)
        if num_running > engine.ledger.num_sequences:
            busy = seconds
        if num_waiting > engine.compute.num_deferred:
            held = seconds
        return self.our_share * max(held, self._needed_seconds(interval, busy))

    def _needed_seconds(self, interval: Interval, busy: float) -> float:
        engine, compute = self._engine, self._engine.compute
        reading, generated = interval.reading, interval.generated_tokens
        firsts, gap_seconds = interval.first_tokens, interval.gap_seconds
        idle_step = compute.cost.idle_step_seconds
        if generated is None or firsts is None or gap_seconds is None:
            steps = busy / engine.seconds_per_token
        else:
            num_decoding = max(1.0, gap_seconds / busy) if busy else 1.0
            steps = max(0.0, generated - firsts) / num_decoding
        weights = min(busy, steps * idle_step)
        num_sequences = reading.num_running or engine.ledger.num_sequences
        fullness = engine.fullness if reading.kv_usage is None else reading.kv_usage
        needed = weights * min(1.0, max(fullness, num_sequences / self.max_num_seqs))
        if compute.pace.is_on:  # fewer steps would be longer ones, which protected streams forbid
            needed = max(needed, (busy - weights) / (compute.pace.gap_seconds / idle_step - 1))
        return min(busy, busy - weights + needed)

    def _learn_share(self, num_sequences: int, seconds: float) -> None:
        kept = math.exp(-seconds / SHARE_MEMORY_SECONDS)
        ours = self._engine.ledger.num_sequences
        self._our_sequences = kept * self._our_sequences + ours * seconds
        self._all_sequences = kept * self._all_sequences + num_sequences * seconds
        has_others = self._all_sequences > self._our_sequences
        self.our_share = self._our_sequences / self._all_sequences if has_others else 1.0
