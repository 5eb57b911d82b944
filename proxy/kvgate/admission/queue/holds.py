"""Notes what each waiting request is held by, and for how long, for the request log.

A decision looks only at the front of the queue, so only those requests are timed one by one. The
limits that hold a whole queue each have a stopwatch, which a request reads as it comes and goes.
"""

from dataclasses import dataclass

from kvgate.admission.messages import Limit, Request


@dataclass(slots=True)
class Stopwatch:
    _seconds: float = 0.0
    _since: float | None = None

    def seconds(self, now: float) -> float:
        return self._seconds if self._since is None else self._seconds + now - self._since

    def set_running(self, is_running: bool, now: float) -> None:
        self._seconds, self._since = self.seconds(now), now if is_running else None


class Holds:
    def __init__(self) -> None:
        self.outage = Stopwatch()  # while the model has no replica
        self._front: dict[Request, tuple[Limit, float]] = {}  # each with since when
        self._readings: dict[Request, tuple[float, float]] = {}

    def entered(self, request: Request, cap: Stopwatch, now: float) -> None:
        """`cap` runs while its tenant is at its own limit."""
        self._readings[request] = cap.seconds(now), self.outage.seconds(now)

    def decided(self, held: dict[Request, Limit], now: float) -> None:
        """A pass has tried these requests in vain."""
        for request, (limit, since) in self._front.items():
            _note(request, limit, now - since)
        self._front = {request: (limit, now) for request, limit in held.items()}

    def left(self, request: Request, cap: Stopwatch, now: float) -> None:
        if held := self._front.pop(request, None):
            _note(request, held[0], now - held[1])
        capped, outage = self._readings.pop(request)
        _note(request, Limit.TENANT, cap.seconds(now) - capped)
        _note(request, Limit.NO_REPLICA, self.outage.seconds(now) - outage)


def _note(request: Request, limit: Limit, seconds: float) -> None:
    if seconds > 0:
        request.held_seconds[limit] = request.held_seconds.get(limit, 0.0) + seconds
