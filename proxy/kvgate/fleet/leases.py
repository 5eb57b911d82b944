"""With a store, proxies divide each engine's KV cache among themselves by demand."""

import asyncio
from time import monotonic

from kvgate.admission import ModelStatus
from kvgate.fleet.booking import Bookings
from kvgate.fleet.replicas import Fleet
from kvgate.tenancy import Store

LEASE_SECONDS = 0.5


async def renew_leases(store: Store, fleet: Fleet, bookings: Bookings) -> None:
    admission = bookings.admission
    while True:
        wanted: dict[str, float] = {}
        for model in admission.status(monotonic()):
            wanted |= demands(model)
        shares = await store.lease_shares(wanted)
        for pool in shares.keys() & fleet.pools.keys():
            admission.set_share(pool, shares[pool])
        bookings.poll(monotonic())
        await asyncio.sleep(LEASE_SECONDS)


def demands(model: ModelStatus) -> dict[str, float]:
    """For each pool, what runs there and its part of the queue, as a fraction of its capacity."""
    pools = [pool for pool in model.pools if pool.available]
    total_tokens = sum(pool.capacity_tokens or 0 for pool in pools)
    num_waiting = sum(tenant.num_waiting for tenant in model.tenants)
    fractions = {}
    for pool in pools:
        by_tokens = by_sequences = 0.0
        if pool.capacity_tokens:
            queued = model.waiting_tokens / total_tokens
            by_tokens = pool.reserved_tokens / pool.capacity_tokens + queued
        if pool.max_num_seqs:
            by_sequences = (pool.num_running + num_waiting / len(pools)) / pool.max_num_seqs
        fractions[pool.name] = max(by_tokens, by_sequences)
    return fractions
