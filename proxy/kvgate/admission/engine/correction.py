"""What vLLM's metrics add to the ledger: others' load, and the ledger's own error."""

import math
from dataclasses import dataclass

from kvgate.admission.engine.interval import STALE_SECONDS, Interval


@dataclass(slots=True)
class Extremes:
    """The gauges lag by a step, so they are compared with all that we had since the last scrape."""

    most_room: float = 0.0
    least_room: float = math.inf  # without the requests that vLLM may not have begun
    most_sequences: int = 0
    most_pending_sequences: int = 0
    most_pending_tokens: int = 0


class Correction:
    def __init__(self) -> None:
        self._read_at = -math.inf
        self._foreign_room = 0.0
        self._foreign_waiting = 0
        self._error_room = 0.0
        self._ledger_room = 0.0  # when the error was measured

    def fresh(self, now: float) -> bool:
        return now - self._read_at <= STALE_SECONDS

    def foreign_room(self, now: float) -> float:
        return self._foreign_room if self.fresh(now) else 0.0

    def error_room(self, ledger_room: float, now: float) -> float:
        """What our requests hold beyond the ledger, or short of it. It leaves when they do."""
        if not (self._error_room and self.fresh(now)):
            return 0.0
        return self._error_room * min(1.0, ledger_room / self._ledger_room)

    def foreign_waiting(self, now: float) -> int:
        """Sequences in vLLM's queue that are not our newcomers: preempted, or someone else's."""
        return self._foreign_waiting if self.fresh(now) else 0

    def observe(self, interval: Interval, now: float, capacity: int, ours: Extremes) -> None:
        reading, self._read_at = interval.reading, now
        self._foreign_waiting = max(0, (reading.num_waiting or 0) - ours.most_pending_sequences)
        self._foreign_room = self._error_room = 0.0
        if reading.kv_usage is None:
            return
        observed, running = reading.kv_usage * capacity, reading.num_running
        alone = running is not None and running <= ours.most_sequences and ours.most_room > 0
        if observed > ours.most_room and not alone:
            self._foreign_room = observed - ours.most_room
        elif observed > ours.most_room:
            self._error_room, self._ledger_room = observed - ours.most_room, ours.most_room
        # A preempted request holds nothing for now, but will want its room back.
        elif observed < ours.least_room and running and not self._foreign_waiting:
            self._error_room, self._ledger_room = observed - ours.least_room, ours.least_room
