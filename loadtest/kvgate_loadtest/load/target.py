"""Where a run goes, and with which keys. No part of this but its addresses is ever saved."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import aiohttp
from pydantic import SecretStr, TypeAdapter, ValidationError

from kvgate.settings.secrets import UpstreamKey
from kvgate.settings.urls import upstream_url
from kvgate_loadtest.jsonl import InputError

# The tenants that workloads use, with their values of vLLM's `priority` field.
TENANT_PRIORITY = {"chat": 0, "rag": 0, "agents": 1, "batch": 2}

_ANY_TENANT = ""
_KEY: TypeAdapter[SecretStr] = TypeAdapter(UpstreamKey)
_IDLE_SECONDS = 2  # vLLM closes an idle connection after 5 s
_SILENCE_SECONDS = 600


class EndpointError(Exception):
    """The endpoint cannot be measured. The message says why, and what to change."""


@dataclass(frozen=True, slots=True)
class Target:
    url: str
    vllm_urls: tuple[str, ...] = ()
    model: str | None = None  # None for the first that is listed
    keys: Mapping[str, str] = field(default_factory=dict, repr=False)

    def headers(self, tenant: str) -> dict[str, str]:
        key = self.keys.get(tenant) or self.keys.get(_ANY_TENANT) or f"sk-{tenant}"
        return {"Authorization": f"Bearer {key}"}

    def without_keys(self, text: str) -> str:
        """Some servers quote the key in their error messages."""
        for key in sorted(self.keys.values(), key=len, reverse=True):
            text = text.replace(key, "[key]")
        return text


def parse_url(flag: str, text: str) -> str:
    if "@" in text or "?" in text:
        raise InputError(f"{flag} must not hold a user, a password or a query; use --key")
    try:
        return upstream_url(text)
    except ValueError as error:
        raise InputError(f"{flag} {error}") from None


def parse_keys(texts: Iterable[str]) -> dict[str, str]:
    """Each is KEY or TENANT=KEY, where KEY may be env:NAME or file:PATH."""
    keys = {}
    for text in texts:
        tenant, _, key = text.partition("=")
        if not (tenant.isalpha() and key.strip("=")) and tenant not in TENANT_PRIORITY:
            tenant, key = _ANY_TENANT, text  # an "=" in it is padding
        elif tenant not in TENANT_PRIORITY:
            raise InputError(
                f"--key: the name before = must be one of {', '.join(TENANT_PRIORITY)}"
            )
        try:
            keys[tenant] = _KEY.validate_python(key).get_secret_value()
        except ValidationError as error:
            raise InputError(f"--key: {error.errors()[0]['ctx']['error']}") from None
    return keys


def open_session() -> aiohttp.ClientSession:
    """With no cap on connections, which would act as a queue and hide the server's own."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
        timeout=aiohttp.ClientTimeout(sock_read=_SILENCE_SECONDS),
    )
