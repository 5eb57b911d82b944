"""Who used what, by day: counted in the `meter`, and kept in SQLite or in the store."""

from kvgate.settings import Settings
from kvgate.tenancy.usage.in_sqlite import InSqlite
from kvgate.tenancy.usage.in_store import InStore
from kvgate.tenancy.usage.meter import Meter
from kvgate.tenancy.usage.totals import Keeper, UsageError

__all__ = ["Keeper", "Meter", "UsageError", "keeper_for"]


def keeper_for(settings: Settings) -> Keeper | None:
    if settings.store:
        return InStore(settings.store)
    return InSqlite(settings.state_dir) if settings.state_dir else None
