"""Asks each vLLM server what `kvgate serve` would ask, and watches its metrics for a while."""

import asyncio
import contextlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

import aiohttp

from kvgate.api import Api
from kvgate.counting import open_counter
from kvgate.fleet.resuming import NO_CHAT, UNPROBED, Resuming
from kvgate.settings import ModelSettings, Settings, UpstreamSettings
from kvgate.sizing.checkup import Checkup, Counting, Watch
from kvgate.sizing.history import read_history
from kvgate.upstream import (
    Address,
    Facts,
    FrontEnd,
    Scrape,
    UpstreamError,
    VllmClient,
    addresses_of,
    discover,
    open_session,
    parse_metrics,
)

_READING_SECONDS = 0.25
_MIN_READINGS = 4
_DOWNLOAD_SECONDS = 3.0  # on top of the time that `kvgate serve` waits for a tokenizer


async def survey(settings: Settings, seconds: float) -> list[Checkup]:
    async with open_session() as session:
        surveyor = _Surveyor(settings, session, seconds)
        groups = await asyncio.gather(*map(surveyor.upstream, settings.upstreams))
    return [checkup for group in groups for checkup in group]


class _Client(VllmClient):
    async def metrics_page(self) -> bytes | None:
        """The whole page: a scrape leaves the histograms out."""
        try:
            status, page = await self._call("/metrics", key=self.api_key)
        except UpstreamError:
            return None
        return page if status == 200 else None

    async def status_of(self, api: Api, body: dict[str, Any]) -> int | None:
        """None if no answer comes in time."""
        try:
            status, _ = await self._call(api.value, key=self.api_key, body=body)
        except UpstreamError:
            return None
        return status


class _Surveyor:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession, seconds: float) -> None:
        self._settings = settings
        self._session = session
        self._seconds = seconds
        self._loading = asyncio.Lock()  # a large fleet must not hold all its tokenizers at once
        self._stuck: dict[str | None, Counting] = {}  # nor wait for a silent hub again and again

    async def upstream(self, upstream: UpstreamSettings) -> list[Checkup]:
        addresses = [Address(upstream.name, upstream.url)]
        if upstream.discover:
            try:
                addresses = await addresses_of(upstream.name, upstream.url)
            except (OSError, UnicodeError) as error:
                return [Checkup(upstream.name, problem=f"its name does not resolve ({error})")]
        return await asyncio.gather(*(self._replica(address, upstream) for address in addresses))

    async def _replica(self, address: Address, upstream: UpstreamSettings) -> Checkup:
        client = _Client(
            self._session,
            address.url,
            api_key=upstream.api_key.get_secret_value() if upstream.api_key else None,
            host=address.host,
            lookup_seconds=self._settings.timeouts.connect_seconds,
        )
        client.connections.tls = upstream.tls.context if upstream.tls else None
        checkup = Checkup(
            address.name,
            kv_cache_tokens=upstream.kv_cache_tokens,
            max_num_seqs=upstream.max_num_seqs,
        )
        try:
            facts = await discover(client)
            checkup = replace(checkup, facts=facts)
            await client.check_health()
            if facts.scrape.asleep:
                return replace(checkup, problem="vLLM is asleep")
            checkup = replace(checkup, watch=await self._watch(client, facts))
            await self._probe(client, facts, checkup.watch)
            return replace(
                checkup,
                missing_routes=await _missing_routes(client, facts),
                splits_prompts=await _splits_prompts(client, facts),
                resume_problem=await _resume_problem(client, facts),
                counting=await self._compare_counts(client, facts),
            )
        except UpstreamError as error:
            return replace(checkup, problem=str(error))

    async def _watch(self, client: _Client, facts: Facts) -> Watch:
        if not facts.scrape.readings:
            return Watch()
        scrapes: list[Scrape] = []
        first = last = b""
        num_gaps = max(round(self._seconds / _READING_SECONDS), _MIN_READINGS)
        for index in range(num_gaps + 1):
            await asyncio.sleep(self._seconds / num_gaps if index else 0)
            if (page := await client.metrics_page()) is None:
                break
            scrape, last = parse_metrics(page), page
            if not scrapes or scrape.follows_restart(scrapes[-1]):
                scrapes, first = [], page
            scrapes.append(scrape)
        window = facts.listing.window
        return Watch(scrapes, read_history(first, window), read_history(last, window))

    async def _probe(self, client: VllmClient, facts: Facts, watch: Watch) -> None:
        """An engine seen at work is not asked: the probe would wait behind its queue."""
        for rank in facts.ranks:
            work = {(r.generation_tokens_total, r.kv_usage) for r in watch.readings(rank)}
            if len(work) <= 1:
                pin = rank if len(facts.ranks) > 1 else None
                await client.probe(facts.model, pin, self._settings.timeouts.stall_seconds)

    async def _compare_counts(self, client: VllmClient, facts: Facts) -> Counting:
        models = self._settings.models
        given = next((models[n] for n in facts.listing.names if n in models), ModelSettings())
        name = given.tokenizer or facts.listing.root
        async with self._loading:
            if name in self._stuck:
                return self._stuck[name]
            counter = await open_counter(
                model=facts.model,
                tokenizer=name,
                chat_template=given.chat_template,
                window=facts.listing.window,
                remote=client.tokenize,
                front_end=facts.listing.front_end,
            )
            with contextlib.closing(counter):
                await counter.wait(_DOWNLOAD_SECONDS)
                differs = "differs from vLLM's" in counter.source
                matches = True if counter.local else False if differs else None
                counting = Counting(counter.source, matches)
                if counter.is_loading:
                    self._stuck[name] = counting
                return counting


async def _resume_problem(client: _Client, facts: Facts) -> str | None:
    """A model with no chat has no answers to pause."""
    resuming = Resuming(client, client.url, facts.model)
    with suppress(UpstreamError):
        await resuming.probe(None)
    return None if resuming.problem in (UNPROBED, NO_CHAT) else resuming.problem


async def _missing_routes(client: _Client, facts: Facts) -> tuple[str, ...]:
    """The Rust front end answers 501 where it is behind. Elsewhere, an empty body gets a 400."""
    if facts.listing.front_end is not FrontEnd.RUST:
        return ()
    return tuple([api.value for api in Api if await client.status_of(api, {}) == 501])


async def _splits_prompts(client: _Client, facts: Facts) -> bool:
    """A model that cannot has no prefix caching, and refuses to continue a text."""
    if facts.prefix_caching:
        return True
    if facts.capacity().tokens is None and not facts.capacity().warning:
        return False  # it keeps no cache at all
    body = {"model": facts.model, "prompt": "Hello", "max_tokens": 1}
    # A refusal comes at once, so a request that is kept waiting has been taken.
    return await client.status_of(Api.COMPLETIONS, body) in (200, 429, 503, None)
