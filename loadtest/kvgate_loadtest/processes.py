"""Servers that a benchmark runs as its children, on loopback. Linux only."""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import orjson
import uvloop
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

T = TypeVar("T")

HOST = "127.0.0.1"
START_SECONDS = 90.0
_PR_SET_PDEATHSIG = 1


class Failed(Exception):
    """The run cannot give its result. The message is for people."""


class Child:
    """Its stdout and stderr are files, which last across restarts."""

    def __init__(self, name: str, argv: list[str], folder: Path, env: Mapping[str, str]) -> None:
        self.name = name
        self.stdout, self.stderr = folder / f"{name}.out", folder / f"{name}.err"
        self._argv, self._folder = argv, folder
        # A variable meant for a real proxy must not point this one at a real server.
        self._env = {k: v for k, v in os.environ.items() if not k.upper().startswith("KVGATE_")}
        self._env |= env
        self.start()

    def start(self) -> None:
        prctl = ctypes.CDLL(None).prctl
        with self.stdout.open("ab") as stdout, self.stderr.open("ab") as stderr:
            self.process = subprocess.Popen(
                self._argv,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=self._folder,
                env=self._env,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # it dies with us
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def check_alive(self) -> None:
        if (status := self.process.poll()) is not None:
            tail = self.stderr.read_text(errors="replace")[-2000:]
            raise Failed(f"{self.name} exited with status {status}.\n{tail}")

    def worker_ids(self) -> list[int]:
        """Of the processes that it has started."""
        lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        ids: list[int] = []
        for each in lists:
            with suppress(OSError):  # the thread has ended
                ids += map(int, each.read_text().split())
        return ids

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.process.pid)

    def rss_bytes(self) -> int:
        """With that of its workers."""
        files = (Path(f"/proc/{each}/statm") for each in (self.process.pid, *self.worker_ids()))
        return sum(int(each.read_text().split()[1]) for each in files) * os.sysconf("SC_PAGE_SIZE")

    def reset_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def peak_rss_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024


class Host:
    """Owns the children, their ports and their files."""

    def __init__(self, cleanups: ExitStack, http: aiohttp.ClientSession) -> None:
        self.http = http
        self.folder = Path(cleanups.enter_context(tempfile.TemporaryDirectory(prefix="kvgate-")))
        self._cleanups = cleanups

    def reserve_port(self) -> int:
        """It stays bound here, so that no stranger takes it while its server is down."""
        holder = self._cleanups.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        return int(holder.getsockname()[1])

    def spawn(self, name: str, *argv: object, env: Mapping[str, str] | None = None) -> Child:
        try:
            child = Child(name, [str(word) for word in argv], self.folder, env or {})
        except OSError as error:
            raise Failed(f"Cannot run {argv[0]}: {error.strerror}.") from None
        self._cleanups.callback(child.kill)
        return child

    async def wait_until_serving(self, child: Child, url: str) -> None:
        async def serves() -> bool:
            child.check_alive()
            with suppress(aiohttp.ClientError):
                async with self.http.get(url) as reply:
                    return reply.status == 200
            return False

        await until(serves, START_SECONDS, f"{child.name} to start")

    async def metrics(self, url: str) -> list[Sample]:
        async with self.http.get(f"{url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        return [sample for family in families for sample in family.samples]


class Kvgate:
    """`kvgate serve`. Its stdout is the request log."""

    def __init__(
        self, host: Host, name: str, settings: dict[str, Any], env: Mapping[str, str] | None = None
    ) -> None:
        self.port, admin_port = host.reserve_port(), host.reserve_port()
        self.url, self.admin_url = local_url(self.port), local_url(admin_port)
        self.config = host.folder / f"{name}.yaml"
        self.configure(settings)
        flags = ("--config", self.config, "--port", self.port, "--admin-port", admin_port)
        self.child = host.spawn(name, sys.executable, "-m", "kvgate", "serve", *flags, env=env)
        self._host = host

    def configure(self, settings: dict[str, Any]) -> None:
        self.config.write_bytes(orjson.dumps(settings, option=orjson.OPT_INDENT_2))

    async def wait_until_ready(self) -> None:
        await self._host.wait_until_serving(self.child, f"{self.admin_url}/ready")

    async def status(self) -> Any:
        async with self._host.http.get(f"{self.admin_url}/status") as reply:
            return await reply.json()

    async def role(self) -> str | None:
        """None without a store."""
        roles = (s.labels["role"] for s in await self.metrics() if s.name == "kvgate_role")
        return next(roles, None)

    async def metrics(self) -> list[Sample]:
        self.child.check_alive()
        return await self._host.metrics(self.admin_url)


@asynccontextmanager
async def open_host() -> AsyncIterator[Host]:
    if sys.platform != "linux":
        raise Failed("This needs Linux.")
    with ExitStack() as cleanups:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            yield Host(cleanups, http)


def cpu_seconds(process_id: int) -> float:
    """User and system time of all its threads. /proc has it only in steps of 10 ms."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(process_id, ctypes.byref(clock)):
        raise Failed(f"The CPU time of process {process_id} cannot be read.")
    return time.clock_gettime(clock.value)


def local_url(port: int) -> str:
    return f"http://{HOST}:{port}"


def total(samples: list[Sample], name: str) -> float:
    """Over all labels. A missing series is not taken for zero."""
    values = [sample.value for sample in samples if sample.name == name]
    if not values:
        raise Failed(f"The metric {name} is missing.")
    return sum(values)


async def until(condition: Callable[[], Awaitable[bool]], seconds: float, what: str) -> None:
    deadline = time.monotonic() + seconds
    while not await condition():
        if time.monotonic() > deadline:
            raise Failed(f"Waited {seconds:g} s for {what}.")
        await asyncio.sleep(0.1)


def run_command(main: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C and SIGTERM unwind `main`, which ends its children and removes their files."""
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        try:
            return uvloop.run(main)
        except* Failed as group:
            sys.exit(str(group.exceptions[0]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
