"""Follows one vLLM server: brings it into service, scrapes it, and sets it aside when it fails.

    down, asleep, hung --answers look-ups--> warming --answers a one-token request--> up

Every way back goes through discovery and warm-up, so a restart with other settings needs no
case of its own.
"""

import asyncio
import errno
import logging
from dataclasses import replace
from enum import StrEnum
from time import monotonic
from typing import Protocol

from xxhash import xxh32_hexdigest

from kvgate.upstream.client import Failing, KeyRefused, Unreachable, UpstreamError, VllmClient
from kvgate.upstream.discovery import Facts, discover, list_models
from kvgate.upstream.engine import Engine
from kvgate.upstream.metrics import Scrape
from kvgate.upstream.pool import CannotConnect

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
RETRY_SECONDS = 0.5
RECHECK_SECONDS = 5.0  # /health and /v1/models
EXAMINE_SECONDS = 2.0  # a replica that fails does so at once, and a slow one is not failing
_OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)


class State(StrEnum):
    DOWN = "down"
    ASLEEP = "asleep"
    HUNG = "hung"
    WARMING = "warming"
    UP = "up"


class Owner(Protocol):
    """Whoever routes requests to the replica."""

    @property
    def stall_seconds(self) -> float: ...

    def scrape_interval_seconds(self, replica: "Replica") -> float: ...

    async def prepare(self, replica: "Replica", *, restarted: bool) -> None:
        """The replica is warm, and will be up once this returns."""

    def changed(self) -> None:
        """A replica's state or facts have changed."""

    def observed(self, replica: "Replica", scrape: Scrape, now: float) -> None: ...


class Replica:
    def __init__(self, name: str, client: VllmClient, owner: Owner) -> None:
        self.name = name
        self.tag = xxh32_hexdigest(name.encode())  # stands for it where its address must not show
        self.client = client
        self.state = State.DOWN
        self.problem: str | None = None  # why it is not up
        self.lacks_key = False
        self.num_workers_calls = 0  # as they last said
        self.is_drained = False  # by its settings
        self.facts: Facts | None = None  # the last known, also while it is away
        self.engines = [Engine(0, f"{name}/0")]
        self.scraped_at = monotonic()
        self._owner = owner
        self._scrape = Scrape()
        self._scrape_fails = False
        self._restarted = False
        self._recheck_at = 0.0
        self._retired = False
        self._examinations: dict[Engine, asyncio.Task[None]] = {}
        self._default_max_tokens: asyncio.Task[int | None] | None = None
        self._first_rank = 0  # the engine that its rank header calls 0

    @property
    def up(self) -> bool:
        return self.state is State.UP

    @property
    def takes_requests(self) -> bool:
        return self.up and not self.is_drained

    @property
    def arriving(self) -> bool:
        """Whether it is on its way up: newly added or warming, with nothing against it so far."""
        return self.state is State.WARMING or (self.problem is None and not self.up)

    @property
    def num_calls(self) -> int:
        return self.num_workers_calls + sum(len(engine.calls) for engine in self.engines)

    def pin(self, engine: Engine) -> int | None:
        """The rank that sends a request to `engine`, if the server has a choice."""
        return engine.rank - self._first_rank if len(self.engines) > 1 else None

    async def run(self) -> None:
        """Returns once the replica is retired and its last call has ended."""
        follower = asyncio.create_task(self._follow())
        try:
            while not self._retired or self.num_calls:
                await asyncio.sleep(TICK_SECONDS)
                for engine in self.engines:
                    if engine.quiet_seconds(monotonic()) > self._owner.stall_seconds:
                        await self._test_for_hang(engine)
        finally:
            self.client.connections.close()
            tasks = [follower, *self._examinations.values(), self._default_max_tokens]
            await asyncio.gather(*(t for t in tasks if t and t.cancel()), return_exceptions=True)

    def retire(self) -> None:
        self._retired = True

    def suspect(self) -> None:
        """A request has failed here: check its health now."""
        self._recheck_at = 0.0

    async def examine(self, engine: Engine) -> bool:
        """A request has failed here. False if a probe does too, and the replica is set aside.

        /health cannot tell: it says 200 for as long as vLLM drains.
        """
        self.suspect()
        if self.up:
            if engine not in self._examinations:
                self._examinations[engine] = asyncio.create_task(self._examine(engine))
            await asyncio.wait([self._examinations[engine]])
        return self.up

    async def default_max_tokens(self) -> int | None:
        """The model's own output limit, asked for once each time that the replica comes up."""
        self._default_max_tokens = self._default_max_tokens or asyncio.create_task(
            self._ask_limit()
        )
        return await asyncio.shield(self._default_max_tokens)

    async def is_alive(self) -> bool:
        try:
            await self.client.check_health()
        except UpstreamError:
            return False
        return True

    def cannot_connect(self, error: CannotConnect) -> None:
        if getattr(error.__cause__, "errno", None) in _OUR_LIMITS:
            return  # the proxy is out of sockets, which is no fault of the replica
        if self.up:
            self.set_aside(State.DOWN, "a request could not connect")

    def set_aside(self, state: State, problem: str) -> None:
        if problem != self.problem:
            verb = "Waiting for" if self.facts is None else "Setting aside"
            log.warning("%s %s: %s.", verb, self.name, problem)
        self._enter(state, problem)

    async def refresh_models(self) -> None:
        """Picks up adapters that were loaded or unloaded. Raises `UpstreamError`."""
        listing = await list_models(self.client)
        if self.facts is None or listing == self.facts.listing:
            return
        if replace(listing, adapters=()) != replace(self.facts.listing, adapters=()):
            self._note_restart()
            return
        log.info("%s adapters: %s (/v1/models)", self.name, ", ".join(listing.adapters) or "none")
        self.facts = replace(self.facts, listing=listing)
        self._owner.changed()

    def _enter(self, state: State, problem: str | None) -> None:
        self.state, self.problem = state, problem
        self._owner.changed()

    def _note_restart(self) -> None:
        self._restarted = True
        self.set_aside(State.WARMING, "vLLM has restarted")

    async def _examine(self, engine: Engine) -> None:
        assert self.facts is not None
        try:
            await self.client.probe(self.facts.model, self.pin(engine), EXAMINE_SECONDS)
        except UpstreamError as error:
            if isinstance(error, Failing | Unreachable):
                self.set_aside(State.DOWN, str(error))
        finally:
            del self._examinations[engine]

    async def _ask_limit(self) -> int | None:
        assert self.facts is not None
        try:
            return await self.client.default_max_tokens(self.facts.model)
        except UpstreamError:
            self._default_max_tokens = None
            return None

    async def _follow(self) -> None:
        while True:
            try:
                await (self._watch() if self.up else self._bring_up())
                self.lacks_key = False
            except UpstreamError as error:
                self.lacks_key = isinstance(error, KeyRefused)
                self.set_aside(State.DOWN, str(error))
            except Exception:
                log.exception("Following %s failed.", self.name)
                self.set_aside(State.DOWN, "an internal error")
            if self.state not in (State.UP, State.WARMING):
                await asyncio.sleep(RETRY_SECONDS)

    async def _bring_up(self) -> None:
        await self.client.check_health()
        facts = await discover(self.client)
        if facts.scrape.asleep:
            self.set_aside(State.ASLEEP, "it is asleep")
            return
        self._adopt(facts)
        await self._find_first_rank(facts)
        await asyncio.gather(*(self._warm_up(facts, engine) for engine in self.engines))
        self._enter(State.WARMING, self.problem)
        await self._owner.prepare(self, restarted=self._restarted)
        self._restarted, self._default_max_tokens = False, None
        self._recheck_at = monotonic() + RECHECK_SECONDS
        self._enter(State.UP, None)
        log.info("%s is up.", self.name)
        await self._try_scrape()

    def _adopt(self, facts: Facts) -> None:
        self._restarted |= facts.scrape.follows_restart(self._scrape)
        if self.facts is not None:
            self._restarted |= facts.listing != self.facts.listing
            if not facts.scrape.readings and not self._restarted:
                facts = replace(facts, scrape=self.facts.scrape)  # only its metrics are away
        self.facts, self._scrape = facts, facts.scrape
        known = {engine.rank: engine for engine in self.engines}
        self.engines = [known.get(r) or Engine(r, f"{self.name}/{r}") for r in facts.ranks]
        if not facts.scrape.readings:
            self.engines[0].reading = None
        self._owner.changed()

    async def _find_first_rank(self, facts: Facts) -> None:
        """On a second node, metrics have global ranks. The header may take those, or local ones."""
        ranks, self._first_rank = facts.ranks, 0
        if len(ranks) > 1 and min(ranks):
            takes_global = await self.client.probe(
                facts.model, max(ranks), self._owner.stall_seconds
            )
            self._first_rank = 0 if takes_global else min(ranks)

    async def _warm_up(self, facts: Facts, engine: Engine) -> None:
        try:
            await self.client.probe(facts.model, self.pin(engine), self._owner.stall_seconds)
        except Failing:
            raise  # though its counters move, as those of one that drains do
        except UpstreamError:
            # A server that is too busy with other clients to take the request is warm already.
            before = facts.scrape.readings.get(engine.rank)
            after = (await self.client.scrape()).readings.get(engine.rank)
            if not (before and after) or (after.generation_tokens_total or 0) <= (
                before.generation_tokens_total or 0
            ):
                raise
        engine.reset_quiet(monotonic())

    async def _watch(self) -> None:
        began = monotonic()
        while self.up and monotonic() < self._recheck_at:
            if monotonic() - began >= self._owner.scrape_interval_seconds(self):
                break
            await asyncio.sleep(TICK_SECONDS)
        if self.up:
            await self._try_scrape()
        if self.up and monotonic() >= self._recheck_at:
            await self._recheck()

    async def _recheck(self) -> None:
        began = monotonic()
        self._recheck_at = began + RECHECK_SECONDS
        try:
            await self.client.check_health()
            await self.refresh_models()
        except UpstreamError as error:
            # An API server under load can be slow to answer while its streams flow.
            if isinstance(error, Unreachable) or all(e.progress_at < began for e in self.engines):
                raise
        await asyncio.sleep(TICK_SECONDS)  # failing requests must not make this loop spin

    async def _try_scrape(self) -> None:
        try:
            scrape = await self.client.scrape()
        except Unreachable:
            raise
        except UpstreamError as error:
            if not self._scrape_fails:
                log.warning("%s: %s. Admitting from the ledger alone.", self.name, error)
                self.suspect()
            self._scrape_fails = True
            return
        self._scrape_fails = False
        if scrape.follows_restart(self._scrape):
            self._note_restart()
        elif scrape.asleep:
            self.set_aside(State.ASLEEP, "it is asleep")
        elif scrape.readings:
            self._observe(scrape, monotonic())

    def _observe(self, scrape: Scrape, now: float) -> None:
        assert self.facts is not None
        known = self.facts.scrape
        if len(scrape.readings) > len(known.readings) or (
            scrape.cache_config and not known.cache_config
        ):
            log.info("%s: its metrics have appeared.", self.name)
            self._adopt(replace(self.facts, scrape=scrape))
        self._scrape, self.scraped_at = scrape, now
        for engine in self.engines:
            if reading := scrape.readings.get(engine.rank):
                engine.observe(reading, now)
        self._owner.observed(self, scrape, now)

    async def _test_for_hang(self, engine: Engine) -> None:
        """Silence alone proves nothing: only a probe that also gets no answer does."""
        began, seconds = monotonic(), self._owner.stall_seconds
        try:
            if self.facts is not None:
                await self.client.probe(self.facts.model, self.pin(engine), seconds)
        except (Unreachable, Failing) as error:
            # It is shutting down, and will finish or close its connections itself.
            self.set_aside(State.DOWN, str(error))
        except UpstreamError:
            if engine.progress_at < began:
                self.set_aside(State.HUNG, f"no progress for {seconds:g} s, and a probe failed")
                engine.abandon_calls()
        engine.reset_quiet(monotonic())
