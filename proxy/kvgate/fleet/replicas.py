"""The replicas, kept in step with the settings on one side and the admission core on the other."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from time import monotonic
from typing import Any

import aiohttp
from xxhash import xxh3_64_hexdigest

from kvgate.admission import PoolSpec
from kvgate.fleet.booking import Bookings
from kvgate.fleet.catalog import Catalog, Target
from kvgate.fleet.directory import Directory
from kvgate.fleet.resuming import Resuming
from kvgate.fleet.tokenizers import Counters
from kvgate.settings import Settings, UpstreamSettings, urls
from kvgate.upstream import Address, Engine, Replica, Scrape, UpstreamError, VllmClient

log = logging.getLogger(__name__)

DNS_SECONDS = 5.0
_REFRESH_GAP_SECONDS = 0.25
_REFRESH_WAIT_SECONDS = 1.0
_MAX_OFFERS = 8  # at once, so that a flood of made-up names does not become vLLM's problem
_MAX_NAME_CHARS = 256
_IDLE_SCRAPE_SECONDS = 1.0
_PACE_WARNING_SECONDS = 600.0
_PROBE_WAIT_SECONDS = 1.0  # a replica that is busy serves meanwhile, and is probed on
_PROBE_GAP_SECONDS = 5.0
_EMPTY_CHECK_SECONDS = 0.5  # in which workers hear of a drain, and say what they have running


@dataclass(frozen=True, slots=True)
class Pool:
    """One engine, as the admission core knows it."""

    replica: Replica
    engine: Engine
    model: str
    spec: PoolSpec
    available: bool
    resuming: Resuming


class Fleet:
    def __init__(
        self,
        settings: Settings,
        session: aiohttp.ClientSession,
        bookings: Bookings,
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self.catalog = Catalog([], {})
        self.counters = Counters(lambda: self.catalog)
        self.replicas: dict[Replica, UpstreamSettings] = {}
        self.draining: set[Replica] = set()  # removed, with requests still running
        self.pools: dict[str, Pool] = {}
        self.resuming: dict[Replica, Resuming] = {}
        self.protected: list[Replica] = []
        self.has_served = asyncio.Event()
        self._settings = settings
        self._session = session
        self._bookings = bookings
        self._admission = bookings.admission
        self._spawn = spawn
        self._directory = Directory()
        self._by_address: dict[Address, Replica] = {}
        self._refresh: asyncio.Task[None] | None = None
        self._refreshed_at = self._pace_warning_at = 0.0
        self._offers: dict[str, asyncio.Task[None]] = {}
        self._change = asyncio.Event()

    @property
    def stall_seconds(self) -> float:
        return self._settings.timeouts.stall_seconds

    @property
    def problem(self) -> str | None:
        """Why nothing can be served, if so."""
        if any(replica.takes_requests for replica in self.replicas):
            return None
        reasons = (
            f"{r.name}: {'it is drained' if r.is_drained else r.problem or 'starting'}"
            for r in self.replicas
        )
        return "; ".join(reasons) or "no upstream's name resolves"

    @property
    def group(self) -> str:
        """The same for proxies whose upstreams are. One on loopback is this host's alone."""
        upstreams = self._settings.upstreams
        names = sorted(each.name for each in upstreams)
        names += [socket.gethostname()] * any(urls.is_local(each.url) for each in upstreams)
        return xxh3_64_hexdigest("\n".join(names).encode())

    def doubt(self, name: str) -> None:
        """Another process has set this pool's replica aside."""
        if (pool := self.pools.get(name)) and pool.replica.up:
            pool.engine.expect_answer(monotonic())
            self._spawn(self._examine(pool))

    async def run(self) -> None:
        self._update_members()
        while True:
            await self._look_up()
            await asyncio.sleep(DNS_SECONDS)

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        if any(upstream.discover for upstream in settings.upstreams):
            self._spawn(self._look_up())  # old replicas stay until a new name has been resolved
            self.changed()
        else:
            self._update_members()

    async def refresh_models(self) -> None:
        """Look for new adapters now. Callers share one look-up, so vLLM sees only a few."""
        if self._refresh is None or self._refresh.done():
            self._refresh = self._spawn(self._refresh_models())
        await asyncio.wait([self._refresh], timeout=_REFRESH_WAIT_SECONDS)

    async def offer_adapter(self, name: str, seconds: float) -> None:
        """With a LoRA resolver, vLLM loads an adapter when a request first names it."""
        if name not in self._offers:
            if len(self._offers) >= _MAX_OFFERS or len(name) > _MAX_NAME_CHARS:
                return
            self._offers[name] = self._spawn(self._offer(name))
        await asyncio.wait([self._offers[name]], timeout=seconds)

    def expects(self, name: str | None) -> bool:
        """Whether the settings name this model, and a replica not yet reached may have it."""
        named = any(name in (key, *model.aliases) for key, model in self._settings.models.items())
        return (
            named and name not in self.catalog.targets and not all(r.facts for r in self.replicas)
        )

    def can_serve(self, target: Target) -> bool:
        return target.reachable and self.counters.get(target.model) is not None

    async def wait_for_arrivals(self, until: Callable[[], bool], seconds: float) -> None:
        """Bridges the moment between a replica's being added and its being known."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not until() and any(replica.arriving for replica in self.replicas):
                    await self._change.wait()

    def scrape_interval_seconds(self, replica: Replica) -> float:
        pools = [engine.pool for engine in replica.engines if self._pool_of(engine)]
        return min(
            map(self._admission.scrape_interval_seconds, pools), default=_IDLE_SCRAPE_SECONDS
        )

    async def prepare(self, replica: Replica, *, restarted: bool) -> None:
        if replica.facts is None or replica not in self.replicas:
            return
        model, override = replica.facts.model, self.replicas[replica].kv_cache_tokens
        for name, value, source in replica.facts.describe(override):
            log.info("%s %s: %s (%s)", replica.name, name, value, source)
        if warning := replica.facts.capacity(override).warning:
            log.warning("%s: %s", replica.name, warning)
        if restarted:
            for engine in filter(self._pool_of, replica.engines):
                self._admission.forget_cache(engine.pool)
        # A restart may have changed the chat template, which nothing but a comparison shows.
        alone = not any(other.up for other in self.catalog.bases[model].replicas)
        await self.counters.open(model, self._settings, again=restarted and alone)
        if replica in self.resuming:  # its flags may have changed
            self.resuming.pop(replica).close()
        self.changed()
        if replica in self.resuming:
            await asyncio.wait([self._spawn(self._probe(replica))], timeout=_PROBE_WAIT_SECONDS)

    def observed(self, replica: Replica, scrape: Scrape, now: float) -> None:
        for engine in filter(self._pool_of, replica.engines):
            if reading := scrape.readings.get(engine.rank):
                self._admission.observe(engine.pool, reading, now)
                self._warn_of_pace(replica, engine, now)
        self._bookings.poll(now)

    def changed(self) -> None:
        self.catalog = Catalog(self.replicas, self._settings.models)
        self.protected = [r for r in self.replicas if r.facts and r.facts.listing.protected]
        before, self.pools = self.pools, self._wanted_pools()
        for name, old in before.items():
            new = self.pools.get(name)
            if new is None or new.engine is not old.engine or new.model != old.model:
                self._admission.remove_pool(name)
        for name, pool in self.pools.items():
            if pool != before.get(name):
                self._admission.set_pool(pool.model, name, pool.spec)
                self._admission.set_available(name, pool.available)
        if self.problem is None:
            self.has_served.set()
        self._change.set()
        self._change = asyncio.Event()
        self._bookings.poll(monotonic())
        for replica in self.replicas:
            for engine in replica.engines if replica.is_drained else ():
                for call in list(engine.calls):
                    call.leave()

    async def _examine(self, pool: Pool) -> None:
        await pool.replica.examine(pool.engine)

    async def _probe(self, replica: Replica) -> None:
        resuming = self.resuming.get(replica)
        while resuming is not None and self.resuming.get(replica) is resuming:
            try:
                await resuming.probe(self.stall_seconds)
            except UpstreamError:
                await asyncio.sleep(_PROBE_GAP_SECONDS)
                continue
            verdict = "yes" if resuming.is_able else f"no, {resuming.problem}"
            log.info("%s continues answers: %s (a probe)", replica.name, verdict)
            self.changed()
            return

    async def _await_empty(self, replica: Replica) -> None:
        log.info("Draining %s, with %d running requests.", replica.name, replica.num_calls)
        await asyncio.sleep(_EMPTY_CHECK_SECONDS)
        while replica.is_drained and replica.num_calls:  # noqa: ASYNC110
            await asyncio.sleep(_EMPTY_CHECK_SECONDS)
        if replica.is_drained:
            log.info("%s has drained, and can be stopped.", replica.name)

    def _warn_of_pace(self, replica: Replica, engine: Engine, now: float) -> None:
        if now >= self._pace_warning_at and self._admission.is_gap_unreachable(engine.pool):
            self._pace_warning_at = now + _PACE_WARNING_SECONDS
            log.warning(
                "%s cannot reach a tenant's max_token_gap_ms: decoding alone takes too much of it. "
                "Its streams get the best pace that keeps it working.",
                replica.name,
            )

    def _pool_of(self, engine: Engine) -> Pool | None:
        """None for a removed replica's engine, whose name may have passed to a new one."""
        pool = self.pools.get(engine.pool)
        return pool if pool and pool.engine is engine else None

    def _wanted_pools(self) -> dict[str, Pool]:
        pools = {}
        for replica, upstream in self.replicas.items():
            if (facts := replica.facts) is None:
                continue
            fallback = self._settings.limits.fallback_max_num_seqs
            spec = facts.pool_spec(upstream.kv_cache_tokens, upstream.max_num_seqs, fallback)
            if replica not in self.resuming:
                self.resuming[replica] = Resuming(replica.client, replica.name, facts.model)
            state = replica.takes_requests, self.resuming[replica]
            for engine in replica.engines:
                pools[engine.pool] = Pool(replica, engine, facts.model, spec, *state)
        return pools

    async def _look_up(self) -> None:
        await self._directory.look_up(self._settings.upstreams)
        self._update_members()

    def _update_members(self) -> None:
        members = self._directory.members(self._settings.upstreams)
        for address in self._by_address.keys() - members.keys():
            self.draining.add(gone := self._by_address.pop(address))
            log.info("Removed %s. Its %d running requests will finish.", gone.name, gone.num_calls)
            gone.retire()
        self.replicas = {}
        for address, upstream in members.items():
            replica = self._by_address.get(address) or self._add(address)
            key = upstream.api_key
            replica.client.api_key = key.get_secret_value() if key else None
            replica.client.connections.tls = upstream.tls.context if upstream.tls else None
            self.replicas[replica] = upstream
            if upstream.drain and not replica.is_drained:
                self._spawn(self._await_empty(replica))
            replica.is_drained = upstream.drain
        self.changed()
        for model in filter(self.counters.get, self.catalog.bases):  # its window may have changed
            self._spawn(self.counters.open(model, self._settings))

    def _add(self, address: Address) -> Replica:
        seconds = self._settings.timeouts.connect_seconds
        client = VllmClient(self._session, address.url, host=address.host, lookup_seconds=seconds)
        replica = self._by_address[address] = Replica(address.name, client, self)
        self._spawn(self._follow(replica))
        return replica

    async def _offer(self, name: str) -> None:
        async def offer_to(replica: Replica) -> None:
            if await replica.client.has_model(name, self.stall_seconds):
                await replica.refresh_models()

        try:
            offers = (offer_to(replica) for replica in self.replicas if replica.up)
            await asyncio.gather(*offers, return_exceptions=True)
        finally:
            del self._offers[name]

    async def _follow(self, replica: Replica) -> None:
        await replica.run()
        self.draining.discard(replica)
        if resuming := self.resuming.pop(replica, None):
            resuming.close()
        log.info("%s has drained, and can be stopped.", replica.name)

    async def _refresh_models(self) -> None:
        await asyncio.sleep(max(self._refreshed_at + _REFRESH_GAP_SECONDS - monotonic(), 0))
        self._refreshed_at = monotonic()
        # A replica that fails here is left to its own health checks.
        lookups = (replica.refresh_models() for replica in self.replicas if replica.up)
        await asyncio.gather(*lookups, return_exceptions=True)
