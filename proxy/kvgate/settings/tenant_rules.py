"""What must hold between tenants. Each check raises a `Conflict` that names the setting."""

from collections.abc import Iterator

from pydantic import SecretStr

from kvgate.settings.api_keys import ApiKey
from kvgate.settings.errors import Conflict, KeyPath
from kvgate.settings.members import MemberDefaults
from kvgate.settings.tenants import TenantDefaults, TenantSettings

_ROUNDING = 1e-9


def check_keys(tenants: dict[str, TenantSettings], tenant_header: str | None) -> None:
    owners: dict[SecretStr, str] = {}
    entries: dict[SecretStr, ApiKey] = {}
    for name, tenant in tenants.items():
        for path, entry in tenant.all_keys():
            digest, owner = entry.key, f"the tenant {name}"
            if path[0] == "members":
                owner = f"the member {path[1]} of {name}"
            if owners.setdefault(digest, owner) != owner:
                raise Conflict(("tenants", name, *path), f"is also a key of {owners[digest]}")
            first = entries.setdefault(digest, entry)
            if (first.name, first.expires) != (entry.name, entry.expires):
                cause = "is listed twice, with another name or expiry"
                raise Conflict(("tenants", name, *path), cause)
    if tenant_header and not tenants:
        raise Conflict(("tenant_header",), "needs tenants to name")
    for name, tenant in tenants.items():
        if not (tenant.all_keys() or tenant_header):
            raise Conflict(("tenants", name), "needs api_keys; `kvgate keygen` makes one")
        for member_name, member in tenant.members.items():
            if not (member.api_keys or tenant.api_keys or tenant_header):
                cause = "needs api_keys, since its tenant has no key on which to give its name"
                raise Conflict(("tenants", name, "members", member_name), cause)


def check_shares(tenants: dict[str, TenantSettings]) -> None:
    total = 0.0
    for name, tenant in tenants.items():
        total += tenant.min_share or 0
        if total > 1 + _ROUNDING:
            cause = f"brings the tenants' shares to {total:g}, and they may add up to 1 at most"
            raise Conflict(("tenants", name, "min_share"), cause)


def check_no_budget(defaults: TenantDefaults, tenants: dict[str, TenantSettings]) -> None:
    for path, section in _sections_with_limits(defaults, tenants):
        for key in "tokens_per_day", "tokens_per_month":
            if getattr(section, key):
                cause = "needs state_dir or a store, or every restart would renew the budget"
                raise Conflict((*path, key), cause)


def _sections_with_limits(
    defaults: TenantDefaults, tenants: dict[str, TenantSettings]
) -> Iterator[tuple[KeyPath, TenantDefaults | MemberDefaults]]:
    yield ("tenant_defaults",), defaults
    yield ("tenant_defaults", "member_defaults"), defaults.member_defaults
    for name, tenant in tenants.items():
        yield ("tenants", name), tenant
        yield ("tenants", name, "member_defaults"), tenant.member_defaults
        for member_name, member in tenant.members.items():
            yield ("tenants", name, "members", member_name), member
