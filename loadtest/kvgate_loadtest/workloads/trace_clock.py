"""Turns a trace's times into seconds of a run, and says which unit it took them to have."""

import math
from array import array
from datetime import datetime
from pathlib import Path

import numpy as np

from kvgate_loadtest.jsonl import InputError
from kvgate_loadtest.workloads.trace_rows import BAILIAN, MOONCAKE, Format, Row, TimeUnit

_UNITS: dict[TimeUnit | None, tuple[str, int]] = {  # the name, and how many make a second
    None: ("dates", 1),
    "s": ("seconds", 1),
    "ms": ("milliseconds", 10**3),
    "us": ("microseconds", 10**6),
    "ns": ("nanoseconds", 10**9),
}
_MAX_CREDIBLE_PER_SECOND = 1000  # requests; the load tester could not keep up with more
_LONG_RUN_SECONDS = 3 * 3600
# Before --time-unit, a Bailian trace was replayed with --block-tokens and a --load-scale near
# 0.001, which made up for the unit. Such a command keeps its pace.
_MAX_CONVERTING_SCALE = 0.01


class Clock:
    def __init__(
        self,
        path: Path,
        kind: Format,
        given: TimeUnit | None,
        load_scale: float,
        *,
        block_size_given: bool,
    ) -> None:
        self._path = path
        self._kind = kind
        self._given = given
        self._load_scale = load_scale
        converts = kind is BAILIAN and block_size_given and load_scale <= _MAX_CONVERTING_SCALE
        self._unit = given or ("ms" if converts else kind.time_unit)
        self._first: Row | None = None
        self._fraction: Row | None = None  # the first whose time is not whole
        self._earliest = math.inf

    def read(self, row: Row) -> float:
        """The row's time in the file's unit, or in seconds after the first row if it is a date."""
        first = self._first or self._begin(row)
        if _form(row.time) != _form(first.time):
            raise self._error(
                row, f"the time is {_form(row.time)}, but on line {first.line} {_form(first.time)}"
            )
        if isinstance(row.time, datetime):
            assert isinstance(first.time, datetime)
            time = (row.time - first.time).total_seconds()
        else:
            time = row.time
            if not (self._fraction or time.is_integer()):
                self._fraction = row
        self._earliest = min(self._earliest, time)
        return time

    def settle(self, times: "array[float]") -> tuple[TimeUnit | None, list[str]]:
        """Changes what `read` gave into seconds of the run. Gives the unit, and notes on it."""
        name, per_second = _UNITS[self._unit]
        starts = np.asarray(times)  # the same memory
        starts -= self._earliest
        starts /= per_second * self._load_scale
        seconds = float(starts.max())
        scale = f" at --load-scale {self._load_scale:g}" if self._load_scale != 1 else ""
        pace = f"{len(times):,} request{'s' * (len(times) != 1)} over {_duration(seconds)}{scale}"
        notes = [f"The trace is in {self._kind.name}'s format, with times read as {name}: {pace}."]
        if self._unit and self._kind.time_unit not in (None, self._unit):
            own = self._kind.time_unit
            notes.append(f"That format counts {_UNITS[own][0]}, as --time-unit {own} would.")
        if self._kind is MOONCAKE and not self._given:
            longer = seconds * max(1, self._load_scale)  # as recorded, or as replayed
            notes += self._doubts(0 < longer < (len(times) - 1) / _MAX_CREDIBLE_PER_SECOND, pace)
        if seconds > _LONG_RUN_SECONDS:
            notes.append("For a shorter run, use --rows or --load-scale, or check --time-unit.")
        return self._unit, notes

    def _doubts(self, is_too_fast: bool, pace: str) -> list[str]:
        """Many traces borrow Mooncake's keys, but not its whole milliseconds."""
        if self._fraction and is_too_fast:
            raise self._error(
                self._fraction,
                f"`timestamp` is {self._fraction.time}, which looks like seconds. As Mooncake's "
                f"milliseconds, it would be {pace}. Give --time-unit s, or --time-unit ms",
            )
        if self._fraction or is_too_fast:
            sign = "have fractions" if self._fraction else "are very close together"
            return [f"Its times {sign}. If they are seconds, give --time-unit s."]
        return []

    def _begin(self, row: Row) -> Row:
        if isinstance(row.time, datetime):
            if self._given:
                raise self._error(row, "the times are dates, so --time-unit does not apply")
            self._unit = None
        elif self._unit is None:
            raise self._error(
                row,
                f"the time is the number {row.time}, where {self._kind.name}'s format has dates. "
                "Give its unit with --time-unit (s, ms, us or ns). If a spreadsheet has turned the "
                "dates into days, use the original file",
            )
        self._first = row
        return row

    def _error(self, row: Row, message: str) -> InputError:
        return InputError(f"{self._path}, line {row.line}: {message}")


def _form(time: float | datetime) -> str:
    if not isinstance(time, datetime):
        return "a number"
    return "a date with a time zone" if time.tzinfo else "a date with no time zone"


def _duration(seconds: float) -> str:
    for size, name in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {name}"
    return f"{seconds:.3g} s"
