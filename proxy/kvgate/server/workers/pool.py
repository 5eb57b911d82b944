"""The parent's side: starts workers, replaces those that go, and serves what they ask."""

import asyncio
import contextlib
import logging
import socket
import sys
from asyncio.subprocess import Process
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from time import monotonic
from typing import Any

from kvgate.fleet.accounts import OwnAccounts
from kvgate.fleet.booking import Bookings
from kvgate.fleet.guest import Guest
from kvgate.fleet.replicas import Fleet
from kvgate.gateway.config import Config
from kvgate.server.front import FrontView
from kvgate.server.listener import share
from kvgate.server.tasks import Tasks
from kvgate.server.workers.accounts import WorkersAccounts
from kvgate.server.workers.link import (
    Call,
    Configure,
    Link,
    Mismatch,
    Release,
    Secret,
    Settle,
    Sign,
    Stop,
)
from kvgate.telemetry.record import Record, Recorder

log = logging.getLogger(__name__)

_MIN_LIFE_SECONDS = 1.0  # so that one that cannot start is not started without pause
_EXIT_SECONDS = 3.0
_POLL_SECONDS = 0.05
_NUM_LOOKS = 10
SILENCE_SECONDS = 30.0  # after which a worker is taken to hang, and not just to be busy


class _Worker:
    def __init__(self, link: Link, guest: Guest, accounts: WorkersAccounts) -> None:
        self.link, self.guest, self.accounts = link, guest, accounts
        self.sign = Sign(FrontView(), {}, is_ready=False, is_leaving=False)
        self.signed_at = 0.0
        self.secret: Secret | None = None
        self.has_left = asyncio.Event()  # or is leaving


class Workers:
    """Stands where one process has its `Front`."""

    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        bookings: Bookings,
        accounts: OwnAccounts,
        recorder: Recorder,
    ) -> None:
        self._config, self._fleet, self._bookings = config, fleet, bookings
        self._accounts, self._recorder = accounts, recorder
        self._num_workers = config.settings.workers
        self._tenants = dict(config.tenants)  # a removed one stays, for its running requests
        self._workers: set[_Worker] = set()
        self._sockets: list[list[socket.socket]] = []
        self._tasks = Tasks()
        self._have_started = self._is_leaving = False

    @property
    def problem(self) -> str | None:
        """One worker is enough to serve, since another's connections wait for its replacement."""
        if self._is_leaving:
            return "shutting down"
        num_ready = sum(worker.sign.is_ready for worker in self._workers)
        self._have_started |= num_ready >= self._num_workers
        is_ready = num_ready and self._have_started
        return self._fleet.problem or (None if is_ready else "its workers are starting")

    @contextlib.asynccontextmanager
    async def serving(self, sockets: list[socket.socket]) -> AsyncIterator[None]:
        self._sockets = share(sockets, self._num_workers)
        for number, own in enumerate(self._sockets, 1):
            self._tasks.spawn(self._keep(number, own))
        try:
            yield
        finally:
            self._close_port()
            await self._tasks.stop()

    def configure(self, config: Config) -> None:
        self._config = config
        self._tenants.update(config.tenants)
        self._tell(Configure(config.settings))

    def view(self, now: float) -> FrontView:
        views = [worker.sign.view for worker in self._workers]
        return FrontView(
            max((view.lag_seconds for view in views), default=0.0),
            sum(view.num_connections for view in views),
            sum(view.memory_bytes for view in views),
            [
                replace(waiter, seconds=waiter.seconds + now - worker.signed_at)
                for worker in self._workers
                for waiter in worker.sign.view.waiting
            ],
        )

    async def drain(self, hurry: asyncio.Event, *, gives_notice: bool) -> None:
        self._close_port()
        deadline = monotonic() + self._config.settings.timeouts.drain_seconds + _EXIT_SECONDS
        while self._workers and monotonic() < deadline:
            self._tell(Stop(gives_notice, at_once=hurry.is_set()))
            await asyncio.sleep(_POLL_SECONDS)
            deadline = min(deadline, monotonic() + _EXIT_SECONDS) if hurry.is_set() else deadline

    def _close_port(self) -> None:
        """Each socket then closes with its worker's copy."""
        self._is_leaving = True
        for own in self._sockets:
            for each in own:
                each.close()

    def _tell(self, message: object) -> None:
        for worker in self._workers:
            worker.link.send(message)

    async def _keep(self, number: int, sockets: list[socket.socket]) -> None:
        while not self._is_leaving:
            began_at, has_left = monotonic(), asyncio.Event()
            self._tasks.spawn(self._run(number, sockets, has_left))
            await has_left.wait()
            await asyncio.sleep(began_at + _MIN_LIFE_SECONDS - monotonic())

    async def _run(
        self, number: int, sockets: list[socket.socket], has_left: asyncio.Event
    ) -> None:
        ours, theirs = socket.socketpair()
        files = [each.fileno() for each in (theirs, *sockets)]
        # Without -P, any file in the current folder could stand in for a module.
        command = sys.executable, "-P", "-m", "kvgate.server.workers", *map(str, (number, *files))
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(has_left.set)
            with theirs:
                link = await Link.over(ours)
                stack.push_async_callback(link.close)
                # In a session of its own, so that a terminal's Ctrl-C reaches only the parent.
                process = await asyncio.create_subprocess_exec(
                    *command,
                    pass_fds=files,
                    stdout=asyncio.subprocess.DEVNULL,
                    start_new_session=True,
                )
            stack.push_async_callback(_end, process)
            await self._serve(link, has_left, process)
            if not (self._is_leaving or has_left.is_set()):
                log.warning("Worker %d has died. Another takes its place.", number)

    async def _serve(self, link: Link, has_left: asyncio.Event, process: Process) -> None:
        core = self._bookings.shared
        assert core is not None
        guest = Guest(core, self._bookings, self._fleet, link.send, is_worker=True)
        worker = _Worker(link, guest, WorkersAccounts(link, self._accounts, self._tenants))
        worker.has_left = has_left
        self._workers.add(worker)
        link.send(Configure(self._config.settings))
        self._tell_secret(worker)
        watch = self._tasks.spawn(_end_when_silent(worker, process))
        try:
            await link.each(lambda messages: self._take(worker, messages))
        finally:
            watch.cancel()
            self._workers.discard(worker)
            self._count_calls()
            worker.accounts.leave()
            guest.leave(now := monotonic())
            self._bookings.poll(now)

    def _take(self, worker: _Worker, messages: list[Any]) -> None:
        now = monotonic()
        for message in messages:
            if isinstance(message, Record):
                self._recorder.add(message)
            elif isinstance(message, Call | Release | Settle):
                worker.accounts.take(message)
            elif isinstance(message, Mismatch):
                self._recorder.mismatch(message.model)
            elif isinstance(message, Sign):
                worker.sign, worker.signed_at = message, now
                self._count_calls()
                self._tell_secret(worker)
                if message.is_leaving:
                    worker.has_left.set()
            else:
                worker.guest.take(message, now)
        self._bookings.poll(now)

    def _tell_secret(self, worker: _Worker) -> None:
        """A store that was away at the start gives it later."""
        if (secret := Secret(self._accounts.secret, self._accounts.keeps_usage)) != worker.secret:
            worker.secret = secret
            worker.link.send(secret)

    def _count_calls(self) -> None:
        counts = sum((Counter(worker.sign.num_calls) for worker in self._workers), Counter[str]())
        for replica in (*self._fleet.replicas, *self._fleet.draining):
            replica.num_workers_calls = counts[replica.name]


async def _end_when_silent(worker: _Worker, process: Process) -> None:
    """One that hangs would keep its room, and its share of new connections, for ever."""
    num_missed = 0
    while num_missed < _NUM_LOOKS:  # in steps, so that a pause of our own is only one of them
        before = worker.signed_at
        await asyncio.sleep(SILENCE_SECONDS / _NUM_LOOKS)
        num_missed = num_missed + 1 if worker.signed_at == before else 0
    log.warning("A worker has been silent for %g s, and is killed.", SILENCE_SECONDS)
    await _end(process)


async def _end(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()
