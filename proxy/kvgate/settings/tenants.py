"""What can be set for a tenant, and the tenant that results once defaults are applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field, SecretStr, ValidationInfo, field_validator

from kvgate.admission.lanes import flex_lane
from kvgate.admission.messages import Priority, TenantPolicy
from kvgate.settings.api_keys import ApiKey, ApiKeyOrSecret
from kvgate.settings.errors import KeyPath
from kvgate.settings.members import Member, MemberDefaults, MemberSettings
from kvgate.settings.secrets import resolve
from kvgate.settings.values import (
    AnyCase,
    Count,
    HeaderName,
    Name,
    Names,
    OneOrMany,
    Section,
    Wait,
    Weight,
)

DEFAULT_TENANT = "default"
MEMBER_HEADER = "x-kvgate-user"

_MAX_WAIT_SECONDS = {Priority.INTERACTIVE: 4.0, Priority.STANDARD: 20.0, Priority.BATCH: 540.0}
_STANDING_WAIT_SECONDS = 2.5
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class ContextOverflow(StrEnum):
    REJECT = "reject"
    CLAMP = "clamp"


class Mode(StrEnum):
    ENFORCE = "enforce"
    SHADOW = "shadow"


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    priority: Priority = Priority.STANDARD
    weight: float = 1.0
    max_wait_seconds: float = _MAX_WAIT_SECONDS[Priority.STANDARD]
    standing_wait_seconds: float = _STANDING_WAIT_SECONDS
    patient: bool = False  # a standard tenant that sets no waits
    max_token_gap_ms: float | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    cached_token_weight: float = 1.0
    max_concurrent: int | None = None
    max_kv_share: float | None = None
    max_output_tokens: int | None = None
    models: frozenset[str] | None = None  # None allows all
    on_context_overflow: ContextOverflow = ContextOverflow.REJECT
    mode: Mode = Mode.ENFORCE
    cache_salt: bool | str | None = field(default=None, repr=False)  # None if it is the only one
    resume: bool = True
    min_share: float = 0.0
    tokens_per_day: int | None = None
    tokens_per_month: int | None = None
    members: Mapping[str, Member] = field(default_factory=dict, hash=False, repr=False)
    member_defaults: Member | None = None  # for a name that is not listed
    member_header: str = MEMBER_HEADER

    # The rest is about one request.
    member: Member | None = None  # whom it is from, if the settings say anything of them
    key: ApiKey | None = field(default=None, repr=False)  # that it came with
    is_flex: bool = False  # `priority` is not the tenant's own

    def for_member(self, name: str) -> "Tenant":
        """`name` is one that a caller may give itself, or empty."""
        member = self.members.get(name)
        if member is None and self.member_defaults:
            member = replace(self.member_defaults, name=name)
        return self if member is None else replace(self, member=member)

    def as_flex(self) -> "Tenant":
        """In the batch class, with that class's waits and none of the tenant's promises."""
        if self.priority is Priority.BATCH:
            return self
        seconds = max(self.max_wait_seconds, _MAX_WAIT_SECONDS[Priority.BATCH])
        return replace(
            self,
            priority=Priority.BATCH,
            max_wait_seconds=seconds,
            standing_wait_seconds=seconds,
            patient=False,
            max_token_gap_ms=None,
            min_share=0.0,
            is_flex=True,
        )

    @property
    def lane(self) -> str:
        """The name under which it waits, since one name cannot be in two classes."""
        return flex_lane(self.name) if self.is_flex else self.name

    @property
    def account(self) -> str:
        """The name under which its use is kept."""
        return self.name

    @property
    def holders(self) -> "tuple[Holder, ...]":
        """Whose limits apply to a request, the narrowest first."""
        return (self,) if self.member is None else (self.member, self)

    @property
    def member_weight(self) -> float:
        return 1.0 if self.member is None else self.member.weight

    @property
    def policy(self) -> TenantPolicy:
        gap_ms = self.max_token_gap_ms
        return TenantPolicy(
            name=self.lane,
            priority=self.priority,
            weight=self.weight,
            max_wait_seconds=self.max_wait_seconds,
            standing_wait_seconds=self.standing_wait_seconds,
            max_concurrent=self.max_concurrent,
            max_kv_share=self.max_kv_share,
            patient=self.patient,
            max_token_gap_seconds=None if gap_ms is None else gap_ms / 1000,
            min_share=self.min_share,
        )


Holder = Tenant | Member  # of limits


class TenantDefaults(Section):
    """For every tenant, `default` included. A limit that is not set does not apply."""

    priority: Annotated[Priority, AnyCase] = Priority.STANDARD
    """`interactive`, `standard` or `batch`. Higher classes start first."""

    weight: Weight = 1.0
    """Its share of service among the backlogged tenants of its class."""

    min_share: Annotated[float, Field(ge=0, le=1)] | None = None
    """The fraction of a model's service that it gets while it has work waiting, whatever the
    classes. Others use it meanwhile. The tenants' shares may add up to 1 at most."""

    max_wait_seconds: Wait | None = None
    """The longest wait before a request starts, prefill not included.
    4 for `interactive`, 540 for `batch`. For `standard`, 540, or 20 if the next is set."""

    standing_wait_seconds: Wait | None = None
    """The wait allowed once overload lasts, at most `max_wait_seconds`.
    2.5, or `max_wait_seconds` for `batch`. A `standard` tenant that sets neither wait
    is not refused for this one: its fresh requests pass the late ones."""

    max_token_gap_ms: Annotated[float, Field(ge=0, le=60_000)] | None = None
    """The mean time between a stream's tokens that kvgate protects. 0 turns it off.
    For `interactive`, 50 or three idle decode steps, whichever is longer. Off for others."""

    requests_per_minute: Count | None = None
    """The request quota."""

    tokens_per_minute: Count | None = None
    """The quota of prompt and output tokens."""

    tokens_per_day: Count | None = None
    """The budget of prompt and output tokens for each day, in UTC. Needs `state_dir` or `store`."""

    tokens_per_month: Count | None = None
    """The same for each calendar month."""

    cached_token_weight: Annotated[float, Field(ge=0, le=1)] = 1.0
    """What a cached prompt token costs in quotas and budgets, from 0 to 1."""

    max_concurrent: Count | None = None
    """Sequences running at once. `n` and prompt lists multiply."""

    max_kv_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of one model's KV cache, over all its replicas, that it may hold."""

    max_output_tokens: Count | None = None
    """Lowers or supplies each request's output limit."""

    models: Annotated[Names, Field(min_length=1)] | None = None
    """The models that it may use. All, if not set."""

    on_context_overflow: Annotated[ContextOverflow, AnyCase] | None = None
    """Overrides the top-level setting."""

    mode: Annotated[Mode, AnyCase] | None = None
    """Overrides the top-level setting."""

    cache_salt: bool | SecretStr = True
    """Once there are tenants, each has a prefix cache and media ids of its own. `false` shares them
    with the other tenants that say so. A secret replaces kvgate's own as the source of the salt."""

    resume: bool = True
    """Its answers may be paused for others, and moved between replicas."""

    member_header: HeaderName = MEMBER_HEADER
    """The header that names the person behind a shared key, such as `X-OpenWebUI-User-Email`."""

    member_defaults: MemberDefaults = MemberDefaults()

    @field_validator("cache_salt", mode="before")
    @classmethod
    def _switch_or_secret(cls, value: Any, info: ValidationInfo) -> bool | SecretStr:
        if isinstance(value, bool):
            return value
        text = resolve(value, info)
        return _SWITCH.get(text.lower(), SecretStr(text))


class TenantSettings(TenantDefaults):
    """Also takes every key of `tenant_defaults`. `null` lifts a limit that is set there."""

    api_keys: Annotated[tuple[ApiKeyOrSecret, ...], OneOrMany] = ()
    """Its keys."""

    members: dict[Name, MemberSettings] = Field(default_factory=dict)

    def inherit(self, defaults: TenantDefaults) -> "TenantSettings":
        inherited = defaults.model_fields_set - self.model_fields_set
        update = {name: getattr(defaults, name) for name in inherited}
        if "member_defaults" in defaults.model_fields_set & self.model_fields_set:
            own = self.member_defaults.model_dump(exclude_unset=True)
            update["member_defaults"] = defaults.member_defaults.model_copy(update=own)
        return self.model_copy(update=update)

    def all_keys(self) -> list[tuple[KeyPath, ApiKey]]:
        """Its own and then its members', each with its place in these settings."""
        keys: list[tuple[KeyPath, ApiKey]]
        keys = [(("api_keys", index), key) for index, key in enumerate(self.api_keys)]
        for name, member in self.members.items():
            keys += [(("members", name, "api_keys", i), k) for i, k in enumerate(member.api_keys)]
        return keys

    def resolve(self, name: str, *, on_context_overflow: ContextOverflow, mode: Mode) -> Tenant:
        max_wait = self.max_wait_seconds
        sets_no_wait = max_wait is None and self.standing_wait_seconds is None
        patient = sets_no_wait and self.priority is Priority.STANDARD
        if max_wait is None:
            max_wait = _MAX_WAIT_SECONDS[Priority.BATCH if patient else self.priority]
        standing_wait = self.standing_wait_seconds
        if standing_wait is None:
            standing_wait = max_wait if self.priority is Priority.BATCH else _STANDING_WAIT_SECONDS
        salt = self.cache_salt
        return Tenant(
            name=name,
            priority=self.priority,
            weight=self.weight,
            max_wait_seconds=max_wait,
            standing_wait_seconds=min(standing_wait, max_wait),
            patient=patient,
            max_token_gap_ms=self.max_token_gap_ms,
            requests_per_minute=self.requests_per_minute,
            tokens_per_minute=self.tokens_per_minute,
            cached_token_weight=self.cached_token_weight,
            max_concurrent=self.max_concurrent,
            max_kv_share=self.max_kv_share,
            max_output_tokens=self.max_output_tokens,
            models=self.models,
            on_context_overflow=self.on_context_overflow or on_context_overflow,
            mode=self.mode or mode,
            cache_salt=salt if isinstance(salt, bool) else salt.get_secret_value(),
            resume=self.resume,
            min_share=self.min_share or 0.0,
            tokens_per_day=self.tokens_per_day,
            tokens_per_month=self.tokens_per_month,
            members={
                key: member.resolve(name, key, self.member_defaults)
                for key, member in self.members.items()
            },
            member_defaults=self.member_defaults.for_unlisted(name),
            member_header=self.member_header,
        )
