"""Lets requests in no faster than the proxy's one core can take them.

Only a few begin in each turn of the event loop, so streams keep flowing however many arrive, and
the rest wait where the highest class goes first.
"""

import asyncio
import logging
from collections import deque
from time import monotonic

from kvgate.outcome import Outcome, Refusal
from kvgate.turns import Caller, Turns

log = logging.getLogger(__name__)

NUM_AT_ONCE = 32
TURN_SECONDS = 0.02  # once those of one turn have taken this long, the others wait for the next
# A tenant's newcomers are refused once its line has stood for this share of their wait, or so long.
STANDING_SHARE = 0.125
MAX_STANDING_SECONDS = 5.0
_MIN_STANDING_SECONDS = 0.25
_WARNING_SECONDS = 60.0
_CAUSE = "kvgate itself is short of CPU"


class Cpu:
    def __init__(self) -> None:
        self._turns = Turns(NUM_AT_ONCE, _CAUSE)
        self._warning_at = 0.0
        self._turn_ends_at = 0.0
        self._num_entered = 0  # in this turn
        self._late: deque[asyncio.Future[None]] = deque()  # let in, but the turn's time was over

    async def enter(self, caller: Caller) -> None:
        if not self._turns.is_free:
            self._shed(caller, self._turns.standing_seconds(caller))
        await self._turns.take(caller)
        try:
            while self._num_entered and monotonic() > self._turn_ends_at:
                self._late.append(next_turn := asyncio.Future[None]())
                await next_turn
        finally:
            if not self._num_entered:
                self._turn_ends_at = monotonic() + TURN_SECONDS
                asyncio.get_running_loop().call_soon(self._end_turn)
            self._num_entered += 1

    def _end_turn(self) -> None:
        """Wakes about as many as the turn had time for: to wake all each time would cost more."""
        num_entered, self._num_entered = self._num_entered, 0
        num_woken = 0
        while self._late and num_woken <= num_entered:
            if not (next_turn := self._late.popleft()).cancelled():
                next_turn.set_result(None)
                num_woken += 1
        for _ in range(num_entered):
            self._turns.give_back()

    def _shed(self, caller: Caller, waited_seconds: float) -> None:
        allowed = STANDING_SHARE * (caller.deadline - caller.arrived_at)
        if waited_seconds > max(min(allowed, MAX_STANDING_SECONDS), _MIN_STANDING_SECONDS):
            if monotonic() >= self._warning_at:
                self._warning_at = monotonic() + _WARNING_SECONDS
                log.warning(
                    "%s, and refuses requests from the lowest class up. Add a proxy.", _CAUSE
                )
            message = f"{_CAUSE}. Retry shortly."
            raise Refusal(Outcome.WAIT_TOO_LONG, message, retry_after_seconds=waited_seconds)
