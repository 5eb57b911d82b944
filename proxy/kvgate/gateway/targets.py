"""Finds the model that a request names, and says why if there is none."""

from time import monotonic

from kvgate.fleet.catalog import Target
from kvgate.fleet.replicas import Fleet
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Tenant
from kvgate.turns import Caller

_MAX_NAMES_IN_MESSAGE = 20
_REPLICA_RETRY_SECONDS = 2.0
_MAX_ARRIVAL_SECONDS = 5.0  # short, since the queue's bounds do not cover this wait


def ready_target(tenant: Tenant, name: str | None, fleet: Fleet) -> Target | None:
    target = fleet.catalog.find(name, tenant)
    return target if target is not None and fleet.can_serve(target) else None


async def find_target(caller: Caller, tenant: Tenant, name: str | None, fleet: Fleet) -> Target:
    if target := ready_target(tenant, name, fleet):
        return target
    # The name may be a new adapter's. A forbidden model is looked for too, or the time taken would
    # show that it exists.
    if name and fleet.catalog.find(name, tenant) is None:
        await fleet.refresh_models()
        if name not in fleet.catalog.targets and (tenant.models is None or name in tenant.models):
            await fleet.offer_adapter(name, caller.seconds_left)
    seconds = min(caller.deadline - monotonic(), _MAX_ARRIVAL_SECONDS)
    await fleet.wait_for_arrivals(lambda: bool(ready_target(tenant, name, fleet)), seconds)
    if (target := fleet.catalog.find(name, tenant)) is None:
        may_come = fleet.problem or fleet.expects(name)
        raise unavailable(fleet) if may_come else _not_found(name, tenant, fleet)
    return target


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


def _not_found(name: str | None, tenant: Tenant, fleet: Fleet) -> Refusal:
    names = ", ".join(fleet.catalog.names_for(tenant)[:_MAX_NAMES_IN_MESSAGE]) or "none"
    cause = f"The model `{name[:200]}` does not exist" if name else "The request names no model"
    return Refusal(Outcome.MODEL_NOT_FOUND, f"{cause}. Available models: {names}.", param="model")
