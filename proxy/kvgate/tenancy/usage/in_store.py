"""Usage in the store that proxies share. It has its own connection, so quotas never wait for it."""

import asyncio
import logging
import os
import re
import secrets
from collections.abc import AsyncIterator
from datetime import date
from importlib.resources import files
from typing import Any

import orjson

from kvgate.settings import StoreSettings
from kvgate.tenancy.store import KEY_VERSION, connect
from kvgate.tenancy.usage.calendar import Calendar
from kvgate.tenancy.usage.store_check import check_store
from kvgate.tenancy.usage.totals import (
    Counts,
    Reply,
    Report,
    Row,
    Spent,
    UsageError,
    oldest_kept,
)
from kvgate.timeouts import awake_timeout

log = logging.getLogger(__name__)

_SAVE_SECONDS = 2.0
_READ_SECONDS = 10.0


class InStore:
    is_shared = True

    def __init__(self, settings: StoreSettings) -> None:
        self._settings = settings
        self._prefix = f"{settings.key_prefix}:{KEY_VERSION}"
        self._proxy = secrets.token_hex(8)
        self._redis = connect(settings)
        script = files("kvgate.tenancy.usage").joinpath("usage.lua").read_text()
        self._script = self._redis.register_script(script)
        self._pruned_on = ""
        self._pruning: asyncio.Task[None] | None = None

    async def check(self) -> None:
        await check_store(self._settings)

    async def save(self, report: Report) -> Reply:
        message = orjson.dumps(self._message(report))
        try:
            async with awake_timeout(_SAVE_SECONDS):
                answer = orjson.loads(await self._script([], [message]))
            spent = [Spent(*map(int, each)) for each in answer["totals"]]
            reply = Reply(
                answer["secret"],
                Calendar(**orjson.loads(answer["calendar"])) if answer["calendar"] else None,
                clock=answer["clock"],
                totals=dict(zip(report.known, spent, strict=True)),
                held_elsewhere=dict(answer["held"]),
                was_restored=answer["restored"],
            )
        # Whatever answers at that address, and whatever the URL's options, requests go on.
        except Exception as error:
            # After a failover the name leads elsewhere, so it is dialled again.
            await self._redis.connection_pool.disconnect()
            raise _failure("saved", error) from error
        if report.today not in ("", self._pruned_on) and not self._pruning:
            # Beside the saves, since the keys are found by a scan of all that the store holds.
            self._pruned_on = report.today
            self._pruning = asyncio.create_task(self._prune(report.today))
        return reply

    async def rows(self, since: date, until: date) -> AsyncIterator[tuple[Row, Counts]]:
        try:
            periods = await self._periods()
            for day in sorted(periods["usage"]):
                if str(since) <= day <= str(until):
                    estimated = await self._counts(f"{self._prefix}:estimated:{day}")
                    for name, counts in (await self._counts(f"{self._prefix}:usage:{day}")).items():
                        yield (
                            Row(day, *orjson.loads(name)),
                            Counts(*counts, *estimated.get(name, ())),
                        )
        except Exception as error:
            raise _failure("read", error) from error

    async def close(self) -> None:
        if self._pruning:
            self._pruning.cancel()
            await asyncio.wait([self._pruning])
        await self._redis.aclose()

    def _message(self, report: Report) -> dict[str, Any]:
        """What usage.lua is told."""
        keys = {f"{self._prefix}:meters": 1, f"{self._prefix}:deployment": 2}

        def key(kind: str, period: str) -> int:
            return keys.setdefault(f"{self._prefix}:{kind}:{period}", len(keys) + 1)

        batch, calendar = report.batch, report.calendar
        additions: list[tuple[int, str, tuple[int, ...]]]
        additions = [(key("spent", t.period), t.account, tuple(s)) for t, s in batch.totals.items()]
        for row, counts in batch.rows.items():
            name = orjson.dumps(row[1:] if row.key else row[1:-1]).decode()
            additions.append((key("usage", row.day), name, counts[:4]))
            # In a hash of its own, since the first release reads exactly four counts in a row.
            if counts.estimated_requests:
                additions.append((key("estimated", row.day), name, counts[4:]))
        return {
            "proxy": self._proxy,
            "batch": batch.number,
            "additions": additions,
            "known": [
                (key("spent", t.period), t.account, tuple(s)) for t, s in report.known.items()
            ],
            "moves": [(key("spent", old), key("spent", new)) for old, new in report.moves],
            "held": report.held,
            "secret": report.secret,
            "calendar": orjson.dumps(calendar).decode() if calendar else False,
            "num_corrections": calendar.num_corrections if calendar else 0,
            "keys": list(keys),
        }

    async def _prune(self, today: str) -> None:
        try:
            periods = await self._periods()
            oldest = oldest_kept(periods["usage"], today)
            async with awake_timeout(_READ_SECONDS), self._redis.pipeline(False) as pipeline:
                for kind, labels in periods.items():
                    for label in labels:
                        # The first release left its keys to expire by the store's clock.
                        act = pipeline.delete if label < oldest else pipeline.persist
                        act(f"{self._prefix}:{kind}:{label}")
                await pipeline.execute()
        except Exception as error:
            log.warning("%s. The next try is tomorrow.", _failure("pruned", error))
        finally:
            self._pruning = None

    async def _periods(self) -> dict[str, set[str]]:
        """The days and months that each kind of key exists for."""
        periods: dict[str, set[str]] = {"usage": set(), "estimated": set(), "spent": set()}
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", self._prefix) + ":*:????-??*"
        ours = re.compile(rf"{re.escape(self._prefix)}:({'|'.join(periods)}):([\d-]+)")
        cursor = None
        while cursor != 0:
            async with awake_timeout(_READ_SECONDS):
                cursor, keys = await self._redis.scan(cursor or 0, pattern, count=1000)
            for key in keys:
                if match := ours.fullmatch(os.fsdecode(key)):
                    periods[match[1]].add(match[2])
        return periods

    async def _counts(self, key: str) -> dict[bytes | str, list[int]]:
        async with awake_timeout(_READ_SECONDS):
            # A scan may give a field twice, but it does not hold the store up.
            scan = self._redis.hscan_iter(key, count=1000)
            return {name: list(map(int, orjson.loads(counts))) async for name, counts in scan}


def _failure(verb: str, error: Exception) -> UsageError:
    cause = str(error).rstrip(".") or "no answer in time"
    return UsageError(f"Usage cannot be {verb} in the store: {cause}")
