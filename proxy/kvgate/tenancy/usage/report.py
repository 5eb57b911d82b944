"""Usage summed by some of its fields, as a table, JSON or CSV."""

import csv
import io
from collections.abc import AsyncIterator, Sequence

import orjson
from rich.cells import cell_len

from kvgate.tenancy.usage.totals import Counts, Row

Sums = dict[tuple[str, ...], Counts]

# A spreadsheet runs a cell that starts with one of these as a formula. It may split at a semicolon.
_FORMULA_MARKS = "=+-@\uff1d\uff0b\uff0d\uff20"


async def summed(rows: AsyncIterator[tuple[Row, Counts]], fields: Sequence[str]) -> Sums:
    sums: Sums = {}
    async for row, counts in rows:
        group = tuple(getattr(row, field) for field in fields)
        sums[group] = counts.plus(sums.get(group, Counts()))
    return dict(sorted(sums.items()))


def as_json(sums: Sums, fields: Sequence[str]) -> str:
    rows = [
        {field: name or None for field, name in zip(fields, group, strict=True)} | counts._asdict()
        for group, counts in sums.items()
    ]
    return orjson.dumps(rows, option=orjson.OPT_INDENT_2).decode() + "\n"


def as_csv(sums: Sums, fields: Sequence[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*fields, *Counts._fields])
    writer.writerows([*map(_as_text, group), *counts] for group, counts in sums.items())
    return text.getvalue()


def as_table(sums: Sums, fields: Sequence[str]) -> str:
    total = Counts(*map(sum, zip(*sums.values(), strict=True)))
    rows = [[*fields, *Counts._fields]]
    for group, counts in (*sums.items(), (("total", *" " * (len(fields) - 1)), total)):
        rows.append([*(name or "-" for name in group), *(f"{count:,}" for count in counts)])
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [c + gaps[i] if i < len(fields) else gaps[i] + c for i, c in enumerate(row)]
        lines.append("  ".join(cells) + "\n")
    return "".join(lines)


def _as_text(name: str) -> str:
    parts = name.split(";")
    return ";".join(
        f"'{p}" if p.lstrip(' "').startswith(tuple(_FORMULA_MARKS)) else p for p in parts
    )
