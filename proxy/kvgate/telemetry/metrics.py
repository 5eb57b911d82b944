"""Counters and histograms, fed with one record for each request."""

from collections import Counter as Tally
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from kvgate.telemetry.gauges import Gauges
from kvgate.telemetry.record import Record
from kvgate.telemetry.status import Status, Totals

_BUCKETS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 60, 180, 600)
_RECENT_WAITS = 256


class _Series:
    """One tenant's use of one model. Plain integers: they are added to on every request."""

    def __init__(self, tenant: str, model: str) -> None:
        self.tenant, self.model = tenant, model
        self.outcomes: Tally[str] = Tally()
        self.tokens: Tally[str] = Tally()
        self.decisions: Tally[str] = Tally()
        self.recent_waits: deque[float] = deque(maxlen=_RECENT_WAITS)


class Metrics(Collector):
    def __init__(self, snapshot: Callable[[], Status]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._series: dict[tuple[str, str], _Series] = {}
        self._series_of_tenant: dict[str, list[_Series]] = {}
        self._recent_waits: deque[float] = deque(maxlen=_RECENT_WAITS)
        self._queue_wait = self._histogram("queue_wait_seconds", "Wait before a request started.")
        self._first_token = self._histogram(
            "time_to_first_token_seconds", "From a stream's arrival to its first output."
        )
        self.count_mismatches = Counter(
            "kvgate_count_mismatches",
            "Exact prompt counts that vLLM's usage contradicted.",
            ["model"],
            registry=self.registry,
        )
        self.reloads = Counter(
            "kvgate_reloads", "Reloads of the settings.", ["result"], registry=self.registry
        )
        for result in ("applied", "refused"):
            self.reloads.labels(result)
        self.registry.register(self)
        self.registry.register(Gauges(snapshot))
        ProcessCollector(registry=self.registry)

    def add(self, record: Record) -> None:
        assert record.outcome is not None
        labels = (record.tenant or "", record.model or "")
        series = self._series.get(labels) or self._new_series(*labels)
        series.outcomes[record.outcome] += 1
        if record.prompt_tokens:
            series.tokens["prompt_cached"] += record.cached_tokens
            series.tokens["prompt_uncached"] += record.prompt_tokens - record.cached_tokens
            series.tokens["output"] += record.output_tokens
        if record.queue_ms is not None:
            series.recent_waits.append(record.queue_ms / 1000)
            self._recent_waits.append(record.queue_ms / 1000)
            self._queue_wait(*labels).observe(record.queue_ms / 1000)
        if record.first_token_ms is not None:
            self._first_token(*labels).observe(record.first_token_ms / 1000)
        if record.shadow:
            decision = record.would_refuse or ("wait" if record.would_wait_ms else "start")
            series.decisions[decision] += 1

    def totals(self, tenant: str | None = None) -> Totals:
        if tenant is None:
            chosen, waits = list(self._series.values()), sorted(self._recent_waits)
        else:
            chosen = self._series_of_tenant.get(tenant, [])
            waits = sorted(wait for series in chosen for wait in series.recent_waits)
        return Totals(
            outcomes=dict(sum((series.outcomes for series in chosen), Tally())),
            tokens=dict(sum((series.tokens for series in chosen), Tally())),
            wait_p50_seconds=waits[len(waits) // 2] if waits else None,
            wait_p95_seconds=waits[len(waits) * 95 // 100] if waits else None,
        )

    def render(self) -> bytes:
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        yield self._family("requests", "Requests that ended.", "outcome", lambda s: s.outcomes)
        yield self._family("tokens", "Tokens served.", "kind", lambda s: s.tokens)
        yield self._family(
            "shadow_decisions", "What enforcing would have done.", "decision", lambda s: s.decisions
        )

    def _new_series(self, tenant: str, model: str) -> _Series:
        series = self._series[tenant, model] = _Series(tenant, model)
        self._series_of_tenant.setdefault(tenant, []).append(series)
        return series

    def _family(
        self, name: str, text: str, label: str, tally_of: Callable[[_Series], Tally[str]]
    ) -> Metric:
        family = CounterMetricFamily(f"kvgate_{name}", text, labels=["tenant", "model", label])
        for series in self._series.values():
            for value, count in tally_of(series).items():
                family.add_metric([series.tenant, series.model, str(value)], count)
        return family

    def _histogram(self, name: str, text: str) -> Callable[[str, str], Histogram]:
        histogram = Histogram(
            f"kvgate_{name}", text, ["tenant", "model"], buckets=_BUCKETS, registry=self.registry
        )
        return cache(histogram.labels)
