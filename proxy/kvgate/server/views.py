"""Gathers the parts of the status snapshot from the fleet, the core and the quotas."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from kvgate.admission import EngineStatus, ModelStatus, Reading
from kvgate.admission.engine.interval import STALE_SECONDS
from kvgate.fleet.booking import Bookings
from kvgate.fleet.replicas import Fleet
from kvgate.fleet.resuming import UNPROBED
from kvgate.fleet.sharing.core import SharedCore
from kvgate.gateway.exchange import Awaiting, Exchange
from kvgate.reporting import Report
from kvgate.settings import Tenant
from kvgate.telemetry import Metrics
from kvgate.telemetry.status import EngineView, ModelView, Status, TenantView, UpstreamView
from kvgate.telemetry.waits import NOTICED_SECONDS, Stage, Waiter, Waiting
from kvgate.tenancy import Quotas
from kvgate.upstream import Engine, Replica


def own_part(model: ModelStatus, report: Report, core: SharedCore) -> tuple[ModelStatus, Report]:
    """Each proxy counts its own requests. The rest is the decider's, which has it for all."""
    model = replace(model, tenants=core.own_tenants(model.name))
    if not core.is_following:
        return model, report
    engines = [replace(engine, reserved_tokens=0) for engine in model.engines]
    no_demand = dict.fromkeys(report.demand_engines, 0.0)
    return replace(model, engines=engines), replace(report, demand_engines=no_demand)


def model_views(fleet: Fleet, models: list[tuple[ModelStatus, Report]]) -> list[ModelView]:
    views = []
    for model, report in models:
        base, counter = fleet.catalog.bases.get(model.name), fleet.counters.get(model.name)
        names = {n: t for n, t in fleet.catalog.targets.items() if t.model == model.name}
        num_engines = sum(engine.available for engine in model.engines)
        num_replicas = sum(replica.takes_requests for replica in base.replicas) if base else 0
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


def waiters(exchanges: Iterable[Exchange], bookings: Bookings, now: float) -> list[Waiter]:
    """The only place where what is reported looks at requests that have not ended."""
    found = []
    for exchange in exchanges:
        record, stage = exchange.record, _stage_of(exchange, bookings)
        # A slow upload is no sign that the proxy is short of anything.
        seconds = now - (exchange.since if stage is Stage.INTAKE else exchange.arrived_at)
        is_noticed = stage in (Stage.QUOTA, Stage.ROOM) or seconds >= NOTICED_SECONDS
        if stage and record.tenant and is_noticed:
            names = record.tenant, record.member or "", record.model or ""
            found.append(Waiter(*names, seconds, stage, record.stream, record.flex))
    return found


def _stage_of(exchange: Exchange, bookings: Bookings) -> Stage | None:
    record, output = exchange.record, exchange.output
    if record.outcome or record.pauses or record.moves or (output and output.has_begun):
        return None
    if exchange.replica or record.slices or (record.shadow and record.attempts):
        return Stage.VLLM if record.stream else None
    if exchange.booking is None:
        is_held = exchange.awaiting is Awaiting.OURSELVES and not record.attempts
        return Stage.INTAKE if is_held else None
    # A booking that the core has not been told of is still waiting for its quota.
    return Stage.ROOM if exchange.booking.request in bookings.listeners else Stage.QUOTA


def tenant_views(
    tenants: Iterable[Tenant], status: Status, quotas: Quotas, metrics: Metrics
) -> Iterator[TenantView]:
    num_running, num_paused = Counter[str](), Counter[str]()
    for lane in (lane for model in status.models for lane in model.admission.tenants):
        num_running[lane.name] += lane.num_running
        num_paused[lane.name] += lane.num_paused
    held: defaultdict[str, list[Waiter]] = defaultdict(list)
    for waiter in status.held:
        held[waiter.tenant].append(waiter)
    for tenant in tenants:
        own = held.get(tenant.name, [])
        yield TenantView(
            name=tenant.name,
            priority=tenant.priority,
            mode=tenant.mode,
            num_waiting=len(own),
            num_running=num_running[tenant.name],
            num_paused=num_paused[tenant.name],
            waiting=Waiting.of(own),
            quota=quotas.status(tenant),
            totals=metrics.totals(own, tenant.name),
        )
