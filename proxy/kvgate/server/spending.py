"""Who has spent a tenant's budget. It is read from the saved usage, so it spans every proxy."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass
from datetime import date, timedelta
from time import monotonic

from kvgate.settings import Settings, Tenant
from kvgate.tenancy import BudgetStatus
from kvgate.tenancy.usage import UsageError, keeper_for
from kvgate.tenancy.usage.totals import Period

FRESH_SECONDS = 1.0
_REST_FACTOR = 20  # a month's usage can be large, and reading it may take only so much of the time
_PATIENCE_SECONDS = 1.0
_MAX_KEPT = 8


@dataclass(frozen=True, slots=True)
class Spent:
    last_days: dict[Period, date]
    by_member: dict[Period, Counter[str]]  # in tokens, weighed as a budget weighs them
    stale_at: float


class Spending:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._kept: dict[str, Spent] = {}
        self._reading: asyncio.Task[None] | None = None

    async def of(self, tenant: Tenant, budgets: list[BudgetStatus]) -> Spent | None:
        """In the periods of these budgets. None until it has been read, which may take a while."""
        last_days = {each.period: each.resets_at.date() - timedelta(1) for each in budgets}
        kept = self._kept.get(tenant.name)
        is_due = kept is None or monotonic() >= kept.stale_at
        if is_due and (self._reading is None or self._reading.done()):
            self._reading = asyncio.create_task(self._refresh(tenant, last_days))
            await asyncio.wait([self._reading], timeout=_PATIENCE_SECONDS)
        kept = self._kept.get(tenant.name)
        return kept if kept and kept.last_days == last_days else None

    async def _refresh(self, tenant: Tenant, last_days: dict[Period, date]) -> None:
        def read() -> dict[Period, Counter[str]]:
            return {p: asyncio.run(self._read(tenant, p, day)) for p, day in last_days.items()}

        began_at = monotonic()
        with contextlib.suppress(UsageError):  # the banner says so already
            spent = await asyncio.to_thread(read)  # so that streams go on meanwhile
            rest = max(FRESH_SECONDS, _REST_FACTOR * (monotonic() - began_at))
            others = [item for item in self._kept.items() if item[0] != tenant.name]
            self._kept = dict(others[-_MAX_KEPT:])
            self._kept[tenant.name] = Spent(last_days, spent, monotonic() + rest)

    async def _read(self, tenant: Tenant, period: Period, until: date) -> Counter[str]:
        keeper, spent = keeper_for(self._settings), Counter[str]()
        assert keeper is not None  # a budget needs one
        since = until if period is Period.DAY else until.replace(day=1)
        try:
            async for row, counts in keeper.rows(since, until):
                if row.tenant == tenant.name:
                    discount = round(counts.cached_tokens * (1 - tenant.cached_token_weight))
                    spent[row.member] += counts.prompt_tokens + counts.output_tokens - discount
        finally:
            await keeper.close()
        return spent
