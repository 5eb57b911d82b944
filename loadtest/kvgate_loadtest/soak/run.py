"""One soak: traffic and faults side by side, then the evidence."""

import asyncio
import itertools
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

import orjson
from redis.asyncio import Redis

from kvgate.outcome import Outcome
from kvgate_loadtest.processes import Failed, Kvgate, open_host, total, until
from kvgate_loadtest.soak import checks
from kvgate_loadtest.soak.checks import Evidence
from kvgate_loadtest.soak.client import Client
from kvgate_loadtest.soak.cluster import Cluster
from kvgate_loadtest.soak.faults import STALL_SECONDS, Faults
from kvgate_loadtest.soak.traffic import TENANTS, Call, Leave, calls

MIN_REQUESTS = 500
_NUM_CLIENTS = 96
_REQUESTS_PER_FAULT = 1_500
_MAX_FAULTS = 70  # each takes seconds, which would be most of a long run
_BACK_OFF_SECONDS = 0.1
_REST_SECONDS = 30.0


@dataclass
class Report:
    proxies: list[Evidence]
    faults: Counter[str] = field(default_factory=Counter)
    departures: Counter[str] = field(default_factory=Counter)  # as planned: a reply may come first
    problems: list[str] = field(default_factory=list)
    seconds: float = 0.0


async def soak(num_requests: int, seed: int) -> Report:
    began = time.monotonic()
    async with open_host() as host:
        # Caches and a queue so small that the clients overload them.
        cluster = Cluster(
            host,
            TENANTS,
            num_replicas=2,
            speed=10,
            num_blocks=513,
            limits={"max_body_bytes": 2 << 20, "max_memory_bytes": 16 << 20},
            queue={"max_requests": 32},
            timeouts={"stall_seconds": STALL_SECONDS},
        )
        await cluster.wait_until_whole()
        report = Report([Evidence() for _ in cluster.proxies])
        await _Run(cluster, report, num_requests, seed).play()
        report.problems += await _come_to_rest(cluster)
        for proxy, evidence in zip(cluster.proxies, report.proxies, strict=True):
            await _collect(proxy, evidence)
            found = checks.problems(
                evidence, judge_memory=num_requests >= checks.MIN_REQUESTS_FOR_MEMORY
            )
            report.problems += [f"{proxy.child.name}: {problem}" for problem in found]
    report.seconds = time.monotonic() - began
    return report


class _Run:
    """The requests come in equal parts, with one fault for each part."""

    def __init__(self, cluster: Cluster, report: Report, num_requests: int, seed: int) -> None:
        self._cluster = cluster
        self._report = report
        self._num_requests = num_requests
        self._calls = calls(seed)
        self._faults = Faults(cluster, seed)
        self._queue: asyncio.Queue[Call] = asyncio.Queue(1)

    async def play(self) -> None:
        proxies = list(zip(self._cluster.proxies, self._report.proxies, strict=True))
        async with asyncio.TaskGroup() as group:
            clients = [
                group.create_task(self._work(*proxies[index % len(proxies)]))
                for index in range(_NUM_CLIENTS)
            ]
            for (start, stop), kind in zip(self._parts(), self._faults.in_turn(), strict=False):
                await self._play_part(group, stop - start, kind)
                for proxy, evidence in proxies:
                    evidence.rss_bytes.append(proxy.child.rss_bytes())
                sizes = ", ".join(f"{e.rss_bytes[-1] / 2**20:.1f}" for _, e in proxies)
                print(f"{stop:,} sent; {kind}; memory {sizes} MiB", file=sys.stderr)
            await self._queue.join()
            for client in clients:
                client.cancel()

    def _parts(self) -> Iterator[tuple[int, int]]:
        count = min(self._num_requests // _REQUESTS_PER_FAULT, _MAX_FAULTS)
        count = max(count, len(self._faults.kinds))
        return itertools.pairwise(self._num_requests * n // count for n in range(count + 1))

    async def _play_part(self, group: asyncio.TaskGroup, num_requests: int, kind: str) -> None:
        for index, call in enumerate(itertools.islice(self._calls, num_requests)):
            if index == num_requests // 4:  # with requests in flight, and more to come
                fault = group.create_task(self._faults.inflict(kind))
            await self._queue.put(call)
        await fault
        self._report.faults[kind] += 1

    async def _work(self, proxy: Kvgate, evidence: Evidence) -> None:
        with closing(Client(proxy.port)) as client:
            while True:
                call = await self._queue.get()
                self._report.departures[call.leave] += 1
                while (seen := await client.send(call)) is None:
                    call = replace(call, leave=Leave.NEVER)  # that was no request yet
                evidence.seen.append(seen)
                self._queue.task_done()
                if seen.outcome not in (None, Outcome.OK):
                    await asyncio.sleep(_BACK_OFF_SECONDS)


async def _come_to_rest(cluster: Cluster) -> list[str]:
    """Waits for the gauges to reach zero. Gives what the replicas and the store still hold."""
    held: list[str] = []

    async def at_rest() -> bool:
        held[:] = [problem async for problem in _held_elsewhere(cluster)]
        busy = [checks.not_at_rest(await proxy.metrics()) for proxy in cluster.proxies]
        return not held and not any(busy)

    await cluster.wait_until_whole()
    with suppress(Failed):  # the checks name what is left
        await until(at_rest, _REST_SECONDS, "rest")
    return held


async def _held_elsewhere(cluster: Cluster) -> AsyncIterator[str]:
    for replica in cluster.replicas:
        metrics = await cluster.host.metrics(replica.url)
        for name in ("vllm:num_requests_running", "vllm:num_requests_waiting"):
            if count := total(metrics, name):
                yield f"{replica.child.name}: {name} ended at {count:g}"
    async with Redis.from_url(cluster.store_url, decode_responses=True) as store:
        async for key in store.scan_iter():
            async for proxy, text in store.hscan_iter(key, match="proxy:*"):
                lease = orjson.loads(text)
                if any(lease.get(name) for name in ("sequences", "waiting", "demand", "held")):
                    yield f"store: {key} {proxy} ended at {text}"


async def _collect(proxy: Kvgate, evidence: Evidence) -> None:
    evidence.metrics = await proxy.metrics()
    child = proxy.child
    child.process.terminate()
    with suppress(subprocess.TimeoutExpired):
        evidence.exit_status = await asyncio.to_thread(child.process.wait, _REST_SECONDS)
    records = map(orjson.loads, child.stdout.read_bytes().splitlines())
    evidence.logged = [(record["request_id"], record["outcome"]) for record in records]
    evidence.messages = child.stderr.read_text(errors="replace")
