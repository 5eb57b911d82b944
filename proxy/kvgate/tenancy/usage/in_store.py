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
    Counts,
    Reply,
    Report,
    Row,
    Spent,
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

    async def save(self, report: Report) -> Reply:
        batch, known = report.batch, report.known
        keys = {f"{self._prefix}:meters": 1, f"{self._prefix}:deployment": 2}

        def key(kind: str, period: str) -> int:
            return keys.setdefault(f"{self._prefix}:{kind}:{period}", len(keys) + 1)

        additions: list[tuple[int, str, tuple[int, ...]]] = []
        for row, counts in batch.rows.items():
            name = orjson.dumps(row[1:]).decode()
            additions.append((key("usage", row.day), name, counts[:4]))
            # In a hash of its own, since the first release reads exactly four counts in a row.
            if counts.estimated_requests:
                additions.append((key("estimated", row.day), name, counts[4:]))
        totals = [(key("spent", t.period), t.account, tuple(s)) for t, s in batch.totals.items()]
        message = {
            "proxy": self._proxy,
            "batch": batch.number,
            "additions": additions + totals,
            "known": [(key("spent", t.period), t.account, tuple(s)) for t, s in known.items()],
            "held": report.held,
            "secret": report.secret,
            "kept_days": KEPT_DAYS,
        }
        try:
            async with awake_timeout(_SAVE_SECONDS):
                reply = orjson.loads(await self._script(list(keys), [orjson.dumps(message)]))
            spent = [Spent(*map(int, each)) for each in reply["totals"]]
            return Reply(
                reply["secret"],
                dict(zip(known, spent, strict=True)),
                dict(reply["held"]),
                reply["restored"],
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
                    fields = await self._counts(f"{self._prefix}:usage:{day}")
                    estimated = await self._counts(f"{self._prefix}:estimated:{day}")
            except Exception as error:
                raise _failure("read", error) from error
            for name, counts in fields.items():
                yield Row(day, *orjson.loads(name)), Counts(*counts, *estimated.get(name, ()))

    async def close(self) -> None:
        await self._redis.aclose()

    async def _counts(self, key: str) -> dict[bytes | str, list[int]]:
        # A scan may give a field twice, but it does not hold the store up.
        scan = self._redis.hscan_iter(key, count=1000)
        return {name: list(map(int, orjson.loads(counts))) async for name, counts in scan}


def _failure(verb: str, error: Exception) -> UsageError:
    cause = str(error).rstrip(".") or "no answer in time"
    return UsageError(f"Usage cannot be {verb} in the store: {cause}")
