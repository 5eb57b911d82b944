"""Counters and histograms, fed with one record for each request."""

import asyncio
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from prometheus_client import (
    CollectorRegistry,
    Counter,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from kvgate.outcome import Outcome
from kvgate.telemetry.gauges import Gauges
from kvgate.telemetry.record import Record
from kvgate.telemetry.series import Series, queues_text, series_text
from kvgate.telemetry.status import Status, Totals

PIECES_PER_TURN = 200  # of the page, before streams get the event loop again


class Metrics:
    def __init__(
        self, snapshot: Callable[[], Status], tenants: Callable[[], Iterable[str]]
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._snapshot, self._tenants = snapshot, tenants
        self._series: dict[tuple[str, str], Series] = {}
        self._series_of_tenant: dict[str, list[Series]] = {}
        self._all = Series("", "")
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
        ProcessCollector(registry=self.registry)

    def add(self, record: Record) -> None:
        assert record.outcome is not None
        labels = (record.tenant or "", record.model or "")
        series = self._series.get(labels) or self._new_series(*labels)
        for each in series, self._all:
            each.outcomes[record.outcome] += 1
            if record.prompt_tokens:
                each.tokens["prompt_cached"] += record.cached_tokens
                each.tokens["prompt_uncached"] += record.prompt_tokens - record.cached_tokens
                each.tokens["output"] += record.output_tokens
            if record.queue_ms is not None:
                each.recent_waits.append(record.queue_ms / 1000)
        if record.queue_ms is not None:
            series.queue_wait.observe(record.queue_ms / 1000)
        if record.first_token_ms is not None:
            series.first_token.observe(record.first_token_ms / 1000)
        if record.token_gap_ms is not None:
            series.token_gap.observe(record.token_gap_ms / 1000)
        if record.outcome is Outcome.OK and record.output_tokens + record.prompt_tokens:
            series.duration.observe(record.duration_ms / 1000)
        if record.shadow:
            decision = record.would_refuse or ("wait" if record.would_wait_ms else "start")
            series.decisions[decision] += 1

    def totals(self, tenant: str | None = None) -> Totals:
        chosen = [self._all] if tenant is None else self._series_of_tenant.get(tenant, [])
        waits = sorted(wait for series in chosen for wait in series.recent_waits)
        return Totals(
            outcomes=dict(sum((series.outcomes for series in chosen), Tally())),
            tokens=dict(sum((series.tokens for series in chosen), Tally())),
            wait_p50_seconds=waits[len(waits) // 2] if waits else None,
            wait_p95_seconds=waits[len(waits) * 95 // 100] if waits else None,
        )

    async def render(self) -> bytes:
        pieces, chunks = self.pieces(), []
        while batch := list(islice(pieces, PIECES_PER_TURN)):
            chunks.append("".join(batch).encode())
            await asyncio.sleep(0)
        return b"".join(chunks)

    def pieces(self) -> Iterator[str]:
        """The page, in parts that each take little time."""
        status = self._snapshot()
        yield generate_latest(self.registry).decode()
        yield generate_latest(Gauges(status)).decode()
        yield from queues_text(self._tenants(), [model.admission for model in status.models])
        yield from series_text(list(self._series.values()))

    def _new_series(self, tenant: str, model: str) -> Series:
        series = self._series[tenant, model] = Series(tenant, model)
        self._series_of_tenant.setdefault(tenant, []).append(series)
        return series
