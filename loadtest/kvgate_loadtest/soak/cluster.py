"""Proxies, their store and their replicas, each a process of its own."""

import shutil
import sys
from collections.abc import Callable, Sequence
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


def start_store(host: Host, url: str) -> Child:
    if not (program := store_program()):
        raise Failed("Neither redis-server nor valkey-server is on PATH.")
    socket = url.removeprefix("unix://")
    return host.spawn("store", program, "--port", 0, "--unixsocket", socket, "--save", "")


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
        workers: Sequence[int] = (1, 1),
        with_store: bool = True,
        with_wires: bool = False,
        **sections: Any,
    ) -> None:
        """`workers` has a number for each proxy, and `sections` are further settings for all."""
        self.host = host
        self.replicas = [self._replica(index, speed, num_blocks) for index in range(num_replicas)]
        self.store_url = f"unix://{host.folder / 'store.sock'}"
        self.store = start_store(host, self.store_url) if with_store else None
        self.settings: dict[str, Any] = sections | {
            "upstreams": [{"url": r.url, "name": r.child.name} for r in self.replicas],
            "tenants": {name: {"api_keys": [key_of(name)], **own} for name, own in tenants.items()},
            **({"store": {"url": self.store_url}} if with_store else {}),
        }
        self.proxies: list[Kvgate] = []
        self.wires: dict[Kvgate, Child] = {}
        self._own_settings: dict[Kvgate, dict[str, Any]] = {}
        for num_workers in workers:
            self._add_proxy(num_workers, with_wire=with_wires)

    def configure(self, settings: dict[str, Any]) -> None:
        for proxy, own in self._own_settings.items():
            proxy.configure(settings | own)

    async def decider(self, among: Sequence[Kvgate] = ()) -> Kvgate:
        """Waits until one of them decides, and the rest follow."""
        proxies, roles = among or self.proxies, list[str | None]()

        async def agree() -> bool:
            roles[:] = [await proxy.role() for proxy in proxies]
            return "decider" in roles and roles.count("follower") == len(roles) - 1

        await until(agree, START_SECONDS, "one proxy to decide, and the rest to follow")
        return proxies[roles.index("decider")]

    async def wait_until_whole(self) -> None:
        """Until each proxy has every replica in service, and the store, and one decides."""

        def is_whole(samples: list[Sample]) -> bool:
            ups = [s.value for s in samples if s.name in ("kvgate_upstream_up", "kvgate_store_up")]
            return ups == [1] * (len(self.replicas) + bool(self.store))

        for replica in self.replicas:
            await self.host.wait_until_serving(replica.child, f"{replica.url}/health")
        for proxy in self.proxies:
            await proxy.wait_until_ready()
            await wait_for_metrics(proxy, is_whole, "have its replicas and its store")
        if self.store:
            await self.decider()

    def _add_proxy(self, num_workers: int, *, with_wire: bool) -> None:
        name, own = f"proxy-{len(self.proxies)}", dict[str, Any](workers=num_workers)
        if with_wire:
            path = self.host.folder / f"{name}.sock"
            argv = ("-m", "kvgate_loadtest.soak.wire", path, self.store_url.removeprefix("unix://"))
            wire = self.host.spawn(f"{name}-wire", sys.executable, *argv)
            own["store"] = {"url": f"unix://{path}"}
        self.proxies.append(proxy := Kvgate(self.host, name, self.settings | own))
        self._own_settings[proxy] = own
        if with_wire:
            self.wires[proxy] = wire

    def _replica(self, index: int, speed: float, num_blocks: int) -> Replica:
        port = self.host.reserve_port()
        argv = (sys.executable, "-m", "kvgate_loadtest.soak.replica", port, speed, num_blocks)
        return Replica(local_url(port), self.host.spawn(f"replica-{index}", *argv))


async def wait_for_metrics(proxy: Kvgate, test: Callable[[list[Sample]], bool], what: str) -> None:
    async def holds() -> bool:
        return test(await proxy.metrics())

    await until(holds, START_SECONDS, f"{proxy.child.name} to {what}")
