"""Tenant quotas: reserve before a request runs, and settle on what it really used."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvgate.admission.messages import Priority, QueueLimits, Usage
from kvgate.settings import Tenant
from kvgate.tenancy import refusals
from kvgate.tenancy.account import Account, Bucket, Claim, Shortage
from kvgate.tenancy.store import Store

# What another proxy frees is seen only by asking the store again.
_STORE_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class QuotaStatus:
    """The fraction of each allowance in use: above 1 in debt, None without that quota."""

    requests_used: float | None
    tokens_used: float | None


class Grant:
    """A request's hold on its tenant's limits."""

    def __init__(self, release: Callable[[float], None], cached_token_weight: float) -> None:
        self._release: Callable[[float], None] | None = release
        self._cached_token_weight = cached_token_weight

    def settle(self, usage: Usage) -> None:
        """Charges `usage` in place of the reservation. Only the first call counts."""
        release, self._release = self._release, None
        if release:
            cached = min(usage.cached_tokens or 0, usage.prompt_tokens)
            discount = cached * (1 - self._cached_token_weight)
            release(usage.prompt_tokens - discount + usage.output_tokens)


@dataclass(slots=True)
class _Line:
    """A tenant's waiting requests, in order of arrival, so small ones cannot starve a large one."""

    account: Account
    head: asyncio.Lock = field(default_factory=asyncio.Lock)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    shortage: Shortage = Shortage.TOKENS  # what the head last lacked
    num_requests: int = 0
    num_bytes: int = 0
    least_tokens: int = 0

    @contextlib.contextmanager
    def joined(self, num_bytes: int, least_tokens: int) -> Iterator[None]:
        self.num_requests += 1
        self.num_bytes += num_bytes
        self.least_tokens += least_tokens
        try:
            yield
        finally:
            self.num_requests -= 1
            self.num_bytes -= num_bytes
            self.least_tokens -= least_tokens

    def least_waits(self, least_tokens: int, now: float) -> dict[Shortage, float]:
        """A newcomer's wait for each quota, if every running request were refunded in full."""
        account = self.account
        ahead = self.least_tokens - account.unsettled_tokens
        return {
            Shortage.REQUESTS: account.requests.seconds_until(1, now, ahead=self.num_requests),
            Shortage.TOKENS: account.tokens.seconds_until(least_tokens, now, ahead=ahead),
        }


class Quotas:
    """State is kept by tenant name and limits come with each call, so a reload resets nothing."""

    def __init__(
        self, store: Store | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.queue_limits = QueueLimits()  # for each tenant's requests that wait here
        self._store = store
        self._clock = clock
        self._lines: dict[str, _Line] = {}

    def charge_early(self, tenant: Tenant) -> bool:
        """Takes one request ahead of `reserve`. False if it has no such quota, or must wait."""
        if not tenant.requests_per_minute:
            return False
        line, now = self._line(tenant), self._clock()
        wait = line.account.requests.seconds_until(1, now)
        if tenant.priority is Priority.BATCH and (wait or line.num_requests):
            return False
        if wait:
            raise refusals.short_of(Shortage.REQUESTS, tenant, wait)
        line.account.requests.add(1, now)
        return True

    def end_early_charge(self, tenant: Tenant, *, stays: bool) -> None:
        line = self._lines[tenant.name]
        if not stays:
            line.account.requests.add(-1, self._clock())
            line.changed.set()
        elif self._store:
            self._store.report(line.account, self._clock)

    async def reserve(
        self,
        tenant: Tenant,
        *,
        prompt_tokens: int,
        output_tokens: int,
        forced: bool,
        num_sequences: int,
        max_wait_seconds: float,
        num_bytes: int = 0,
        may_be_too_large: bool = True,
    ) -> Grant:
        """`output_tokens` is a forecast unless `forced`. A cancelled call holds no tokens.

        A sum or an estimate is never too large: it takes the whole quota, and leaves a debt.
        """
        least_tokens = prompt_tokens + (output_tokens if forced else min(output_tokens, 1))
        tokens = 0
        if tenant.tokens_per_minute:
            if least_tokens > tenant.tokens_per_minute and may_be_too_large:
                raise refusals.too_many_tokens(tenant, least_tokens)
            least_tokens = min(least_tokens, tenant.tokens_per_minute)
            tokens = min(prompt_tokens + output_tokens, tenant.tokens_per_minute)
        if tenant.max_concurrent and num_sequences > tenant.max_concurrent:
            raise refusals.too_many_sequences(tenant, num_sequences)

        line = self._line(tenant)
        claim = Claim(tokens, num_sequences, self._clock(), tenant.priority is Priority.BATCH)
        if line.num_requests or not await self._try_take(line, tenant, claim):
            self._check_line(line, tenant, claim, least_tokens, num_bytes, max_wait_seconds)
            with line.joined(num_bytes, least_tokens):
                await self._wait(line, tenant, claim, max_wait_seconds)
        return Grant(lambda charged: self._settle(line, claim, charged), tenant.cached_token_weight)

    def headers(self, tenant: Tenant) -> dict[str, str]:
        """OpenAI's `x-ratelimit-*`. The reset is when the allowance will be whole again."""
        headers = {}
        for kind, (limit, used) in self._levels(tenant).items():
            headers[f"x-ratelimit-limit-{kind}"] = str(limit)
            headers[f"x-ratelimit-remaining-{kind}"] = str(max(0, int(limit - used + 1e-6)))
            headers[f"x-ratelimit-reset-{kind}"] = _duration(used * 60 / limit)
        return headers

    def status(self, tenant: Tenant) -> QuotaStatus:
        fractions = {kind: used / limit for kind, (limit, used) in self._levels(tenant).items()}
        return QuotaStatus(fractions.get("requests"), fractions.get("tokens"))

    def _levels(self, tenant: Tenant) -> dict[str, tuple[int, float]]:
        """Only reads: a request that began before a reload must not bring its old limits back."""
        if not (tenant.requests_per_minute or tenant.tokens_per_minute):
            return {}
        account = (self._lines.get(tenant.name) or self._line(tenant)).account
        quotas: dict[str, tuple[int | None, Bucket]] = {
            "requests": (tenant.requests_per_minute, account.requests),
            "tokens": (tenant.tokens_per_minute, account.tokens),
        }
        now = self._clock()
        return {kind: (limit, b.used(now)) for kind, (limit, b) in quotas.items() if limit}

    def _line(self, tenant: Tenant) -> _Line:
        line = self._lines.get(tenant.name)
        if line is None:
            line = self._lines[tenant.name] = _Line(Account(tenant.name))
        account = line.account
        limits = (account.requests.per_minute, account.tokens.per_minute, account.max_concurrent)
        if limits != (tenant.requests_per_minute, tenant.tokens_per_minute, tenant.max_concurrent):
            account.set_limits(tenant, self._clock())
            line.changed.set()
        return line

    async def _try_take(self, line: _Line, tenant: Tenant, claim: Claim) -> bool:
        """False if the request should wait. Raises if it lacks what it cannot wait for."""
        account = line.account
        if self._store and account.limited:
            shortage = await self._store.try_take(account, claim, self._clock)
        else:
            shortage = account.try_take(claim, self._clock())
        if shortage is None:
            return True
        if shortage is not Shortage.SEQUENCES and not claim.waits_for_quota:
            raise refusals.short_of(shortage, tenant, account.seconds_until(claim, self._clock()))
        line.shortage = shortage
        return False

    def _check_line(
        self,
        line: _Line,
        tenant: Tenant,
        claim: Claim,
        least_tokens: int,
        num_bytes: int,
        max_wait_seconds: float,
    ) -> None:
        """Refuses at once a request that has no room to wait, or would wait in vain."""
        waits = line.least_waits(least_tokens, self._clock())
        shortage, wait = max(waits.items(), key=lambda item: item[1])
        if wait > max_wait_seconds:
            raise refusals.short_of(shortage, tenant, wait)
        limits = self.queue_limits
        if (
            line.num_requests >= limits.max_requests
            or line.num_bytes + num_bytes > limits.max_bytes
        ):
            raise refusals.line_full(max(wait, line.account.seconds_until(claim, self._clock())))

    async def _wait(self, line: _Line, tenant: Tenant, claim: Claim, seconds: float) -> None:
        try:
            async with asyncio.timeout(claim.arrived_at + seconds - self._clock()), line.head:
                while True:
                    line.changed.clear()
                    if await self._try_take(line, tenant, claim):
                        return
                    refill = line.account.seconds_until(claim, self._clock())
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_STORE_POLL_SECONDS if self._store else refill):
                            await line.changed.wait()
        except TimeoutError:
            wait = line.account.seconds_until(claim, self._clock())
            raise refusals.short_of(line.shortage, tenant, wait) from None

    def _settle(self, line: _Line, claim: Claim, charged_tokens: float) -> None:
        line.account.settle(claim, charged_tokens, self._clock())
        line.changed.set()
        if self._store and line.account.limited:
            self._store.report(line.account, self._clock)


def _duration(seconds: float) -> str:
    """As Go prints durations, and OpenAI with it: 12ms, 1.5s, 6m0s."""
    milliseconds = math.ceil(round(seconds * 1000, 3))
    if milliseconds < 1000:
        return f"{milliseconds}ms" if milliseconds else "0s"
    minutes, milliseconds = divmod(milliseconds, 60_000)
    return f"{minutes}m{milliseconds / 1000:g}s" if minutes else f"{milliseconds / 1000:g}s"
