"""One run: look at the endpoint, warm it up, play the traffic while watching, make the record."""

import asyncio
import platform
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Protocol

from kvgate_loadtest.load import probe, sweep
from kvgate_loadtest.load.client import Client
from kvgate_loadtest.load.plan import Plan
from kvgate_loadtest.load.record import Endpoint, Entry, Given, Record
from kvgate_loadtest.load.target import Target, open_session
from kvgate_loadtest.load.traffic import Traffic
from kvgate_loadtest.load.warmup import warm_up
from kvgate_loadtest.results import summarise, summarise_by_tenant

_SAMPLE_SECONDS = 1.0
_TICK_SECONDS = 0.2


class Display(Protocol):
    def starting(self, plan: Plan, endpoint: Endpoint, traffic: Traffic) -> None: ...

    def progress(self, seconds: float, ledger: list[Entry]) -> None: ...


async def run(
    plan: Plan, traffic: Traffic, target: Target, given: Given, display: Display
) -> Record:
    """Cancelling it after the warm-up ends the run early, and still gives its record."""
    async with open_session() as http:
        endpoint = await probe.describe(http, target, traffic.tenants[0])
        target = replace(target, model=endpoint.model)
        plan = await warm_up(http, target, plan, traffic.tenants)
        watcher = probe.Watcher(http, (replica.url for replica in endpoint.replicas))
        await watcher.sample(0)
        display.starting(plan, endpoint, traffic)

        started_at = datetime.now(UTC).replace(microsecond=0)
        client = Client(http, target, plan)
        watch = _Watch(client, watcher, display)
        interrupted = await watch.play(traffic)
    return Record(
        kvgate_version=version("kvgate"),
        python_version=platform.python_version(),
        started_at=started_at,
        interrupted=interrupted,
        given=given,
        plan=plan,
        endpoint=endpoint,
        shape=traffic.shape,
        notes=traffic.notes,
        max_lag_seconds=round(watch.max_lag_seconds, 3),
        preemptions=watcher.samples[-1].preemptions if watcher.samples else None,
        summary=summarise(client.ledger, plan.objective),
        tenants=summarise_by_tenant(client.ledger, plan.objective),
        steps=traffic.steps,
        knee=sweep.knee(traffic.steps),
        samples=watcher.samples,
        requests=client.ledger,
    )


class _Watch:
    """Plays traffic while it samples the replicas, shows progress and measures its own lag."""

    def __init__(self, client: Client, watcher: probe.Watcher, display: Display) -> None:
        self.max_lag_seconds = 0.0
        self._client = client
        self._watcher = watcher
        self._display = display

    async def play(self, traffic: Traffic) -> bool:
        """Whether it was interrupted."""
        try:
            async with asyncio.TaskGroup() as group:
                loops = [group.create_task(self._sample()), group.create_task(self._tick())]
                await traffic.play(self._client)
                for loop in loops:
                    loop.cancel()
            await self._watcher.sample(self._client.now())
        except asyncio.CancelledError:
            return True
        return False

    async def _sample(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            await self._watcher.sample(self._client.now())

    async def _tick(self) -> None:
        while True:
            due = self._client.now() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            self.max_lag_seconds = max(self.max_lag_seconds, self._client.now() - due)
            self._display.progress(self._client.now(), self._client.ledger)
