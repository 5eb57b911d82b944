"""Shares some of the proxy's own capacity: the highest class first, then each tenant in turn."""

import asyncio
import math
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from time import monotonic
from typing import Self

from kvgate.outcome import Outcome, Refusal

# A caller that will not wait at all means vLLM's queue, not a moment behind another's parsing.
GRACE_SECONDS = 1.0

_Line = OrderedDict[asyncio.Future[None], float]  # to when each began to wait


@dataclass(slots=True)
class Caller:
    """Who waits, and until when. Times are those of `time.monotonic`."""

    tenant: str = ""
    rank: int = 0
    arrived_at: float = 0.0
    deadline: float = math.inf
    waited_seconds: float = 0.0

    @property
    def seconds_left(self) -> float:
        return max(self.deadline, self.arrived_at + GRACE_SECONDS) - monotonic()

    async def wait(self, turn: asyncio.Future[None], cause: str) -> None:
        """`cause` tells the client why, if its deadline comes first."""
        began, seconds = monotonic(), self.seconds_left
        try:
            async with asyncio.timeout(seconds if seconds < math.inf else None):
                await turn
        except TimeoutError:
            message = f"{cause}, and this request waited as long as it may. Retry shortly."
            raise Refusal(Outcome.QUEUE_TIMEOUT, message) from None
        finally:
            self.waited_seconds += monotonic() - began


class Turns:
    """A fair semaphore. Use `with await turns.take(caller):`, or `give_back` a turn by hand."""

    def __init__(self, num_at_once: int, cause: str) -> None:
        self._num_free = num_at_once
        self._cause = cause
        self._classes: defaultdict[int, OrderedDict[str, _Line]] = defaultdict(OrderedDict)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.give_back()

    @property
    def is_free(self) -> bool:
        return self._num_free > 0

    def longest_wait_seconds(self, caller: Caller, now: float) -> float:
        """Of this caller's tenant."""
        line = self._classes[caller.rank].get(caller.tenant)
        return now - next(iter(line.values())) if line else 0.0

    async def take(self, caller: Caller) -> Self:
        if self._num_free:
            self._num_free -= 1
            return self
        lines, turn = self._classes[caller.rank], asyncio.get_running_loop().create_future()
        line = lines.setdefault(caller.tenant, OrderedDict())
        line[turn] = monotonic()
        try:
            await caller.wait(turn, self._cause)
        except BaseException:
            if turn.done() and not turn.cancelled():
                self.give_back()
            elif line.pop(turn, None) is not None and not line:
                del lines[caller.tenant]
            raise
        return self

    def give_back(self) -> None:
        for rank in sorted(self._classes):
            lines = self._classes[rank]
            while lines:
                tenant, line = lines.popitem(last=False)
                turn, _ = line.popitem(last=False)
                if line:
                    lines[tenant] = line
                if not turn.done():
                    turn.set_result(None)
                    return
        self._num_free += 1
