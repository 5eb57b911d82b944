"""The formats of public traces. A file's content, not its name, says which one it has."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kvgate_loadtest.jsonl import (
    NOT_TEXT,
    UNDECODABLE,
    InputError,
    count_in,
    is_whole,
    number_in,
    read_lines,
    read_numbered_rows,
    read_rows,
)

TimeUnit = Literal["s", "ms", "us", "ns"]

_NUM_HEAD_LINES = 20  # a title or notes may stand above a header
_COUNT = re.compile(r"([0-9]{1,18})(?:[.,]00?)?")  # 1.000 may be a thousand
_NUMBER = re.compile(r"[0-9]{1,19}(?:[.,][0-9]+)?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}")
_DATE_WITH_SECONDS = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d")


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    time_unit: TimeUnit | None  # None if it has dates
    block_tokens: int | None = None  # None if it says nothing of shared prefixes
    columns: tuple[str, ...] = ()  # of a CSV: the time, the prompt's tokens and the answer's


MOONCAKE = Format("Mooncake", "ms", 512)
BAILIAN = Format("Qwen-Bailian", "s", 16)
AZURE = Format("Azure", None, columns=("TIMESTAMP", "ContextTokens", "GeneratedTokens"))
BURSTGPT = Format("BurstGPT", "s", columns=("Timestamp", "Request tokens", "Response tokens"))


class Row(NamedTuple):
    line: int
    time: float | datetime
    prompt_tokens: int
    answer_tokens: int
    hash_ids: list[int]


def open_trace(path: Path, block_tokens: int | None) -> tuple[Format, Iterator[Row]]:
    """The rest of the file is read only as rows are taken."""
    filled = ((number, line) for number, line in read_lines(path) if line.strip())
    head = list(itertools.islice(filled, _NUM_HEAD_LINES))
    if not head:
        raise InputError(f"{path}: the trace has no rows")
    for number, line in head:
        if line.lstrip().startswith("{"):
            keys = next(read_rows(path, set))
            kind = BAILIAN if keys >= {"chat_id", "parent_chat_id"} else MOONCAKE
            return kind, _json_rows(path, block_tokens or kind.block_tokens or 1)
        if header := _Header.parse(line):
            return header.format, _csv_rows(path, header, number)
    raise InputError(f"{path}, line {head[0][0]}: {_why_unknown(head[0][1])}")


def _why_unknown(line: str) -> str:
    if UNDECODABLE in line:
        return NOT_TEXT
    if line.startswith("version https://git-lfs"):
        return "this is Git LFS's pointer to the trace; fetch the trace itself with `git lfs pull`"
    headers = " or ".join(f"{', '.join(f.columns)} ({f.name})" for f in (AZURE, BURSTGPT))
    return (
        f"expected one JSON object on each line ({MOONCAKE.name}, {BAILIAN.name}) or a CSV "
        f"header with {headers}, not {line.strip()[:80]!r}"
    )


def _json_rows(path: Path, block_tokens: int) -> Iterator[Row]:
    for number, values in read_numbered_rows(path, lambda row: _json_values(row, block_tokens)):
        yield Row(number, *values)


def _json_values(row: dict[str, Any], block_tokens: int) -> tuple[float, int, int, list[int]]:
    time = number_in(row, "timestamp")
    prompt_tokens, answer_tokens = count_in(row, "input_length"), count_in(row, "output_length")
    hash_ids = row.get("hash_ids")
    if not isinstance(hash_ids, list) or not all(map(is_whole, hash_ids)):
        raise ValueError("`hash_ids` must be a list of integers")
    if not prompt_tokens:
        raise ValueError("`input_length` must be at least 1")
    if len(hash_ids) != (num_blocks := -(-prompt_tokens // block_tokens)):
        fits = [2**n for n in range(16) if -(-prompt_tokens // 2**n) == len(hash_ids)]
        raise ValueError(
            f"{prompt_tokens} tokens make {num_blocks} blocks of {block_tokens}, but `hash_ids` "
            f"has {len(hash_ids)}; if the trace uses another block size, give it as "
            f"--block-tokens {fits[0] if fits else 'N'}"
        )
    return time, prompt_tokens, answer_tokens, hash_ids


@dataclass(frozen=True, slots=True)
class _Header:
    format: Format
    delimiter: str
    names: list[str]
    places: tuple[int, ...]  # of the format's columns

    @classmethod
    def parse(cls, line: str) -> "_Header | None":
        for delimiter in ",;\t":
            cells = csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True)
            names = _names(next(cells))
            for kind in (AZURE, BURSTGPT):
                if set(wanted := _names(kind.columns)) <= set(names):
                    return cls(kind, delimiter, names, tuple(map(names.index, wanted)))
        return None

    def row(self, line: int, cells: list[str]) -> Row:
        # A stray delimiter, as in 1,234, would move every later value to the wrong column.
        if len(cells) <= max(self.places) or "".join(cells[len(self.names) :]).strip():
            raise ValueError(f"the header has {len(self.names)} columns and this row {len(cells)}")
        time, prompt, answer = self.places
        return Row(
            line,
            self._time(cells[time].strip()),
            _count(self.format.columns[1], cells[prompt].strip()),
            _count(self.format.columns[2], cells[answer].strip()),
            [],
        )

    def _time(self, text: str) -> float | datetime:
        name = self.format.columns[0]
        if _DATE_WITH_SECONDS.match(text):
            try:
                return datetime.fromisoformat(text)
            except ValueError:
                pass
        elif _NUMBER.fullmatch(text):
            # Where spreadsheets put semicolons between cells, a point separates thousands.
            mark = _THOUSANDS.fullmatch(text)
            if mark and (mark[1] == "," or self.delimiter == ";"):
                raise ValueError(
                    f"`{name}` is {text!r}, where {mark[1]!r} may mark thousands or decimals; "
                    "save the file with commas between cells and no thousands separator"
                )
            return float(text.replace(",", "."))
        example = "61.5" if self.format.time_unit else "2023-11-16 18:15:46.68"
        raise ValueError(
            f"`{name}` must be written like {example}, not {text[:40]!r}. A spreadsheet rewrites "
            "and rounds times: use the original file, or import that column as text"
        )


def _names(cells: Iterable[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).casefold() for cell in cells]


def _count(name: str, text: str) -> int:
    if match := _COUNT.fullmatch(text):
        return int(match[1])
    raise ValueError(
        f"`{name}` must be a whole number, 0 or more, with no thousands separator, "
        f"not {text[:40]!r}"
    )


def _csv_rows(path: Path, header: _Header, header_line: int) -> Iterator[Row]:
    lines = (line for _, line in itertools.islice(read_lines(path), header_line, None))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    number = header_line + 1  # where the row begins: a quoted cell may span lines
    try:
        for cells in reader:
            try:
                yield header.row(number, cells)
            except ValueError:
                # Empty rows, and the header again where files were joined, are no faults.
                if "".join(cells).strip() and _names(cells) != header.names:
                    raise
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: a quote is out of place ({error})") from None
    except ValueError as error:
        raise InputError(f"{path}, line {number}: {error}") from None
