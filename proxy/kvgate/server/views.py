"""Gathers the parts of the status snapshot from the fleet, the core and the quotas."""

from collections import Counter
from collections.abc import Iterable, Iterator

from kvgate.admission import EngineStatus, ModelStatus, Reading
from kvgate.admission.engine.interval import STALE_SECONDS
from kvgate.admission.lanes import tenant_of
from kvgate.fleet.booking import Bookings
from kvgate.fleet.replicas import Fleet
from kvgate.fleet.resuming import UNPROBED
from kvgate.gateway.exchange import Exchange
from kvgate.reporting import Reporters
from kvgate.settings import Tenant
from kvgate.telemetry import Metrics
from kvgate.telemetry.status import EngineView, ModelView, QuotaWait, TenantView, UpstreamView
from kvgate.tenancy import Quotas
from kvgate.upstream import Engine, Replica


def model_views(
    fleet: Fleet, models: list[ModelStatus], reporters: Reporters, now: float
) -> list[ModelView]:
    views = []
    for model in models:
        base, counter = fleet.catalog.bases.get(model.name), fleet.counters.get(model.name)
        names = {n: t for n, t in fleet.catalog.targets.items() if t.model == model.name}
        num_engines = sum(engine.available for engine in model.engines)
        num_replicas = sum(replica.takes_requests for replica in base.replicas) if base else 0
        report = reporters.report(model.name, now)
        ratios = {p: n / num_engines for p, n in report.demand_engines.items() if num_engines}
        views.append(
            ModelView(
                name=model.name,
                window=base.window if base else None,
                counting=counter.source if counter else None,
                aliases=[n for n, t in names.items() if t is base and n != model.name],
                adapters=[n for n, t in names.items() if t is not base],
                admission=model,
                report=report,
                demand_ratio=sum(ratios.values()) if ratios else None,
                demand_replicas={p: ratio * num_replicas for p, ratio in ratios.items()},
            )
        )
    return views


def upstream_views(fleet: Fleet, models: list[ModelStatus], now: float) -> list[UpstreamView]:
    by_name = {engine.name: engine for model in models for engine in model.engines}
    return [
        UpstreamView(
            name=replica.name,
            state=replica.state,
            problem=replica.problem,
            model=facts.model if (facts := replica.facts) else None,
            version=facts.version if facts else None,
            capacity_source=facts.capacity(settings.kv_cache_tokens).source if facts else None,
            scrape_age_seconds=now - replica.scraped_at,
            engines=[
                _engine_view(replica, engine, by_name[engine.pool], now)
                for engine in replica.engines
                if engine.pool in by_name
            ],
            is_drained=replica.is_drained,
            num_running=replica.num_calls,
            resume_problem=each.problem if (each := fleet.resuming.get(replica)) else UNPROBED,
        )
        for replica, settings in fleet.replicas.items()
    ]


def _engine_view(replica: Replica, engine: Engine, status: EngineStatus, now: float) -> EngineView:
    is_fresh = replica.up and now - replica.scraped_at <= STALE_SECONDS
    reading = engine.reading if engine.reading and is_fresh else Reading()
    return EngineView(
        rank=engine.rank,
        admission=status,
        vllm_running=reading.num_running,
        vllm_waiting=reading.num_waiting,
        vllm_preemptions=reading.preemptions_total,
        vllm_late_first_tokens=reading.late_first_tokens_total,
    )


def quota_waits(exchanges: Iterable[Exchange], bookings: Bookings) -> list[QuotaWait]:
    """A booking that the core has not been told of is still waiting for its quota."""
    requests = (exchange.booking.request for exchange in exchanges if exchange.booking)
    counts = Counter(
        (tenant_of(r.tenant), r.model) for r in requests if r not in bookings.listeners
    )
    return [QuotaWait(tenant, model, count) for (tenant, model), count in counts.items()]


def tenant_views(
    tenants: Iterable[Tenant],
    models: list[ModelStatus],
    waits: list[QuotaWait],
    quotas: Quotas,
    metrics: Metrics,
) -> Iterator[TenantView]:
    num_waiting: Counter[str] = Counter()
    num_running: Counter[str] = Counter()
    for lane in (lane for model in models for lane in model.tenants):
        num_waiting[lane.name] += lane.num_waiting
        num_running[lane.name] += lane.num_running
    for wait in waits:
        num_waiting[wait.tenant] += wait.num_waiting
    for tenant in tenants:
        yield TenantView(
            name=tenant.name,
            priority=tenant.priority,
            mode=tenant.mode,
            num_waiting=num_waiting[tenant.name],
            num_running=num_running[tenant.name],
            quota=quotas.status(tenant),
            totals=metrics.totals(tenant.name),
        )
