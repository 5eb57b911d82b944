"""Budgets by day and month. What is spent comes from the meter, and what runs is held against it.

A request that certainly does not fit is refused for good. One that fits only if running requests
use less than was reserved for them waits to see.
"""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from weakref import WeakValueDictionary

from kvgate.admission.fair_tree import Place
from kvgate.settings import Holder, Member, Tenant
from kvgate.tenancy import refusals
from kvgate.tenancy.usage.meter import Meter
from kvgate.tenancy.usage.totals import Period, Total
from kvgate.turns import Caller, Turns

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
class Hold:
    """What a request sets aside of its member's budgets, or of its tenant's."""

    tenant: Tenant
    holder: Holder
    least_tokens: int
    tokens: int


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
        # By account. One request at a time is at the head, so small ones cannot starve a large one.
        # Only those that wait refer to a head, so it goes with the last of them.
        self._heads: WeakValueDictionary[str, Turns] = WeakValueDictionary()

    def configure(self, tenants: Iterable[Tenant]) -> None:
        self.tenants = list(filter(has_budget, tenants))
        holders = [h for tenant in self.tenants for h in _all_holders(tenant)]
        self._meter.watch([(h.account, period) for h in holders for period, _ in _limits(h)])

    def applies_to(self, tenant: Tenant) -> bool:
        return any(holder.tokens_per_day or holder.tokens_per_month for holder in tenant.holders)

    async def try_take(self, hold: Hold) -> bool:
        """False if it must wait, and a `Refusal` if its `least_tokens` cannot fit."""
        self.check(hold.tenant, hold.least_tokens)
        head = self._heads.get(hold.holder.account)
        return (head is None or head.is_free) and await self._try_take(hold)

    async def wait_to_take(self, hold: Hold, place: Place, seconds: float) -> None:
        head = self._heads.setdefault(hold.holder.account, Turns(1))
        try:
            async with asyncio.timeout(seconds):
                with await head.take(Caller(place), hold.tokens):
                    while not await self._try_take(hold):
                        await asyncio.sleep(_POLL_SECONDS)
                        if self._meter.is_shared:
                            await self._catch_up(hold)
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

    def release(self, hold: Hold) -> None:
        self._meter.hold(hold.holder.account, -hold.tokens, is_new=False)

    async def catch_up(self, tenant: Tenant) -> None:
        totals = [budget.total for budget in self._budgets(tenant.holders)]
        if totals and (self._meter.is_shared or not all(map(self._meter.knows, totals))):
            await self._meter.catch_up(totals)

    def status(self, tenant: Tenant, holders: tuple[Holder, ...] = ()) -> list[BudgetStatus]:
        """With no `holders`, the tenant's own and then its listed members'."""
        return [
            BudgetStatus(
                budget.holder.name if isinstance(budget.holder, Member) else None,
                budget.period,
                budget.limit_tokens,
                max(0, self._left_tokens(budget, tenant)),
                budget.period.end(self._meter.today),
            )
            for budget in self._budgets(holders or _all_holders(tenant))
        ]

    async def _try_take(self, hold: Hold) -> bool:
        if not self._fits(hold):
            return False
        self._meter.hold(hold.holder.account, hold.tokens, is_new=True)
        if not any(map(self._needs_asking, self._budgets((hold.holder,)))):
            return True
        # The hold is made known first, so that of two proxies that race, the later one sees both.
        try:
            await self._catch_up(hold)
        finally:
            self.release(hold)
        if fits := self._fits(hold):
            self._meter.hold(hold.holder.account, hold.tokens, is_new=False)
        return fits

    async def _catch_up(self, hold: Hold) -> None:
        await self._meter.catch_up([each.total for each in self._budgets(hold.tenant.holders)])

    def _needs_asking(self, budget: _Budget) -> bool:
        meter, unasked_tokens = self._meter, _UNASKED_SHARE * budget.limit_tokens
        is_much = meter.is_shared and meter.newly_held[budget.holder.account] > unasked_tokens
        return is_much or not meter.knows(budget.total)

    def _fits(self, hold: Hold) -> bool:
        self.check(hold.tenant, hold.least_tokens)
        if isinstance(hold.holder, Member) and not self._meter.has_room_for(hold.holder):
            raise refusals.too_many_names()
        held_tokens = self._meter.held_tokens(hold.holder.account)
        # With nothing else running, a forecast is no reason to wait.
        return not held_tokens or all(
            held_tokens + hold.tokens <= self._left_tokens(budget, hold.tenant)
            for budget in self._budgets((hold.holder,))
        )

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
    holders = (*_all_holders(tenant), tenant.member_defaults)
    return any(holder and any(_limits(holder)) for holder in holders)


def _all_holders(tenant: Tenant) -> tuple[Holder, ...]:
    return (tenant, *tenant.members.values())


def _limits(holder: Holder) -> Iterator[tuple[Period, int]]:
    if holder.tokens_per_day:
        yield Period.DAY, holder.tokens_per_day
    if holder.tokens_per_month:
        yield Period.MONTH, holder.tokens_per_month
