"""One engine of a replica: the calls that it is answering, and whether it gets anywhere."""

from typing import Protocol

from kvgate.admission.messages import Reading


class Call(Protocol):
    """A request in flight."""

    streams: bool

    def abandon(self) -> None:
        """Its engine hangs: stop waiting for it."""

    def leave(self) -> None:
        """Its replica is being drained: go elsewhere, if that loses nothing."""


class Engine:
    def __init__(self, rank: int, pool: str) -> None:
        self.rank = rank
        self.pool = pool
        self.calls: set[Call] = set()
        self.lone_call: Call | None = None  # it has had the engine to itself so far
        self.reading: Reading | None = None
        self.progress_at = 0.0  # the relay sets this as output arrives
        # Stays set when a client gives up, or impatient clients would hide a hang for ever.
        self._owes_answer = False

    def begin(self, call: Call, now: float) -> None:
        self.calls.add(call)
        self.lone_call = call if len(self.calls) == 1 else None
        self.expect_answer(now)

    def expect_answer(self, now: float) -> None:
        """If it now shows no progress for long, it is tested for a hang."""
        if not self._owes_answer:
            self._owes_answer = True
            self.progress_at = now

    def end(self, call: Call, *, answered: bool) -> None:
        self.calls.discard(call)
        self.lone_call = None
        if answered and not self.calls:
            self._owes_answer = False

    def observe(self, reading: Reading, now: float) -> None:
        """Counters show a plain answer's progress, and the cache's growth a long prefill's."""
        if self.reading is not None and _work_done(reading) != _work_done(self.reading):
            self.progress_at = now
        self.reading = reading

    def reset_quiet(self, now: float) -> None:
        self.progress_at = now
        self._owes_answer = bool(self.calls)

    def quiet_seconds(self, now: float) -> float:
        """How long it has had work and shown no progress."""
        return now - self.progress_at if self._owes_answer else 0.0

    def abandon_calls(self) -> None:
        for call in list(self.calls):
            # With no metrics, long plain answers that fill the engine look just like a hang.
            if call.streams or self.reading is not None:
                call.abandon()


def _work_done(reading: Reading) -> tuple[float | None, ...]:
    return reading.generation_tokens_total, reading.prompt_tokens_total, reading.kv_usage
