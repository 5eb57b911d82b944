"""Puts the parts together, and owns their life: start, reload, drain and stop."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from time import monotonic
from types import TracebackType
from typing import Self

from kvgate.admission import Admission
from kvgate.fleet.accounts import OwnAccounts
from kvgate.fleet.booking import Bookings
from kvgate.fleet.hosts.election import Election
from kvgate.fleet.replicas import Fleet
from kvgate.fleet.sharing.core import SharedCore
from kvgate.gateway.config import Config
from kvgate.reporting import Reporters
from kvgate.server import admin
from kvgate.server.access import Access
from kvgate.server.front import Front
from kvgate.server.hosts import Hosts, Models
from kvgate.server.listener import StartupError, bind, listen, open_port
from kvgate.server.reports import Reports
from kvgate.server.tasks import Tasks
from kvgate.server.views import model_views, own_part, tenant_views, upstream_views
from kvgate.server.workers.pool import Workers
from kvgate.settings import Settings, SettingsError
from kvgate.telemetry import Metrics, Record, RequestLog
from kvgate.telemetry.request_log import write_stdout
from kvgate.telemetry.status import DrainingView, Status
from kvgate.telemetry.waits import Stage
from kvgate.tenancy import Budgets, Quotas, Store
from kvgate.tenancy.budgets import has_budget
from kvgate.tenancy.usage import Meter, UsageError, keeper_for
from kvgate.upstream import open_session

log = logging.getLogger(__name__)


class Proxy:
    """An async context manager: it listens from entry to exit."""

    def __init__(
        self, settings: Settings, write_log: Callable[[bytes], None] = write_stdout
    ) -> None:
        self.port = self.admin_port = 0
        self._started_with, self._started_at = settings, monotonic()
        self._tasks, self._stack, self._session = Tasks(), AsyncExitStack(), open_session()
        self.spawn = self._tasks.spawn
        self._access = Access(settings.admin.host)
        self._store = Store(settings.store) if settings.store else None
        self._meter = Meter(keeper) if (keeper := keeper_for(settings)) else None
        self._budgets = Budgets(self._meter) if self._meter else None
        self._quotas = Quotas(self._store, budgets=self._budgets)
        self._reporters = Reporters()
        accounts = OwnAccounts(self._quotas, self._meter)
        admission = Admission(observer_for=self._reporters.observer_for)
        has_company = settings.store or settings.workers > 1
        shared = SharedCore(admission, lambda: accounts.secret) if has_company else None
        self._bookings = bookings = Bookings(admission, accounts, shared)
        self._apply(config := Config(settings))
        self._request_log = RequestLog(write_log)
        snapshot = partial(self.status, with_tenants=False)
        self.metrics = Metrics(partial(snapshot, is_own=True), lambda: self._config.tenants)
        self.metrics.budgets = self._budgets
        self.fleet = Fleet(settings, self._session, bookings, self.spawn)
        self.election = self._hosts = None
        if shared and settings.store:
            self.election = Election(settings.store, shared, bookings, self.fleet)
            self._hosts = Hosts(self.election, self.metrics)
        self.front: Front | Workers
        if settings.workers > 1:
            self.front = Workers(config, self.fleet, bookings, accounts, self)
        else:
            self.front = Front(config, self.fleet, bookings, self)
        self.reports = Reports(
            settings, self.metrics, self._quotas, lambda: self._config.tenants, snapshot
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
            await stack.enter_async_context(self.reports.trial_keeper.keeping())
            if self.election:
                stack.push_async_callback(self.election.close)
            stack.push_async_callback(self._stop_work)
            await self._open_ports(stack)
            self._stack = stack.pop_all()
        self.spawn(self.fleet.run())
        self.spawn(self.reports.run())
        if self.election and self._hosts:
            self.spawn(self._hosts.run(lambda now: self.front.view(now).waiting, self._models))
            for work in self.election.work():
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
        return self._config.settings

    @property
    def problem(self) -> str | None:
        """Why the proxy is not ready, if so."""
        return self.front.problem

    def add(self, record: Record) -> None:
        """A request has ended, here or in a worker."""
        self.metrics.add(record)
        self._request_log.add(record)
        if self._hosts:
            self._hosts.add(record)

    def mismatch(self, model: str) -> None:
        self.metrics.count_mismatches.labels(model).inc()

    def reconfigure(self, settings: Settings) -> None:
        """Apply new settings, or raise `SettingsError` and keep the old ones."""
        config = Config(settings)
        if config.keyring.open != self._config.keyring.open:
            raise SettingsError("Going between no tenants and some takes a restart.")
        if self._meter is None and any(map(has_budget, config.tenants.values())):
            raise SettingsError("A budget needs state_dir or a store, which takes a restart.")
        for name in _fixed_settings(self._started_with, settings):
            log.warning("The change to %s takes effect at the next restart.", name)
        self._apply(config)
        self.front.configure(config)
        self._access.configure(settings.admin.api_keys, self.admin_port)
        self.fleet.configure(settings)

    async def drain(self, hurry: asyncio.Event, *, gives_notice: bool = True) -> None:
        if self.election:  # another takes over while this one still has time to book through it
            self.election.is_candidate = False
        await self.front.drain(hurry, gives_notice=gives_notice)

    def status(self, *, with_tenants: bool = True, is_own: bool = False) -> Status:
        """Of all the proxies on its store, unless it `is_own`."""
        now, hosts = monotonic(), self._hosts
        view, models = self.front.view(now), self._models(now)
        waiting = view.waiting
        if hosts and is_own and (shared := self._bookings.shared):
            models = [own_part(model, report, shared) for model, report in models]
        elif hosts:
            waiting, models = waiting + hosts.waiting(now), hosts.models(now) or models
        status = Status(
            ready=self.problem is None,
            problem=self.problem,
            uptime_seconds=now - self._started_at,
            event_loop_lag_seconds=view.lag_seconds,
            num_connections=view.num_connections,
            memory_bytes=view.memory_bytes,
            draining=[DrainingView(each.name, each.num_calls) for each in self.fleet.draining],
            store_up=self._store.up if self._store else None,
            keeps_usage=self._meter is not None,
            usage_problem=self._meter.problem if self._meter else None,
            num_log_lines_dropped=self._request_log.num_dropped,
            totals=self.metrics.totals(each for each in waiting if each.stage is not Stage.VLLM),
            models=model_views(self.fleet, models),
            upstreams=upstream_views(self.fleet, [model for model, _ in models], now),
            tenants=[],
            waiting=waiting,
            num_proxies=hosts.count(now) if hosts else 1,
            role=self.election.role if self.election else None,
        )
        if not with_tenants:
            return status
        views = tenant_views(self._config.tenants.values(), status, self._quotas, self.metrics)
        return replace(status, tenants=list(views))

    def _models(self, now: float) -> Models:
        models = self._bookings.admission.status(now)
        return [(model, self._reporters.report(model.name, now)) for model in models]

    async def _open_ports(self, stack: AsyncExitStack) -> None:
        main, at = self._started_with.listen, self._started_with.admin
        sockets = bind(main.host, main.port)
        self.port = sockets[0].getsockname()[1]
        await stack.enter_async_context(self.front.serving(sockets))
        pages = admin.admin_handler(self.reports, self.metrics, self._access, lambda: self.problem)
        port, sockets = open_port(pages, admin.MAX_CONNECTIONS), bind(at.host, at.port)
        opened = listen(port, sockets, lambda: self.settings.timeouts.body_seconds)
        self.admin_port = await stack.enter_async_context(opened)
        self._access.configure(self.settings.admin.api_keys, self.admin_port)

    def _apply(self, config: Config) -> None:
        self._config, queue = config, config.settings.queue
        self._quotas.max_waiting = queue.max_requests
        self._bookings.admission.configure(config.policies, queue.limits)
        if self._budgets:
            self._budgets.configure(config.tenants.values())

    async def _stop_work(self) -> None:
        await self._tasks.stop()
        self._bookings.close()
        self.fleet.counters.close()


def _fixed_settings(old: Settings, new: Settings) -> list[str]:
    """The changed settings that a running process cannot take on."""
    fixed = ("listen", "workers", "store", "state_dir")
    names = [name for name in fixed if getattr(old, name) != getattr(new, name)]
    if (old.admin.host, old.admin.port) != (new.admin.host, new.admin.port):
        names.append("admin's address")
    if old.timeouts.connect_seconds != new.timeouts.connect_seconds:
        names.append("timeouts.connect_seconds")
    return names
