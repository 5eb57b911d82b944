"""Counts over the periods that the page names.

A period is a whole number of slots, of which the last is still under way. Every figure takes its
period from `start_of`, which is why figures of the same period agree.
"""

from array import array

MINUTE_SECONDS = 60
SHORT_SECONDS = 300
HOUR_SECONDS = 3600
SLOT_SECONDS = 10  # of periods up to the short one. The hour's slots are minutes
_NUM_SLOTS = SHORT_SECONDS // SLOT_SECONDS
_NUM_MINUTES = HOUR_SECONDS // MINUTE_SECONDS
_ZEROS = array("I", [0]) * _NUM_MINUTES
_MOST = 2**32 - 1


def start_of(period_seconds: int, now: float) -> float:
    slot = SLOT_SECONDS if period_seconds <= SHORT_SECONDS else MINUTE_SECONDS
    return (now // slot + 1) * slot - period_seconds


class Tally:
    __slots__ = ("_at", "_minutes", "_slots")

    def __init__(self) -> None:
        self._slots, self._minutes = _ZEROS[:_NUM_SLOTS], _ZEROS[:]  # the newest last
        self._at = 0.0  # the start of the newest slot

    def add(self, now: float, count: int = 1) -> None:
        if now >= self._at + SLOT_SECONDS:
            self._slots = _moved(self._slots, self._passed(now, SLOT_SECONDS))
            self._minutes = _moved(self._minutes, self._passed(now, MINUTE_SECONDS))
            self._at = now - now % SLOT_SECONDS
        if self._minutes[-1] + count <= _MOST:
            self._slots[-1] += count
            self._minutes[-1] += count

    def last(self, period_seconds: int, now: float) -> int:
        is_short = period_seconds <= SHORT_SECONDS
        counts, slot = (self._slots, SLOT_SECONDS) if is_short else (self._minutes, MINUTE_SECONDS)
        number = period_seconds // slot - self._passed(now, slot)
        return sum(counts[-number:]) if number > 0 else 0

    def _passed(self, now: float, slot_seconds: int) -> int:
        return max(0, int(now // slot_seconds - self._at // slot_seconds))


def _moved(counts: "array[int]", passed: int) -> "array[int]":
    return counts[passed:] + _ZEROS[: min(passed, len(counts))]
