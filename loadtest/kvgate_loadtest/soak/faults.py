"""What goes wrong around the proxies. Each fault returns once they have recovered from it."""

import asyncio
import copy
import random
import signal
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from prometheus_client.samples import Sample

from kvgate_loadtest.processes import Child
from kvgate_loadtest.soak.cluster import Cluster, wait_for_metrics
from kvgate_loadtest.soak.traffic import GUEST

STALL_SECONDS = 0.75  # the proxies' setting. They call a replica hung after twice this
_HANG_SECONDS = 2 * STALL_SECONDS + 0.5
_BRIEF_SECONDS = 0.5


class Faults:
    def __init__(self, cluster: Cluster, seed: int) -> None:
        self._cluster = cluster
        self._random = random.Random(f"faults {seed}")
        self.kinds: dict[str, Callable[[], Awaitable[None]]] = {
            "replica killed": lambda: _restart(self._any_replica()),
            "replica frozen": lambda: _freeze(self._any_replica(), _HANG_SECONDS),
            "engine hung": partial(self._tell_replica, "hang", _HANG_SECONDS),
            "scrapes broken": partial(self._tell_replica, "broken_scrapes", 3 * _BRIEF_SECONDS),
            "5xx replies": partial(self._tell_replica, "errors", _BRIEF_SECONDS),
            "store restarted": self._restart_store,
            "settings reloaded": self._reload,
        }

    def in_turn(self) -> Iterator[str]:
        """Every kind once, in a random order, and so on for ever."""
        while True:
            yield from self._random.sample(list(self.kinds), len(self.kinds))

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
            for proxy in self._cluster.proxies:
                proxy.configure(settings)
                proxy.child.process.send_signal(signal.SIGHUP)
            for proxy, count in zip(self._cluster.proxies, before, strict=True):
                await wait_for_metrics(proxy, partial(_has_reloaded, result, count), "reload")
            await asyncio.sleep(self._random.uniform(0, _BRIEF_SECONDS))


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
