"""The one budget of an engine's time, which prompts and slices spend.

Each books the time that it will take, and the next may go when the booked time has nearly passed.
So vLLM always has work, and never a queue: a request in our queue can still be overtaken, grouped
or refused, and one in vLLM's cannot. While protected streams run, prefill has only a share of the
time, and so a prompt books more than it takes.

The books are kept by the clock, and do not wait for first tokens, so the distance to vLLM costs no
throughput. They are put right when vLLM is seen to have less to do, or more.

Each class has its own books, in which lower classes book nothing: a batch yields to chats, and
never the other way round. Long prompts have theirs too, since vLLM may run short ones beside them.
"""

import math
from collections.abc import Iterable

from kvgate.admission.engine.pace import Pace
from kvgate.admission.engine.step_cost import StepCost
from kvgate.admission.messages import Priority

# How far ahead the books may run. With room in the cache, a burst goes straight through.
ROOMY_SECONDS = 0.1
ROOMY_STEPS = 2.0
# With the cache filling up, prompts go one to a step, where part of each is computed for free.
HALF_FULL_STEPS = 0.5
MAX_REST_SECONDS = 2.0  # after a prompt; the streams that it slowed have mostly ended by then

_NUM_CLASSES = len(Priority)


class Budget:
    def __init__(self, cost: StepCost, pace: Pace) -> None:
        self._cost, self._pace = cost, pace
        self._until = [-math.inf] * _NUM_CLASSES
        self._long_until = [-math.inf] * _NUM_CLASSES

    def lead_seconds(self, *, half_full: bool) -> float:
        """How much booked time may be left when the next prompt goes."""
        step = self._pace.step_seconds
        return HALF_FULL_STEPS * step if half_full else max(ROOMY_SECONDS, ROOMY_STEPS * step)

    def booked_until(self, rank: int, *, long_too: bool = False) -> float:
        return max(self._until[rank], self._long_until[rank]) if long_too else self._until[rank]

    def book(self, rank: int, seconds: float, now: float) -> None:
        """A prefill that takes this long has been sent."""
        pace, books = self._pace, self._books_for(seconds)
        spent = self._cost.added_seconds(seconds, pace.num_sequences) if pace.is_on else seconds
        for lower in range(rank, _NUM_CLASSES):
            until = max(books[lower], now) + spent / pace.share(lower)
            books[lower] = max(books[lower], min(until, now + seconds + MAX_REST_SECONDS))

    def lower_to(self, pending_seconds: float, now: float) -> None:
        """vLLM has at most this much left to do. What is owed to protected streams stays owed."""
        latest = now + pending_seconds
        for books in self._until, self._long_until:
            if max(books) > latest and not self._pace.is_on:
                books[:] = [min(until, latest) for until in books]

    def raise_to(self, unbegun: Iterable[tuple[int, float]], now: float) -> None:
        """vLLM had not begun prompts of these classes and times when its last step ended."""
        owed, long_owed = [0.0] * _NUM_CLASSES, [0.0] * _NUM_CLASSES
        for rank, seconds in unbegun:
            for lower in range(rank, _NUM_CLASSES):
                (long_owed if seconds >= self._cost.long_seconds else owed)[lower] += seconds
        for books, sums in (self._until, owed), (self._long_until, long_owed):
            since = now - self._pace.step_seconds
            books[:] = (max(old, since + more) for old, more in zip(books, sums, strict=True))

    def _books_for(self, seconds: float) -> list[float]:
        return self._long_until if seconds >= self._cost.long_seconds else self._until
