"""Who is calling. With no tenants configured, vLLM stays the judge of keys."""

import asyncio
import hashlib
from time import monotonic, time

from kvgate.fleet.replicas import Fleet
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.incoming import is_plain
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Tenant
from kvgate.tenancy import client_key, member_name
from kvgate.tenancy.keys import check_expiry
from kvgate.upstream import KeyRefused, Replica, UpstreamError

REMEMBER_SECONDS = 60.0
_MAX_REMEMBERED = 10_000
_MAX_CHECKS = 64  # at once, so that a flood of made-up keys does not become vLLM's problem


class Identity:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._good_until: dict[bytes, float] = {}  # by digest, oldest first
        self._checks: dict[bytes, asyncio.Task[Refusal | None]] = {}

    async def authenticate(self, exchange: Exchange) -> Tenant:
        """With its member, unless only the body can say who that is."""
        headers, record = exchange.http.headers, exchange.record
        tenant = exchange.config.keyring.identify(headers)
        await self.check_with_vllm(exchange)
        # Before a refusal for its age, so that the log says who still uses the key.
        record.tenant, record.key = tenant.name, tenant.key.name if tenant.key else None
        record.member = tenant.member.name if tenant.member else None
        check_expiry(tenant.key, time())
        exchange.tenant = tenant
        if given := headers.get(tenant.member_header, "").strip():
            return name_caller(exchange, given)
        return tenant

    async def check_with_vllm(self, exchange: Exchange) -> None:
        if not (self._fleet.protected and exchange.config.keyring.open):
            return
        key = client_key(exchange.http.headers)
        if not key or not is_plain(key):
            raise _bad_key()
        digest = hashlib.sha256(key.encode()).digest()
        if self._good_until.get(digest, 0.0) > monotonic():
            return
        if digest not in self._checks:
            if len(self._checks) >= _MAX_CHECKS:
                raise _cannot_check()
            self._checks[digest] = asyncio.create_task(self._ask_vllm(key, digest))
        # Shielded: other requests with this key wait for the same answer.
        if refusal := await asyncio.shield(self._checks[digest]):
            raise Refusal(refusal.outcome, refusal.message)

    async def _ask_vllm(self, key: str, digest: bytes) -> Refusal | None:
        refusal = _cannot_check()
        try:
            for replica in [replica for replica in self._fleet.protected if replica.up]:
                try:
                    await replica.client.model_cards(key)
                except KeyRefused:
                    refusal = _bad_key()
                except UpstreamError:
                    replica.suspect()
                else:
                    self._remember(digest)
                    return None
            return refusal
        finally:
            del self._checks[digest]

    def _remember(self, digest: bytes) -> None:
        self._good_until.pop(digest, None)
        self._good_until[digest] = monotonic() + REMEMBER_SECONDS
        if len(self._good_until) > _MAX_REMEMBERED:
            del self._good_until[next(iter(self._good_until))]


def name_caller(exchange: Exchange, given: str | None) -> Tenant:
    """The first name stands. All who give none are one member, so call this before any limit."""
    tenant, record = exchange.tenant, exchange.record
    assert tenant is not None
    if record.member is None:
        record.member = member_name(tenant, given)
        tenant = exchange.tenant = tenant.for_member(record.member or "")
    return tenant


def key_for(exchange: Exchange, replica: Replica) -> str | None:
    """The key that vLLM sees: the client's own only if there are no tenants."""
    if not exchange.config.keyring.open:
        return replica.client.api_key
    key = client_key(exchange.http.headers)
    return key if key and is_plain(key) else None


def _bad_key() -> Refusal:
    return Refusal(
        Outcome.INVALID_API_KEY,
        "The API key is missing or wrong. Send vLLM's key as `Authorization: Bearer KEY`.",
    )


def _cannot_check() -> Refusal:
    return Refusal(
        Outcome.UPSTREAM_UNAVAILABLE, "vLLM could not be asked about the API key. Retry shortly."
    )
