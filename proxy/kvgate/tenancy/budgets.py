"""Budgets by day and month. What is spent comes from the meter, and what runs is held against it.

A request that certainly does not fit is refused for good. One that fits only if running requests
use less than was reserved for them waits to see.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from kvgate.settings import Holder, Member, Tenant
from kvgate.tenancy import refusals
from kvgate.tenancy.usage.meter import Meter
from kvgate.tenancy.usage.totals import Period, Total

# Between two words with the store, a proxy admits this share of a budget without asking the others.
_UNASKED_SHARE = 0.0025
_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class BudgetStatus:
    member: str | None
    period: Period
    limit_tokens: int
    left_tokens: int
    resets_at: datetime


@dataclass(frozen=True, slots=True)
class _Budget:
    holder: Holder
    period: Period
    limit_tokens: int
    total: Total


class Budgets:
    def __init__(self, meter: Meter) -> None:
        self.tenants: list[Tenant] = []  # those with a budget
        self._meter = meter
        self._lines: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def configure(self, tenants: Iterable[Tenant]) -> None:
        self.tenants = list(filter(has_budget, tenants))
        holders = [h for tenant in self.tenants for h in _all_holders(tenant)]
        self._meter.watch([(h.account, period) for h in holders for period, _ in _limits(h)])

    def applies_to(self, tenant: Tenant) -> bool:
        return any(holder.tokens_per_day or holder.tokens_per_month for holder in tenant.holders)

    async def try_take(self, tenant: Tenant, least_tokens: int, tokens: int) -> bool:
        """Holds `tokens`. False if it must wait, and a `Refusal` if `least_tokens` cannot fit."""
        self.check(tenant, least_tokens)
        is_first = not self._lines[tenant.holders[0].account].locked()
        return is_first and await self._try_take(tenant, least_tokens, tokens)

    async def wait_to_take(
        self, tenant: Tenant, least_tokens: int, tokens: int, seconds: float
    ) -> None:
        try:
            async with asyncio.timeout(seconds), self._lines[tenant.holders[0].account]:
                while not await self._try_take(tenant, least_tokens, tokens):
                    await asyncio.sleep(_POLL_SECONDS)
                    if self._meter.is_shared:
                        await self._meter.catch_up([b.total for b in self._budgets(tenant.holders)])
        except TimeoutError:
            raise refusals.budget_in_use() from None

    def check(self, tenant: Tenant, least_tokens: int) -> None:
        """Raises a final `Refusal` if so much no longer fits."""
        budgets = self._budgets(tenant.holders)
        if short := [each for each in budgets if self._left_tokens(each, tenant) < least_tokens]:
            budget = max(short, key=lambda each: each.period is Period.MONTH)  # it returns last
            left_tokens = max(0, self._left_tokens(budget, tenant))
            raise refusals.over_budget(
                *(budget.holder, budget.period, left_tokens, least_tokens),
                until=budget.period.end(self._meter.today),
                now=self._meter.clock(),
            )

    def release(self, tenant: Tenant, tokens: int) -> None:
        self._hold(tenant, -tokens)

    def status(self, tenant: Tenant) -> list[BudgetStatus]:
        return [
            BudgetStatus(
                budget.holder.name if isinstance(budget.holder, Member) else None,
                budget.period,
                budget.limit_tokens,
                max(0, self._left_tokens(budget, tenant)),
                budget.period.end(self._meter.today),
            )
            for budget in self._budgets(_all_holders(tenant))
        ]

    async def _try_take(self, tenant: Tenant, least_tokens: int, tokens: int) -> bool:
        if not self._fits(tenant, least_tokens, tokens):
            return False
        self._hold(tenant, tokens)
        budgets = self._budgets(tenant.holders)
        if not any(map(self._needs_asking, budgets)):
            return True
        # The hold is made known first, so that of two proxies that race, the later one sees both.
        try:
            await self._meter.catch_up([budget.total for budget in budgets])
        finally:
            self._hold(tenant, -tokens)
        if fits := self._fits(tenant, least_tokens, tokens):
            self._hold(tenant, tokens, is_new=False)
        return fits

    def _needs_asking(self, budget: _Budget) -> bool:
        meter, unasked_tokens = self._meter, _UNASKED_SHARE * budget.limit_tokens
        is_much = meter.is_shared and meter.newly_held[budget.holder.account] > unasked_tokens
        return is_much or not meter.knows(budget.total)

    def _fits(self, tenant: Tenant, least_tokens: int, tokens: int) -> bool:
        self.check(tenant, least_tokens)
        for budget in self._budgets(tenant.holders):
            held_tokens = self._meter.held_tokens(budget.holder.account)
            # With nothing else running, a forecast is no reason to wait.
            if held_tokens and held_tokens + tokens > self._left_tokens(budget, tenant):
                return False
        return True

    def _hold(self, tenant: Tenant, tokens: int, *, is_new: bool = True) -> None:
        for holder in tenant.holders:
            self._meter.hold(holder.account, tokens, is_new=is_new)

    def _left_tokens(self, budget: _Budget, tenant: Tenant) -> int:
        tokens, cached_tokens = self._meter.spent(budget.total)
        return budget.limit_tokens - round(
            tokens - cached_tokens * (1 - tenant.cached_token_weight)
        )

    def _budgets(self, holders: tuple[Holder, ...]) -> list[_Budget]:
        today = self._meter.today
        return [
            _Budget(holder, period, limit_tokens, Total(period.label(today), holder.account))
            for holder in holders
            for period, limit_tokens in _limits(holder)
        ]


def has_budget(tenant: Tenant) -> bool:
    """Itself, or any of its members."""
    return any(any(_limits(holder)) for holder in _all_holders(tenant))


def _all_holders(tenant: Tenant) -> tuple[Holder, ...]:
    return (tenant, *tenant.members.values())


def _limits(holder: Holder) -> Iterator[tuple[Period, int]]:
    if holder.tokens_per_day:
        yield Period.DAY, holder.tokens_per_day
    if holder.tokens_per_month:
        yield Period.MONTH, holder.tokens_per_month
