"""Errors for people: where, which key and why. They never quote a value, which may be a secret."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import ErrorDetails

KeyPath = tuple[str | int, ...]

_CAUSES = {
    "missing": "is required",
    "too_short": "is empty",
    "string_too_short": "is empty",
    "string_type": "must be text",
    "path_type": "must be a path",
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "float_parsing": "must be a plain number, such as 2 or 0.5",
    "tuple_type": "must be a list",
    "frozen_set_type": "must be a list",
    "dict_type": "must hold `key: value` entries",
    "model_type": "must hold `key: value` entries",
}


class SettingsError(Exception):
    """The settings cannot be used. The message has a line for each fault."""


class Conflict(ValueError):
    """A value that is sound by itself but not beside the others."""

    def __init__(self, path: KeyPath, cause: str) -> None:
        super().__init__(f"{dotted(path)}: {cause}")
        self.path = path
        self.cause = cause


def explain(error: ErrorDetails, root: type[BaseModel]) -> tuple[KeyPath, str]:
    """The path that one of pydantic's errors concerns, and what to say about it."""
    path = tuple(part for part in error["loc"] if part != "[key]")
    raised = error.get("ctx", {}).get("error")
    if error["type"] == "extra_forbidden":
        return path, _unknown_key(path, root)
    if isinstance(raised, Conflict):
        return raised.path, str(raised)
    general = error["msg"].replace("Input should", "must")
    cause = str(raised or _CAUSES.get(error["type"], general))
    return path, f"{dotted(path)}: {cause}"


def dotted(path: KeyPath) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{repr(part)[1:-1]}" for part in path)
    return "".join(parts).removeprefix(".")


def closest(word: str, known: Iterable[str], *, cutoff: float = 0.7) -> str | None:
    word = word.lower().replace("-", "_")
    return next(iter(difflib.get_close_matches(word, list(known), 1, cutoff)), None)


def looks_like_a_setting(key: str) -> bool:
    """A stray comma or line break turns an API key into a YAML key, which must not be shown."""
    return bool(re.fullmatch(r"(?!sk[-_])[A-Za-z_ -]{1,28}", key))


def _unknown_key(path: KeyPath, root: type[BaseModel]) -> str:
    parent, key = path[:-1], str(path[-1])
    known = list(_section_at(parent, root).model_fields)
    homes = [prefix for prefix, section in sections(root) if key in section.model_fields]
    homes = [home for home in homes if len(home) <= 1] or homes  # a tenant's key before a member's
    if (match := closest(key, known)) and not (homes and not closest(key, known, cutoff=0.9)):
        hint = f"did you mean {match}?"
    elif homes:
        hint = f"check the indentation: it belongs {' or '.join(map(_place, homes))}"
    else:
        hint = f"the keys here are {', '.join(known) or 'none'}"
    if looks_like_a_setting(key):
        return f"{dotted(path)}: unknown key; {hint}"
    return f"unknown key {_place(parent)}; {hint}"


def _place(path: KeyPath) -> str:
    return f"under {dotted(path)}" if path else "at the top level"


def inner_section(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(inner_section, get_args(annotation))), None)


def sections(
    root: type[BaseModel], path: KeyPath = ()
) -> Iterator[tuple[KeyPath, type[BaseModel]]]:
    """Each section, by a path that leaves out names and indexes."""
    yield path, root
    for name, field in root.model_fields.items():
        if section := inner_section(field.annotation):
            yield from sections(section, (*path, name))


def _section_at(path: KeyPath, root: type[BaseModel]) -> type[BaseModel]:
    if not path:
        return root
    annotation = root.model_fields[str(path[0])].annotation
    section = inner_section(annotation)
    assert section is not None
    has_entries = get_origin(annotation) in (dict, tuple)  # each under a name or an index
    return _section_at(path[1 + has_entries :], section)
