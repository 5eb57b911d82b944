"""Reads files that hold one JSON object to a line, and says on which line one is wrong."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

UNDECODABLE = "\N{REPLACEMENT CHARACTER}"
NOT_TEXT = "this is not UTF-8 text; save the file as UTF-8, uncompressed"


class InputError(ValueError):
    """A file or an option cannot be used. The message names the place and the cause."""


def read_rows(path: Path, parse: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    """Each object, through `parse`, which raises ValueError for a bad one."""
    return (row for _, row in read_numbered_rows(path, parse))


def read_numbered_rows(path: Path, parse: Callable[[dict[str, Any]], T]) -> Iterator[tuple[int, T]]:
    for number, line in read_lines(path):
        try:
            if line.strip():
                yield number, parse(_object(line))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from None


def number_in(row: dict[str, Any], key: str) -> float:
    if key not in row:
        raise ValueError(f"`{key}` is missing")
    value = row[key]
    if type(value) not in (int, float) or not 0 <= value < 2**63:
        raise ValueError(f"`{key}` must be a number, 0 or more, not {json.dumps(value)[:40]}")
    return float(value)


def count_in(row: dict[str, Any], key: str) -> int:
    value = number_in(row, key)
    if not is_whole(value):
        raise ValueError(f"`{key}` must be a whole number, not {value}")
    return int(value)


def is_whole(value: object) -> bool:
    """Data frames often write 7 as 7.0."""
    return type(value) is int or (type(value) is float and value.is_integer())


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        # A bad byte is replaced here, so that it is reported with its line.
        with path.open(encoding=encoding, errors="replace") as file:
            yield from enumerate(file, start=1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _object(line: str) -> dict[str, Any]:
    if UNDECODABLE in line:
        raise ValueError(NOT_TEXT)
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"expected one JSON object on each line ({error.msg}, column {error.pos + 1})"
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(row, dict):
        raise ValueError("expected one JSON object on each line")
    return row
