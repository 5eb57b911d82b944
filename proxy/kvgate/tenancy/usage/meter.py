"""Counts usage in memory, and saves it in batches from one task, off the request path.

Callers can give any number of names, so memory is only a cache of what those have spent. The keeper
has it all, and is asked before a name that is not in the cache is served.
"""

import asyncio
import contextlib
import logging
import secrets
import sys
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from datetime import date
from functools import partial
from itertools import islice

from kvgate.admission.messages import Usage
from kvgate.settings import Member, Mode, Tenant
from kvgate.settings.members import member_account
from kvgate.tenancy.usage.calendar import DAY_SECONDS, Calendar, day_at
from kvgate.tenancy.usage.totals import (
    Batch,
    Counts,
    Keeper,
    Period,
    Reply,
    Report,
    Row,
    Spent,
    Total,
    UsageError,
)

log = logging.getLogger(__name__)

SAVE_SECONDS = 1.0
MAX_NAMES = 10_000  # unlisted ones with rows of their own, for one tenant on one day
OTHER_NAMES = "(other)"
MAX_NEW_BUDGETS = 200_000  # that one tenant's names open in a day, which bounds the keeper's size
MAX_UNSAVED_BUDGETS = 20_000  # of those, while the keeper is away
MAX_CACHED_TOTALS = 30_000  # more than the requests that can be open at once have
_MAX_BATCH = 500  # rows, and totals that nobody waits for: the store does nothing else meanwhile
_CATCH_UP_SECONDS = 0.25  # requests wait this long for the keeper
_FIRST_READ_SECONDS = 2.5  # or this long, where going on would forget all that is spent
_NOTABLE_GAP_SECONDS = 60

# Unlike `time.monotonic`, these go on while the machine sleeps.
_STEADY_CLOCK = partial(
    time.clock_gettime, time.CLOCK_BOOTTIME if sys.platform == "linux" else time.CLOCK_MONOTONIC
)


class Meter:
    def __init__(
        self,
        keeper: Keeper,
        wall_clock: Callable[[], float] = time.time,
        steady_clock: Callable[[], float] = _STEADY_CLOCK,
    ) -> None:
        self.is_shared = keeper.is_shared
        self.problem: str | None = None  # why the last save failed
        self.newly_held: Counter[str] = Counter()  # tokens, since the others were last told
        # Random, and the same for all that share the keeper. Empty until the keeper has answered.
        self.secret = ""
        self._keeper = keeper
        self._wall_clock, self._steady_clock = wall_clock, steady_clock
        self._calendar, self._read_at = Calendar(wall_clock(), wall_clock()), steady_clock()
        self._moves: list[tuple[str, str]] = []  # for the keeper, after a correction
        self._day_number, self._today = -1, ""
        self._names: defaultdict[str, set[str]] = defaultdict(set)  # today's, by tenant
        self._num_new: Counter[str] = Counter()  # budgets that names have opened today, by tenant
        self._num_unsaved: Counter[str] = Counter()  # that they have used since the last save
        self._rows: dict[tuple[Row, str | None], Counts] = {}  # each with its member's account
        self._batch = Batch(0)  # on its way
        self._unsaved: dict[Total, Spent] = {}  # the sums of both
        self._saved: dict[Total, Spent] = {}  # as last read, of those that have a budget
        self._cached_at: OrderedDict[Total, float] = OrderedDict()  # those of them not watched
        self._watched: list[tuple[str, Period]] = []
        self._watched_set: set[tuple[str, Period]] = set()
        self._next_watched = 0
        self._wanted: set[Total] = set()
        self._held: Counter[str] = Counter()
        self._held_elsewhere: dict[str, int] = {}
        self._next_save = asyncio.Event()
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._is_closing = False

    def clock(self) -> float:
        """The calendar's time, in seconds since 1970."""
        return self._calendar.now + self._steady_clock() - self._read_at

    @property
    def today(self) -> str:
        if (number := int(self.clock() // DAY_SECONDS)) != self._day_number:
            self._day_number, self._today = number, day_at(number * DAY_SECONDS)
            self._names.clear()
            self._num_new.clear()
            current = {period.label(self._today) for period in Period}
            self._saved = {t: spent for t, spent in self._saved.items() if t.period in current}
        return self._today

    async def start(self) -> None:
        """Reads what is spent. Raises only a `UsageError` that waiting would not cure."""
        try:
            await self._keeper.check()
            for _ in range(0, max(1, len(self._watched)), _MAX_BATCH):
                await self._save()
        except UsageError as error:
            if not error.may_pass:
                await self._keeper.close()
                raise
            self._failed(error)
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        if self._task:
            await self._task
        await self._keeper.close()

    def watch(self, budgets: list[tuple[str, Period]]) -> None:
        """These accounts' totals are read again and again, some at each save."""
        self._watched, self._watched_set = budgets, set(budgets)

    def add(self, tenant: Tenant, member: str, model: str, usage: Usage) -> None:
        today, account = self.today, None
        member = tenant.member.name if tenant.member else member
        is_kept = member in tenant.members or self._keeps_rows_of(tenant.name, member)
        # A name with rows has totals too, so a budget that is set later counts what it has used.
        has_tokens = usage.prompt_tokens + usage.output_tokens > 0
        if has_tokens and (self._note_budget(tenant) or is_kept):
            account = member_account(tenant.name, member)
        key_name = (tenant.key and tenant.key.name) or ""
        cached_tokens = min(usage.cached_tokens or 0, usage.prompt_tokens)
        counts = Counts(
            1, usage.prompt_tokens, cached_tokens, usage.output_tokens, int(usage.is_estimate)
        )
        key = Row(today, tenant.name, member if is_kept else OTHER_NAMES, model, key_name), account
        self._rows[key] = counts.plus(self._rows.get(key, Counts()))
        _add_to_totals(self._unsaved, *key, counts)

    def hold(self, account: str, tokens: int, *, is_new: bool) -> None:
        self._held[account] += tokens
        if not self._held[account]:
            del self._held[account]
        if is_new and tokens > 0:
            self.newly_held[account] += tokens

    def held_tokens(self, account: str) -> int:
        return self._held[account] + self._held_elsewhere.get(account, 0)

    def knows(self, total: Total) -> bool:
        """Other proxies may have added to one that is not read again and again."""
        if self.is_shared and (read_at := self._cached_at.get(total)) is not None:
            return total in self._saved and self._steady_clock() - read_at < SAVE_SECONDS
        return total in self._saved

    def has_room_for(self, member: Member) -> bool:
        """A new name is turned away before an old one's budget is forgotten."""
        if member.is_listed or not member.has_budget:
            return True
        total = self._longest_total(member)
        if total not in self._saved and self.problem is None:
            return True  # until it has been read
        if self.spent(total).tokens:
            return True
        is_full = self.problem and self._num_unsaved[member.tenant] >= MAX_UNSAVED_BUDGETS
        return not is_full and self._num_new[member.tenant] < MAX_NEW_BUDGETS

    def spent(self, total: Total) -> Spent:
        return self._saved.get(total, Spent()).plus(self._unsaved.get(total, Spent()))

    async def catch_up(self, totals: list[Total]) -> None:
        """Makes our holds known and reads these totals, unless the keeper is away or slow."""
        self._wanted.update(totals)
        if self.problem is None:
            self._wake.set()
            is_first = any(t not in self._saved and not self._is_watched(t) for t in totals)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(_CATCH_UP_SECONDS, is_first * _FIRST_READ_SECONDS)):
                    await self._next_save.wait()

    def _keeps_rows_of(self, tenant: str, name: str) -> bool:
        if name and len(names := self._names[tenant]) < MAX_NAMES:
            names.add(name)
        return not name or name in self._names[tenant]

    def _note_budget(self, tenant: Tenant) -> bool:
        """Whether a request is to count against a budget of its member's."""
        member = tenant.member
        if member is None or not member.has_budget:
            return False
        if tenant.mode is Mode.SHADOW and not self.has_room_for(member):
            return False  # it was served although it would have been refused
        total = self._longest_total(member)
        self._num_new[tenant.name] += not self.spent(total).tokens
        self._num_unsaved[tenant.name] += total not in self._unsaved
        return True

    def _longest_total(self, member: Member) -> Total:
        period = Period.MONTH if member.tokens_per_month else Period.DAY
        return Total(period.label(self.today), member.account)

    async def _run(self) -> None:
        is_last = False
        while not is_last:
            if not self._is_closing and (self.problem or len(self._rows) < _MAX_BATCH):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(SAVE_SECONDS):
                        await self._wake.wait()
            is_last, done, self._next_save = self._is_closing, self._next_save, asyncio.Event()
            try:
                await self._save(reads_watched=not self._wake.is_set())
                is_last &= not self._rows
            except UsageError as error:
                self._failed(error)
            done.set()
        if num_lost := sum(c.requests for c in (*self._rows.values(), *self._batch.rows.values())):
            log.error("The usage of %d requests could not be saved. %s", num_lost, self.problem)

    async def _save(self, *, reads_watched: bool = True) -> None:
        self._wake.clear()
        self.newly_held.clear()
        wanted, self._wanted = self._wanted, set()
        if not self.secret:
            # Nothing is written under a date before the kept calendar has been read.
            self._take(await self._keeper.save(Report(Batch(0), secrets.token_hex(32))))
        if not self._batch.rows:
            self._batch = self._next_batch()
        batch = self._batch
        wanted.update(t for t in batch.totals if t in self._saved or self._is_watched(t))
        if reads_watched:
            wanted.update(self._some_watched())
        known = {total: self._saved.get(total, Spent()) for total in wanted}
        report = Report(batch, self.secret, self._calendar, self._moves, known, dict(self._held))
        reply = await self._keeper.save(report)
        self._moves = []
        self._remember(reply.totals)
        self._num_unsaved.clear()
        self._held_elsewhere = reply.held_elsewhere
        for total, spent in batch.totals.items():
            self._unsaved[total] = self._unsaved.get(total, Spent()).plus(spent, -1)
            if not self._unsaved[total].tokens:
                del self._unsaved[total]
        self._batch = Batch(batch.number)
        if reply.was_restored:
            log.warning("Saved usage was lost. Budgets carry on, but `kvgate usage` will lack it.")
        if self.problem:
            log.info("Usage is being saved again.")
        self.problem = None
        self._take(reply)

    def _remember(self, totals: dict[Total, Spent]) -> None:
        self._saved |= totals
        for total in totals:
            self._cached_at.pop(total, None)
            if not self._is_watched(total):
                self._cached_at[total] = self._steady_clock()
        while len(self._cached_at) > MAX_CACHED_TOTALS:
            self._saved.pop(self._cached_at.popitem(last=False)[0], None)

    def _take(self, reply: Reply) -> None:
        """Takes on the keeper's secret, and brings the calendar up to date."""
        clock = self._wall_clock() if reply.clock is None else reply.clock
        kept, was_notable = reply.calendar, _is_notable(self._calendar)
        if not self.secret:
            self._redate(kept.resumed(clock) if kept else Calendar(clock, clock))
        self.secret, read_at = reply.secret, self._steady_clock()
        calendar = self._calendar.after(read_at - self._read_at, clock)
        calendar = calendar.joined(kept, clock) if kept else calendar
        if calendar.num_corrections > self._calendar.num_corrections:
            self._moves = self._redate(calendar)
        self._calendar, self._read_at = calendar, read_at
        if _is_notable(calendar) and not was_notable:
            log.warning(
                "%s clock is off by %+.0f s from the time that has passed. Usage and budgets go on "
                "from %s, and follow that clock only if it stays so.",
                *("The store's" if self.is_shared else "The", clock - calendar.now, self.today),
            )
        elif was_notable and not _is_notable(calendar):
            log.info("Usage and budgets follow the clock again. Today is %s.", self.today)

    def _redate(self, calendar: Calendar) -> list[tuple[str, str]]:
        """Our date was wrong. Moves what is unsaved, and gives the moves for what is saved."""
        old_day = self.today
        self._calendar, self._read_at = calendar, self._steady_clock()
        shift = date.fromisoformat(self.today) - date.fromisoformat(old_day)
        self._rows = {
            (row._replace(day=str(date.fromisoformat(row.day) + shift)), account): counts
            for (row, account), counts in self._rows.items()
        }
        self._unsaved = {}
        for key, counts in self._rows.items():
            _add_to_totals(self._unsaved, *key, counts)
        labels = [(period.label(old_day), period.label(self.today)) for period in Period]
        return [(old, new) for old, new in labels if old != new]

    def _next_batch(self) -> Batch:
        batch = Batch(self._batch.number + bool(self._rows))
        for key in list(islice(self._rows, _MAX_BATCH)):
            counts = self._rows.pop(key)
            batch.rows[key[0]] = counts.plus(batch.rows.get(key[0], Counts()))
            _add_to_totals(batch.totals, *key, counts)
        return batch

    def _is_watched(self, total: Total) -> bool:
        today = self.today
        periods = (period for period in Period if period.label(today) == total.period)
        return any((total.account, period) in self._watched_set for period in periods)

    def _some_watched(self) -> list[Total]:
        start = self._next_watched if self._next_watched < len(self._watched) else 0
        self._next_watched, today = start + _MAX_BATCH, self.today
        chosen = self._watched[start : self._next_watched]
        return [Total(period.label(today), account) for account, period in chosen]

    def _failed(self, error: UsageError) -> None:
        if self.problem is None:
            log.warning("%s. Usage is kept in memory until it can be saved.", error)
        self.problem, self._held_elsewhere = str(error), {}


def _is_notable(calendar: Calendar) -> bool:
    return abs(calendar.clock - calendar.now) > _NOTABLE_GAP_SECONDS


def _add_to_totals(totals: dict[Total, Spent], row: Row, own: str | None, counts: Counts) -> None:
    spent = Spent(counts.prompt_tokens + counts.output_tokens, counts.cached_tokens)
    for account in (row.tenant, own) if own else (row.tenant,):
        for period in Period:
            total = Total(period.label(row.day), account)
            totals[total] = spent.plus(totals.get(total, Spent()))
