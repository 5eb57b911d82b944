"""What `kvgate check` can say from the settings alone."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from kvgate.settings import Settings
from kvgate.settings.errors import dotted
from kvgate.sizing.findings import Code, Finding

_NOTICE = timedelta(days=30)


def expiring_keys(settings: Settings, now: datetime) -> Iterator[Finding]:
    for name, tenant in settings.tenants.items():
        for path, key in tenant.all_keys():
            if key.expires is None or key.expires - now > _NOTICE:
                continue
            which = dotted(("tenants", name, *path)) + (f" ({key.name})" if key.name else "")
            when = f"at {key.expires:%Y-%m-%d %H:%M} UTC"
            if key.expires <= now:
                advice = "Its callers get 401. Remove it, or give it a later `expires`."
                yield Finding(Code.KEY_EXPIRED, f"{which} expired {when}.", advice)
            else:
                advice = "List a new key from `kvgate keygen` beside it, and move its callers."
                yield Finding(Code.KEY_EXPIRING, f"{which} expires {when}.", advice)


def not_checked(absent: Iterable[str]) -> Iterator[Finding]:
    if names := ", ".join(sorted(absent)):
        yield Finding(
            Code.NOT_CHECKED,
            f"These cannot be read here, so they were not checked: {names}.",
            "kvgate does not start without them. Where it runs, check without --offline.",
        )
