"""JSON in and out, such that every value reaches vLLM as the client meant it.

orjson does the work. It rounds integers beyond 64 bits and refuses floats beyond 1e308, so the
rare body that may hold one is read again by the standard library.
"""

import json
import math
from typing import Any, NoReturn

import orjson

from kvgate.api.demand import Json
from kvgate.api.fields import invalid

MAX_DEPTH = 128
MAX_CONTAINERS = 200_000  # bounds the time for which one body can hold the event loop

_TOO_DEEP = f"The request body is nested more than {MAX_DEPTH} levels deep."
_LONG_LIST = 64
_PLAIN = frozenset({str, int, bool, type(None)})
_INT64 = 2**63


class _HugeInt(int):
    pass


class _HugeFloat(float):
    pass


def load_body(raw: bytes) -> Json:
    try:
        body = orjson.loads(raw)
    except orjson.JSONDecodeError:
        body = _load_exactly(raw)
    else:
        if _check_shape(body):
            body = _load_exactly(raw)
    if not isinstance(body, dict):
        raise invalid("The request body must be a JSON object.")
    return body


def dump_body(body: Json) -> bytes:
    return orjson.dumps(body, default=_dump_huge, option=orjson.OPT_PASSTHROUGH_SUBCLASS)


def _check_shape(body: object) -> bool:
    """Refuse what is too deep or too intricate. True if a float may be a rounded integer."""
    rounded = False
    level: list[Any] = [[body]]
    num_containers = 0
    for _ in range(MAX_DEPTH + 1):
        below = []
        for container in level:
            values = container.values() if type(container) is dict else container
            if len(values) > _LONG_LIST and _PLAIN.issuperset(map(type, values)):
                continue
            for value in values:
                kind = type(value)
                if kind is dict or kind is list:
                    below.append(value)
                elif kind is float and abs(value) >= _INT64:
                    rounded = True
        if not below:
            return rounded
        num_containers += len(below)
        if num_containers > MAX_CONTAINERS:
            raise invalid(f"The request body holds more than {MAX_CONTAINERS} objects and arrays.")
        level = below
    raise invalid(_TOO_DEEP)


def _load_exactly(raw: bytes) -> Any:
    try:
        text = raw.decode("utf-8-sig")
        body = json.loads(text, parse_int=_int, parse_float=_float, parse_constant=_constant)
    except UnicodeDecodeError as error:
        raise invalid(f"The request body is not UTF-8: see byte {error.start}.") from None
    except json.JSONDecodeError as error:
        raise invalid(f"The request body is not valid JSON: {error}.") from None
    except ValueError:
        raise invalid("The request body holds a number with too many digits.") from None
    except RecursionError:
        raise invalid(_TOO_DEEP) from None
    _check_shape(body)
    try:
        dump_body(body)
    except orjson.JSONEncodeError:
        raise invalid(
            "The request body holds a lone surrogate (an escape from \\ud800 to \\udfff without "
            "its pair), which is not text. Was a string cut in the middle of an emoji?"
        ) from None
    return body


def _int(text: str) -> int:
    value = int(text)
    return value if -_INT64 <= value < _INT64 else _HugeInt(value)


def _float(text: str) -> float:
    value = float(text)
    return value if math.isfinite(value) else _HugeFloat(value)


def _constant(text: str) -> NoReturn:
    raise invalid(f"The request body is not valid JSON: {text} is not a JSON number.")


def _dump_huge(value: object) -> orjson.Fragment:
    if isinstance(value, _HugeFloat):
        return orjson.Fragment("1e999" if value > 0 else "-1e999")
    if isinstance(value, _HugeInt):
        return orjson.Fragment(str(value))
    raise TypeError(type(value))
