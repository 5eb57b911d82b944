"""The request path's door to quotas, budgets and usage."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from kvgate.admission import Usage
from kvgate.settings import Tenant
from kvgate.tenancy import Grant, Quotas, Size
from kvgate.tenancy.own_limits import own_limits
from kvgate.tenancy.usage import Meter

NOTHING = Usage(0, 0)


@dataclass(slots=True)
class Ask:
    """The arguments of `Quotas.reserve`."""

    size: Size
    member: str
    num_sequences: int
    max_wait_seconds: float
    held_seconds: dict[str, float]
    may_be_too_large: bool = True
    passes_queue: bool = False


class Accounts(Protocol):
    """They are this process's own, or for a worker, those of the process that started it."""

    @property
    def keeps_usage(self) -> bool: ...

    @property
    def secret(self) -> str:
        """The deployment's, if it has a place to keep one."""

    async def charge_early(self, tenant: Tenant) -> AbstractContextManager[None]: ...

    async def reserve(self, tenant: Tenant, ask: Ask) -> Grant: ...

    async def check(self, tenant: Tenant, grant: Grant) -> None:
        """Refuses if a budget has been spent since the grant."""

    def settle(
        self, tenant: Tenant, member: str, model: str, grant: Grant | None, usage: Usage | None
    ) -> None:
        """`usage` is None for a request that vLLM did nothing for."""

    def headers(self, tenant: Tenant) -> dict[str, str]: ...

    async def limits(self, tenant: Tenant, member: str | None) -> dict[str, Any]: ...


class OwnAccounts:
    def __init__(self, quotas: Quotas, meter: Meter | None = None) -> None:
        self._quotas, self._meter = quotas, meter

    @property
    def keeps_usage(self) -> bool:
        return self._meter is not None

    @property
    def secret(self) -> str:
        return self._meter.secret if self._meter else ""

    async def charge_early(self, tenant: Tenant) -> AbstractContextManager[None]:
        return self._quotas.charge_early(tenant)

    async def reserve(self, tenant: Tenant, ask: Ask) -> Grant:
        return await self._quotas.reserve(
            tenant,
            ask.size,
            num_sequences=ask.num_sequences,
            max_wait_seconds=ask.max_wait_seconds,
            may_be_too_large=ask.may_be_too_large,
            passes_queue=ask.passes_queue,
            member=ask.member,
            held_seconds=ask.held_seconds,
        )

    async def check(self, tenant: Tenant, grant: Grant) -> None:
        grant.check()

    def settle(
        self, tenant: Tenant, member: str, model: str, grant: Grant | None, usage: Usage | None
    ) -> None:
        if grant is not None:
            grant.settle(usage or NOTHING)
        if self._meter and usage is not None:
            self._meter.add(tenant, member, model, usage)

    def headers(self, tenant: Tenant) -> dict[str, str]:
        return self._quotas.headers(tenant)

    async def limits(self, tenant: Tenant, member: str | None) -> dict[str, Any]:
        return await own_limits(tenant, member, self._quotas)
