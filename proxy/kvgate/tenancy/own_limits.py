"""The reply to `GET /kvgate/limits`: what binds one caller, and nothing of anybody else's."""

from typing import Any

from kvgate.settings import Holder, Tenant
from kvgate.tenancy.quotas import Quotas


async def own_limits(tenant: Tenant, member: str | None, quotas: Quotas) -> dict[str, Any]:
    await quotas.catch_up(tenant)
    key = tenant.key
    return {
        "tenant": {
            "name": tenant.name,
            "priority": tenant.priority,
            "mode": tenant.mode,
            "max_wait_seconds": tenant.max_wait_seconds,
            "max_output_tokens": tenant.max_output_tokens,
            "max_kv_share": tenant.max_kv_share,
            "cached_token_weight": tenant.cached_token_weight,
            "models": tenant.models and sorted(tenant.models),
            "limits": _limits(tenant, tenant, quotas),
        },
        "member": {
            "name": member,
            "limits": _limits(tenant, tenant.member, quotas) if tenant.member else {},
        },
        "key": key and {"name": key.name, "expires_at": key.expires},
    }


def _limits(tenant: Tenant, holder: Holder, quotas: Quotas) -> dict[str, Any]:
    """By the names of their settings."""
    limits: dict[str, Any] = {}
    for kind, limit, used in quotas.levels(holder):
        limits[f"{kind}_per_minute"] = {
            "limit": limit,
            "remaining": max(0, int(limit - used + 1e-6)),
            "reset_seconds": round(used * 60 / limit, 3),
        }
    for budget in quotas.budgets_of(tenant, holder):
        limits[f"tokens_per_{budget.period}"] = {
            "limit": budget.limit_tokens,
            "remaining": budget.left_tokens,
            "resets_at": budget.resets_at,
        }
    if holder.max_concurrent:
        limits["max_concurrent"] = {"limit": holder.max_concurrent}
    return limits
