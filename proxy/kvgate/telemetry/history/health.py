"""Whether the service is healthy, overloaded or failing, and for whom.

It is *failing* when requests cannot be served for a cause other than load. It is *overloaded* when
the engines are full and somebody suffers for it. Either alone is not enough: batch work fills the
engines and waits as it has agreed to, and a tenant can wait for its own limits beside an idle GPU.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from kvgate.admission import Limit
from kvgate.outcome import OVERLOAD, Outcome
from kvgate.settings import Tenant
from kvgate.telemetry.harm import Harm, late_seconds
from kvgate.telemetry.history.limits import INSIDE_VLLM, Limits
from kvgate.telemetry.history.tally import MINUTE_SECONDS
from kvgate.telemetry.history.tenants import MIN_COUNT, NOBODY, REQUESTS, Tenants
from kvgate.telemetry.status import Status
from kvgate.telemetry.waits import Stage

FAILING_SHARE = 0.05  # of one tenant's requests
REJECTED_SHARE = 0.9  # of all requests: so many callers are not each mistaken on their own
_FAILURES = frozenset(o for o in Outcome if o.status() >= 500) - OVERLOAD - {Outcome.SHUTTING_DOWN}
_REJECTIONS = frozenset(o for o in Outcome if 400 <= o.status() < 429)
_SUFFERING = frozenset({*OVERLOAD, Harm.LATE, Harm.GAVE_UP})


class State(StrEnum):
    HEALTHY = "healthy"
    OVERLOADED = "overloaded"
    FAILING = "failing"


@dataclass(frozen=True, slots=True)
class Health:
    state: State = State.HEALTHY
    # Failing: an outcome, or `no_replica`. Overloaded: the limit, or `intake`.
    cause: str | None = None
    tenants: list[str] = field(default_factory=list)  # for whom. Empty for everybody
    overloaded: frozenset[str] = frozenset()  # these tenants, also while others' requests fail


def health_of(
    status: Status, counts: Tenants, limits: Limits, tenants: Mapping[str, Tenant], now: float
) -> Health:
    troubles = dict(counts.current_troubles(now))
    running = Counter[str]()
    for lane in (lane for model in status.models for lane in model.admission.tenants):
        running[lane.name] += lane.num_running
    suffering = dict(_overdue(status, limits, tenants, running))
    if limit := limits.lately(now):
        for name, kinds in troubles.items():
            if _SUFFERING.intersection(kinds) and not _is_at_cap(tenants.get(name), running):
                suffering.setdefault(name, limit)
    for model in status.models:  # a plain request's wait inside vLLM cannot be seen
        if limits.by_model.get(model.name) == INSIDE_VLLM and (model.demand_ratio or 0) > 1:
            suffering |= {lane.name: INSIDE_VLLM for lane in model.admission.tenants}
    suffering.pop(NOBODY, None)
    overloaded = frozenset(suffering)

    if not status.ready:
        return Health(State.FAILING, Limit.NO_REPLICA, [], overloaded)
    if stranded := [name for name, limit in suffering.items() if limit == Limit.NO_REPLICA]:
        return Health(State.FAILING, Limit.NO_REPLICA, sorted(stranded), overloaded - {*stranded})
    everyone = counts.counts(None, MINUTE_SECONDS, now)
    if cause := _commonest(everyone, _FAILURES | _REJECTIONS, REJECTED_SHARE):
        return Health(State.FAILING, cause, [], overloaded)
    failing = {
        name: cause
        for name, kinds in troubles.items()
        if _FAILURES.intersection(kinds)
        if (cause := _commonest(counts.counts(name, MINUTE_SECONDS, now), _FAILURES, FAILING_SHARE))
    }
    for state, causes in ((State.FAILING, failing), (State.OVERLOADED, suffering)):
        if causes:
            ((cause, _),) = Counter(causes.values()).most_common(1)
            return Health(state, cause, sorted(causes), overloaded)
    return Health()


def _overdue(
    status: Status, limits: Limits, tenants: Mapping[str, Tenant], running: Counter[str]
) -> Iterator[tuple[str, str]]:
    """Tenants with a request that is late already, and not for their own limits; each with why."""
    by_model = limits.by_model
    for waiter in status.waiting:
        tenant = tenants.get(waiter.tenant)
        if waiter.seconds <= late_seconds(tenant, flex=waiter.flex) or waiter.stage is Stage.QUOTA:
            continue
        limit = by_model.get(waiter.model, Limit.TENANT)
        if waiter.stage is Stage.INTAKE:
            yield waiter.tenant, Stage.INTAKE
        elif waiter.stage is Stage.VLLM:
            if limit == INSIDE_VLLM:  # or else it has a long prompt
                yield waiter.tenant, limit
        elif limit != Limit.TENANT and not _is_at_cap(tenant, running):
            yield waiter.tenant, limit


def _is_at_cap(tenant: Tenant | None, running: Counter[str]) -> bool:
    return bool(tenant and tenant.max_concurrent and running[tenant.name] >= tenant.max_concurrent)


def _commonest(counts: dict[str, int], kinds: frozenset[Outcome], share: float) -> str | None:
    """Of these kinds, if together they make up this share of the requests."""
    chosen = Counter({kind: count for kind, count in counts.items() if kind in kinds})
    is_many = chosen.total() >= max(MIN_COUNT, share * counts.get(REQUESTS, 0))
    return chosen.most_common(1)[0][0] if is_many else None
