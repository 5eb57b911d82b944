"""From a request's headers to its tenant. Header mappings ignore letter case, as aiohttp's do."""

import secrets
from collections.abc import Mapping
from dataclasses import replace

from kvgate.outcome import Outcome, Refusal
from kvgate.settings import DEFAULT_TENANT, ApiKey, Member, Settings, Tenant, key_digest


def new_key() -> str:
    return f"sk-{secrets.token_hex(24)}"


def client_key(headers: Mapping[str, str]) -> str | None:
    return next(iter(_offered_keys(headers)), None)


def _offered_keys(headers: Mapping[str, str]) -> list[str]:
    """Anthropic's clients can send both headers, with a placeholder in one."""
    scheme, _, token = headers.get("Authorization", "").strip().partition(" ")
    keys = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key.strip() for key in keys if key.strip()]


class Keyring:
    def __init__(self, settings: Settings) -> None:
        self.open = not settings.tenants
        self._tenant_header = settings.tenant_header
        self._by_name = settings.resolved_tenants()
        # Looking up a hash takes no time that depends on how much of a key was right.
        self._by_digest: dict[str, Tenant] = {}
        for name, given in settings.tenants.items():
            tenant = self._by_name[name]
            keys: list[tuple[Member | None, ApiKey]] = [(None, key) for key in given.api_keys]
            for member in tenant.members.values():
                keys += [(member, key) for key in given.members[member.name].api_keys]
            for owner, key in keys:
                self._by_digest[key.key.get_secret_value()] = replace(tenant, member=owner, key=key)

    def identify(self, headers: Mapping[str, str]) -> Tenant:
        """The tenant's `key` is set, and for a member's own key its `member`. It may be expired."""
        if self.open:
            return self._by_name[DEFAULT_TENANT]
        if self._tenant_header and (name := headers.get(self._tenant_header, "").strip()):
            if tenant := self._by_name.get(name):
                return tenant
            raise _unknown(f"The {self._tenant_header} header names no known tenant.")
        keys = _offered_keys(headers)
        for key in keys:
            if tenant := self._by_digest.get(key_digest(key)):
                return tenant
        if keys:
            raise _unknown("The API key is not valid. Check it, or ask the operator for one.")
        raise _unknown("An API key is needed. Send it as `Authorization: Bearer KEY`.")


def check_expiry(key: ApiKey | None, now: float) -> None:
    if key and key.expires and key.expires.timestamp() <= now:
        raise _unknown(
            f"The API key expired at {key.expires:%Y-%m-%d %H:%M} UTC. Ask the operator for a new "
            "one."
        )


def _unknown(message: str) -> Refusal:
    return Refusal(Outcome.INVALID_API_KEY, message)
