"""Measures how two proxies share a tenant's quota, and how soon a killed one's share is free."""

import argparse
import asyncio
import itertools
import sys
from collections.abc import Awaitable
from functools import partial
from time import monotonic
from typing import Any

from kvgate_loadtest.processes import (
    START_SECONDS,
    Failed,
    Kvgate,
    open_host,
    run_command,
    total,
    until,
)
from kvgate_loadtest.soak.callers import complete, repeating
from kvgate_loadtest.soak.cluster import Cluster

TOKENS_PER_MINUTE = 60_000
QUOTA_TOLERANCE = 0.05
MAX_RELEASE_SECONDS = 15.0
_PATIENT = {"max_wait_seconds": 120, "standing_wait_seconds": 120}
_MAX_CONCURRENT = 2
_HALF, _MOST = (0.3, 0.6), 0.7  # of the KV cache


async def quota_ratio(seconds: float, *, with_store: bool) -> float:
    """The tokens served through both proxies against the quota, once the first burst is spent."""
    async with open_host() as host:
        tenants = {"metered": {"tokens_per_minute": TOKENS_PER_MINUTE}}
        cluster = Cluster(
            host, tenants, num_replicas=1, speed=20, num_blocks=4097, with_store=with_store
        )
        await cluster.wait_until_whole()
        num_served, lengths = 0, itertools.cycle(range(5, 35))

        async def send(proxy: Kvgate) -> None:
            nonlocal num_served
            num_tokens = await complete(cluster, proxy, "metered", 200, next(lengths))
            num_served += num_tokens

        async def is_spent() -> bool:
            statuses = [await proxy.status() for proxy in cluster.proxies]
            return all("rate_limit_exceeded" in status["totals"]["outcomes"] for status in statuses)

        async with repeating([partial(send, proxy) for proxy in cluster.proxies] * 4):
            await until(is_spent, START_SECONDS, "the quota to be spent")
            await asyncio.sleep(1)  # the burst's last answers
            began, num_served = monotonic(), 0
            await asyncio.sleep(seconds)
            return num_served / (TOKENS_PER_MINUTE * (monotonic() - began) / 60)


async def release_seconds() -> tuple[float, float]:
    """After one proxy is killed: until the other can use its concurrency, and its KV share."""
    async with open_host() as host:
        capped = _PATIENT | {"priority": "interactive", "max_concurrent": _MAX_CONCURRENT}
        tenants: dict[str, dict[str, Any]] = {"capped": capped, "flood": _PATIENT}
        cluster = Cluster(host, tenants, num_replicas=1, speed=1, num_blocks=2049)
        await cluster.wait_until_whole()
        victim, survivor = cluster.proxies

        async def victim_holds_all() -> bool:
            tenants = (await victim.status())["tenants"]
            return sum(tenant["num_running"] for tenant in tenants) == _MAX_CONCURRENT

        async def both_have_half() -> bool:
            return all([_HALF[0] < await _kv_share(p) < _HALF[1] for p in cluster.proxies])

        async def survivor_has_most() -> bool:
            return await _kv_share(survivor) > _MOST

        holds = [partial(complete, cluster, victim, "capped", 10, 4000)] * _MAX_CONCURRENT
        flood = [partial(complete, cluster, p, "flood", 500, 40) for p in cluster.proxies] * 100
        async with repeating(holds):
            await until(victim_holds_all, START_SECONDS, "the long requests to start")
            async with repeating(flood):
                waiter = asyncio.create_task(complete(cluster, survivor, "capped", 10, 1))
                await asyncio.sleep(3)  # several leases, so that the shares have settled
                await until(both_have_half, START_SECONDS, "the cache to be divided")
                if waiter.done():
                    raise Failed("The proxies do not share the tenant's concurrency.")
                victim.child.kill()
                grown = until(survivor_has_most, START_SECONDS, "the survivor's share to grow")
                return await asyncio.gather(_seconds_until(waiter), _seconds_until(grown))


async def _kv_share(proxy: Kvgate) -> float:
    metrics = await proxy.metrics()
    return total(metrics, "kvgate_kv_reserved_tokens") / total(metrics, "kvgate_kv_capacity_tokens")


async def _seconds_until(event: Awaitable[int | None]) -> float:
    began = monotonic()
    if await event == 0:
        raise Failed("The request that waited for concurrency was refused.")
    return monotonic() - began


async def measure(seconds: float) -> bool:
    shared = await quota_ratio(seconds, with_store=True)
    print(f"Tokens served against the quota, with a store: {shared:.3f}x", flush=True)
    print(f"Without a store: {await quota_ratio(seconds, with_store=False):.3f}x", flush=True)
    concurrency, kv = await release_seconds()
    print(f"After kill -9, a request that waited for its concurrency ends in {concurrency:.1f} s")
    print(f"The other proxy goes from half the KV cache to over {_MOST:.0%} in {kv:.1f} s")
    return abs(shared - 1) <= QUOTA_TOLERANCE and max(concurrency, kv) <= MAX_RELEASE_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser("python -m kvgate_loadtest.soak.sharing", description=__doc__)
    parser.add_argument("--seconds", type=int, default=20, help="of each quota run (default: 20)")
    options = parser.parse_args()
    if not 1 <= options.seconds <= 3600:
        parser.error("--seconds must be from 1 to 3600")
    if not run_command(measure(options.seconds)):
        sys.exit(f"FAILED: the limits are {QUOTA_TOLERANCE:.0%} and {MAX_RELEASE_SECONDS:g} s.")


if __name__ == "__main__":
    main()
