"""Reads, parses and counts a body. That takes many times its size, so few do so at once."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from kvgate.api import Api, Demand, parse_request
from kvgate.counting import LARGE_BYTES, Counted, Counter
from kvgate.fleet.booking import Bookings
from kvgate.fleet.catalog import Target
from kvgate.fleet.replicas import Fleet
from kvgate.gateway.cpu import Cpu
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.identity import Identity, name_caller
from kvgate.gateway.incoming import caller_of, read_body
from kvgate.gateway.job import Job, make_job
from kvgate.gateway.targets import find_target, ready_target, unavailable
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Mode, Tenant
from kvgate.telemetry.held import COUNTING, CPU, READING
from kvgate.tenancy.salts import salt_for, scope_of
from kvgate.turns import Turns

T = TypeVar("T")


class Preparer:
    def __init__(self, fleet: Fleet, bookings: Bookings, identity: Identity) -> None:
        self._fleet = fleet
        self._bookings = bookings
        self._identity = identity
        self._cpu = Cpu()
        self._large_turns = Turns(1, "Many large requests are waiting to be read and counted")
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="parse")

    async def read(self, exchange: Exchange) -> bytes:
        """The body, once there is the memory to hold it and the CPU to go on with it."""
        try:
            raw = await read_body(exchange)
        finally:
            exchange.end_step(READING)
        exchange.digest = xxh3_64_intdigest(raw) ^ hash(exchange.path)
        try:
            await self._cpu.enter(exchange.caller)
        finally:
            exchange.end_step(CPU)
        return raw

    async def look_at(self, exchange: Exchange, reader: Callable[[bytes], T], raw: bytes) -> T:
        """For a reader that keeps little of what it parses."""
        if len(raw) <= LARGE_BYTES:
            return reader(raw)
        with await self._large_turns.take(exchange.caller):
            return await self._in_thread(partial(reader, raw))

    async def uncounted(self, exchange: Exchange, api: Api, raw: bytes) -> Demand:
        return await self.look_at(
            exchange, partial(_parse, exchange, self._bookings.accounts.secret, api), raw
        )

    async def job(self, exchange: Exchange, tenant: Tenant, api: Api, raw: bytes) -> Job:
        """A body that has to wait does so as text, and is parsed again when its turn comes."""
        parse = partial(_parse, exchange, self._bookings.accounts.secret, api, raw)
        try:
            if len(raw) > LARGE_BYTES:
                return await self._large_job(exchange, tenant, parse)
            return await self._small_job(exchange, tenant, parse)
        finally:
            exchange.end_step(COUNTING)

    async def find(self, exchange: Exchange, tenant: Tenant, name: str | None) -> Target:
        target = await find_target(exchange.caller, tenant, name, self._fleet)
        return await self._accept(exchange, target)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    async def _ready(self, exchange: Exchange, tenant: Tenant, name: str | None) -> Target | None:
        target = ready_target(tenant, name, self._fleet)
        return target and await self._accept(exchange, target)

    async def _accept(self, exchange: Exchange, target: Target) -> Target:
        exchange.record.model, exchange.record.adapter = target.model, target.adapter
        # vLLM may have turned out to want a key only since the request arrived.
        await self._identity.check_with_vllm(exchange)
        return target

    async def _small_job(
        self, exchange: Exchange, tenant: Tenant, parse: Callable[[], Demand]
    ) -> Job:
        demand = parse()
        name = demand.model
        if target := await self._ready(exchange, tenant, name):
            counter = self._counter(exchange, target)
            if counted := counter.count_at_once(demand):
                return self._job(exchange, demand, target, counter, counted)
            if counter.places.is_free:
                with await counter.places.take(exchange.caller):
                    counted = await counter.count_in_turn(demand, exchange.caller)
                return self._job(exchange, demand, target, counter, counted)
        del demand
        target = await self.find(exchange, tenant, name)
        with await self._counter(exchange, target).places.take(exchange.caller):
            return await self._count(exchange, parse(), target)

    async def _large_job(
        self, exchange: Exchange, tenant: Tenant, parse: Callable[[], Demand]
    ) -> Job:
        with await self._large_turns.take(exchange.caller):
            demand = await self._in_thread(parse)
            if target := await self._ready(exchange, tenant, name := demand.model):
                return await self._count(exchange, demand, target)
            del demand
        target = await self.find(exchange, tenant, name)
        with await self._large_turns.take(exchange.caller):
            return await self._count(exchange, await self._in_thread(parse), target)

    async def _count(self, exchange: Exchange, demand: Demand, target: Target) -> Job:
        counter = self._counter(exchange, target)
        counted = await counter.count(demand, exchange.caller)
        return self._job(exchange, demand, target, counter, counted)

    def _job(
        self, exchange: Exchange, demand: Demand, target: Target, counter: Counter, counted: Counted
    ) -> Job:
        tenant = exchange.tenant  # with the member and the class that the body gave
        assert tenant is not None
        salt = salt_for(tenant, self._bookings.accounts.secret, demand.cache_salt)
        exchange.record.counted_tokens = counted.num_tokens
        job = make_job(exchange, tenant, demand, target, counter, counted, salt)
        exchange.record.lowered_max_tokens = job.lowered_max_tokens
        exchange.num_sequences = job.request.num_sequences
        exchange.may_be_silent = demand.hides_tokens
        exchange.hold(job.num_bytes)
        return job

    def _counter(self, exchange: Exchange, target: Target) -> Counter:
        """Refuses what would be counted in vain."""
        counter = self._fleet.counters.get(target.model)
        if counter is None or not target.reachable:
            raise unavailable(self._fleet)
        if (tenant := exchange.tenant) and tenant.mode is not Mode.SHADOW:
            self._bookings.check_room(tenant, exchange.record.member or "", target.model)
        return counter

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


def _parse(exchange: Exchange, secret: str, api: Api, raw: bytes) -> Demand:
    if exchange.http.headers.get("Content-Encoding", "").lower() not in ("", "identity"):
        raise Refusal(
            Outcome.INVALID_REQUEST,
            "Compressed request bodies are not accepted. Send JSON with no Content-Encoding.",
        )
    media_namespace = scope_of(exchange.tenant, secret) if exchange.tenant else None
    demand = parse_request(api, raw, exchange.config.fields, media_namespace)
    exchange.record.stream = demand.stream
    tenant = name_caller(exchange, demand.user)
    if demand.is_flex and (flex := tenant.as_flex()) is not tenant:
        exchange.tenant, exchange.record.flex = flex, True
        exchange.caller = caller_of(exchange, flex, obeys_client=True)
    demand.user = None  # it may be as long as the body
    return demand
