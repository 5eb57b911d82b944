"""An opened tenant's members, the heaviest first. With the rest, they add up to the tenant."""

import heapq
from collections import Counter
from dataclasses import replace

from kvgate.server.spending import Spent
from kvgate.settings import Tenant
from kvgate.telemetry.history.members import Use
from kvgate.telemetry.history.tenants import Tenants
from kvgate.tenancy import BudgetStatus, Quotas
from kvgate.tenancy.usage.meter import OTHER_NAMES
from kvgate.tenancy.usage.totals import Period

MAX_ROWS = 50


def share_spent(budget: BudgetStatus) -> float:
    return 1 - budget.left_tokens / budget.limit_tokens


def tightest_budget(tenant: Tenant, quotas: Quotas) -> BudgetStatus | None:
    return max(quotas.budgets_of(tenant, tenant), key=share_spent, default=None)


def member_table(
    tenant: Tenant,
    counts: Tenants,
    quotas: Quotas,
    spent: Spent | None,
    span_seconds: int,
    now: float,
) -> dict[str, object]:
    seen, unseen = counts.members.of(tenant.name), Use()
    by_period = spent.by_member if spent else {}
    budget = tightest_budget(tenant, quotas) if spent else None
    by_member = by_period[budget.period] if budget else next(iter(by_period.values()), Counter())
    tokens = {
        name: use.tokens.last(span_seconds, now)
        for name, use in seen.items()
        if use.requests.last(span_seconds, now)
    }
    active = dict.fromkeys([*tokens, *by_member])
    names = heapq.nlargest(MAX_ROWS, active, key=lambda n: (by_member[n], tokens.get(n, 0)))
    idle = [name for name in tenant.members if name not in active]
    names += idle[: MAX_ROWS - len(names)]
    rest = Counter(counts.use(tenant.name, span_seconds, now) | {"spent": by_member.total()})
    rows = []
    for name in names:
        figures = seen.get(name, unseen).last(span_seconds, now) | {"spent": by_member[name]}
        rest.subtract(figures)
        own = _budgets_of(tenant, name, quotas, by_period)
        rows.append({"name": name, **figures, "budgets": own})
    return {
        "rows": rows,
        "rest": rest,
        "num_more": len(active) + len(idle) - len(names),
        "budget": budget,
    }


def _budgets_of(
    tenant: Tenant, name: str, quotas: Quotas, spent: dict[Period, Counter[str]]
) -> list[BudgetStatus]:
    if member := tenant.members.get(name):
        return quotas.budgets_of(tenant, member)
    if tenant.member_defaults is None or name == OTHER_NAMES:
        return []
    # Memory holds an unlisted name's total only while it is in use, and the saved usage lags.
    # Neither can say too much.
    budgets = []
    for each in quotas.budgets_of(tenant, replace(tenant.member_defaults, name=name)):
        left_tokens = max(0, each.limit_tokens - spent.get(each.period, Counter())[name])
        budgets.append(replace(each, left_tokens=min(left_tokens, each.left_tokens)))
    return budgets
