"""What goes wrong around the proxies. Each fault returns once they have recovered from it."""

import asyncio
import copy
import itertools
import os
import random
import signal
import subprocess
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from time import monotonic

from prometheus_client.samples import Sample

from kvgate.fleet.hosts.election import LEASE_SECONDS
from kvgate_loadtest.processes import START_SECONDS, Child, Failed, Kvgate, until
from kvgate_loadtest.soak.checks import Evidence
from kvgate_loadtest.soak.cluster import Cluster, wait_for_metrics
from kvgate_loadtest.soak.traffic import GUEST

STALL_SECONDS = 0.75  # the proxies' setting. They call a replica hung after twice this
_HANG_SECONDS = 2 * STALL_SECONDS + 0.5
_BRIEF_SECONDS = 0.5
_PAST_LEASE_SECONDS = LEASE_SECONDS + 1


class Faults:
    def __init__(self, cluster: Cluster, evidence: Mapping[Kvgate, Evidence], seed: int) -> None:
        self.out_of_service: set[Kvgate] = set()  # as a balancer's probes would find
        self._cluster, self._evidence = cluster, evidence
        self._random = random.Random(f"faults {seed}")
        self._survivable: dict[str, Callable[[], Awaitable[None]]] = {
            "replica killed": lambda: _restart(self._any_replica()),
            "replica frozen": lambda: _freeze(self._any_replica(), _HANG_SECONDS),
            "engine hung": partial(self._tell_replica, "hang", _HANG_SECONDS),
            "scrapes broken": partial(self._tell_replica, "broken_scrapes", 3 * _BRIEF_SECONDS),
            "5xx replies": partial(self._tell_replica, "errors", _BRIEF_SECONDS),
            "store restarted": self._restart_store,
            "settings reloaded": self._reload,
            "decider frozen": self._freeze_decider,
            "proxy cut off from the store": self._partition,
        }
        self.kinds = self._survivable | {
            "decider killed": self._kill_decider,
            "worker killed": self._kill_worker,
            "proxy restarted": self._restart_proxy,
        }

    def in_turn(self, progress: Callable[[], float]) -> Iterator[str]:
        """Every kind once, in a random order, and so on for ever.

        The run's second half ends no proxy's process again, so that growth of memory can show.
        """
        for number in itertools.count():
            for kind in self._random.sample(list(self.kinds), len(self.kinds)):
                if kind in self._survivable or not number or progress() < 1 / 2:
                    yield kind

    async def inflict(self, kind: str) -> None:
        await self.kinds[kind]()
        await self._cluster.wait_until_whole()

    def _any_replica(self) -> Child:
        return self._random.choice(self._cluster.replicas).child

    async def _tell_replica(self, fault: str, seconds: float) -> None:
        url = f"{self._random.choice(self._cluster.replicas).url}/fault/{fault}?seconds={seconds}"
        async with self._cluster.host.http.post(url, raise_for_status=True):
            await asyncio.sleep(seconds)

    async def _restart_store(self) -> None:
        """It stops answering first, so that calls are in flight when it dies."""
        store = self._cluster.store
        assert store is not None
        store.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(self._random.uniform(0, _BRIEF_SECONDS))
        await _restart(store)

    async def _freeze_decider(self) -> None:
        decider = await self._cluster.decider()
        await self._isolate(decider, decider.child)

    async def _partition(self) -> None:
        proxy = self._random.choice(self._cluster.proxies)
        await self._isolate(proxy, self._cluster.wires[proxy])

    async def _isolate(self, proxy: Kvgate, frozen: Child) -> None:
        frozen.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(_PAST_LEASE_SECONDS)
        await self._cluster.decider([each for each in self._cluster.proxies if each is not proxy])
        frozen.process.send_signal(signal.SIGCONT)

    async def _kill_decider(self) -> None:
        self.out_of_service.add(proxy := await self._cluster.decider())
        self._evidence[proxy].killed_at.append(monotonic())
        proxy.child.kill()
        await self._start_again(proxy)

    async def _kill_worker(self) -> None:
        """Its proxy stays in service, so new connections wait for the worker's replacement."""
        proxy = max(self._cluster.proxies, key=lambda each: len(each.child.worker_ids()))
        victim = self._random.choice(before := proxy.child.worker_ids())
        self._evidence[proxy].killed_at.append(monotonic())
        self._evidence[proxy].rss_bytes.clear()
        os.kill(victim, signal.SIGKILL)

        async def is_replaced() -> bool:
            return len(set(proxy.child.worker_ids()) - {victim}) == len(before)

        await until(is_replaced, START_SECONDS, "a worker to be replaced")

    async def _restart_proxy(self) -> None:
        """Requests still come for a moment after the signal. None may be lost."""
        proxy = self._random.choice(self._cluster.proxies)
        proxy.child.process.terminate()
        await asyncio.sleep(_BRIEF_SECONDS)
        self.out_of_service.add(proxy)
        if (status := await exit_status(proxy.child)) != 0:
            raise Failed(f"After SIGTERM, the exit status of {proxy.child.name} was {status}.")
        await self._start_again(proxy)

    async def _start_again(self, proxy: Kvgate) -> None:
        evidence, log = self._evidence[proxy], proxy.child.stdout.read_bytes()
        os.truncate(proxy.child.stdout, log.rfind(b"\n") + 1)  # a kill may cut a line
        evidence.num_earlier_lines = log.count(b"\n")
        evidence.rss_bytes.clear()
        await asyncio.sleep(_BRIEF_SECONDS)
        proxy.child.start()
        await proxy.wait_until_ready()
        self.out_of_service.remove(proxy)

    async def _reload(self) -> None:
        """A broken file; then a replica and a tenant go, and limits change; then all is back."""
        changed = copy.deepcopy(self._cluster.settings)
        changed["upstreams"].pop(self._random.randrange(len(changed["upstreams"])))
        del changed["tenants"][GUEST]
        for tenant in changed["tenants"].values():
            tenant["priority"] = self._random.choice(["interactive", "standard", "batch"])
            tenant["max_concurrent"] = self._random.choice([None, 4, 64])
        for settings, result in (
            (changed | {"queue": "broken"}, "refused"),
            (changed, "applied"),
            (self._cluster.settings, "applied"),
        ):
            before = [_reloads(await proxy.metrics(), result) for proxy in self._cluster.proxies]
            self._cluster.configure(settings)
            for proxy in self._cluster.proxies:
                proxy.child.process.send_signal(signal.SIGHUP)
            for proxy, count in zip(self._cluster.proxies, before, strict=True):
                await wait_for_metrics(proxy, partial(_has_reloaded, result, count), "reload")
            await asyncio.sleep(self._random.uniform(0, _BRIEF_SECONDS))


async def exit_status(child: Child) -> int | None:
    """None if it does not exit."""
    try:
        return await asyncio.to_thread(child.process.wait, START_SECONDS)
    except subprocess.TimeoutExpired:
        return None


def _reloads(samples: list[Sample], result: str) -> float:
    reloads = (sample for sample in samples if sample.name == "kvgate_reloads_total")
    return next(sample.value for sample in reloads if sample.labels["result"] == result)


def _has_reloaded(result: str, count_before: float, samples: list[Sample]) -> bool:
    return _reloads(samples, result) > count_before


async def _restart(child: Child) -> None:
    child.kill()
    await asyncio.sleep(_BRIEF_SECONDS)
    child.start()


async def _freeze(child: Child, seconds: float) -> None:
    child.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(seconds)
    child.process.send_signal(signal.SIGCONT)
