"""Every setting, with its documentation. docs/settings.md is generated from these fields."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kvgate.admission.messages import QueueLimits
from kvgate.settings import tenant_rules, urls
from kvgate.settings.errors import Conflict
from kvgate.settings.secrets import KeyDigest, Secret, UpstreamKey
from kvgate.settings.tenants import (
    DEFAULT_TENANT,
    ContextOverflow,
    Mode,
    Tenant,
    TenantDefaults,
    TenantSettings,
)
from kvgate.settings.tls import Tls
from kvgate.settings.values import (
    AnyCase,
    Bytes,
    Count,
    ExistingFile,
    Located,
    Name,
    Names,
    NeedsValue,
    OneOrMany,
    Port,
    Seconds,
    Section,
    Wait,
    WholeNumber,
    locate,
)

Host = Annotated[str, AfterValidator(urls.host)]
Origin = Annotated[str, AfterValidator(urls.origin)]
ServerFolder = Annotated[str, AfterValidator(urls.server_folder)]
RoutePattern = Annotated[str, AfterValidator(urls.route_pattern)]

_MEMORY_BYTES = 256 << 20
_RUNNING_REQUESTS = 4000
# A body takes three times its size until it is counted, and some must be left for others.
_MEMORY_PER_BODY = 4


class Listen(Section):
    host: Host = "127.0.0.1"
    """The address that clients connect to. `0.0.0.0` is every interface."""

    port: Port = 8080
    """Its port."""


class Admin(Section):
    host: Host = "127.0.0.1"
    """The address for metrics, probes and the status page."""

    port: Port = 8081
    """Its port."""

    api_keys: Annotated[tuple[KeyDigest, ...], OneOrMany, NeedsValue] = ()
    """Keys for `/`, `/status` and `/history`, each a secret or `sha256:HEX`. On a loopback `host`,
    local callers need none. Elsewhere, if none is set, start-up prints a link with a new token."""


class UpstreamSettings(Section):
    url: Annotated[str, AfterValidator(urls.vllm_url)]
    """vLLM's address, with or without `/v1` or a final slash. For `--uds`, `unix:///PATH`."""

    name: Name = ""
    """Its label in metrics and logs. `host:port`, if not set."""

    api_key: UpstreamKey | None = None
    """A secret: the key that vLLM was started with."""

    discover: Annotated[Literal["dns"], AnyCase] | None = None
    """`dns` makes every address of the host name a replica."""

    kv_cache_tokens: Count | None = None
    """Overrides the KV capacity that vLLM reports."""

    max_num_seqs: Count | None = None
    """Overrides the sequence cap that kvgate learns."""

    drain: bool = False
    """It takes nothing new, and its answers move to other replicas where they can."""

    tls: Tls | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_url(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _suits_its_url(self) -> Self:
        if self.tls and not self.url.startswith("https:"):
            raise ValueError("has tls, which needs a url that starts with https://")
        if self.discover and urls.socket_path(self.url):
            raise ValueError("has discover, which needs a url with a host name")
        return self

    def model_post_init(self, context: Any, /) -> None:
        if not self.name:
            object.__setattr__(self, "name", urls.upstream_name(self.url))


class ModelSettings(Section):
    """By served name. Models are discovered, so only those that need one of these are listed."""

    tokenizer: Name | None = None
    """A hub id or a folder. The one that vLLM names, if not set."""

    chat_template: ExistingFile | None = None
    """The file that vLLM was given as `--chat-template`."""

    aliases: Annotated[tuple[Name, ...], OneOrMany] = ()
    """Other names that clients may ask for."""

    @field_validator("tokenizer")
    @classmethod
    def _folder_or_hub_id(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name is None:
            return None
        folder = locate(name, info)
        if os.path.isdir(folder):
            return str(folder)
        if name.startswith((".", "/", "~")):
            raise ValueError(f"there is no folder {folder}")
        return name


class QueueSettings(Section):
    max_requests: Count = QueueLimits().max_requests
    """Requests waiting for one model."""

    @property
    def limits(self) -> QueueLimits:
        return QueueLimits(self.max_requests)


class Limits(Section):
    max_body_bytes: Bytes = 32 << 20
    """The largest request body."""

    max_memory_bytes: Bytes | None = None
    """The memory that all requests' bodies and token ids may hold, of which one caller gets half.
    256 MiB, or more if `max_body_bytes` needs it."""

    max_connections: Count | None = None
    """Clients' connections. `queue.max_requests` and 4,000 more, if open files allow."""

    max_sequences: Count = 1024
    """The most sequences that one request may generate: prompts times `n`."""

    fallback_max_num_seqs: Count = 64
    """Sequences running on a replica whose KV capacity is unknown."""


class Timeouts(Section):
    body_seconds: Seconds = 30.0
    """For a client to send its headers, and again for its body."""

    connect_seconds: Seconds = 5.0
    """To connect to vLLM."""

    stall_seconds: Seconds = 30.0
    """A busy replica that shows no progress for this long is set aside."""

    silence_seconds: Seconds = 600.0
    """A stream on which vLLM sends nothing for this long is ended."""

    keep_alive_seconds: Wait = 25.0
    """A stream that has been silent for this long gets bytes, so that no balancer ends it.
    0 turns it off."""

    client_write_seconds: Seconds = 60.0
    """A client that reads nothing for this long is dropped."""

    drain_seconds: Seconds = 300.0
    """For waiting and running requests to finish after SIGTERM."""


class StoreSettings(Section):
    url: Secret
    """A secret: the Redis or Valkey server, as `redis://`, `rediss://` or `unix://`."""

    key_prefix: Name = "kvgate"
    """Proxies with the same prefix share limits."""

    @field_validator("url")
    @classmethod
    def _redis_url(cls, url: SecretStr) -> SecretStr:
        return SecretStr(urls.store_url(url.get_secret_value()))


class Experimental(Section):
    """Settings that may change in any release. There are none at present."""


class Settings(Section):
    version: Annotated[Literal[1], WholeNumber] = 1
    """The format of the file."""

    on_context_overflow: Annotated[ContextOverflow, AnyCase] = ContextOverflow.REJECT
    """When prompt and output limit together pass the window: `reject` the request,
    or `clamp` the limit, which coding agents need."""

    mode: Annotated[Mode, AnyCase] = Mode.ENFORCE
    """`enforce`, or `shadow` to forward at once and record what would have been decided."""

    workers: Annotated[Count, Field(le=256)] = 1
    """Processes on this host that take requests, and act as one proxy. Also `--workers`."""

    overload_status: Annotated[Literal[503, 429], WholeNumber] = 503
    """The status of a refusal for shared overload: 503 or 429."""

    tenant_header: Name | None = None
    """A header that names the tenant in place of a key.
    Only for use behind a gateway that always sets it."""

    allowed_fields: Names = frozenset()
    """Request fields to pass on that are otherwise refused."""

    allowed_media_domains: Annotated[frozenset[Host], OneOrMany] = frozenset()
    """Hosts that media URLs in requests may name. `data:` URLs are always allowed."""

    allowed_media_paths: Annotated[frozenset[ServerFolder], OneOrMany] = frozenset()
    """Folders on vLLM's host that `file:` URLs in requests may name, as vLLM's
    `--allowed-local-media-path`. Every tenant can read them."""

    allowed_origins: Annotated[frozenset[Origin], OneOrMany] = frozenset()
    """Web pages that may call kvgate from a browser, such as `https://app.example`. `*` is any."""

    root_path: Annotated[str, AfterValidator(urls.root_path)] = ""
    """A prefix such as `/llm` that an ingress leaves on each path, as vLLM's `--root-path`.
    The main port then serves every route both with it and without it."""

    extra_routes: Annotated[tuple[RoutePattern, ...], OneOrMany] = ()
    """Other paths to pass on to vLLM, such as `/v1/audio/transcriptions`. `*` matches any text.
    Each call needs a key and counts as one request. A POST is charged the tokens in its reply."""

    state_dir: Located | None = None
    """A folder in which one proxy keeps usage, so that budgets outlive a restart. It is made if
    it is missing. With a `store`, usage is kept there instead."""

    listen: Listen = Listen()
    admin: Admin = Admin()
    upstreams: Annotated[tuple[UpstreamSettings, ...], OneOrMany] = ()
    models: dict[Name, ModelSettings] = Field(default_factory=dict)
    queue: QueueSettings = QueueSettings()
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
    store: StoreSettings | None = None
    tenant_defaults: TenantDefaults = TenantDefaults()
    tenants: Annotated[dict[Name, TenantSettings], NeedsValue] = Field(default_factory=dict)
    experimental: Experimental = Experimental()

    _secret_files: frozenset[Path] = PrivateAttr(frozenset())

    def model_post_init(self, context: Any, /) -> None:
        self._secret_files = frozenset((context or {}).get("secret_files", ()))

    @property
    def secret_files(self) -> frozenset[Path]:
        """Those that `file:` values were read from."""
        return self._secret_files

    @property
    def max_memory_bytes(self) -> int:
        for_bodies = 2 * _MEMORY_PER_BODY * self.limits.max_body_bytes
        return self.limits.max_memory_bytes or max(_MEMORY_BYTES, for_bodies)

    @property
    def max_connections(self) -> int:
        return self.limits.max_connections or self.queue.max_requests + _RUNNING_REQUESTS

    def resolved_tenants(self) -> dict[str, Tenant]:
        """Each tenant with its defaults applied: just `default`, if none is configured."""
        tenants = {
            name: tenant.inherit(self.tenant_defaults).resolve(
                name, on_context_overflow=self.on_context_overflow, mode=self.mode
            )
            for name, tenant in (self.tenants or {DEFAULT_TENANT: TenantSettings()}).items()
        }
        if not self.tenants and isinstance(self.tenant_defaults.cache_salt, bool):
            return {name: replace(tenant, cache_salt=None) for name, tenant in tenants.items()}
        return tenants

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        hosts = {self.listen.host, self.admin.host}
        overlap = len(hosts) == 1 or "0.0.0.0" in hosts
        if overlap and self.listen.port == self.admin.port != 0:
            raise Conflict(("admin", "port"), f"is {self.admin.port}, and so is listen.port")
        return self

    @model_validator(mode="after")
    def _largest_body_fits(self) -> Self:
        if self.max_memory_bytes < (least := _MEMORY_PER_BODY * self.limits.max_body_bytes):
            cause = f"must be at least {least} bytes, {_MEMORY_PER_BODY} times max_body_bytes"
            raise Conflict(("limits", "max_memory_bytes"), cause)
        return self

    @model_validator(mode="after")
    def _upstreams_differ(self) -> Self:
        for key in ("url", "name"):
            values = [getattr(upstream, key) for upstream in self.upstreams]
            for index, value in enumerate(values):
                if (first := values.index(value)) != index:
                    raise Conflict(("upstreams", index, key), f"repeats upstreams[{first}].{key}")
        return self

    @model_validator(mode="after")
    def _aliases_name_one_model(self) -> Self:
        owners = {name: name for name in self.models}
        for name, model in self.models.items():
            for index, alias in enumerate(model.aliases):
                if owners.setdefault(alias, name) != name:
                    cause = f"already names the model {owners[alias]}"
                    raise Conflict(("models", name, "aliases", index), cause)
        return self

    @model_validator(mode="after")
    def _tenants_agree(self) -> Self:
        tenants = {name: each.inherit(self.tenant_defaults) for name, each in self.tenants.items()}
        tenant_rules.check_keys(tenants, self.tenant_header)
        tenant_rules.check_shares(tenants)
        if not (self.state_dir or self.store):
            tenant_rules.check_no_budget(self.tenant_defaults, self.tenants)
        return self
