"""One worker. Its arguments are its number, and the files of its link and its listening sockets."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from time import monotonic
from typing import Any

import uvloop

from kvgate.admission import Admission
from kvgate.fleet.booking import Bookings
from kvgate.fleet.replicas import Fleet
from kvgate.fleet.sharing.core import SharedCore
from kvgate.gateway.config import Config
from kvgate.server.front import Front
from kvgate.server.tasks import Tasks
from kvgate.server.workers.accounts import ParentsAccounts
from kvgate.server.workers.link import Configure, Link, Mismatch, Reply, Secret, Sign, Stop
from kvgate.telemetry.lines import log_to_stderr
from kvgate.telemetry.record import Record
from kvgate.upstream import open_session

BEAT_SECONDS = 0.1
_BEATS_PER_SIGN = 3
# Connections wait in the socket's backlog meanwhile, which is better than a refusal.
_DISCOVERY_SECONDS = 5.0


class Worker:
    def __init__(self, link: Link, config: Config) -> None:
        self._link, self._tasks, self._session = link, Tasks(), open_session()
        self._accounts, admission = ParentsAccounts(link), Admission()
        self._core = SharedCore(admission, lambda: self._accounts.secret)
        self._core.follow(link.send, monotonic())
        self._bookings = Bookings(admission, self._accounts, self._core)
        self._fleet = Fleet(config.settings, self._session, self._bookings, self._tasks.spawn)
        admission.configure(config.policies, config.settings.queue.limits)
        self._front = Front(config, self._fleet, self._bookings, self)
        self._stopping, self._hurry = asyncio.Event(), asyncio.Event()
        self._gives_notice, self._is_serving = True, False

    def add(self, record: Record) -> None:
        self._link.send(record)

    def mismatch(self, model: str) -> None:
        self._link.send(Mismatch(model))

    async def run(self, sockets: list[socket.socket]) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stopping.set)
        for work in self._fleet.run(), self._listen_to_parent(), self._beat():
            self._tasks.spawn(work)
        signs = [asyncio.create_task(e.wait()) for e in (self._fleet.has_served, self._stopping)]
        await asyncio.wait(signs, timeout=_DISCOVERY_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        gc.freeze()  # a full collection would walk the tokenizer's libraries again and again
        async with self._session, self._front.serving(sockets):
            self._is_serving = True
            await self._stopping.wait()
            await self._front.drain(self._hurry, gives_notice=self._gives_notice)
        await self._link.close()

    def take(self, messages: list[Any]) -> None:
        now = monotonic()
        for message in messages:
            if isinstance(message, Reply):
                self._accounts.take(message)
            elif isinstance(message, Secret):
                self._accounts.secret, self._accounts.keeps_usage = message
            elif isinstance(message, Configure):
                config, settings = Config(message.settings), message.settings
                self._bookings.admission.configure(config.policies, settings.queue.limits)
                self._front.configure(config)
                self._fleet.configure(settings)
            elif isinstance(message, Stop):
                self._stop(message)
            else:
                self._core.receive(message, now)
        self._bookings.poll(now)

    async def _listen_to_parent(self) -> None:
        """Without one it frees the port at once, and finishes what it has by itself."""
        try:
            await self._link.each(self.take)
        finally:  # also if it cannot take what it is sent, and is then replaced
            self._stop(Stop(gives_notice=False, at_once=False))
            self._accounts.lose_parent()
            self._core.unfollow(now := monotonic())
            self._bookings.poll(now)

    def _stop(self, stop: Stop) -> None:
        self._gives_notice = stop.gives_notice
        self._stopping.set()
        if stop.at_once:
            self._hurry.set()

    async def _beat(self) -> None:
        while True:
            replicas = (*self._fleet.replicas, *self._fleet.draining)
            calls = {replica.name: replica.num_calls for replica in replicas}
            is_ready = self._is_serving and self._front.problem is None
            view = self._front.view(monotonic())
            self._link.send(Sign(view, calls, is_ready, self._stopping.is_set()))
            for _ in range(_BEATS_PER_SIGN):
                await asyncio.sleep(BEAT_SECONDS)
                self._core.tell_progress()


async def main(link_file: int, *socket_files: int) -> None:
    link = await Link.over(socket.socket(fileno=link_file))
    if messages := await link.read():
        worker = Worker(link, Config(messages[0].settings))
        worker.take(messages[1:])
        await worker.run([socket.socket(fileno=each) for each in socket_files])


if __name__ == "__main__":
    # The parent finds and says all that a worker would, except what goes wrong in it.
    log_to_stderr(logging.WARNING, f"Worker {sys.argv[1]}: ")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(main(*map(int, sys.argv[2:])))
