"""Usage in one SQLite file, for one proxy. A thread of its own does all the waiting on the disk."""

import asyncio
import errno
import sqlite3
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import date, timedelta
from pathlib import Path

from kvgate.tenancy.usage.totals import (
    KEPT_DAYS,
    Counts,
    Reply,
    Report,
    Row,
    Spent,
    UsageError,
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
)
FORMAT_VERSION = len(_MIGRATIONS)

_ADD_ROW = """
INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (day, tenant, member, model) DO UPDATE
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
_PASSING_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)


class InSqlite:
    is_shared = False

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="usage")
        self._pruned_on = ""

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
                    for row in database.execute(
                        "SELECT * FROM usage WHERE day = ?", day
                    ).fetchall():
                        yield Row(*row[:4]), Counts(*row[4:])

    async def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _save(self, report: Report) -> Reply:
        """The file is opened each time, so that one which was deleted or replaced is noticed."""
        with self._explained("saved"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path)) as database, database:
                database.execute("BEGIN IMMEDIATE")
                for version in range(self._version(database), FORMAT_VERSION):
                    for statement in _MIGRATIONS[version]:
                        database.execute(statement)
                    database.execute(f"PRAGMA user_version = {version + 1}")
                return self._write(database, report)

    def _write(self, database: sqlite3.Connection, report: Report) -> Reply:
        database.execute("INSERT OR IGNORE INTO deployment VALUES ('secret', ?)", [report.secret])
        deployment = dict(database.execute("SELECT * FROM deployment"))
        batch, reply = report.batch, Reply(deployment["secret"])
        for total, least in report.known.items():
            spent = Spent(*database.execute(_READ_SPENT, total).fetchone() or ())
            if spent.tokens < least.tokens:
                database.execute(_ADD_SPENT, (*total, *least.plus(spent, -1)))
                spent, reply.was_restored = least, True
            reply.totals[total] = spent.plus(batch.totals.get(total, Spent()))
        if batch.rows:
            database.executemany(_ADD_ROW, (row + counts for row, counts in batch.rows.items()))
            database.executemany(_ADD_SPENT, (key + spent for key, spent in batch.totals.items()))
            self._prune(database, max(batch.rows).day)
        return reply

    def _prune(self, database: sqlite3.Connection, today: str) -> None:
        if today != self._pruned_on:
            oldest = str(date.fromisoformat(today) - timedelta(KEPT_DAYS))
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
