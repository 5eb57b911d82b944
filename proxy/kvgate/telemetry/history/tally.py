"""A count for each minute of the last hour."""

from array import array

HOUR_SECONDS = 3600
_NUM_MINUTES = HOUR_SECONDS // 60 + 1  # the last is still under way
_ZEROS = array("I", [0]) * _NUM_MINUTES


class Tally:
    __slots__ = ("_counts", "_minute")

    def __init__(self) -> None:
        self._counts = _ZEROS[:]  # the newest last
        self._minute = 0

    def add(self, now: float) -> None:
        if (minute := int(now // 60)) != self._minute:
            passed, self._minute = min(minute - self._minute, _NUM_MINUTES), minute
            self._counts = self._counts[passed:] + _ZEROS[:passed]
        self._counts[-1] += 1

    def between(self, begin: float, end: float) -> int:
        """Over all the minutes that these times touch."""
        first, last = (int(at // 60) - self._minute + _NUM_MINUTES - 1 for at in (begin, end))
        return sum(self._counts[max(0, first) : max(0, last + 1)])
