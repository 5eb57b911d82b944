"""Counters and histograms, fed with one record for each request."""

from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from time import monotonic

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Info,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from kvgate.outcome import Outcome
from kvgate.settings import Tenant
from kvgate.telemetry.budgets import budgets_text
from kvgate.telemetry.gauges import Gauges
from kvgate.telemetry.harm import Harm, harms_of
from kvgate.telemetry.history import History
from kvgate.telemetry.history.events import Tone
from kvgate.telemetry.record import Record
from kvgate.telemetry.series import Series, queues_text, series_text, waits_text
from kvgate.telemetry.status import Status, Totals
from kvgate.telemetry.waits import Waiter, wait_of
from kvgate.tenancy import Budgets


class Metrics:
    def __init__(
        self, snapshot: Callable[[], Status], tenants: Callable[[], Mapping[str, Tenant]]
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._snapshot, self._tenants = snapshot, tenants
        self.history = History(monotonic())
        self._series: dict[tuple[str, str], Series] = {}
        self._series_of_tenant: dict[str, list[Series]] = {}
        self._all = Series("", "")
        self.budgets: Budgets | None = None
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
        build = Info("kvgate_build", "The release that is running.", registry=self.registry)
        build.info({"version": version("kvgate")})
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
        if (wait_seconds := wait_of(record)) is not None:
            series.queue_wait.observe(wait_seconds)
        if record.first_token_ms is not None:
            series.first_token.observe(record.first_token_ms / 1000)
        if record.token_gap_ms is not None:
            series.token_gap.observe(record.token_gap_ms / 1000)
        if record.outcome is Outcome.OK and record.output_tokens + record.prompt_tokens:
            series.duration.observe(record.duration_ms / 1000)
        if record.pauses or record.moves:
            series.interruptions.update(pause=record.pauses, move=record.moves)
            series.recomputed_tokens += record.recomputed_tokens
        if record.shadow:
            decision = record.would_refuse or ("wait" if record.would_wait_for else "start")
            series.decisions[decision] += 1
        for harm in self.add_to_history(record):
            series.harms[harm] += 1

    def add_to_history(self, record: Record) -> list[Harm]:
        """Another proxy's records go only there. Gives what the request has suffered."""
        tenant = self._tenants().get(record.tenant or "")
        self.history.add(record, harms := harms_of(record, tenant), tenant, monotonic())
        return harms

    def reloaded(self, changes: Sequence[str]) -> None:
        self.reloads.labels("applied").inc()
        self.history.events.note(monotonic(), Tone.PLAIN, "The settings were reloaded.", changes)

    def reload_refused(self) -> None:
        self.reloads.labels("refused").inc()
        details = ["The old ones stay, and the log has the cause."]
        self.history.events.note(monotonic(), Tone.WARN, "New settings were refused.", details)

    def totals(self, waiters: Iterable[Waiter], tenant: str | None = None) -> Totals:
        chosen = [self._all] if tenant is None else self._series_of_tenant.get(tenant, [])
        waits = self.history.tenants.waits(tenant, waiters, monotonic())
        return Totals(
            outcomes=dict(sum((series.outcomes for series in chosen), Tally())),
            tokens=dict(sum((series.tokens for series in chosen), Tally())),
            wait_p50_seconds=waits.seconds(0.5),
            wait_p95_seconds=waits.seconds(0.95),
        )

    def pieces(self, *, names_members: bool = True) -> Iterator[str]:
        """The page, in parts that each take little time."""
        status = self._snapshot()
        yield generate_latest(self.registry).decode()
        yield generate_latest(Gauges(status)).decode()
        yield from queues_text(self._tenants(), status)
        yield from waits_text(self._tenants(), status, self.history.health.overloaded)
        yield from series_text(list(self._series.values()))
        if self.budgets:
            yield from budgets_text(self.budgets.tenants, self.budgets.status, names_members)

    def _new_series(self, tenant: str, model: str) -> Series:
        series = self._series[tenant, model] = Series(tenant, model)
        self._series_of_tenant.setdefault(tenant, []).append(series)
        return series
