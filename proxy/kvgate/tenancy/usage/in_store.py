"""Usage in the store that proxies share. It has its own connection, so quotas never wait for it."""

import secrets
from collections.abc import AsyncIterator
from datetime import UTC, date, datetime, timedelta
from importlib.resources import files

import orjson
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvgate.settings import StoreSettings
from kvgate.tenancy.store import KEY_VERSION
from kvgate.tenancy.usage.totals import (
    KEPT_DAYS,
    Batch,
    Counts,
    Reply,
    Row,
    Spent,
    Total,
    UsageError,
)
from kvgate.timeouts import awake_timeout

_SAVE_SECONDS = 2.0
_READ_SECONDS = 10.0


class InStore:
    is_shared = True

    def __init__(self, settings: StoreSettings) -> None:
        self._prefix = f"{settings.key_prefix}:{KEY_VERSION}"
        self._proxy = secrets.token_hex(8)
        self._redis = Redis.from_url(settings.url.get_secret_value(), retry=Retry(NoBackoff(), 0))
        script = files("kvgate.tenancy.usage").joinpath("usage.lua").read_text()
        self._script = self._redis.register_script(script)

    async def save(self, batch: Batch, known: dict[Total, Spent], held: dict[str, int]) -> Reply:
        keys = {f"{self._prefix}:meters": 1}

        def key(kind: str, period: str) -> int:
            return keys.setdefault(f"{self._prefix}:{kind}:{period}", len(keys) + 1)

        additions = [
            (key("usage", row.day), orjson.dumps(row[1:]).decode(), tuple(counts))
            for row, counts in batch.rows.items()
        ]
        totals = [(key("spent", t.period), t.account, tuple(s)) for t, s in batch.totals.items()]
        report = {
            "proxy": self._proxy,
            "batch": batch.number,
            "additions": additions + totals,
            "known": [(key("spent", t.period), t.account, tuple(s)) for t, s in known.items()],
            "held": held,
            "kept_days": KEPT_DAYS,
        }
        try:
            async with awake_timeout(_SAVE_SECONDS):
                reply = orjson.loads(await self._script(list(keys), [orjson.dumps(report)]))
            spent = [Spent(*map(int, each)) for each in reply["totals"]]
            return Reply(
                dict(zip(known, spent, strict=True)), dict(reply["held"]), reply["restored"]
            )
        # Whatever answers at that address, and whatever the URL's options, requests go on.
        except Exception as error:
            # After a failover the name leads elsewhere, so it is dialled again.
            await self._redis.connection_pool.disconnect()
            raise _failure("saved", error) from error

    async def rows(self, since: date, until: date) -> AsyncIterator[tuple[Row, Counts]]:
        today = datetime.now(UTC).date()
        # Keys expire by the store's clock, and are named by the proxies'.
        since, until = (
            max(since, today - timedelta(KEPT_DAYS + 2)),
            min(until, today + timedelta(1)),
        )
        for number in range((until - since).days + 1):
            day = str(since + timedelta(number))
            try:
                async with awake_timeout(_READ_SECONDS):
                    # A scan may give a field twice, but it does not hold the store up.
                    scan = self._redis.hscan_iter(f"{self._prefix}:usage:{day}", count=1000)
                    fields = {name: counts async for name, counts in scan}
            except Exception as error:
                raise _failure("read", error) from error
            for name, counts in fields.items():
                yield Row(day, *orjson.loads(name)), Counts(*map(int, orjson.loads(counts)))

    async def close(self) -> None:
        await self._redis.aclose()


def _failure(verb: str, error: Exception) -> UsageError:
    cause = str(error).rstrip(".") or "no answer in time"
    return UsageError(f"Usage cannot be {verb} in the store: {cause}")
