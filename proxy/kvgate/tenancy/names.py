"""The names that callers on a shared key give themselves. They are not to be trusted."""

import re

from xxhash import xxh3_64_hexdigest

from kvgate.settings import Tenant

MAX_NAME_CHARS = 128
# Claude Code's id names the installation and the conversation. Only the first is the person.
_INSTALLATION = re.compile(r'\{\s*"device_id":\s*"([0-9a-f]{16})|user_([0-9a-f]{16})[0-9a-f]{48}_')


def member_name(tenant: Tenant, given: str | None) -> str | None:
    """As it is kept and shown: short, printable, and never that of a member with its own keys."""
    if not given or not (name := given.strip()):
        return None
    if found := _INSTALLATION.match(name):
        name = f"device-{found[1] or found[2]}"
    if len(name) > MAX_NAME_CHARS:
        digest = xxh3_64_hexdigest(name.encode(errors="replace"))
        name = f"{name[: MAX_NAME_CHARS - len(digest) - 1]}~{digest}"
    if not name.isprintable():
        name = "".join(char if char.isprintable() else "?" for char in name)
    while name in tenant.members and tenant.members[name].has_keys:
        name += " (shared key)"
    return name
