"""Reads the few series that admission needs from vLLM's /metrics page."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from prometheus_client.parser import text_string_to_metric_families

from kvgate.admission.messages import Reading

# Most of the page is histograms, and it is read several times a second. One scan picks our
# lines, where a full parse would hold the event loop for milliseconds.
_WANTED = re.compile(
    rb"\n(process_start_time_seconds|vllm:(?:kv_cache_usage_perc|cache_config_info"
    rb"|num_requests_(?:running|waiting|waiting_by_reason)|engine_sleep_state"
    rb"|(?:num_preemptions|generation_tokens|prompt_tokens(?:_cached)?)_total"
    rb"|prefix_cache_hits_total"
    rb"|time_to_first_token_seconds_(?:count|bucket(?=\{.*le=.5\.0.[,}]))"
    rb"|(?:inter_token_latency|time_per_output_token)_seconds_sum))"
    rb"(\{.*\})?[ \t]+(\S+)"
)
_ENGINE = re.compile(rb'[{,] ?engine="(\d{1,6})"')


@dataclass(frozen=True, slots=True)
class Scrape:
    """One reading of the page. The default stands for a page with no engine series."""

    readings: Mapping[int, Reading] = field(default_factory=dict)  # by data-parallel rank
    cache_config: Mapping[str, str] = field(default_factory=dict)
    asleep: bool = False
    started_at: float | None = None  # missing when vLLM runs several API servers

    def follows_restart(self, earlier: "Scrape") -> bool:
        """Whether another process than the one behind `earlier` wrote this page."""
        if self.started_at and earlier.started_at and self.started_at != earlier.started_at:
            return True
        if self.cache_config and earlier.cache_config and self.cache_config != earlier.cache_config:
            return True
        return any(
            _fell(earlier.readings[rank].prompt_tokens_total, reading.prompt_tokens_total)
            for rank, reading in self.readings.items()
            if rank in earlier.readings
        )


def parse_metrics(page: bytes) -> Scrape:
    """A series that is missing or unreadable is unknown, never 0."""
    engines: dict[int, dict[bytes, float]] = {}
    configs: list[bytes] = []
    asleep = False
    started_at = None
    for name, labels, text in _WANTED.findall(b"\n" + page):
        value = _number(text)
        if value is None:
            continue
        if name == b"process_start_time_seconds":
            started_at = value
            continue
        if name.endswith(b"_by_reason") and b'reason="deferred"' not in labels:
            continue
        engine = _ENGINE.search(labels)
        engines.setdefault(int(engine[1]) if engine else 0, {})[name] = value
        if name == b"vllm:cache_config_info":
            configs.append(labels)
        elif name == b"vllm:engine_sleep_state" and b'sleep_state="awake"' in labels:
            asleep |= value == 0
    readings = {rank: _reading(engines[rank]) for rank in sorted(engines)}
    # Line order varies with several API servers, and a changed choice would read as a restart.
    cache_config = _cache_config(min(configs)) if configs else {}
    return Scrape(readings, cache_config, asleep, started_at)


def _reading(series: dict[bytes, float]) -> Reading:
    def first(*names: bytes) -> float | None:
        # Some releases export a series under its old and its new name. They are one figure.
        return next((series[key] for name in names if (key := b"vllm:" + name) in series), None)

    usage = first(b"kv_cache_usage_perc")
    running, waiting = first(b"num_requests_running"), first(b"num_requests_waiting")
    deferred = first(b"num_requests_waiting_by_reason")
    firsts = first(b"time_to_first_token_seconds_count")
    timely = first(b"time_to_first_token_seconds_bucket")  # the one of 5 s
    return Reading(
        kv_usage=None if usage is None else min(usage, 1.0),
        num_running=None if running is None else int(running),
        num_waiting=None if waiting is None else int(waiting),
        preemptions_total=first(b"num_preemptions_total"),
        generation_tokens_total=first(b"generation_tokens_total"),
        prompt_tokens_total=first(b"prompt_tokens_total"),
        num_deferred=None if deferred is None else int(deferred),
        prefix_hits_total=first(b"prefix_cache_hits_total"),
        cached_tokens_total=first(b"prompt_tokens_cached_total"),
        first_tokens_total=firsts,
        late_first_tokens_total=None if firsts is None or timely is None else firsts - timely,
        gap_seconds_total=first(
            b"inter_token_latency_seconds_sum", b"time_per_output_token_seconds_sum"
        ),
    )


@lru_cache(maxsize=64)
def _cache_config(labels: bytes) -> Mapping[str, str]:
    try:
        (family,) = text_string_to_metric_families(f"info{labels.decode()} 1\n")
    except ValueError:
        return {}
    return {key: value for key, value in family.samples[0].labels.items() if key != "engine"}


def _number(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and value >= 0 else None


def _fell(before: float | None, after: float | None) -> bool:
    return before is not None and after is not None and after < before
