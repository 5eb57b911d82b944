"""What can be set for a tenant's named member, and the member that results."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from kvgate.settings.secrets import KeyDigest
from kvgate.settings.values import Count, OneOrMany, Section, Weight


@dataclass(frozen=True, slots=True)
class Member:
    tenant: str
    name: str
    weight: float = 1.0
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrent: int | None = None
    tokens_per_day: int | None = None
    tokens_per_month: int | None = None

    @property
    def account(self) -> str:
        return member_account(self.tenant, self.name)


def member_account(tenant: str, member: str) -> str:
    """No name holds a tab, so this is never a tenant's account or another member's."""
    return f"{tenant}\t{member}"


class MemberDefaults(Section):
    """For each of the tenant's `members`. Its limits apply inside the tenant's."""

    weight: Weight = 1.0
    """Its share of the tenant's service. A caller on one of the tenant's own keys has 1."""

    requests_per_minute: Count | None = None
    """Its request quota."""

    tokens_per_minute: Count | None = None
    """Its quota of prompt and output tokens."""

    max_concurrent: Count | None = None
    """Its sequences that are queued or running at once. Further ones wait."""

    tokens_per_day: Count | None = None
    """Its budget for each day."""

    tokens_per_month: Count | None = None
    """Its budget for each month."""


class MemberSettings(MemberDefaults):
    """Also takes every key of `member_defaults`. `null` lifts a limit that is set there."""

    api_keys: Annotated[tuple[KeyDigest, ...], OneOrMany, Field(min_length=1)]
    """Its keys, each a secret or `sha256:HEX`."""

    def resolve(self, tenant: str, name: str, defaults: MemberDefaults) -> Member:
        values = {
            key: getattr(self if key in self.model_fields_set else defaults, key)
            for key in MemberDefaults.model_fields
        }
        return Member(tenant, name, **values)
