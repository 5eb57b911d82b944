"""Drives the synchronous admission core from the event loop."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from kvgate.admission import Admission, Decision, Request

_MIN_DELAY_SECONDS = 0.001  # the loop's timers count in milliseconds


class Dispatcher:
    def __init__(self, admission: Admission) -> None:
        self.admission = admission
        self.listeners: dict[Request, Callable[[Decision], None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def poll(self, now: float) -> None:
        """Hand out the core's decisions. Call after every event that it is told of."""
        for decision in self.admission.poll(now):
            self.listeners[decision.request](decision)
        due = self.admission.next_poll_at
        # A timer that has become too early is left alone: a spare poll is cheaper than a new timer.
        if due is not None and due < self._timer_at:
            self.close()
            delay = max(due - now, _MIN_DELAY_SECONDS)
            self._timer = asyncio.get_running_loop().call_later(delay, self._on_timer)
            self._timer_at = due

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at = None, math.inf

    def _on_timer(self) -> None:
        self.close()
        self.poll(monotonic())
