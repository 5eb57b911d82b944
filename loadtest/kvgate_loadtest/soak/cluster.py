"""Two proxies, their store and their replicas, each a process of its own."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prometheus_client.samples import Sample

from kvgate_loadtest.processes import START_SECONDS, Child, Failed, Host, Kvgate, local_url, until


@dataclass(frozen=True)
class Replica:
    url: str
    child: Child


def store_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def key_of(tenant: str) -> str:
    return f"sk-{tenant}"


class Cluster:
    def __init__(
        self,
        host: Host,
        tenants: dict[str, dict[str, Any]],
        *,
        num_replicas: int,
        speed: float,
        num_blocks: int,
        with_store: bool = True,
        **sections: Any,
    ) -> None:
        """`sections` are further settings for the proxies."""
        self.host = host
        self.replicas = [self._replica(index, speed, num_blocks) for index in range(num_replicas)]
        self.store_url = f"unix://{host.folder / 'store.sock'}"
        self.store = self._store() if with_store else None
        self.settings: dict[str, Any] = sections | {
            "upstreams": [{"url": r.url, "name": r.child.name} for r in self.replicas],
            "tenants": {name: {"api_keys": [key_of(name)], **own} for name, own in tenants.items()},
            **({"store": {"url": self.store_url}} if with_store else {}),
        }
        self.proxies = [Kvgate(host, f"proxy-{index}", self.settings) for index in range(2)]

    async def wait_until_whole(self) -> None:
        """Until each proxy has every replica in service, and reaches the store."""

        def is_whole(samples: list[Sample]) -> bool:
            ups = [s.value for s in samples if s.name in ("kvgate_upstream_up", "kvgate_store_up")]
            return ups == [1] * (len(self.replicas) + bool(self.store))

        for replica in self.replicas:
            await self.host.wait_until_serving(replica.child, f"{replica.url}/health")
        for proxy in self.proxies:
            await proxy.wait_until_ready()
            await wait_for_metrics(proxy, is_whole, "have its replicas and its store")

    def _replica(self, index: int, speed: float, num_blocks: int) -> Replica:
        port = self.host.reserve_port()
        argv = (sys.executable, "-m", "kvgate_loadtest.soak.replica", port, speed, num_blocks)
        return Replica(local_url(port), self.host.spawn(f"replica-{index}", *argv))

    def _store(self) -> Child:
        if not (program := store_program()):
            raise Failed("Neither redis-server nor valkey-server is on PATH.")
        socket = self.store_url.removeprefix("unix://")
        return self.host.spawn("store", program, "--port", 0, "--unixsocket", socket, "--save", "")


async def wait_for_metrics(proxy: Kvgate, test: Callable[[list[Sample]], bool], what: str) -> None:
    async def holds() -> bool:
        return test(await proxy.metrics())

    await until(holds, START_SECONDS, f"{proxy.child.name} to {what}")
