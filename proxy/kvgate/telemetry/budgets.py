"""The gauges of budgets. Only members that the settings name have one, so labels are bounded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kvgate.settings import Tenant
from kvgate.telemetry.series import escaped, header
from kvgate.tenancy import BudgetStatus

_UNNAMED = "a member"


def budgets_text(
    tenants: Sequence[Tenant],
    budgets_of: Callable[[Tenant], list[BudgetStatus]],
    names_members: bool,
) -> Iterator[str]:
    for name, text, field in (
        ("budget_tokens", "The size of a budget.", "limit_tokens"),
        ("budget_left_tokens", "What is left of a budget.", "left_tokens"),
    ):
        yield header(name, text, "gauge")
        for tenant in tenants:
            budgets = budgets_of(tenant)
            yield "".join(
                f'kvgate_{name}{{member="{escaped(budget.member or "")}",period="{budget.period}",'
                f'tenant="{escaped(tenant.name)}"}} {getattr(budget, field)}.0\n'
                for budget in (budgets if names_members else _without_names(budgets))
            )


def _without_names(budgets: list[BudgetStatus]) -> list[BudgetStatus]:
    """The tenant's own, and for each period the member's that is nearest its end, for alerts."""
    by_share_left = sorted(budgets, key=lambda each: -each.left_tokens / each.limit_tokens)
    lowest = {each.period: each for each in by_share_left if each.member}
    own = [each for each in budgets if not each.member]
    return own + [replace(each, member=_UNNAMED) for each in lowest.values()]
