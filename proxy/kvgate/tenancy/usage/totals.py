"""What is kept of usage, and what is asked of the place that keeps it."""

import operator
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from enum import StrEnum
from typing import NamedTuple, Protocol

from kvgate.tenancy.usage.calendar import Calendar, day_at

KEPT_DAYS = 400  # so that a month can be compared with the same one a year before


def oldest_kept(days: Iterable[str], today: str) -> str:
    """Days with usage are counted, not measured, so that no date makes the others old."""
    earlier = sorted(day for day in days if day < today)
    return earlier[-KEPT_DAYS] if len(earlier) > KEPT_DAYS else ""


class UsageError(Exception):
    """Usage cannot be read or saved. The message names the place and the cause."""

    def __init__(self, message: str, *, may_pass: bool = True) -> None:
        super().__init__(message)
        self.may_pass = may_pass  # as a full disk does, and a file of another program does not


class Period(StrEnum):
    DAY = "day"
    MONTH = "month"

    def label(self, day: str) -> str:
        """`2026-03-09`, or `2026-03`."""
        return day if self is Period.DAY else day[:7]

    def end(self, day: str) -> datetime:
        start = date.fromisoformat(day)
        if self is Period.DAY:
            return datetime.combine(start + timedelta(1), time(), UTC)
        return datetime.combine((start.replace(day=1) + timedelta(31)).replace(day=1), time(), UTC)


class Row(NamedTuple):
    day: str  # in UTC
    tenant: str
    member: str  # empty if the caller gave no name
    model: str
    key: str = ""  # its name in the settings


class Counts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0  # cached ones included
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated_requests: int = 0  # those with a figure that is kvgate's own, since vLLM gave none

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.add, self, other))


class Total(NamedTuple):
    """Rows are also summed for each tenant and member, so that a budget is one read."""

    period: str  # a `Period`'s label
    account: str


class Spent(NamedTuple):
    tokens: int = 0  # prompt and output
    cached_tokens: int = 0

    def plus(self, other: "Spent", sign: int = 1) -> "Spent":
        return Spent(self[0] + sign * other[0], self[1] + sign * other[1])


@dataclass(slots=True)
class Batch:
    """Additions. One that may or may not have been saved is sent again with the same number."""

    number: int
    rows: dict[Row, Counts] = field(default_factory=dict)
    totals: dict[Total, Spent] = field(default_factory=dict)


@dataclass(slots=True)
class Report:
    """What a proxy tells the keeper at each save."""

    batch: Batch
    secret: str  # kept if the keeper has none
    calendar: Calendar | None = None  # kept unless the keeper's has had more corrections
    # Periods whose totals go to another, if this calendar has a correction that the keeper lacks.
    moves: list[tuple[str, str]] = field(default_factory=list)
    # To be read again. One that is found lower than it is known to have been is raised to that.
    known: dict[Total, Spent] = field(default_factory=dict)
    held: dict[str, int] = field(default_factory=dict)  # tokens that running requests reserve

    @property
    def today(self) -> str:
        return day_at(self.calendar.now) if self.calendar else ""


@dataclass(slots=True)
class Reply:
    secret: str
    calendar: Calendar | None  # as it was kept before this save
    clock: float | None = None  # a store's own, so that the proxies' clocks need not agree
    totals: dict[Total, Spent] = field(default_factory=dict)
    held_elsewhere: dict[str, int] = field(default_factory=dict)  # tokens, by account
    was_restored: bool = False  # a total was lower than it had been


class Keeper(Protocol):
    is_shared: bool  # with other proxies

    async def check(self) -> None:
        """Raises `UsageError` if usage could not be saved. Changes nothing."""

    async def save(self, report: Report) -> Reply:
        """Adds the report's batch, all or nothing. Raises `UsageError`."""

    def rows(self, since: date, until: date) -> AsyncIterator[tuple[Row, Counts]]:
        """Both days are included. Raises `UsageError`."""

    async def close(self) -> None: ...
