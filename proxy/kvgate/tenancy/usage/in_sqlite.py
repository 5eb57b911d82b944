"""Usage in one SQLite file, for one proxy. A thread of its own does all the waiting on the disk."""

import asyncio
import errno
import sqlite3
import stat
import tempfile
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, date, datetime
from pathlib import Path

import orjson

from kvgate.tenancy.usage.calendar import Calendar
from kvgate.tenancy.usage.totals import (
    Counts,
    Reply,
    Report,
    Row,
    Spent,
    UsageError,
    oldest_kept,
)

FILE_NAME = "usage.sqlite3"

# The statements that lead from each format to the next. An empty file has format 0.
_MIGRATIONS = (
    (
        """CREATE TABLE usage (
            day TEXT, tenant TEXT, member TEXT, model TEXT,
            requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
            PRIMARY KEY (day, tenant, member, model)
        ) WITHOUT ROWID""",
        """CREATE TABLE spent (
            period TEXT, account TEXT, tokens INTEGER, cached_tokens INTEGER,
            PRIMARY KEY (period, account)
        ) WITHOUT ROWID""",
    ),
    (
        "ALTER TABLE usage ADD COLUMN estimated_requests INTEGER NOT NULL DEFAULT 0",
        "CREATE TABLE deployment (name TEXT PRIMARY KEY, value) WITHOUT ROWID",
    ),
    (
        """CREATE TABLE by_key (
            day TEXT, tenant TEXT, member TEXT, model TEXT, key TEXT,
            requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
            estimated_requests INTEGER,
            PRIMARY KEY (day, tenant, member, model, key)
        ) WITHOUT ROWID""",
        """INSERT INTO by_key SELECT day, tenant, member, model, '',
            requests, prompt_tokens, cached_tokens, output_tokens, estimated_requests FROM usage""",
        "DROP TABLE usage",
        "ALTER TABLE by_key RENAME TO usage",
    ),
)
FORMAT_VERSION = len(_MIGRATIONS)

_ADD_ROW = """
INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (day, tenant, member, model, key) DO UPDATE
SET requests = requests + excluded.requests, prompt_tokens = prompt_tokens + excluded.prompt_tokens,
    cached_tokens = cached_tokens + excluded.cached_tokens,
    output_tokens = output_tokens + excluded.output_tokens,
    estimated_requests = estimated_requests + excluded.estimated_requests
"""
_ADD_SPENT = """
INSERT INTO spent VALUES (?, ?, ?, ?) ON CONFLICT (period, account) DO UPDATE
SET tokens = tokens + excluded.tokens, cached_tokens = cached_tokens + excluded.cached_tokens
"""
_READ_SPENT = "SELECT tokens, cached_tokens FROM spent WHERE period = ? AND account = ?"
_IDLE_WRITE_SECONDS = 60  # an idle proxy has only its calendar to write
_PASSING_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)


class InSqlite:
    is_shared = False

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="usage")
        self._pruned_on = ""

    async def check(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._check)

    async def save(self, report: Report) -> Reply:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._save, report)

    async def rows(self, since: date, until: date) -> AsyncIterator[tuple[Row, Counts]]:
        with self._explained("read"):
            if not self._path.is_file():
                raise UsageError(f"There is no {self._path}: no proxy has run with this state_dir")
            # Not read-only, so that a write which a crash cut short can be rolled back.
            with closing(sqlite3.connect(self._path)) as database:
                if not self._version(database):
                    return
                query = "SELECT DISTINCT day FROM usage WHERE day BETWEEN ? AND ?"
                # A day at a time, since the proxy cannot write during a read.
                for day in database.execute(query, (str(since), str(until))).fetchall():
                    found = database.execute("SELECT * FROM usage WHERE day = ?", day)
                    # Earlier formats lack the last of the names, and the last of the counts.
                    num_names = [column[0] for column in found.description].index("requests")
                    for row in found.fetchall():
                        yield Row(*row[:num_names]), Counts(*row[num_names:])

    async def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _check(self) -> None:
        with self._explained("saved"):
            folder = next(folder for folder in self._path.parents if folder.exists())
            tempfile.TemporaryFile(dir=folder).close()
            if self._path.exists():
                # Closing takes the write back.
                with closing(sqlite3.connect(self._path)) as database:
                    database.execute("BEGIN IMMEDIATE")
                    database.execute(f"PRAGMA user_version = {self._version(database)}")

    def _save(self, report: Report) -> Reply:
        """The file is opened each time, so that one which was deleted or replaced is noticed."""
        with self._explained("saved"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path)) as database, database:
                database.execute("BEGIN IMMEDIATE")
                for version in range(self._version(database), FORMAT_VERSION):
                    with suppress(PermissionError):  # from here on it holds a secret
                        self._path.chmod(self._path.stat().st_mode & ~stat.S_IRWXO)
                    for statement in _MIGRATIONS[version]:
                        database.execute(statement)
                    database.execute(f"PRAGMA user_version = {version + 1}")
                return self._write(database, report)

    def _write(self, database: sqlite3.Connection, report: Report) -> Reply:
        database.execute("INSERT OR IGNORE INTO deployment VALUES ('secret', ?)", [report.secret])
        deployment = dict(database.execute("SELECT * FROM deployment"))
        kept = Calendar(**orjson.loads(text)) if (text := deployment.get("calendar")) else None
        batch, reply = report.batch, Reply(deployment["secret"], kept or _last_day(database))
        if report.calendar:
            _keep_calendar(database, report, report.calendar, kept)
        for total, least in report.known.items():
            spent = Spent(*database.execute(_READ_SPENT, total).fetchone() or ())
            if spent.tokens < least.tokens:
                database.execute(_ADD_SPENT, (*total, *least.plus(spent, -1)))
                spent, reply.was_restored = least, True
            reply.totals[total] = spent.plus(batch.totals.get(total, Spent()))
        if batch.rows:
            database.executemany(_ADD_ROW, (row + counts for row, counts in batch.rows.items()))
            database.executemany(_ADD_SPENT, (key + spent for key, spent in batch.totals.items()))
            self._prune(database, report.today)
        return reply

    def _prune(self, database: sqlite3.Connection, today: str) -> None:
        if today != self._pruned_on:
            days = database.execute("SELECT DISTINCT day FROM usage")
            oldest = oldest_kept((day for (day,) in days), today)
            database.execute("DELETE FROM usage WHERE day < ?", [oldest])
            database.execute("DELETE FROM spent WHERE period < ?", [oldest])
            self._pruned_on = today

    def _version(self, database: sqlite3.Connection) -> int:
        """0 for a new file."""
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            message = f"{self._path} has format {version}, which needs a newer release of kvgate"
            raise UsageError(message, may_pass=False)
        return version

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if isinstance(error, OSError):
                cause, may_pass = error.strerror, error.errno in (errno.ENOSPC, errno.EDQUOT)
            else:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # without its extension
                cause, may_pass = str(error), code in _PASSING_CODES
            message = f"Usage cannot be {verb} in {self._path}: {cause}"
            raise UsageError(message, may_pass=may_pass) from error


def _last_day(database: sqlite3.Connection) -> Calendar | None:
    """Format 1 kept no calendar, but its rows say how far one had come."""
    day = database.execute("SELECT max(day) FROM usage").fetchone()[0]
    if day is None:
        return None
    midnight = datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp()
    return Calendar(midnight, midnight)


def _keep_calendar(
    database: sqlite3.Connection, report: Report, calendar: Calendar, kept: Calendar | None
) -> None:
    if calendar.num_corrections > (kept.num_corrections if kept else 0):
        for old, new in report.moves:
            moved = database.execute("SELECT * FROM spent WHERE period = ?", [old]).fetchall()
            database.executemany(_ADD_SPENT, ((new, *row[1:]) for row in moved))
            database.execute("DELETE FROM spent WHERE period = ?", [old])
    elif (
        kept
        and not report.batch.rows
        and abs(calendar.clock - kept.clock) < _IDLE_WRITE_SECONDS
        and calendar.is_in_doubt == kept.is_in_doubt
    ):
        return
    database.execute(
        "REPLACE INTO deployment VALUES ('calendar', ?)", [orjson.dumps(calendar).decode()]
    )
