"""What the servers say of themselves, before a run and during it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import aiohttp
import orjson

from kvgate.admission.messages import Reading
from kvgate.upstream import Scrape, parse_metrics
from kvgate_loadtest.load.record import Endpoint, Replica, Sample
from kvgate_loadtest.load.target import EndpointError, Target

_LOOK_UP_TIMEOUT = aiohttp.ClientTimeout(total=10)

N = TypeVar("N", int, float)


async def describe(http: aiohttp.ClientSession, target: Target, tenant: str) -> Endpoint:
    """With no vLLM named, the endpoint's own metrics are used if it is one."""
    card = await _model_card(http, target, tenant)
    replicas = []
    for url in target.vllm_urls or [target.url]:
        if (scrape := await _scrape(http, url)).readings:
            replicas.append(_replica(url, await _version(http, url), scrape))
        elif target.vllm_urls:
            raise EndpointError(
                f"{url}/metrics gives none of vLLM's series. Is vLLM running there, without "
                "--disable-log-stats? The run can do without --vllm."
            )
    root, window = card.get("root"), card.get("max_model_len")
    return Endpoint(
        url=target.url,
        model=card["id"],
        root=root if isinstance(root, str) else None,
        window=window if isinstance(window, int) else None,
        replicas=replicas,
    )


class Watcher:
    """Samples the replicas' metrics. Its first sample is where preemptions are counted from."""

    def __init__(self, http: aiohttp.ClientSession, urls: Iterable[str]) -> None:
        self.samples: list[Sample] = []
        self._http = http
        self._urls = list(urls)
        self._totals: dict[str, float] = {}
        self._preemptions = 0.0

    async def sample(self, seconds: float) -> None:
        scrapes = await asyncio.gather(*(_scrape(self._http, url) for url in self._urls))
        readings: list[Reading] = []
        for url, scrape in zip(self._urls, scrapes, strict=True):
            readings += scrape.readings.values()
            self._count(url, _sum(r.preemptions_total for r in scrape.readings.values()))
        if not readings:
            return
        usage = _sum(reading.kv_usage for reading in readings)
        sample = Sample(
            seconds=round(seconds, 2),
            kv_usage=None if usage is None else round(usage / len(readings), 4),
            num_running=_sum(reading.num_running for reading in readings),
            num_waiting=_sum(reading.num_waiting for reading in readings),
            preemptions=round(self._preemptions) if self._totals else None,
        )
        self.samples.append(sample)

    def _count(self, url: str, total: float | None) -> None:
        if total is not None:
            before = self._totals.get(url, total)
            self._preemptions += total - before if total >= before else total  # it restarted
            self._totals[url] = total


async def _model_card(http: aiohttp.ClientSession, target: Target, tenant: str) -> dict[str, Any]:
    url = f"{target.url}/v1/models"
    try:
        status, body = await _get(http, url, target.headers(tenant))
    except (aiohttp.ClientError, TimeoutError) as error:
        reason = target.without_keys(str(error)) or "no answer"
        raise EndpointError(f"cannot reach {url}: {reason}") from None
    cards = []
    with contextlib.suppress(ValueError, LookupError, TypeError):
        cards = [card for card in orjson.loads(body)["data"] if isinstance(card["id"], str)]
    if target.model:  # it may be an alias, or the server may list nothing: the warm-up will tell
        return next((card for card in cards if card["id"] == target.model), {"id": target.model})
    if status in (401, 403):
        raise EndpointError(f"{url} answered {status}: give a valid key with --key")
    if not cards:
        raise EndpointError(f"{url} answered {status} and lists no model: check --url, or --model")
    return dict(cards[0])


async def _get(
    http: aiohttp.ClientSession, url: str, headers: Mapping[str, str] | None = None
) -> tuple[int, bytes]:
    request = http.get(url, headers=headers, timeout=_LOOK_UP_TIMEOUT, allow_redirects=False)
    async with request as response:
        return response.status, await response.read()


async def _scrape(http: aiohttp.ClientSession, url: str) -> Scrape:
    try:
        _, page = await _get(http, f"{url}/metrics")
    except (aiohttp.ClientError, TimeoutError):
        return Scrape()
    return parse_metrics(page)


async def _version(http: aiohttp.ClientSession, url: str) -> str | None:
    try:
        _, body = await _get(http, f"{url}/version")
        return str(orjson.loads(body)["version"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        return None


def _replica(url: str, version: str | None, scrape: Scrape) -> Replica:
    labels = scrape.cache_config
    return Replica(
        url=url,
        version=version,
        num_engines=len(scrape.readings),
        kv_cache_tokens=_label(labels, "kv_cache_size_tokens", int),
        max_concurrency=_label(labels, "kv_cache_max_concurrency", float),
        num_gpu_blocks=_label(labels, "num_gpu_blocks", int),
        block_size=_label(labels, "block_size", int),
        cache_dtype=labels.get("cache_dtype"),
        prefix_caching={"True": True, "False": False}.get(labels.get("enable_prefix_caching", "")),
    )


def _label(labels: Mapping[str, str], name: str, number: Callable[[str], N]) -> N | None:
    """vLLM writes an unset one as "None"."""
    try:
        return number(labels[name])
    except (KeyError, ValueError):
        return None


def _sum(values: Iterable[N | None]) -> N | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
