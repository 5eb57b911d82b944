"""What workers and one decider add, and what runs out first.

The clients and the mock have one core, and the proxy has the others. A small machine has too few,
so beside each measured rate is the one that the CPU times allow, given a core for each process.
"""

import asyncio
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from time import monotonic
from typing import Any

from kvgate.cli.process import raise_open_file_limit
from kvgate_loadtest.bench.chats import Chat, Chats
from kvgate_loadtest.bench.measure import Meter
from kvgate_loadtest.bench.targets import Target, start_kvgate
from kvgate_loadtest.bench.upstream import STEP_SECONDS, MockVllm
from kvgate_loadtest.processes import START_SECONDS, Host, cpu_seconds, local_url, open_host, until
from kvgate_loadtest.soak.cluster import start_store

_WORKERS = (1, 2, 4)
_PROMPT_TOKENS = 1_000
_NUM_WARMING, _NUM_REQUESTS, _NUM_SINGLES = 200, 800, 200
_NUM_STREAMS, _ENDLESS_TOKENS, _CHUNK_SECONDS = 600, 6_000, 5.0
_CALM_STEP_SECONDS = 0.25  # while streams start, so that the first do not starve the rest


@dataclass
class Cost:
    """Of so many requests or chunks."""

    count: int = 0
    seconds: float = 0.0
    relays_cpu_seconds: list[float] = field(default_factory=list)
    deciders_cpu_seconds: float = 0.0  # if that is a process of its own

    @property
    def most_per_second(self) -> float:
        """With connections divided evenly, whichever is full first: the relays or the decider."""
        mean = sum(self.relays_cpu_seconds) / len(self.relays_cpu_seconds)
        return self.count / max(mean, self.deciders_cpu_seconds)

    @property
    def cells(self) -> list[str]:
        times = sum(self.relays_cpu_seconds), self.deciders_cpu_seconds
        each = [f"{seconds / self.count * 1e6:,.1f} µs" if seconds else "" for seconds in times]
        return [f"{self.count / self.seconds:,.0f}", *each, f"{self.most_per_second:,.0f}"]


@contextmanager
def _costing(relays: Sequence[int], decider: int | None) -> Iterator[Cost]:
    def read() -> list[float]:
        return [monotonic(), cpu_seconds(decider) if decider else 0.0, *map(cpu_seconds, relays)]

    before, cost = read(), Cost()
    yield cost
    spent = [later - earlier for earlier, later in zip(before, read(), strict=True)]
    cost.seconds, cost.deciders_cpu_seconds, *cost.relays_cpu_seconds = spent


def _num_sockets(process_id: int) -> int:
    count = 0
    for file in Path(f"/proc/{process_id}/fd").iterdir():
        with suppress(OSError):  # it has just been closed
            count += file.readlink().name.startswith("socket:")
    return count


class _Study:
    def __init__(self, host: Host, mock: MockVllm, url: str, chats: dict[str, list[Chat]]) -> None:
        self._host, self._mock, self._upstream, self._chats = host, mock, url, chats
        self._own_core, *self._other_cores = sorted(os.sched_getaffinity(0))

    async def workers(self) -> list[str]:
        columns = ["CPU in workers", "In the parent", "A second, given the cores"]
        requests = [["Workers", "Requests a second", *columns]]
        chunks = [["Workers", "Chunks a second", *columns, "Each worker's connections"]]
        for count in _WORKERS:
            target = await self._start(f"workers-{count}", workers=count)
            own, meter = target.child.process.pid, Meter(self._host.http, target)
            relays, parent = (target.child.worker_ids(), own) if count > 1 else ([own], None)
            requests.append([str(count), *(await self._requests(target, relays, parent)).cells])
            # A chunk is cheaper when more of them share a wake-up. So each worker has as many
            # streams as the single process, and they are slower, for the mock to keep up.
            self._mock.step_seconds = count * _CALM_STEP_SECONDS
            async with meter.streaming(self._chats["streams"][: count * _NUM_STREAMS]) as streams:
                self._mock.step_seconds = count * STEP_SECONDS
                await asyncio.sleep(2 * count * _CALM_STEP_SECONDS)
                sockets = [*map(_num_sockets, relays)]
                with _costing(relays, parent) as cost:
                    streams.num_chunks = 0
                    await asyncio.sleep(_CHUNK_SECONDS)
                    cost.count = streams.num_chunks
            shares = ", ".join(f"{each / sum(sockets):.0%}" for each in sockets)
            chunks.append([str(count), *cost.cells, shares])
            target.child.kill()
        return [_table(requests), _table(chunks)]

    async def bookings(self) -> list[str]:
        store = {"url": f"unix://{self._host.folder / 'store.sock'}"}
        start_store(self._host, store["url"])
        targets: dict[str, Target] = {}
        starts: dict[str, dict[str, Any]] = {
            "One process": {},
            "A worker, through its parent": {"workers": 2},
            "The decider on a store": {"store": store},
            "A follower, through the store": {"store": store},
        }
        for (name, settings), role in zip(
            starts.items(), (None, None, "decider", "follower"), strict=True
        ):
            targets[name] = target = await self._start(f"booking-{len(targets)}", **settings)
            await _wait_for_role(target, role)
        delays: dict[str, list[float]] = {name: [] for name in targets}
        for chat in self._chats["singles"]:
            for name, target in targets.items():
                began_at = monotonic()
                await Meter(self._host.http, target).complete(chat)
                delays[name].append(monotonic() - began_at)
        rows, base = [["One request at a time", "Median", "Added"]], median(delays["One process"])
        for name, seconds in zip(delays, map(median, delays.values()), strict=True):
            rows.append([name, f"{seconds * 1e3:.2f} ms", f"{(seconds - base) * 1e3:+.2f} ms"])
        *_, decider, follower = targets.values()
        ids = [follower.child.process.pid], decider.child.process.pid
        cost = await self._requests(follower, *ids)
        seconds = cost.deciders_cpu_seconds / cost.count
        return [
            _table(rows),
            f"At {cost.count / cost.seconds:,.0f} bookings a second through the store, each took "
            f"{seconds * 1e6:,.0f} µs of the decider's CPU. Its core is full at "
            f"{1 / seconds:,.0f} a second.",
        ]

    async def _start(self, name: str, **settings: Any) -> Target:
        print(name, file=sys.stderr)
        os.sched_setaffinity(0, self._other_cores or {self._own_core})  # for the proxy to inherit
        target = await start_kvgate(self._host, name, self._upstream, **settings)
        os.sched_setaffinity(0, {self._own_core})
        await Meter(self._host.http, target).cpu_seconds_per_request(self._chats["warming"])
        return target

    async def _requests(self, target: Target, relays: list[int], decider: int | None) -> Cost:
        with _costing(relays, decider) as cost:
            await Meter(self._host.http, target).cpu_seconds_per_request(self._chats["requests"])
            cost.count = len(self._chats["requests"])
        return cost


async def _wait_for_role(target: Target, role: str | None) -> None:
    async def has_it() -> bool:
        return target.kvgate is not None and await target.kvgate.role() == role

    await until(has_it, START_SECONDS, f"{target.name} to become the {role}")


def _table(rows: list[list[str]]) -> str:
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in ruled)


async def scale(seed: int) -> str:
    """Every proxy is new, and gets the same requests."""
    source = Chats(seed)
    counts = {"warming": _NUM_WARMING, "requests": _NUM_REQUESTS, "singles": _NUM_SINGLES}
    chats = {name: [source.unseen(_PROMPT_TOKENS) for _ in range(n)] for name, n in counts.items()}
    chats["streams"] = [
        source.unseen(20, num_output_tokens=_ENDLESS_TOKENS)
        for _ in range(max(_WORKERS) * _NUM_STREAMS)
    ]
    gc.freeze()
    raise_open_file_limit()
    mock = MockVllm(source)
    async with open_host() as host, mock.serving(port := host.reserve_port()):
        study = _Study(host, mock, local_url(port), chats)
        return "\n\n".join([*await study.workers(), *await study.bookings()])
