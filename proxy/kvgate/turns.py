"""Waiting for something of the proxy's own, in the fair tree's order.

There is one kind of `Line`. Memory has one, and so has each `Turns`: CPU, counting, a quota and a
budget. A request that finds nobody waiting never enters the tree, so it pays nothing for it.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from time import monotonic
from typing import Generic, Self, TypeVar

from kvgate.admission.fair_tree import FairTree, Place, Share
from kvgate.outcome import Outcome, Refusal

# A caller that will not wait at all means vLLM's queue, not a moment behind another's parsing.
GRACE_SECONDS = 1.0


@dataclass(slots=True)
class Caller:
    """Who waits, and until when. Times are those of `time.monotonic`."""

    place: Place = Place()  # noqa: RUF009
    arrived_at: float = 0.0
    deadline: float = math.inf
    waited_seconds: float = 0.0

    @property
    def seconds_left(self) -> float:
        return max(self.deadline, self.arrived_at + GRACE_SECONDS) - monotonic()


@dataclass(eq=False, slots=True)
class Waiter:
    caller: Caller
    cost: float  # in the unit of its line
    since: float = field(default_factory=monotonic, init=False)
    verdict: asyncio.Future[Refusal | None] = field(default_factory=asyncio.Future, init=False)

    @property
    def is_admitted(self) -> bool:
        verdict = self.verdict
        return verdict.done() and not verdict.cancelled() and verdict.result() is None


W = TypeVar("W", bound=Waiter)


class Stops(Enum):
    """Who may not go ahead of a waiter that does not fit, since they would take what it needs."""

    MEMBER = auto()
    TENANT = auto()
    EVERYBODY = auto()


class Line(Generic[W]):
    def __init__(self, cause: str) -> None:
        """`cause` tells a client why it has waited, if its deadline comes first."""
        self._cause = cause
        self._tree: FairTree[W] = FairTree()
        self.is_empty = True

    def join(self, waiter: W) -> None:
        """`wait` or `leave` must follow."""
        self._tree.move(waiter.caller.place)  # a reload may have changed its tenant's
        self._tree.add(waiter, waiter.caller.place)
        self.is_empty = False

    async def wait(self, waiter: W) -> None:
        """Until it is admitted. One that is cancelled just then `is_admitted` all the same."""
        seconds = waiter.caller.seconds_left
        try:
            async with asyncio.timeout(seconds if seconds < math.inf else None):
                refusal = await waiter.verdict
        except TimeoutError:
            message = f"{self._cause}, and this request waited as long as it may. Retry shortly."
            raise Refusal(Outcome.QUEUE_TIMEOUT, message) from None
        finally:
            waiter.caller.waited_seconds += monotonic() - waiter.since
            self.leave(waiter)
        if refusal is not None:
            raise refusal

    def leave(self, waiter: W, refusal: Refusal | None = None) -> None:
        if waiter in self._tree:
            self._tree.remove(waiter)
            self.is_empty = not self._tree
        if refusal is not None and not waiter.verdict.done():
            waiter.verdict.set_result(refusal)

    def admit_next(self, obstacle: Callable[[W], Stops | None] = lambda _: None) -> W | None:
        """Admits the first that has no `obstacle` and is not stopped by one before it."""
        while (waiter := self._next(obstacle)) is not None:
            if not waiter.verdict.cancelled():
                self._tree.end(self._tree.begin(waiter.caller.place, waiter.cost))
                self.leave(waiter)
                waiter.verdict.set_result(None)
                return waiter
            self.leave(waiter)
        return None

    def next_of_tenant(self, place: Place) -> W | None:
        tenant = self._tree.tenant(place.tenant)
        return tenant.first if tenant else None

    def oldest_of_member(self, place: Place) -> W | None:
        tenant = self._tree.tenant(place.tenant)
        member = tenant.children.get(place.member) if tenant else None
        return member.first if member else None

    def _next(self, obstacle: Callable[[W], Stops | None]) -> W | None:
        for tenant in self._tenants():
            for waiter in tenant.in_order():
                if (stops := obstacle(waiter)) is None:
                    return waiter
                if stops is Stops.EVERYBODY:
                    return None
                if stops is Stops.TENANT:
                    break
        return None

    def _tenants(self) -> Iterator[Share[W]]:
        for share in chain(self._tree.owed(), self._tree.classes):
            yield from share.waiting if share in self._tree.classes else (share,)


class Turns:
    """A fair semaphore. Use `with await turns.take(caller):`, or `give_back` a turn by hand."""

    def __init__(self, num_at_once: int, cause: str = "") -> None:
        self._num_free = num_at_once
        self._line: Line[Waiter] = Line(cause)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.give_back()

    @property
    def is_free(self) -> bool:
        return self._num_free > 0

    def standing_seconds(self, caller: Caller) -> float:
        """How long the next of this caller's tenant has waited."""
        waiter = self._line.next_of_tenant(caller.place)
        return monotonic() - waiter.since if waiter else 0.0

    async def take(self, caller: Caller, cost: float = 1) -> Self:
        """Those who wait share the sum of `cost` fairly, which by default counts their turns."""
        if self._num_free:
            self._num_free -= 1
            return self
        self._line.join(waiter := Waiter(caller, cost))
        try:
            await self._line.wait(waiter)
        except BaseException:
            if waiter.is_admitted:
                self.give_back()
            raise
        return self

    def give_back(self) -> None:
        if self._line.is_empty or not self._line.admit_next():
            self._num_free += 1
