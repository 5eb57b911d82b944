"""A tenant's flex requests run in the batch class, and its other requests in its own.

The core knows each of these two *lanes* as a tenant, with a policy, a queue and answer lengths of
its own. Only the caps and the status are of both together.
"""

_FLEX = "\tflex"  # no tenant's name holds a tab


def flex_lane(tenant: str) -> str:
    return tenant + _FLEX


def tenant_of(lane: str) -> str:
    return lane.removesuffix(_FLEX)


def both_lanes(lane: str) -> tuple[str, str]:
    return (tenant := tenant_of(lane)), flex_lane(tenant)
