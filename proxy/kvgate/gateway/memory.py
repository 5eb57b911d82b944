"""One budget for the memory that requests hold, of which no tenant can take all.

A tenant may hold as much as it leaves free. So one alone gets half, two get a third each, and a
newcomer always finds room. A body that does not fit stays unread, in its client's hands.
"""

import asyncio
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from kvgate.outcome import Outcome, Refusal
from kvgate.turns import Caller

SMALL_BYTES = 1 << 20
# Larger amounts leave this share free, so that a few slow uploads cannot hold up every chat.
KEPT_FOR_SMALL = 1 / 16
# Each request holds a connection too. A tenant may have this many for each one that it leaves.
REQUESTS_PER_FREE = 4
_SLACK_BYTES = 8 << 10  # a short prompt grows by its template
_FULL = "Your requests hold all the memory that kvgate has for them. Send fewer at once."


@dataclass(eq=False, slots=True)
class _Account:
    num_requests: int = 0
    num_bytes: int = 0
    unread_bytes: int = 0  # what its waiting requests' connections have buffered
    line: OrderedDict[asyncio.Future[None], tuple["Holding", int]] = field(
        default_factory=OrderedDict
    )


class Memory:
    def __init__(self, max_bytes: int, max_requests: int) -> None:
        self.max_bytes, self.max_requests = max_bytes, max_requests
        self.num_bytes = self.num_requests = 0
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._waiting: dict[_Account, None] = {}

    def open(self, caller: Caller, head_bytes: int) -> "Holding":
        account = self._accounts[caller.tenant]
        if account.num_requests >= max(1, REQUESTS_PER_FREE * self._num_free_requests):
            message = "You have more requests open than kvgate has connections for. Send fewer."
            raise Refusal(Outcome.QUEUE_FULL, message)
        if head_bytes and not self.fits(account.num_bytes, head_bytes):
            raise Refusal(Outcome.QUEUE_FULL, _FULL)
        account.num_requests += 1
        self.num_requests += 1
        (holding := Holding(self, account, caller)).resize(head_bytes)
        return holding

    @property
    def _num_free_requests(self) -> int:
        return self.max_requests - self.num_requests

    def fits(self, held_bytes: int, more_bytes: int) -> bool:
        free = self.max_bytes - self.num_bytes - more_bytes
        free -= int(KEPT_FOR_SMALL * self.max_bytes) if more_bytes > SMALL_BYTES else 0
        return free >= (held_bytes + more_bytes if held_bytes > SMALL_BYTES else 0)

    async def wait(self, holding: "Holding", more_bytes: int, unread_bytes: int) -> None:
        account = holding.account
        if not self.fits(account.unread_bytes, unread_bytes):
            raise Refusal(Outcome.QUEUE_FULL, _FULL)
        turn = asyncio.get_running_loop().create_future()
        account.line[turn], self._waiting[account] = (holding, more_bytes), None
        account.unread_bytes += unread_bytes
        self.num_bytes += unread_bytes
        try:
            await holding.caller.wait(turn, "kvgate is short of memory for request bodies")
        finally:
            account.line.pop(turn, None)
            account.unread_bytes -= unread_bytes
            self.num_bytes -= unread_bytes
            self.wake()

    def wake(self) -> None:
        for account in list(self._waiting):
            while account.line:
                turn, (holding, more_bytes) = next(iter(account.line.items()))
                if not (turn.done() or self.fits(account.num_bytes, more_bytes)):
                    break
                del account.line[turn]
                if not turn.done():
                    holding.resize(holding.num_bytes + more_bytes)
                    turn.set_result(None)
            else:
                del self._waiting[account]

    def close(self, holding: "Holding") -> None:
        holding.resize(0)
        self.num_requests -= 1
        holding.account.num_requests -= 1
        if not holding.account.num_requests:
            del self._accounts[holding.caller.tenant]


class Holding:
    """What one request holds."""

    __slots__ = ("_memory", "account", "caller", "num_bytes")

    def __init__(self, memory: Memory, account: _Account, caller: Caller) -> None:
        self.account, self.caller = account, caller
        self.num_bytes = 0
        self._memory = memory

    async def grow(self, more_bytes: int, unread_bytes: int) -> None:
        """Waits until they fit. `unread_bytes` is what the request holds meanwhile."""
        has_to_queue = more_bytes > SMALL_BYTES and self.account.line
        if not has_to_queue and self._memory.fits(self.account.num_bytes, more_bytes):
            self.resize(self.num_bytes + more_bytes)
        else:
            await self._memory.wait(self, more_bytes, unread_bytes)

    def insist(self, num_bytes: int) -> None:
        """For a request that has turned out larger than it reserved. It cannot wait for more."""
        more_bytes = num_bytes - self.num_bytes
        if more_bytes > _SLACK_BYTES and not self._memory.fits(self.account.num_bytes, more_bytes):
            raise Refusal(Outcome.QUEUE_FULL, _FULL)
        self.resize(num_bytes)

    def resize(self, num_bytes: int) -> None:
        """For memory that is spent already, or given back."""
        change, self.num_bytes = num_bytes - self.num_bytes, num_bytes
        self.account.num_bytes += change
        self._memory.num_bytes += change
        if change < 0:
            self._memory.wake()
