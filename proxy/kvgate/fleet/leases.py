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
        for name in shares.keys() & fleet.pools.keys():
            admission.set_share(name, shares[name])
        bookings.poll(monotonic())
        await asyncio.sleep(LEASE_SECONDS)


def demands(model: ModelStatus) -> dict[str, float]:
    """For each engine, what runs there and its part of the queue, as a fraction of its capacity."""
    engines = [engine for engine in model.engines if engine.available]
    total_tokens = sum(engine.capacity_tokens or 0 for engine in engines)
    num_waiting = sum(tenant.num_waiting for tenant in model.tenants)
    fractions = {}
    for engine in engines:
        by_tokens = by_sequences = 0.0
        if engine.capacity_tokens:
            queued = model.waiting_tokens / total_tokens
            by_tokens = engine.reserved_tokens / engine.capacity_tokens + queued
        if engine.max_num_seqs:
            by_sequences = (engine.num_running + num_waiting / len(engines)) / engine.max_num_seqs
        fractions[engine.name] = max(by_tokens, by_sequences)
    return fractions
