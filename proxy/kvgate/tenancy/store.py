"""The Redis or Valkey server through which proxies share quotas and concurrency.

One task talks to it for all tenants, a batch at a time, so changes arrive in order and a burst
costs one round trip. Once a call fails, requests are decided locally and only that task retries.

Scripts get their keys as plain arguments. A server in cluster mode refuses a call that declares
keys of several slots, even if it holds them all, but lets the script reach any key that it holds.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import islice
from typing import Any

import orjson
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript

from kvgate.settings import StoreSettings
from kvgate.tenancy.account import Account, Bucket, Claim, Shortage
from kvgate.timeouts import awake_timeout

logger = logging.getLogger(__name__)

KEY_VERSION = "v1"

_CALL_SECONDS = 0.25  # requests wait on these calls
_CONNECT_SECONDS = 2.0  # and on none of these
_RENEWALS_PER_LEASE = 10
_MAX_UNASKED = 500  # accounts in one call that no request waits for

Clock = Callable[[], float]


def connect(settings: StoreSettings) -> Redis:
    """A script that timed out may have run, so nothing is sent twice."""
    redis: Redis = Redis.from_url(settings.url.get_secret_value(), retry=Retry(NoBackoff(), 0))
    return redis


@dataclass(frozen=True, slots=True)
class _Ask:
    claim: Claim
    answer: asyncio.Future[Shortage | None]


@dataclass(eq=False, slots=True)
class _Link:
    """An account that is kept in step with the store."""

    account: Account
    clock: Clock
    asks: list[_Ask] = field(default_factory=list)
    restore: bool = False  # the store has missed changes: it takes the higher of the two levels
    # The store may count sequences of ours. Once a reload lifts the limits, ends go unreported.
    holds: bool = False

    @property
    def needs_renewal(self) -> bool:
        """Names that callers give may be very many, so theirs are read only when they are used."""
        account = self.account
        return self.restore or self.holds or (account.is_listed and not account.idle(self.clock()))


class Store:
    def __init__(self, settings: StoreSettings, *, lease_seconds: float = 10.0) -> None:
        self.up = False
        self._prefix = f"{settings.key_prefix}:{KEY_VERSION}"
        self._lease_seconds = lease_seconds
        self._proxy = secrets.token_hex(8)
        self._redis = connect(settings)
        self._accounts_script = self._script("accounts.lua")
        self._connection = asyncio.Lock()
        self._links: dict[str, _Link] = {}
        self._due: set[_Link] = set()
        self._wake = asyncio.Event()
        self._next_sync = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._closing = False
        self._warned = False

    async def start(self) -> None:
        """Does not fail: a store that is away is joined when it comes."""
        await self._sync([])
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        """Sends the last charges, and hands this proxy's leases back."""
        self._closing = True
        self._wake.set()
        if self._task:
            await self._task
        if self.up:
            links = [e for e in self._links.values() if e.needs_renewal or e in self._due]
            await self._sync(links)
            self.up = False
            keys = [self._tenant_key(link.account.name) for link in links]
            with contextlib.suppress(Exception):  # they expire anyway
                async with asyncio.timeout(_CALL_SECONDS), self._redis.pipeline(False) as pipeline:
                    for key in keys:
                        pipeline.hdel(key, f"proxy:{self._proxy}")
                    await pipeline.execute()
        self._decide_locally()
        await self._redis.aclose()

    async def try_take(self, account: Account, claim: Claim, clock: Clock) -> Shortage | None:
        """As `Account.try_take`, but over all proxies, and with concurrency."""
        link = self.report(account, clock)
        if not self.up:
            return account.try_take(claim, clock())
        answer: asyncio.Future[Shortage | None] = asyncio.get_running_loop().create_future()
        link.asks.append(_Ask(claim, answer))
        try:
            return await answer
        except asyncio.CancelledError:
            if answer.done() and not answer.cancelled() and answer.result() is None:
                self._give_back(link, claim)
            raise

    def report(self, account: Account, clock: Clock) -> _Link:
        """Sends the account's changes soon."""
        link = self._links.get(account.name)
        if link is None:
            link = self._links[account.name] = _Link(account, clock)
        return self._make_due(link)

    def _make_due(self, link: _Link) -> _Link:
        if self.up:
            self._due.add(link)
            self._wake.set()
        else:
            link.restore = True
        return link

    async def catch_up(self, accounts: list[Account], clock: Clock) -> None:
        """Reads these accounts' levels, unless the store is away or slow."""
        if self.up:
            for account in accounts:
                self.report(account, clock)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CALL_SECONDS):
                    await self._next_sync.wait()

    def forget(self, account: Account) -> None:
        """For an idle one. What is due of it is still sent, if the store is there."""
        if (link := self._links.pop(account.name, None)) and not self.up:
            self._due.discard(link)

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        renew_at = 0.0
        while not self._closing:
            self._wake.clear()
            if loop.time() >= renew_at:
                self._due.update(link for link in self._links.values() if link.needs_renewal)
                await self._sync_due()  # even with nothing due, to learn that the store is there
                renew_at = loop.time() + self._lease_seconds / _RENEWALS_PER_LEASE
            elif self._due and self.up:
                await self._sync_due()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(renew_at):
                    await self._wake.wait()

    async def _sync_due(self) -> None:
        links = [link for link in self._due if link.asks]
        links += islice((link for link in self._due if not link.asks), _MAX_UNASKED)
        self._due.difference_update(links)
        done, self._next_sync = self._next_sync, asyncio.Event()
        await self._sync(links)
        done.set()
        if self._due and self.up:
            self._wake.set()

    async def _sync(self, links: list[_Link]) -> None:
        batches = [_take_asks(link) for link in links]
        reports = [_report(link, asks) for link, asks in zip(links, batches, strict=True)]
        keys = [self._tenant_key(link.account.name) for link in links]
        replies = await self._call(self._accounts_script, keys, reports)
        if replies is None:
            for link, asks in zip(links, batches, strict=True):
                link.asks[:0] = asks
                link.restore = True
            self._decide_locally()
            return
        for link, asks, reply in zip(links, batches, replies, strict=True):
            self._apply(link, asks, reply)

    def _apply(self, link: _Link, asks: list[_Ask], reply: dict[str, Any]) -> None:
        account, now = link.account, link.clock()
        account.requests.set_used(reply["requests"] + account.requests.unsent, now)
        account.tokens.set_used(reply["tokens"] + account.tokens.unsent, now)
        link.restore = False  # what changed during the call is in `unsent`
        for ask, shortage in zip(asks, reply["shortages"], strict=True):
            if not shortage:
                account.hold(ask.claim)
            if not ask.answer.cancelled():
                ask.answer.set_result(Shortage(shortage) if shortage else None)
            elif not shortage:
                self._give_back(link, ask.claim)

    def _give_back(self, link: _Link, claim: Claim) -> None:
        link.account.settle(claim, 0, link.clock())
        self._make_due(link)  # it may have been forgotten since

    def _decide_locally(self) -> None:
        for link in self._links.values():
            for ask in _take_asks(link):
                link.restore = True
                ask.answer.set_result(link.account.try_take(ask.claim, link.clock()))

    async def _call(self, script: AsyncScript, keys: list[str], payload: list[Any]) -> Any:
        """The script's reply, or None if the store is down."""
        was_up = self.up
        async with self._connection:
            if was_up and not self.up:
                return None
            try:
                async with awake_timeout(_CALL_SECONDS if self.up else _CONNECT_SECONDS):
                    if not self.up:
                        # After a failover the name leads elsewhere, and the old primary still
                        # answers, but takes no writes.
                        await self._redis.connection_pool.disconnect()
                        await self._redis.delete(f"{self._prefix}:never-set")
                    own = (self._proxy, self._lease_seconds, orjson.dumps(payload))
                    reply = orjson.loads(await script([], [*own, *keys]))
            # Whatever answers at that address, and whatever the URL's options, requests go on.
            except Exception as error:
                self._went_down(error)
                return None
        if not self.up:
            logger.info("The store is up: limits are shared with other proxies.")
        self.up, self._warned = True, False
        return reply

    def _went_down(self, error: Exception) -> None:
        self.up = False
        self._decide_locally()
        if not self._warned:
            cause = str(error) or "no answer in time"
            logger.warning("The store is down, so this proxy limits by itself: %s", cause)
        self._warned = True

    def _script(self, name: str) -> AsyncScript:
        return self._redis.register_script(files("kvgate.tenancy").joinpath(name).read_text())

    def _tenant_key(self, name: str) -> str:
        return f"{self._prefix}:tenant:{name}"


def _take_asks(link: _Link) -> list[_Ask]:
    asks, link.asks = link.asks, []
    return [ask for ask in asks if not ask.answer.cancelled()]


def _report(link: _Link, asks: list[_Ask]) -> dict[str, Any]:
    """What accounts.lua is told of one tenant."""
    account, now = link.account, link.clock()
    link.holds = bool(account.num_sequences or asks)
    return {
        "requests": _bucket_report(account.requests, now),
        "tokens": _bucket_report(account.tokens, now),
        "restore": link.restore,
        "max_concurrent": account.max_concurrent or 0,
        "sequences": account.num_sequences,
        "claims": [
            {
                "tokens": ask.claim.tokens,
                "sequences": ask.claim.num_sequences,
                "waited": now - ask.claim.arrived_at,
                "waits_for_quota": ask.claim.waits_for_quota,
            }
            for ask in asks
        ],
    }


def _bucket_report(bucket: Bucket, now: float) -> dict[str, float]:
    change, bucket.unsent = bucket.unsent, 0.0
    return {"per_minute": bucket.per_minute or 0, "used": bucket.used(now), "change": change}
