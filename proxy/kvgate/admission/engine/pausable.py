"""The answers on one engine that could be paused, and the room that each would free."""

from collections.abc import Iterator

from kvgate.admission.engine.ledger import Ledger
from kvgate.admission.engine.run import Run
from kvgate.admission.messages import Priority

# Each pause has an answer's whole context computed again, so this bounds the waste. After the
# last, the answer keeps its room to its end.
MAX_PAUSES = 4
# An answer stops at its next whole word. One that has not by then is not counted on any more.
STOP_SECONDS = 2.0


class Pausable:
    def __init__(self) -> None:
        self._by_tenant: dict[str, dict[Run, float]] = {}
        self._room_by_rank = [0.0] * len(Priority)
        self._stopping: dict[Run, None] = {}

    def room_below(self, rank: int) -> float:
        """That of the lower classes."""
        return sum(self._room_by_rank[rank + 1 :])

    def of_others(self, tenant: str | None) -> Iterator[tuple[Run, float]]:
        for name, rooms in self._by_tenant.items():
            if name != tenant:
                yield from (each for each in rooms.items() if each[0].ticket.request.can_pause)

    def is_room_coming(self, now: float) -> bool:
        return any(_is_counted_on(run, now) for run in self._stopping)

    def ask(self, run: Run, now: float) -> None:
        run.asked_to_pause_at, self._stopping[run] = now, None

    def forget(self, run: Run) -> None:
        self._stopping.pop(run, None)
        if rooms := self._by_tenant.get(run.ticket.request.tenant):
            self._room_by_rank[run.ticket.rank] -= rooms.pop(run, 0.0)

    def recount(self, ledger: Ledger, now: float) -> None:
        self._by_tenant, self._room_by_rank = {}, [0.0] * len(Priority)
        for request, run in ledger.runs.items():
            if not _is_counted_on(run, now) or request.num_pauses >= MAX_PAUSES:
                continue
            if not (request.stream and run.ticket.profile.policy.is_protected):
                room = self._by_tenant.setdefault(request.tenant, {})[run] = ledger.freed_room(run)
                self._room_by_rank[run.ticket.rank] += room


def _is_counted_on(run: Run, now: float) -> bool:
    return run.ticket.request.can_pause and now < run.asked_to_pause_at + STOP_SECONDS
