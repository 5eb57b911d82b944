"""A worker's quotas, budgets and usage, which are its parent's: both ends of those calls."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from pydantic import SecretStr

from kvgate.admission import Usage
from kvgate.fleet.accounts import Ask, OwnAccounts
from kvgate.gateway.path import shutting_down
from kvgate.outcome import Outcome, Refusal
from kvgate.server.workers.link import Call, Link, Release, Reply, Settle, Who
from kvgate.settings import ApiKey, Holder, Tenant
from kvgate.tenancy import Grant
from kvgate.tenancy.quotas import is_forgiven

log = logging.getLogger(__name__)

_MAX_KEPT_HEADERS = 20_000  # callers


class _ParentsGrant(Grant):
    def __init__(self, number: int | None) -> None:
        """With no `number`, the tenant has no limit to hold anything of."""
        super().__init__(1.0)
        self.number = number


class ParentsAccounts:
    """The worker's end."""

    def __init__(self, link: Link) -> None:
        self.secret, self.keeps_usage = "", False
        self._link = link
        self._numbers = count()
        self._replies: dict[int, asyncio.Future[Reply]] = {}
        self._headers: OrderedDict[tuple[str, str | None], dict[str, str]] = OrderedDict()
        self._has_parent = True

    async def charge_early(self, tenant: Tenant) -> AbstractContextManager[None]:
        if not any(holder.requests_per_minute for holder in tenant.holders):
            return nullcontext()
        return self._charged((await self._call("charge_early", tenant, None)).number)

    async def reserve(self, tenant: Tenant, ask: Ask) -> Grant:
        if not any(map(_has_limits, tenant.holders)):
            return _ParentsGrant(None)
        reply = await self._call("reserve", tenant, ask)
        ask.held_seconds.update(reply.value)
        return _ParentsGrant(reply.number)

    async def check(self, tenant: Tenant, grant: Grant) -> None:
        assert isinstance(grant, _ParentsGrant)
        if any(holder.tokens_per_day or holder.tokens_per_month for holder in tenant.holders):
            await self._call("check", tenant, grant.number)

    def settle(
        self, tenant: Tenant, member: str, model: str, grant: Grant | None, usage: Usage | None
    ) -> None:
        number = grant.number if isinstance(grant, _ParentsGrant) else None
        if number is not None or (usage is not None and self.keeps_usage):
            self._link.send(Settle(number, _who(tenant), member, model, usage))

    def headers(self, tenant: Tenant) -> dict[str, str]:
        """As of this caller's last call."""
        return self._headers.get(_who(tenant)[:2], {})

    async def limits(self, tenant: Tenant, member: str | None) -> dict[str, Any]:
        return dict((await self._call("limits", tenant, member)).value)

    def take(self, reply: Reply) -> None:
        if (future := self._replies.get(reply.number)) and not future.done():
            future.set_result(reply)

    def lose_parent(self) -> None:
        self._has_parent = False
        for number in self._replies:
            self.take(Reply(number, None, vars(shutting_down()), {}))

    async def _call(self, method: str, tenant: Tenant, argument: object) -> Reply:
        if not self._has_parent:
            raise shutting_down()
        number, who = next(self._numbers), _who(tenant)
        self._replies[number] = future = asyncio.get_running_loop().create_future()
        self._link.send(Call(number, method, who, argument))
        try:
            reply: Reply = await future
        except BaseException:
            self._link.send(Release(number))
            raise
        finally:
            del self._replies[number]
        self._headers.pop(who[:2], None)
        self._headers[who[:2]] = reply.headers
        if len(self._headers) > _MAX_KEPT_HEADERS:
            self._headers.popitem(last=False)
        if reply.refusal is not None:
            raise Refusal(**reply.refusal)
        return reply

    @contextmanager
    def _charged(self, number: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._link.send(Release(number, stays_charged=not is_forgiven(error)))
            raise
        self._link.send(Release(number))


class WorkersAccounts:
    """The parent's end, for one worker."""

    def __init__(self, link: Link, accounts: OwnAccounts, tenants: Mapping[str, Tenant]) -> None:
        self._link, self._accounts, self._tenants = link, accounts, tenants
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._grants: dict[int, Grant] = {}
        self._early: dict[int, Callable[[BaseException | None], object]] = {}

    def take(self, message: Call | Release | Settle) -> None:
        number = message.number
        if isinstance(message, Call):
            self._calls[message.number] = asyncio.create_task(self._answer(message))
        elif isinstance(message, Settle):
            grant = None if number is None else self._grants.pop(number, None)
            tenant = self._tenant(message.who)
            self._accounts.settle(tenant, message.member, message.model, grant, message.usage)
        else:
            self._release(message.number, stays_charged=message.stays_charged)

    def leave(self) -> None:
        """What the worker's requests had used is not known, and goes uncharged."""
        for number in [*self._calls, *self._early, *self._grants]:
            self._release(number, stays_charged=False)

    def _release(self, number: int, *, stays_charged: bool) -> None:
        if call := self._calls.pop(number, None):
            call.cancel()
        if end := self._early.pop(number, None):
            end(Exception() if stays_charged else None)
        if grant := self._grants.pop(number, None):
            grant.cancel()

    async def _answer(self, call: Call) -> None:
        tenant, value, refusal = self._tenant(call.who), None, None
        try:
            value = await self._run(call, tenant)
        except Refusal as error:
            refusal = vars(error)
        except Exception:  # the worker's request would otherwise wait for ever
            log.exception("A worker's call failed.")
            refusal = vars(Refusal(Outcome.INTERNAL_ERROR, "kvgate failed. Its log has the cause."))
        self._calls.pop(call.number, None)
        self._link.send(Reply(call.number, value, refusal, self._accounts.headers(tenant)))

    async def _run(self, call: Call, tenant: Tenant) -> object:
        accounts, argument = self._accounts, call.argument
        match call.method:
            case "charge_early":
                charge = await accounts.charge_early(tenant)
                self._early[call.number] = partial(_end, charge)
            case "reserve":
                self._grants[call.number] = await accounts.reserve(tenant, argument)
                return argument.held_seconds
            case "check":
                if grant := self._grants.get(argument):
                    await accounts.check(tenant, grant)
            case "limits":
                return await accounts.limits(tenant, argument)
        return None

    def _tenant(self, who: Who) -> Tenant:
        tenant = self._tenants[who.tenant]
        if who.member is not None:
            tenant = tenant.for_member(who.member)
        if who.key is not None:
            name, expires = who.key
            key = ApiKey.model_construct(key=SecretStr(""), name=name, expires=expires)
            tenant = replace(tenant, key=key)
        return tenant.as_flex() if who.is_flex else tenant


def _end(charge: AbstractContextManager[None], error: BaseException | None) -> None:
    charge.__exit__(type(error) if error else None, error, None)


def _has_limits(holder: Holder) -> bool:
    quotas = holder.requests_per_minute or holder.tokens_per_minute or holder.max_concurrent
    return bool(quotas or holder.tokens_per_day or holder.tokens_per_month)


def _who(tenant: Tenant) -> Who:
    member, key = tenant.member, tenant.key
    named = (key.name, key.expires) if key and (key.name or key.expires) else None
    return Who(tenant.name, member.name if member else None, named, tenant.is_flex)
