"""Puts the parts together, and owns their life: start, reload, drain and stop."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from time import monotonic
from types import TracebackType
from typing import Any, Self

from aiohttp import web

from kvgate.admission import Admission
from kvgate.fleet.accounts import OwnAccounts
from kvgate.fleet.booking import Bookings
from kvgate.fleet.hosts.election import Election
from kvgate.fleet.replicas import Fleet
from kvgate.fleet.sharing.core import SharedCore
from kvgate.gateway.config import Config
from kvgate.gateway.memory import Memory
from kvgate.gateway.path import Gateway, shutting_down
from kvgate.gateway.routes import route_path
from kvgate.gateway.watchdog import Watchdog
from kvgate.reporting import Reporters
from kvgate.server import admin
from kvgate.server.access import Access
from kvgate.server.connections import Connections
from kvgate.server.listener import StartupError, bind, connections_allowed, listen, open_port
from kvgate.server.reports import Reports
from kvgate.server.views import model_views, tenant_views, upstream_views, waiters
from kvgate.settings import Settings, SettingsError
from kvgate.settings.model import Admin, Listen
from kvgate.telemetry import Metrics, RequestLog
from kvgate.telemetry.request_log import write_stdout
from kvgate.telemetry.spans import tracer_from_environment
from kvgate.telemetry.status import DrainingView, Status
from kvgate.telemetry.waits import Stage
from kvgate.tenancy import Budgets, Quotas, Store
from kvgate.tenancy.budgets import has_budget
from kvgate.tenancy.usage import Meter, UsageError, keeper_for
from kvgate.upstream import open_session

log = logging.getLogger(__name__)

NOTICE_SECONDS = 10.0  # for a balancer's probes to find that the proxy is leaving
QUIET_SECONDS = 2.0  # whoever has sent nothing for this long is taken to have no more to send
_DRAIN_POLL_SECONDS = 0.05
_CANCEL_AGAIN_SECONDS = 0.5
_LAST_WORDS_SECONDS = 1.0  # for error events to reach the clients of streams that are cut


class Proxy:
    """An async context manager: it listens from entry to exit."""

    def __init__(
        self, settings: Settings, write_log: Callable[[bytes], None] = write_stdout
    ) -> None:
        self.port = self.admin_port = 0
        self._started_with = settings
        self._started_at = monotonic()
        self._served_at = -math.inf  # when the last request ended
        self._is_leaving = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._stack = AsyncExitStack()
        self._session = open_session()
        self._port = open_port(self._handle, max_connections=0)
        self._access = Access(settings.admin.host)
        self.memory = Memory(0, 0)  # both get their limits from the settings, below
        self._store = Store(settings.store) if settings.store else None
        self._meter = Meter(keeper) if (keeper := keeper_for(settings)) else None
        self._budgets = Budgets(self._meter) if self._meter else None
        self._quotas = Quotas(self._store, budgets=self._budgets)
        self._reporters = Reporters()
        admission = Admission(observer_for=self._reporters.observer_for)
        accounts = OwnAccounts(self._quotas, self._meter)
        shared = SharedCore(admission, lambda: accounts.secret) if settings.store else None
        self._bookings = Bookings(admission, accounts, shared)
        self._tracer = tracer_from_environment()
        self._request_log = RequestLog(write_log)
        self.metrics = Metrics(
            partial(self.status, with_tenants=False), lambda: self._gateway.config.tenants
        )
        self.metrics.budgets = self._budgets
        self.fleet = Fleet(settings, self._session, self._bookings, self.spawn)
        self.election = None
        if shared and settings.store:
            self.election = Election(settings.store, shared, self._bookings, self.fleet)
        self._gateway = Gateway(
            self._apply(Config(settings)),
            self.fleet,
            self._bookings,
            self.memory,
            self.metrics,
            self._request_log,
            self._tracer,
        )
        self._watchdog = Watchdog(self._gateway.exchanges, self._gateway.replies)
        self.reports = Reports(
            settings, self.metrics, self._quotas, lambda: self._gateway.config.tenants
        )

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.callback(self._request_log.close)
            stack.push_async_callback(self._session.close)
            if self._meter:
                try:
                    await self._meter.start()
                except UsageError as error:
                    hint = "" if self._store else " Check state_dir."
                    raise StartupError(f"{error}.{hint}") from None
                stack.push_async_callback(self._meter.close)
            if self._store:
                await self._store.start()
                stack.push_async_callback(self._store.close)
            if self._tracer:
                stack.push_async_callback(asyncio.to_thread, self._tracer.close)
            await stack.enter_async_context(self.reports.trial_keeper.keeping())
            if self.election:
                stack.push_async_callback(self.election.close)
            stack.push_async_callback(self._stop_work)
            self.port = await self._listen(stack, self._port, self._started_with.listen)
            pages = admin.admin_handler(
                self.reports, self.metrics, self._access, lambda: self.problem
            )
            admin_port = open_port(pages, admin.MAX_CONNECTIONS)
            self.admin_port = await self._listen(stack, admin_port, self._started_with.admin)
            self._access.configure(self.settings.admin.api_keys, self.admin_port)
            self._stack = stack.pop_all()
        self.spawn(self.fleet.run())
        self.spawn(self._watchdog.run())
        self.spawn(self.reports.run())
        for work in self.election.work() if self.election else ():
            self.spawn(work)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._stack.aclose()

    @property
    def settings(self) -> Settings:
        return self._gateway.config.settings

    @property
    def problem(self) -> str | None:
        """Why the proxy is not ready, if so."""
        if self._is_leaving:
            return "shutting down"
        return self.fleet.problem

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run background work until it ends or the proxy stops."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def reconfigure(self, settings: Settings) -> None:
        """Apply new settings, or raise `SettingsError` and keep the old ones."""
        config = Config(settings)
        if config.keyring.open != self._gateway.config.keyring.open:
            raise SettingsError("Going between no tenants and some takes a restart.")
        if self._meter is None and any(map(has_budget, config.tenants.values())):
            raise SettingsError("A budget needs state_dir or a store, which takes a restart.")
        for name in _fixed_settings(self._started_with, settings):
            log.warning("The change to %s takes effect at the next restart.", name)
        self._gateway.config = self._apply(config)
        self._access.configure(settings.admin.api_keys, self.admin_port)
        self.fleet.configure(settings)

    async def drain(self, hurry: asyncio.Event, *, gives_notice: bool = True) -> None:
        """Serve all that waits or runs, and end what is left at `hurry` or when time runs out.

        With `gives_notice`, it first takes what a balancer sends until that has seen it unready.
        """
        port, exchanges, began_at = self._port, self._gateway.exchanges, monotonic()
        seconds = self.settings.timeouts.drain_seconds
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

    def status(self, *, with_tenants: bool = True) -> Status:
        now = monotonic()
        models = self._bookings.admission.status(now)
        tenants = self._gateway.config.tenants.values() if with_tenants else []
        waiting = waiters(self._gateway.exchanges, self._bookings, now)
        status = Status(
            ready=self.problem is None,
            problem=self.problem,
            uptime_seconds=now - self._started_at,
            event_loop_lag_seconds=self._watchdog.lag_seconds,
            num_connections=self._port.num_open,
            memory_bytes=self.memory.num_bytes,
            draining=[DrainingView(each.name, each.num_calls) for each in self.fleet.draining],
            store_up=self._store.up if self._store else None,
            keeps_usage=self._meter is not None,
            usage_problem=self._meter.problem if self._meter else None,
            num_log_lines_dropped=self._request_log.num_dropped,
            totals=self.metrics.totals(each for each in waiting if each.stage is not Stage.VLLM),
            models=model_views(self.fleet, models, self._reporters, now),
            upstreams=upstream_views(self.fleet, models, now),
            tenants=[],
            waiting=waiting,
        )
        views = tenant_views(tenants, status, self._quotas, self.metrics)
        return replace(status, tenants=list(views)) if with_tenants else status

    async def _listen(self, stack: AsyncExitStack, port: Connections, at: Listen | Admin) -> int:
        sockets = bind(at.host, at.port)
        opened = listen(port, sockets, lambda: self.settings.timeouts.body_seconds)
        return await stack.enter_async_context(opened)

    async def _handle(self, http: web.BaseRequest, head_bytes: int) -> web.StreamResponse:
        if route_path(http, self.settings) == "/health" and http.method in ("GET", "HEAD"):
            return admin.probe_reply(self.problem and "not ready")
        try:
            return await self._gateway.handle(http, head_bytes)
        finally:
            self._served_at = monotonic()

    def _apply(self, config: Config) -> Config:
        settings = config.settings
        limits, self._quotas.max_waiting = settings.queue.limits, settings.queue.max_requests
        self._bookings.admission.configure(config.policies, limits)
        if self._budgets:
            self._budgets.configure(config.tenants.values())
        num_connections = connections_allowed(settings.max_connections)
        self.memory.max_requests = self._port.max_connections = num_connections
        self.memory.max_bytes = settings.max_memory_bytes
        self.memory.ranks = {tenant.priority.rank for tenant in config.tenants.values()}
        self.memory.wake()
        return config

    async def _stop_work(self) -> None:
        await self._gateway.close()
        # One cancellation may not do. Python 3.11's `wait_for`, which the store's client uses,
        # drops one that arrives just as its work is done.
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=_CANCEL_AGAIN_SECONDS)
        self._bookings.close()
        self.fleet.counters.close()

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("Background work failed.", exc_info=error)


async def _until(is_done: Callable[[], bool], deadline: float, hurry: asyncio.Event) -> None:
    while not (is_done() or hurry.is_set()) and monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_DRAIN_POLL_SECONDS)


def _fixed_settings(old: Settings, new: Settings) -> list[str]:
    """The changed settings that a running process cannot take on."""
    fixed = ("listen", "store", "state_dir")
    names = [name for name in fixed if getattr(old, name) != getattr(new, name)]
    if (old.admin.host, old.admin.port) != (new.admin.host, new.admin.port):
        names.append("admin's address")
    if old.timeouts.connect_seconds != new.timeouts.connect_seconds:
        names.append("timeouts.connect_seconds")
    return names
