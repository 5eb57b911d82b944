"""Gathers the parts of the status snapshot from the fleet, the core and the quotas."""

from collections import Counter
from collections.abc import Iterable

from kvgate.admission import ModelStatus, PoolStatus, Reading
from kvgate.fleet.replicas import Fleet
from kvgate.settings import Tenant
from kvgate.telemetry import Metrics
from kvgate.telemetry.status import EngineView, ModelView, TenantView, UpstreamView
from kvgate.tenancy import Quotas
from kvgate.upstream import Engine


def model_views(fleet: Fleet, models: list[ModelStatus]) -> list[ModelView]:
    views = []
    for model in models:
        base, counter = fleet.catalog.bases.get(model.name), fleet.counters.get(model.name)
        names = {n: t for n, t in fleet.catalog.targets.items() if t.model == model.name}
        views.append(
            ModelView(
                name=model.name,
                window=base.window if base else None,
                counting=counter.source if counter else None,
                aliases=[n for n, t in names.items() if t is base and n != model.name],
                adapters=[n for n, t in names.items() if t is not base],
                admission=model,
            )
        )
    return views


def upstream_views(fleet: Fleet, models: list[ModelStatus], now: float) -> list[UpstreamView]:
    pools = {pool.name: pool for model in models for pool in model.pools}
    return [
        UpstreamView(
            name=replica.name,
            state=replica.state,
            problem=replica.problem,
            model=facts.model if (facts := replica.facts) else None,
            version=facts.version if facts else None,
            capacity_source=facts.capacity(settings.kv_cache_tokens).source if facts else None,
            scrape_age_seconds=now - replica.scraped_at,
            engines=[_engine_view(e, pools[e.pool]) for e in replica.engines if e.pool in pools],
        )
        for replica, settings in fleet.replicas.items()
    ]


def _engine_view(engine: Engine, pool: PoolStatus) -> EngineView:
    reading = engine.reading or Reading()
    return EngineView(
        engine.rank, pool, reading.num_running, reading.num_waiting, reading.preemptions_total
    )


def tenant_views(
    tenants: Iterable[Tenant], models: list[ModelStatus], quotas: Quotas, metrics: Metrics
) -> list[TenantView]:
    num_waiting: Counter[str] = Counter()
    num_running: Counter[str] = Counter()
    for lane in (lane for model in models for lane in model.tenants):
        num_waiting[lane.name] += lane.num_waiting
        num_running[lane.name] += lane.num_running
    return [
        TenantView(
            name=tenant.name,
            priority=tenant.priority,
            mode=tenant.mode,
            num_waiting=num_waiting[tenant.name],
            num_running=num_running[tenant.name],
            quota=quotas.status(tenant),
            totals=metrics.totals(tenant.name),
        )
        for tenant in tenants
    ]
