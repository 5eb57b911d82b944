"""The time by which usage is dated and budgets are renewed. Pure: readings are arguments.

A wall clock can be wrong, and a steady one only measures how long the process has run. So the
calendar runs on the steady clock, is kept with the usage, and follows a wall clock that disagrees
only once the disagreement has lasted. A jump that ends sooner changes nothing at all.

When it does follow, one of two things has happened:

- Time has passed unseen, because the proxy was stopped or its machine was paused. Only a clock that
  is ahead by less than `LONGEST_GAP_SECONDS` can mean that. The days between are over.
- The calendar had the wrong date, as after a start with a wrong clock. That is a correction: the
  running day and month only get new names, and what was spent in them goes along. A clock that
  returns to where the calendar leapt from is such a correction too, and is followed at once.
"""

from dataclasses import dataclass, replace
from datetime import date, timedelta

DAY_SECONDS = 86_400
LONGEST_GAP_SECONDS = 300 * DAY_SECONDS  # so that a wrong year is never taken for a stop

# A clock is doubted for as long as the calendar has been confirmed, within these bounds.
_LEAST_DOUBT_SECONDS = 3600.0
_MOST_DOUBT_SECONDS = 7.0 * DAY_SECONDS
_PAUSE_DOUBT_SHARE = 0.01  # of its length, since until then a paused machine has stale budgets
_UNDOING_SHARE = 0.1  # of a leap: this much of it may have been a real stop
_DRIFT_SECONDS = 5.0  # a reading may also be this late, after its way from the store


@dataclass(frozen=True, slots=True)
class Calendar:
    now: float  # seconds since 1970
    clock: float  # what the wall clock read at that moment
    confirmed_seconds: float = 0.0  # how long the two have agreed, less what was taken on trust
    doubted_seconds: float = 0.0  # how long they have disagreed since
    num_corrections: int = 0
    leap_seconds: float = 0.0  # the largest step taken on trust, until it is long confirmed

    def after(self, seconds: float, clock: float) -> "Calendar":
        """`seconds` have passed on the steady clock, and the wall clock now reads `clock`."""
        now = self.now + seconds
        gap = clock - now
        if abs(gap) <= _DRIFT_SECONDS:
            confirmed = min(self.confirmed_seconds + seconds, _MOST_DOUBT_SECONDS)
            leap = self.leap_seconds if confirmed < _MOST_DOUBT_SECONDS else 0.0
            return Calendar(clock, clock, confirmed, 0.0, self.num_corrections, leap)
        if self._is_undone_by(gap):
            return Calendar(clock, clock, 0.0, 0.0, self.num_corrections + 1, gap)
        # The doubt starts at this reading, however long ago the last one was.
        doubted = self.doubted_seconds + seconds if self.is_in_doubt else 0.0
        later = replace(self, now=now, clock=clock, doubted_seconds=doubted)
        patience = max(self.confirmed_seconds, _LEAST_DOUBT_SECONDS)
        if is_pause := 0 < gap < LONGEST_GAP_SECONDS:
            patience = min(patience, gap * _PAUSE_DOUBT_SHARE)
        if doubted < patience:
            return later
        corrections = self.num_corrections + (not is_pause)
        return replace(later._leapt(gap), doubted_seconds=0.0, num_corrections=corrections)

    def resumed(self, clock: float) -> "Calendar":
        """For a proxy that finds this one kept. Only the wall clock knows how long ago that was."""
        stopped = clock - max(self.clock, self.now)
        is_stop = 0 < stopped < LONGEST_GAP_SECONDS and not self._is_undone_by(stopped)
        return replace(self._leapt(stopped) if is_stop else self, clock=clock)

    def joined(self, kept: "Calendar", clock: float) -> "Calendar":
        """Takes another proxy's calendar if that one has seen more: a correction, or our pause."""
        is_confirmed = not kept.is_in_doubt and abs(clock - kept.clock) <= _DRIFT_SECONDS
        if kept.num_corrections > self.num_corrections or (self.is_in_doubt and is_confirmed):
            return kept.resumed(clock)
        return self

    @property
    def is_in_doubt(self) -> bool:
        return abs(self.clock - self.now) > _DRIFT_SECONDS

    def _leapt(self, seconds: float) -> "Calendar":
        return replace(
            self,
            now=self.now + seconds,
            confirmed_seconds=max(0.0, self.confirmed_seconds - abs(seconds)),
            leap_seconds=max(self.leap_seconds, seconds, key=abs),
        )

    def _is_undone_by(self, gap: float) -> bool:
        return abs(gap + self.leap_seconds) < abs(self.leap_seconds) * _UNDOING_SHARE


def day_at(seconds: float) -> str:
    """In UTC."""
    return str(date(1970, 1, 1) + timedelta(seconds // DAY_SECONDS))
