"""One soak: traffic and faults side by side, then the evidence."""

import asyncio
import itertools
import math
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
from kvgate_loadtest.soak.client import Client, Seen
from kvgate_loadtest.soak.cluster import Cluster
from kvgate_loadtest.soak.faults import STALL_SECONDS, Faults, exit_status
from kvgate_loadtest.soak.traffic import TENANTS, Call, Leave, calls

MIN_REQUESTS = 500
_NUM_CLIENTS = 96
_REQUESTS_PER_FAULT = 1_500
_MAX_FAULTS = 70  # each takes seconds, which would be most of a long run
_BACK_OFF_SECONDS = 0.1
_REST_SECONDS = 30.0
_METER_SECONDS = 10.0  # for which the store believes a silent proxy's hold on a budget


@dataclass
class Report:
    proxies: list[Evidence]
    faults: Counter[str] = field(default_factory=Counter)
    departures: Counter[str] = field(default_factory=Counter)  # as planned: a reply may come first
    problems: list[str] = field(default_factory=list)
    seconds: float = 0.0


async def soak(num_requests: int, seed: int, max_seconds: float = math.inf) -> Report:
    began = time.monotonic()
    async with open_host() as host:
        # Caches and a queue so small that the clients overload them.
        cluster = Cluster(
            host,
            TENANTS,
            num_replicas=2,
            speed=10,
            num_blocks=513,
            workers=(1, 2, 1),
            with_wires=True,
            limits={"max_body_bytes": 2 << 20, "max_memory_bytes": 16 << 20},
            queue={"max_requests": 32},
            timeouts={"stall_seconds": STALL_SECONDS},
        )
        await cluster.wait_until_whole()
        report = Report([Evidence() for _ in cluster.proxies])
        await _Run(cluster, report, num_requests, seed).play(max_seconds)
        report.problems += await _come_to_rest(cluster)
        await asyncio.gather(*map(_collect, cluster.proxies, report.proxies))
        judge_memory = report.departures.total() >= checks.MIN_REQUESTS_FOR_MEMORY
        for proxy, evidence in zip(cluster.proxies, report.proxies, strict=True):
            found = checks.problems(evidence, judge_memory=judge_memory)
            report.problems += [f"{proxy.child.name}: {problem}" for problem in found]
    report.seconds = time.monotonic() - began
    return report


class _Run:
    """The requests come in equal parts, with one fault for each part."""

    def __init__(self, cluster: Cluster, report: Report, num_requests: int, seed: int) -> None:
        self._evidence = dict(zip(cluster.proxies, report.proxies, strict=True))
        self._report = report
        self._num_requests = num_requests
        self._calls = calls(seed)
        self._faults = Faults(cluster, self._evidence, seed)
        self._queue: asyncio.Queue[Call] = asyncio.Queue(1)

    async def play(self, max_seconds: float) -> None:
        proxies, began = list(self._evidence.items()), time.monotonic()

        def progress() -> float:
            share_sent = self._report.departures.total() / self._num_requests
            return max(share_sent, (time.monotonic() - began) / max_seconds)

        kinds = self._faults.in_turn(progress)
        async with asyncio.TaskGroup() as group:
            clients = [
                group.create_task(self._work(*proxies[index % len(proxies)]))
                for index in range(_NUM_CLIENTS)
            ]
            for (start, stop), kind in zip(self._parts(), kinds, strict=False):
                await self._play_part(group, stop - start, kind)
                for proxy, evidence in proxies:
                    evidence.rss_bytes.append(proxy.child.rss_bytes())
                sizes = ", ".join(f"{e.rss_bytes[-1] / 2**20:.1f}" for _, e in proxies)
                print(f"{stop:,} sent; {kind}; memory {sizes} MiB", file=sys.stderr)
                if progress() >= 1:
                    break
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
                while (seen := await self._send(proxy, client, call)) is None:
                    call = replace(call, leave=Leave.NEVER)  # that was no request yet
                evidence.seen.append(seen)
                self._queue.task_done()
                if seen.outcome not in (None, Outcome.OK):
                    await asyncio.sleep(_BACK_OFF_SECONDS)

    async def _send(self, proxy: Kvgate, client: Client, call: Call) -> Seen | None:
        while proxy in self._faults.out_of_service:  # noqa: ASYNC110
            await asyncio.sleep(_BACK_OFF_SECONDS)
        return await client.send(call)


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
        async for key in store.scan_iter(_type="hash"):
            async for proxy, text in store.hscan_iter(key, match="proxy:*"):
                lease = orjson.loads(text)
                # A killed proxy's may still lie there, though it counts no more.
                is_live = (lease.get("expires") or lease["at"] + _METER_SECONDS) > time.time()
                if is_live and any(lease.get(name) for name in ("sequences", "waiting", "held")):
                    yield f"store: {key} {proxy} ended at {text}"


async def _collect(proxy: Kvgate, evidence: Evidence) -> None:
    evidence.metrics = await proxy.metrics()
    child = proxy.child
    child.process.terminate()
    evidence.exit_status = await exit_status(child)
    records = map(orjson.loads, child.stdout.read_bytes().splitlines())
    evidence.logged = [(record["request_id"], record["outcome"]) for record in records]
    evidence.messages = child.stderr.read_text(errors="replace")
