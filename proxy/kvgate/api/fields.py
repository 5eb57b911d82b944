"""Typed reads of single fields.

vLLM takes "100", 100.0 and true for integers, and "yes" for true. The `take_` functions accept
the same, and write the plain value back, so that the two of us cannot read one field two ways.
"""

import re
from typing import Any, TypeVar

from kvgate.outcome import Outcome, Refusal

T = TypeVar("T")
Json = dict[str, Any]

_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,19}(?:_[0-9]{1,19}){0,6})(?:\.0*)?\s*")
_MAX_INTEGER = 2**63 - 1
_BOOLEANS: dict[object, bool] = {
    **dict.fromkeys((1, "1", "true", "t", "yes", "y", "on"), True),
    **dict.fromkeys((0, "0", "false", "f", "no", "n", "off"), False),
}
_TYPE_NAMES: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}


def invalid(message: str, param: str | None = None) -> Refusal:
    return Refusal(Outcome.INVALID_REQUEST, message, param=param)


def must_be(what: str, param: str) -> Refusal:
    return invalid(f"`{param}` must be {what}.", param)


def required(holder: Json, key: str, kind: type[T], where: str = "") -> T:
    value = holder.get(key)
    if not isinstance(value, kind):
        raise must_be(_TYPE_NAMES[kind], f"{where}.{key}" if where else key)
    return value


def optional(holder: Json, key: str, kind: type[T], where: str = "") -> T | None:
    if key not in holder or (value := holder[key]) is None:
        return None
    return value if isinstance(value, kind) else required(holder, key, kind, where)


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def objects(value: Any, param: str) -> list[Json]:
    """An array of objects, which may be left out."""
    if value is None:
        return []
    if not isinstance(value, list) or not {dict}.issuperset(map(type, value)):
        raise must_be("an array of objects", param)
    return value


def take_int(holder: Json, key: str, *, minimum: int) -> int | None:
    if key not in holder:
        return None
    if (value := holder[key]) is None:
        del holder[key]
        return None
    if isinstance(value, str) and (match := _INTEGER.fullmatch(value)):
        value = int(match[1])
    if not isinstance(value, int) and not (isinstance(value, float) and value.is_integer()):
        raise must_be("an integer", key)
    if not minimum <= value <= _MAX_INTEGER:
        raise must_be(f"at least {minimum}" if value < minimum else "a 64-bit integer", key)
    holder[key] = number = int(value)
    return number


def take_bool(holder: Json, key: str, default: bool = False) -> bool:
    if key not in holder:
        return default
    if (value := holder[key]) is None:
        del holder[key]
        return default
    if isinstance(value, str):
        value = value.lower()
    if isinstance(value, list | dict) or value not in _BOOLEANS:
        raise must_be("true or false", key)
    holder[key] = flag = _BOOLEANS[value]
    return flag
