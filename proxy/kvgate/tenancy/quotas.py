"""Tenants' and members' limits: reserve before a request runs, and settle on what it used."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from kvgate.admission.fair_tree import Place
from kvgate.admission.messages import Limit, Priority, QueueLimits, Usage
from kvgate.outcome import Refusal
from kvgate.settings import Holder, Member, Tenant
from kvgate.tenancy import refusals
from kvgate.tenancy.account import Account, Claim, Shortage
from kvgate.tenancy.budgets import Budgets, BudgetStatus, Hold
from kvgate.tenancy.line import QuotaLine
from kvgate.tenancy.store import Store
from kvgate.turns import Caller

QUOTA = "quota"  # what a request is said to be held by, beside admission's limits
# What another proxy frees is seen only by asking the store again.
_STORE_POLL_SECONDS = 0.05
MAX_NAMES_IN_USE = 50_000  # of one tenant: unlisted ones with a request or an unfilled quota


@dataclass(frozen=True, slots=True)
class QuotaStatus:
    # The fraction of each allowance in use: above 1 in debt, None without that quota.
    requests_used: float | None
    tokens_used: float | None
    budgets: list[BudgetStatus] = field(default_factory=list)  # its own, then its members'


@dataclass(slots=True)
class Size:
    """A request in tokens. Only what is certain of it can have it refused for good."""

    prompt_tokens: int = 0
    output_tokens: int = 0  # forecast
    cached_tokens: int = 0  # forecast
    least_prompt_tokens: int = 0
    least_output_tokens: int = 0
    most_tokens: int = 0  # set where there is nothing to base a forecast on

    def least_tokens(self, cached_token_weight: float) -> int:
        """All of its prompt may turn out to be cached."""
        return int(self.least_prompt_tokens * cached_token_weight) + self.least_output_tokens

    def forecast_tokens(self, cached_token_weight: float) -> int:
        discount = int(self.cached_tokens * (1 - cached_token_weight))
        return self.prompt_tokens - discount + self.output_tokens


class Grant:
    """A request's hold on its tenant's limits, and on its member's."""

    def __init__(self, cached_token_weight: float) -> None:
        self.releases: list[Callable[[float | None], None]] = []  # each takes the tokens to charge
        self.check: Callable[[], None] = lambda: None  # refuses if a budget has been spent since
        self._cached_token_weight = cached_token_weight

    def settle(self, usage: Usage) -> None:
        """Charges `usage` in place of the reservation. Only the first call counts."""
        cached = min(usage.cached_tokens or 0, usage.prompt_tokens)
        discount = cached * (1 - self._cached_token_weight)
        while self.releases:
            self.releases.pop()(usage.prompt_tokens - discount + usage.output_tokens)

    def cancel(self) -> None:
        """As if it had never been made: it does not even count as a request."""
        while self.releases:
            self.releases.pop()(None)


def is_forgiven(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, Refusal) and error.outcome.status() >= 500)


@dataclass(slots=True)
class EarlyCharge:
    """One request, charged for as long as it is read and counted inside this.

    The charge stays if the request turns out to be bad, or its client leaves. Otherwise it is
    taken back, and `reserve` makes it again together with the tokens.
    """

    lines: list[QuotaLine]
    store: Store | None
    clock: Callable[[], float]

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for line in self.lines:
            line.leave()
            if is_forgiven(error):
                line.account.requests.add(-1, self.clock())
                line.note_change()
            elif self.store:
                self.store.report(line.account, self.clock)


@dataclass(slots=True)
class _Ask:
    tenant: Tenant
    member: str
    least_tokens: int
    forecast_tokens: int
    num_sequences: int
    passes_queue: bool
    deadline: float
    held_seconds: dict[str, float]

    @property
    def place(self) -> Place:
        tenant = self.tenant
        place = Place(tenant.priority.rank, tenant.lane)
        return place._replace(member=self.member, member_weight=tenant.member_weight)


class Quotas:
    """State is kept by account and limits come with each call, so a reload resets nothing."""

    def __init__(
        self,
        store: Store | None = None,
        clock: Callable[[], float] = time.monotonic,
        budgets: Budgets | None = None,
    ) -> None:
        self.max_waiting = QueueLimits().max_requests  # for each account
        self._store = store
        self._clock = clock
        self._budgets = budgets
        self._lines: dict[str, QuotaLine] = {}
        self._unlisted: defaultdict[str, deque[QuotaLine]] = defaultdict(deque)  # by tenant

    def charge_early(self, tenant: Tenant) -> EarlyCharge:
        """Takes one request ahead of `reserve`, from each such quota that it need not wait for."""
        lines: list[QuotaLine] = []
        now = self._clock()
        for holder in tenant.holders:
            if holder.requests_per_minute:
                line = self._line(holder)
                wait = line.account.requests.seconds_until(1, now)
                if tenant.priority is Priority.BATCH and (wait or line.num_requests):
                    lines.clear()
                    break
                if wait:
                    raise refusals.short_of(Shortage.REQUESTS, holder, wait)
                lines.append(line)
        for line in lines:
            line.num_users += 1
            line.account.requests.add(1, now)
        return EarlyCharge(lines, self._store, self._clock)

    async def reserve(
        self,
        tenant: Tenant,
        size: Size,
        *,
        num_sequences: int,
        max_wait_seconds: float,
        may_be_too_large: bool = True,
        passes_queue: bool = False,
        member: str = "",
        held_seconds: dict[str, float] | None = None,
    ) -> Grant:
        """A cancelled call holds no tokens. Any wait is added to `held_seconds`.

        A sum or a forecast is never too large: it takes the whole quota, and leaves a debt.
        """
        weight = tenant.cached_token_weight
        least_tokens = size.least_tokens(weight)
        for holder in (holders := tenant.holders):
            if may_be_too_large and least_tokens > (holder.tokens_per_minute or math.inf):
                raise refusals.too_many_tokens(holder, least_tokens)
            if holder.max_concurrent and num_sequences > holder.max_concurrent:
                raise refusals.too_many_sequences(holder, num_sequences)
        ask = _Ask(
            *(tenant, member, least_tokens, size.forecast_tokens(weight), num_sequences),
            passes_queue=passes_queue,
            deadline=self._clock() + max_wait_seconds,
            held_seconds={} if held_seconds is None else held_seconds,
        )
        grant = Grant(weight)
        has_budget = self._budgets and num_sequences and self._budgets.applies_to(tenant)
        try:
            # A request that waits on its member's limits holds none of what colleagues share.
            for holder in holders:
                if self._budgets and has_budget:
                    await self._take_budget(self._budgets, holder, ask, size, grant)
                if _is_listed(holder) or (isinstance(holder, Member) and holder.has_quota):
                    await self._take(holder, ask, grant)
        except BaseException:
            grant.cancel()
            raise
        return grant

    def headers(self, tenant: Tenant) -> dict[str, str]:
        """OpenAI's `x-ratelimit-*`. The reset is when the allowance will be whole again."""
        headers, levels = {}, self.levels(tenant)
        if tenant.member is not None:
            # Of the two quotas of a kind, the one with less left comes last, and so stands.
            levels += self.levels(tenant.member)
            levels.sort(key=lambda level: level[2] - level[1])
        for kind, limit, used in levels:
            headers[f"x-ratelimit-limit-{kind}"] = str(limit)
            headers[f"x-ratelimit-remaining-{kind}"] = str(max(0, int(limit - used + 1e-6)))
            headers[f"x-ratelimit-reset-{kind}"] = _duration(used * 60 / limit)
        return headers

    def status(self, tenant: Tenant) -> QuotaStatus:
        used = {kind: used / limit for kind, limit, used in self.levels(tenant)}
        budgets = self._budgets.status(tenant) if self._budgets else []
        return QuotaStatus(used.get("requests"), used.get("tokens"), budgets)

    async def catch_up(self, tenant: Tenant) -> None:
        """Learns what the other proxies and earlier runs have used of a caller's limits."""
        if self._store:
            rated = (h for h in tenant.holders if h.requests_per_minute or h.tokens_per_minute)
            if accounts := [self._line(holder).account for holder in rated]:
                await self._store.catch_up(accounts, self._clock)
        if self._budgets:
            await self._budgets.catch_up(tenant)

    def budgets_of(self, tenant: Tenant, holder: Holder) -> list[BudgetStatus]:
        return self._budgets.status(tenant, (holder,)) if self._budgets else []

    def levels(self, holder: Holder) -> list[tuple[str, int, float]]:
        """Each quota's kind, limit and use.

        Only reads: a request that began before a reload must not bring its old limits back.
        """
        if not (holder.requests_per_minute or holder.tokens_per_minute):
            return []
        line = self._lines.get(holder.account)
        account = line.account if line else Account(holder.account)
        levels, now = [], self._clock()
        if limit := holder.requests_per_minute:
            levels.append(("requests", limit, account.requests.used(now)))
        if limit := holder.tokens_per_minute:
            levels.append(("tokens", limit, account.tokens.used(now)))
        return levels

    def _line(self, holder: Holder) -> QuotaLine:
        line = self._lines.get(holder.account)
        if line is None:
            line = QuotaLine(
                Account(holder.account, isinstance(holder, Member), _is_listed(holder))
            )
            if isinstance(holder, Member) and not holder.is_listed:
                self._make_room(self._unlisted[holder.tenant]).append(line)
            self._lines[holder.account] = line
        account = line.account
        limits = (account.requests.per_minute, account.tokens.per_minute, account.max_concurrent)
        if limits != (holder.requests_per_minute, holder.tokens_per_minute, holder.max_concurrent):
            account.set_limits(holder, self._clock())
            line.note_change()
        return line

    def _make_room(self, lines: deque[QuotaLine]) -> deque[QuotaLine]:
        """A line that is as good as new is forgotten, and no other.

        Each new name has two old ones looked at, so at most about half of the lines are idle.
        """
        for _ in range(min(2, len(lines))):
            line = lines.popleft()
            if line.num_users or not line.account.idle(self._clock()):
                lines.append(line)
                continue
            del self._lines[line.account.name]
            if self._store:
                self._store.forget(line.account)
        if len(lines) >= MAX_NAMES_IN_USE:
            raise refusals.too_many_names()
        return lines

    async def _take_budget(
        self, budgets: Budgets, holder: Holder, ask: _Ask, size: Size, grant: Grant
    ) -> None:
        """A debt to a budget is never repaid, so what has no forecast holds its worst case."""
        tenant, least_tokens = ask.tenant, max(ask.least_tokens, 1)
        tokens = max(ask.forecast_tokens, size.most_tokens)
        hold = Hold(tenant, holder, least_tokens, tokens)
        if not await budgets.try_take(hold):
            with self._timed(ask, lambda: QUOTA):
                await budgets.wait_to_take(hold, ask.place, ask.deadline - self._clock())
        grant.releases.append(lambda _: budgets.release(hold))
        grant.check = partial(budgets.check, tenant, least_tokens)

    async def _take(self, holder: Holder, ask: _Ask, grant: Grant) -> None:
        line, most_tokens = self._line(holder), holder.tokens_per_minute or 0
        # A flex request that waited for quota would hold up its tenant's others, which do not.
        waits_for_quota = ask.tenant.priority is Priority.BATCH and not ask.tenant.is_flex
        tokens = min(ask.forecast_tokens, most_tokens)
        claim = Claim(tokens, ask.num_sequences, self._clock(), waits_for_quota, ask.passes_queue)
        line.num_users += 1
        grant.releases.append(lambda _: line.leave())
        if line.holds_up(claim) or not await self._try_take(line, holder, claim):
            least_tokens = min(ask.least_tokens, most_tokens)
            self._check_line(line, holder, claim, ask, least_tokens)
            with (
                line.joined(ask.place, least_tokens),
                self._timed(ask, lambda: _held_by(line.shortage)),
            ):
                await self._wait(line, holder, claim, ask)
        grant.releases.append(partial(self._settle, line, claim))

    @contextlib.contextmanager
    def _timed(self, ask: _Ask, cause: Callable[[], str]) -> Iterator[None]:
        began = self._clock()
        try:
            yield
        finally:
            ask.held_seconds[cause()] = ask.held_seconds.get(cause(), 0.0) + self._clock() - began

    async def _try_take(self, line: QuotaLine, holder: Holder, claim: Claim) -> bool:
        """False if the request should wait. Raises if it lacks what it cannot wait for."""
        account = line.account
        if self._store and account.limited:
            shortage = await self._store.try_take(account, claim, self._clock)
        else:
            shortage = account.try_take(claim, self._clock())
        if shortage is None:
            return True
        if shortage is not Shortage.SEQUENCES and not claim.waits_for_quota:
            raise refusals.short_of(shortage, holder, account.seconds_until(claim, self._clock()))
        line.shortage = shortage
        return False

    def _check_line(
        self, line: QuotaLine, holder: Holder, claim: Claim, ask: _Ask, least_tokens: int
    ) -> None:
        """Refuses at once a request that has no room to wait, or would wait in vain."""
        now = self._clock()
        waits = line.least_waits(ask.place, least_tokens, now)
        shortage, wait = max(waits.items(), key=lambda item: item[1])
        if wait > max(ask.deadline - now, 0):
            raise refusals.short_of(shortage, holder, wait)
        if line.num_requests >= self.max_waiting:
            raise refusals.line_full(max(wait, line.account.seconds_until(claim, now)))

    async def _wait(self, line: QuotaLine, holder: Holder, claim: Claim, ask: _Ask) -> None:
        try:
            async with asyncio.timeout(ask.deadline - self._clock()):
                with await line.head.take(Caller(ask.place), cost=claim.tokens or 1):
                    line.changed.clear()
                    while not await self._try_take(line, holder, claim):
                        await self._until_changed(line, claim)
        except TimeoutError:
            wait = line.account.seconds_until(claim, self._clock())
            raise refusals.short_of(line.shortage, holder, wait) from None

    async def _until_changed(self, line: QuotaLine, claim: Claim) -> None:
        seconds: float | None = line.account.seconds_until(claim, self._clock())
        if self._store:
            seconds = _STORE_POLL_SECONDS
        elif line.shortage is Shortage.SEQUENCES:
            seconds = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await line.changed.wait()
        line.changed.clear()

    def _settle(self, line: QuotaLine, claim: Claim, charged_tokens: float | None) -> None:
        if charged_tokens is None:
            line.account.requests.add(-1, self._clock())
        line.account.settle(claim, charged_tokens or 0, self._clock())
        line.note_change()
        if self._store and line.account.limited:
            self._store.report(line.account, self._clock)


def _is_listed(holder: Holder) -> bool:
    return not isinstance(holder, Member) or holder.is_listed


def _held_by(shortage: Shortage) -> str:
    return Limit.TENANT if shortage is Shortage.SEQUENCES else QUOTA


def _duration(seconds: float) -> str:
    """As Go prints durations, and OpenAI with it: 12ms, 1.5s, 6m0s."""
    milliseconds = math.ceil(round(seconds * 1000, 3))
    if milliseconds < 1000:
        return f"{milliseconds}ms" if milliseconds else "0s"
    minutes, milliseconds = divmod(milliseconds, 60_000)
    return f"{minutes}m{milliseconds / 1000:g}s" if minutes else f"{milliseconds / 1000:g}s"
