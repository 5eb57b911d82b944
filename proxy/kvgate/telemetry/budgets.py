"""The gauges of budgets. Only members that the settings name have one, so labels are bounded."""

from collections.abc import Callable, Iterator, Sequence

from kvgate.settings import Tenant
from kvgate.telemetry.series import escaped, header
from kvgate.tenancy import BudgetStatus


def budgets_text(
    tenants: Sequence[Tenant], budgets_of: Callable[[Tenant], list[BudgetStatus]]
) -> Iterator[str]:
    for name, text, field in (
        ("budget_tokens", "The size of a budget.", "limit_tokens"),
        ("budget_left_tokens", "What is left of a budget.", "left_tokens"),
    ):
        yield header(name, text, "gauge")
        for tenant in tenants:
            yield "".join(
                f'kvgate_{name}{{member="{escaped(budget.member or "")}",period="{budget.period}",'
                f'tenant="{escaped(tenant.name)}"}} {getattr(budget, field)}.0\n'
                for budget in budgets_of(tenant)
            )
