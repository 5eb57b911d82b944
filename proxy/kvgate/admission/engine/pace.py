"""How much of an engine's time prefill may have, if protected streams are to keep their pace.

Decoding takes a part of each gap between two tokens, and prefill may have the rest. That share is
what the `Budget` spends. A request also waits if decoding alone would take the whole gap with it.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kvgate.admission.engine.interval import Interval
from kvgate.admission.engine.run import Run
from kvgate.admission.engine.step_cost import StepCost
from kvgate.admission.messages import Priority
from kvgate.admission.ticket import Ticket

DEFAULT_GAP_SECONDS = 0.05
DEFAULT_GAP_STEPS = 3.0
# Nearer than this to an idle step, the engine would have to run almost empty.
MIN_GAP_STEPS = 1.5
AIM = 0.97  # streams scatter around the mean, so it is kept a little under the target
MIN_PREFILL_SHARE = 0.1  # of the time, so that no queue stands still
# Time that streams have lost or gained against the aim is evened out at this rate, up to a bound.
CATCH_UP_SECONDS = 1.0
MAX_LAG_SECONDS = 0.6


@dataclass(slots=True)
class _Load:
    """The running requests of one class."""

    num_sequences: int = 0
    context_tokens: float = 0.0
    forecast_tokens: float = 0.0  # the same, with each answer at its forecast length or beyond


class Pace:
    def __init__(self, cost: StepCost) -> None:
        self.num_sequences, self.context_tokens = 0, 0.0  # of all classes
        self._cost = cost
        self._streams: dict[Run, tuple[int, float | None]] = {}  # to their class and target
        self._promises: Counter[tuple[int, float | None]] = Counter()
        self._loads = [_Load() for _ in Priority]
        self._lag_seconds = 0.0

    @property
    def num_streams(self) -> int:
        return len(self._streams)

    @property
    def is_on(self) -> bool:
        return bool(self._streams and self._cost.num_samples)

    @property
    def gap_seconds(self) -> float:
        """The target, or the best that the engine can give. Only while a protected stream runs."""
        return max(self._asked_seconds, MIN_GAP_STEPS * self._cost.idle_step_seconds)

    @property
    def is_unreachable(self) -> bool:
        if not self.is_on:
            return False
        return max(self.gap_seconds, self.step_seconds) > self._asked_seconds

    @property
    def step_seconds(self) -> float:
        """With what runs now, and no prefill."""
        return self._cost.decode_seconds(self.num_sequences, self.context_tokens)

    @property
    def batch_share(self) -> float:
        return self._loads[Priority.BATCH.rank].context_tokens / max(1.0, self.context_tokens)

    def protects_above(self, rank: int) -> bool:
        return any(protected < rank for protected, _ in self._promises)

    def has_room(self, ticket: Ticket, rank: int) -> bool:
        """Whether decoding would leave some of the gap, with this request in class `rank`."""
        request = ticket.request
        if not (self.is_on and request.max_tokens > 1 and self._loads[ticket.rank].num_sequences):
            return True
        loads = self._seen_by(rank)
        count = request.num_sequences + sum(load.num_sequences for load in loads)
        tokens = ticket.num_prompt_tokens * request.n + ticket.num_output_tokens
        tokens += round(sum(load.forecast_tokens for load in loads))
        return self._cost.decode_seconds(count, tokens) <= AIM * self.gap_seconds

    def share(self, rank: int) -> float:
        """Of the engine's time, what this class and those above it may spend on prefill."""
        if not self.is_on:
            return 1.0
        loads = self._seen_by(rank)
        share = 1 - self._decode_seconds(loads) / (AIM * self.gap_seconds)
        blame = sum(load.context_tokens for load in loads) / max(1.0, self.context_tokens)
        share -= blame * self._lag_seconds / CATCH_UP_SECONDS
        return min(1.0, max(MIN_PREFILL_SHARE, share))

    def observe(self, interval: Interval, steps: float) -> None:
        """The measured gaps make up for what the cost model has wrong."""
        if not self.is_on:
            self._lag_seconds = 0.0
        else:
            lag = self._lag_seconds + interval.seconds - AIM * self.gap_seconds * steps
            self._lag_seconds = min(max(lag, -MAX_LAG_SECONDS), MAX_LAG_SECONDS)

    def started(self, run: Run) -> None:
        self._count(run, 1)

    def first_output(self, run: Run) -> None:
        request, policy = run.ticket.request, run.ticket.profile.policy
        if policy.is_protected and not request.shadow and run not in self._streams:
            self._streams[run] = run.ticket.rank, policy.max_token_gap_seconds
            self._promises[self._streams[run]] += 1

    def stopped(self, run: Run) -> None:
        self._count(run, -1)
        if promise := self._streams.pop(run, None):
            self._promises[promise] -= 1
            if not self._promises[promise]:
                del self._promises[promise]

    def recount(self, runs: Iterable[Run]) -> None:
        """Call when the answers have grown."""
        self._loads = [_Load() for _ in Priority]
        self.num_sequences, self.context_tokens = 0, 0.0
        for run in runs:
            self._count(run, 1)

    @property
    def _asked_seconds(self) -> float:
        default = max(DEFAULT_GAP_SECONDS, DEFAULT_GAP_STEPS * self._cost.idle_step_seconds)
        return min(seconds or default for _, seconds in self._promises)

    def _seen_by(self, rank: int) -> list[_Load]:
        """Lower classes count against a request only for the sake of a higher one's streams."""
        return self._loads if self.protects_above(rank) else self._loads[: rank + 1]

    def _decode_seconds(self, loads: list[_Load]) -> float:
        count = sum(load.num_sequences for load in loads)
        return self._cost.decode_seconds(count, sum(load.context_tokens for load in loads))

    def _count(self, run: Run, sign: int) -> None:
        """Each sequence reads its whole context in every step, also what it shares with others."""
        ticket, request = run.ticket, run.ticket.request
        load, prompt = self._loads[ticket.rank], ticket.num_prompt_tokens * request.n
        generated = run.generated_tokens * request.num_sequences
        load.num_sequences += sign * request.num_sequences
        self.num_sequences += sign * request.num_sequences
        load.forecast_tokens += sign * (prompt + max(generated, ticket.num_output_tokens))
        if not run.is_sliced:
            load.context_tokens += sign * (prompt + generated)
            self.context_tokens += sign * (prompt + generated)
