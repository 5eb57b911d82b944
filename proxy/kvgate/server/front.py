"""The main port of one process, and all that serves its requests."""

import asyncio
import logging
import math
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic

from aiohttp import web

from kvgate.fleet.booking import Bookings
from kvgate.fleet.replicas import Fleet
from kvgate.gateway.config import Config
from kvgate.gateway.memory import Memory
from kvgate.gateway.path import Gateway, shutting_down
from kvgate.gateway.routes import route_path
from kvgate.gateway.watchdog import Watchdog
from kvgate.server.admin import probe_reply
from kvgate.server.listener import connections_allowed, listen, open_port
from kvgate.server.tasks import Tasks
from kvgate.server.views import waiters
from kvgate.telemetry.record import Recorder
from kvgate.telemetry.spans import tracer_from_environment
from kvgate.telemetry.waits import Waiter

log = logging.getLogger(__name__)

NOTICE_SECONDS = 10.0  # for a balancer's probes to find that the proxy is leaving
QUIET_SECONDS = 2.0  # whoever has sent nothing for this long is taken to have no more to send
_DRAIN_POLL_SECONDS = 0.05
_LAST_WORDS_SECONDS = 1.0  # for error events to reach the clients of streams that are cut


@dataclass(frozen=True, slots=True)
class FrontView:
    lag_seconds: float = 0.0
    num_connections: int = 0
    memory_bytes: int = 0
    waiting: list[Waiter] = field(default_factory=list)


class Front:
    def __init__(self, config: Config, fleet: Fleet, bookings: Bookings, recorder: Recorder):
        self.memory = Memory(0, 0)  # it and the port get their limits from the settings
        self._port = open_port(self._handle, max_connections=0)
        self._fleet, self._bookings = fleet, bookings
        self._tracer = tracer_from_environment()
        self.gateway = Gateway(config, fleet, bookings, self.memory, recorder, self._tracer)
        self._watchdog = Watchdog(self.gateway.exchanges, self.gateway.replies)
        self._served_at = -math.inf  # when the last request ended
        self._is_leaving = False
        self.configure(config)

    @property
    def problem(self) -> str | None:
        return "shutting down" if self._is_leaving else self._fleet.problem

    @asynccontextmanager
    async def serving(self, sockets: list[socket.socket]) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if self._tracer:
                stack.push_async_callback(asyncio.to_thread, self._tracer.close)
            stack.push_async_callback((tasks := Tasks()).stop)
            stack.push_async_callback(self.gateway.close)
            await stack.enter_async_context(listen(self._port, sockets, self._head_seconds))
            tasks.spawn(self._watchdog.run())
            yield

    def configure(self, config: Config) -> None:
        self.gateway.config, settings = config, config.settings
        num_connections = connections_allowed(settings.max_connections)
        self.memory.max_requests = self._port.max_connections = num_connections
        self.memory.max_bytes = settings.max_memory_bytes
        self.memory.ranks = {tenant.priority.rank for tenant in config.tenants.values()}
        self.memory.wake()

    def view(self, now: float) -> FrontView:
        waiting = waiters(self.gateway.exchanges, self._bookings, now)
        lag_seconds = self._watchdog.lag_seconds
        return FrontView(lag_seconds, self._port.num_open, self.memory.num_bytes, waiting)

    async def drain(self, hurry: asyncio.Event, *, gives_notice: bool) -> None:
        """Serve all that waits or runs, and end what is left at `hurry` or when time runs out.

        With `gives_notice`, it first takes what a balancer sends until that has seen it unready.
        """
        port, exchanges, began_at = self._port, self.gateway.exchanges, monotonic()
        seconds = self.gateway.config.settings.timeouts.drain_seconds
        # The last request that it takes needs time too.
        notice_seconds = min(NOTICE_SECONDS, seconds / 2) if gives_notice else 0.0
        quiet_seconds = min(QUIET_SECONDS, notice_seconds)
        self._is_leaving, port.keeps_alive = True, False

        def is_unused() -> bool:
            return not exchanges and self._served_at <= monotonic() - quiet_seconds

        def is_empty() -> bool:
            # A client may be about to use a connection whose last reply did not say to close it.
            port.close_idle(monotonic() - quiet_seconds)
            return port.is_closed and not exchanges

        await _until(is_unused, began_at + notice_seconds, hurry)
        port.stop_accepting()
        await _until(is_empty, began_at + seconds, hurry)
        port.close_idle(monotonic())
        if exchanges:
            log.warning("Ending %d requests that still wait or run.", len(exchanges))
        for exchange in exchanges:
            exchange.interrupt(shutting_down())
        await _until(lambda: not exchanges, monotonic() + _LAST_WORDS_SECONDS, asyncio.Event())

    def _head_seconds(self) -> float:
        return self.gateway.config.settings.timeouts.body_seconds

    async def _handle(self, http: web.BaseRequest, head_bytes: int) -> web.StreamResponse:
        is_probe = route_path(http, self.gateway.config.settings) == "/health"
        if is_probe and http.method in ("GET", "HEAD"):
            return probe_reply(self.problem and "not ready")
        try:
            return await self.gateway.handle(http, head_bytes)
        finally:
            self._served_at = monotonic()


async def _until(is_done: Callable[[], bool], deadline: float, hurry: asyncio.Event) -> None:
    while not (is_done() or hurry.is_set()) and monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
