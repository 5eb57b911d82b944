"""What differs between two sets of settings, in words for the log. No secret is shown."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from pydantic import BaseModel, SecretStr

from kvgate.settings.errors import KeyPath, dotted
from kvgate.settings.model import Settings, UpstreamSettings

MAX_LINES = 50


def changes(old: Settings, new: Settings) -> list[str]:
    lines = _compare((), old, new)
    shown = list(islice(lines, MAX_LINES))
    return [*shown, f"and {num_more} more"] if (num_more := sum(1 for _ in lines)) else shown


def _compare(path: KeyPath, old: Any, new: Any) -> Iterator[str]:
    if old == new:
        return
    if path == ("upstreams",):
        old, new = _by_name(old), _by_name(new)
    if isinstance(old, BaseModel | dict) and isinstance(new, BaseModel | dict):
        old, new = dict(old), dict(new)
        yield from (f"{dotted((*path, key))}: removed" for key in old if key not in new)
        for key, value in new.items():
            if key in old:
                yield from _compare((*path, key), old[key], value)
            else:
                yield f"{dotted((*path, key))}: added"
    elif path[-1] == "api_keys":
        num_added, num_removed = len({*new} - {*old}), len({*old} - {*new})
        yield f"{dotted(path)}: {num_added} added, {num_removed} removed"
    elif isinstance(old, SecretStr | BaseModel) or isinstance(new, SecretStr | BaseModel):
        yield f"{dotted(path)}: changed"
    else:
        yield f"{dotted(path)}: {_shown(old)} -> {_shown(new)}"


def _by_name(upstreams: tuple[UpstreamSettings, ...]) -> dict[str, UpstreamSettings]:
    return {upstream.name: upstream for upstream in upstreams}


def _shown(value: Any) -> str:
    if isinstance(value, frozenset | tuple):
        return f"[{', '.join(sorted(map(str, value)))}]"
    return "not set" if value is None else str(value)
