"""What can be set for a tenant's members, and the member that results."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from kvgate.settings.api_keys import ApiKeyOrSecret
from kvgate.settings.values import Count, NeedsValue, OneOrMany, Section, Weight


@dataclass(frozen=True, slots=True)
class Member:
    tenant: str
    name: str  # empty for all who give none
    weight: float = 1.0
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrent: int | None = None
    tokens_per_day: int | None = None
    tokens_per_month: int | None = None
    has_keys: bool = True  # if not, it is whoever gives its name on one of the tenant's keys
    is_listed: bool = True  # in the settings. If not, its state is in memory only while in use

    @property
    def has_quota(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.max_concurrent)

    @property
    def has_budget(self) -> bool:
        return bool(self.tokens_per_day or self.tokens_per_month)

    @property
    def account(self) -> str:
        return member_account(self.tenant, self.name)


def member_account(tenant: str, member: str) -> str:
    """No name holds a tab, so this is never a tenant's account or another member's."""
    return f"{tenant}\t{member}"


class MemberDefaults(Section):
    """For each member: every name that the tenant's callers give, listed under `members` or not,
    and as one more, all who give none. Its limits apply inside the tenant's."""

    weight: Weight = 1.0
    """Its share of the tenant's service."""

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

    def for_unlisted(self, tenant: str) -> Member | None:
        """The member with no name, which is the pattern for any other. None if nothing is set."""
        if self.model_dump(exclude_defaults=True):
            return Member(tenant, "", **self.model_dump(), has_keys=False, is_listed=False)
        return None


class MemberSettings(MemberDefaults):
    """Also takes every key of `member_defaults`. `null` lifts a limit that is set there."""

    api_keys: Annotated[tuple[ApiKeyOrSecret, ...], OneOrMany, NeedsValue, Field(min_length=1)] = ()
    """Its own keys, written as a tenant's are. With none, it is whoever gives its name on one of
    the tenant's keys."""

    def resolve(self, tenant: str, name: str, defaults: MemberDefaults) -> Member:
        values = {
            key: getattr(self if key in self.model_fields_set else defaults, key)
            for key in MemberDefaults.model_fields
        }
        return Member(tenant, name, **values, has_keys=bool(self.api_keys))
