"""Typed access to a model's config.json, which anyone may have written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_MAX_COUNT = 1 << 31


class PlanError(Exception):
    """No plan can be made from this input. The message is for people."""


@dataclass(frozen=True, slots=True)
class Config:
    """A null stands for an absent value, as it does in transformers."""

    values: Mapping[str, Any]

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config({**defaults, **self.values})

    def count(self, key: str, default: int | None = None, *, most: int = _MAX_COUNT) -> int:
        """A positive integer. Zero is allowed where it is the default."""
        value = self.values.get(key)
        if value is None:
            if default is None:
                raise PlanError(f"config.json lacks {key}")
            return default
        least = 0 if default == 0 else 1
        if type(value) is not int or not least <= value <= most:
            raise _wrong(key, f"a whole number from {least} to {most:,}", value)
        return value

    def factor(self, key: str) -> float:
        value = self.values.get(key) or 1
        if type(value) not in (int, float) or not 0 < value <= _MAX_COUNT:
            raise _wrong(key, "a positive number", value)
        return float(value)

    def flag(self, key: str) -> bool:
        return bool(self.values.get(key))

    def text(self, key: str) -> str:
        value = self.values.get(key) or ""
        if not isinstance(value, str):
            raise _wrong(key, "a string", value)
        return value

    def items(self, key: str, kind: type = str) -> list[Any]:
        value = self.values.get(key) or []
        if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
            raise _wrong(key, f"a list of {kind.__name__}", value)
        return value

    def section(self, key: str) -> "Config":
        value = self.values.get(key) or {}
        if not isinstance(value, dict):
            raise _wrong(key, "an object", value)
        return Config(value)


def _wrong(key: str, expected: str, value: object) -> PlanError:
    return PlanError(f"config.json: {key} must be {expected}, not {value!r:.60}")
