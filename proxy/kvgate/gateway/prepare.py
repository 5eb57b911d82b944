"""Turns a parsed request into what admission needs: its model, its count and its output limit."""

from dataclasses import dataclass
from time import monotonic

from kvgate.admission import TOKEN_BYTES, Request, Usage
from kvgate.api import Demand, OutputLimit, check_window, slice_body, upstream_body
from kvgate.counting import Counted, Counter
from kvgate.fleet.catalog import Target
from kvgate.fleet.replicas import Fleet
from kvgate.gateway.exchange import Exchange
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import ContextOverflow, Tenant
from kvgate.telemetry import Metrics
from kvgate.upstream import Replica

_MAX_NAMES_IN_MESSAGE = 20
_REPLICA_RETRY_SECONDS = 2.0
_MAX_ARRIVAL_SECONDS = 5.0  # short, since the queue's bounds do not cover this wait


@dataclass(slots=True)
class Job:
    tenant: Tenant
    demand: Demand
    target: Target
    counter: Counter
    counted: Counted
    limit: OutputLimit
    request: Request

    def body_for(self, replica: Replica, request_id: str) -> bytes:
        return upstream_body(
            self.demand,
            model=self.target.name,
            limit=self.limit,
            priority=self._priority(replica),
            request_id=request_id,
            cache_salt=self.tenant.cache_salt,
        )

    def slice_for(self, replica: Replica, request_id: str, num_tokens: int) -> bytes:
        return slice_body(
            self.demand,
            memoryview(self.request.prompts[0])[: num_tokens * TOKEN_BYTES],
            model=self.target.name,
            priority=self._priority(replica),
            request_id=f"{request_id}-slice-{num_tokens}",
            cache_salt=self.tenant.cache_salt,
        )

    def verify(self, usage: Usage | None, metrics: Metrics) -> None:
        """Check our count against vLLM's."""
        if usage and not self.counter.verify(self.demand, self.counted, usage.prompt_tokens):
            metrics.count_mismatches.labels(self.target.model).inc()

    def _priority(self, replica: Replica) -> int | None:
        takes_priority = replica.facts is not None and replica.facts.takes_priority
        return self.tenant.priority.rank if takes_priority else None


async def find_target(exchange: Exchange, tenant: Tenant, name: str | None, fleet: Fleet) -> Target:
    target = fleet.catalog.find(name, tenant)
    if target is None or not fleet.can_serve(target):
        target = await _look_again(exchange, tenant, name, fleet)
    if target is None:
        may_come = fleet.problem or fleet.expects(name)
        raise unavailable(fleet) if may_come else _not_found(name, tenant, fleet)
    exchange.record.model, exchange.record.adapter = target.model, target.adapter
    return target


async def _look_again(
    exchange: Exchange, tenant: Tenant, name: str | None, fleet: Fleet
) -> Target | None:
    """The name may be a new adapter's, or its replica may be just arriving."""

    def served() -> bool:
        target = fleet.catalog.find(name, tenant)
        return target is not None and fleet.can_serve(target)

    # Also for a forbidden model, or the time taken would show that it exists.
    if name and fleet.catalog.find(name, tenant) is None:
        await fleet.refresh_models()
    seconds = min(exchange.deadline - monotonic(), _MAX_ARRIVAL_SECONDS)
    await fleet.wait_for_arrivals(served, seconds)
    return fleet.catalog.find(name, tenant)


async def make_job(
    exchange: Exchange, tenant: Tenant, demand: Demand, target: Target, fleet: Fleet
) -> Job:
    counter = fleet.counters.get(target.model)
    if counter is None or not target.reachable:
        raise unavailable(fleet)
    counted = await counter.count(demand)
    exchange.record.counted_tokens = counted.num_tokens
    limit = check_window(
        demand,
        longest_prompt_tokens=counted.longest_tokens,
        exact=counted.exact,
        window=target.window,
        clamp=tenant.on_context_overflow is ContextOverflow.CLAMP,
        max_output_tokens=tenant.max_output_tokens,
    )
    if limit.lowered:
        exchange.record.lowered_max_tokens = limit.max_tokens
    request = Request(
        tenant=tenant.name,
        model=target.model,
        prompts=counted.prompts,
        max_tokens=limit.max_tokens,
        n=demand.n,
        stream=demand.stream,
        forced_output=demand.forced_output,
        cache_namespace=_cache_namespace(target.adapter, tenant.cache_salt, demand.cache_salt),
        reads_cache=demand.reads_cache,
        num_bytes=demand.num_bytes + sum(map(len, counted.prompts)),
        shadow=exchange.record.shadow,
        pools=target.pools,
        exact_ids=counted.exact,
    )
    exchange.num_sequences = request.num_sequences
    return Job(tenant, demand, target, counter, counted, limit, request)


def unavailable(fleet: Fleet) -> Refusal:
    # The causes name addresses inside the cluster, so they stay on the admin port.
    message = "No vLLM replica can serve this request at the moment. Retry shortly."
    if any(replica.lacks_key for replica in fleet.replicas):
        message = (
            "kvgate cannot reach vLLM, which wants an API key. "
            "Its operator must set that key as the upstream's api_key."
        )
    return Refusal(
        Outcome.UPSTREAM_UNAVAILABLE, message, retry_after_seconds=_REPLICA_RETRY_SECONDS
    )


def _cache_namespace(*parts: str | None) -> str:
    return repr(parts) if any(parts) else ""


def _not_found(name: str | None, tenant: Tenant, fleet: Fleet) -> Refusal:
    names = ", ".join(fleet.catalog.names_for(tenant)[:_MAX_NAMES_IN_MESSAGE]) or "none"
    cause = f"The model `{name[:200]}` does not exist" if name else "The request names no model"
    return Refusal(Outcome.MODEL_NOT_FOUND, f"{cause}. Available models: {names}.", param="model")
