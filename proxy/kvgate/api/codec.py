"""JSON in and out, such that every value reaches vLLM as the client wrote it.

A body is checked and cut into its top-level fields without building them. Only the fields that
kvgate reads become Python objects, which can take thirty times the room of their text.
"""

import codecs
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from kvgate.api.fields import invalid

MAX_DEPTH = 128
MAX_FIELDS = 1024
# These bound the memory and the time that one body can take, here and in vLLM. Each is counted by
# the characters that mark it.
MAX_ITEMS = {
    "objects and arrays": (b"[{", 200_000),
    "strings and keys": (b'"', 400_000),
    "values": (b",", 2_500_000),
}

Piece = bytes | memoryview
Place = tuple[str | int, ...]  # the keys and indexes that lead to a value

_TOO_DEEP = f"The request body is nested more than {MAX_DEPTH} levels deep."
_LONG_LIST = 64
_SCAN_BYTES = 1 << 20
_UNCOPIED_BYTES = 64 << 10
_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_ITEMS = msgspec.json.Decoder(list[Raw])
_VALUE = msgspec.json.Decoder(float_hook=float)  # so that 1e999 is infinite, as it is for vLLM

dump_body = msgspec.json.encode


class Body(dict[str, Any]):
    """A request's fields. Each stays as its text, and is decoded when `get` or `[]` asks for it.

    So a change inside a value reaches vLLM only if that value is assigned again.
    """

    __slots__ = ("_decoded", "inner_keys", "intricacy")

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self.intricacy = 0  # the values that were decoded, each weighted by its depth
        self.inner_keys: set[str] = set()  # of all objects in the fields that are decoded
        self._decoded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        if type(value) is not Raw:
            return value
        if name not in self._decoded:
            self._decoded[name] = value = _decode(_VALUE, value)
            if type(value) is list or type(value) is dict:
                self.intricacy += _intricacy(value, self.inner_keys)
        return self._decoded[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def undecoded(self) -> list[tuple[str, Raw]]:
        decoded = self._decoded
        return [each for each in self.items() if each[0] not in decoded and type(each[1]) is Raw]

    def decoded(self) -> list[tuple[str, Any]]:
        return list(self._decoded.items())

    def forget_decoded(self) -> None:
        self._decoded.clear()
        self.inner_keys.clear()

    def keep_without(self, name: str) -> int:
        """Drops this field, and lets go of the text that the others came in. Gives their size."""
        self.pop(name, None)
        self.update({key: value.copy() for key, value in self.items() if type(value) is Raw})
        return sum([len(value) for value in self.values() if type(value) is Raw])

    def replace(self, changes: dict[Place, Any]) -> None:
        """Replace values inside fields. Every other value keeps its text."""
        changed = _with_changes(dict(self.items()), changes)
        for name, value in changed.items():
            # All are copied, so that the old text of the body can be freed.
            self[name] = Raw(dump_body(value))
        self.forget_decoded()

    def pieces(self) -> list[Piece]:
        """Its JSON, with no copy made of a large field."""
        if sum([len(value) for value in self.values() if type(value) is Raw]) <= _UNCOPIED_BYTES:
            return [dump_body(self)]
        pieces: list[Piece] = []
        for is_large, fields in groupby(self.items(), lambda field: _is_large(field[1])):
            if is_large:
                for name, value in fields:
                    pieces += b",", dump_body(name) + b":", memoryview(value)
            else:
                pieces += b",", dump_body(dict(fields))[1:-1]
        return [b"{", *pieces[1:], b"}"]


def load_body(raw: bytes) -> Body:
    _check_items(raw)
    has_mark = raw.startswith(codecs.BOM_UTF8)
    fields = _decode(_FIELDS, memoryview(raw)[len(codecs.BOM_UTF8) :] if has_mark else raw)
    if len(fields) > MAX_FIELDS:
        raise invalid(f"The request body has more than {MAX_FIELDS} fields.")
    return Body(fields)


def _with_changes(value: Any, changes: dict[Place, Any]) -> Any:
    """Opens only the objects and arrays that lead to a change."""
    if () in changes:
        return changes[()]
    inner: dict[str | int, dict[Place, Any]] = {}
    for place, new in changes.items():
        inner.setdefault(place[0], {})[place[1:]] = new
    if type(value) is Raw:
        value = (_ITEMS if type(next(iter(inner))) is int else _FIELDS).decode(value)
    for step, below in inner.items():
        value[step] = _with_changes(value[step], below)
    return value


def _is_large(value: Any) -> bool:
    return type(value) is Raw and len(value) > _UNCOPIED_BYTES


def _decode(decoder: msgspec.json.Decoder[Any], text: Piece | Raw) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        if decoder is _FIELDS:
            raise invalid("The request body must be a JSON object.") from None
        raise invalid(f"The request body holds a number with too many digits: {error}.") from None
    except msgspec.DecodeError as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        if "surrogate" in cause or "end of hex escape" in cause:
            cause += ". Was a string cut in the middle of an emoji, leaving a lone surrogate?"
        raise invalid(f"The request body is not valid JSON in UTF-8: {cause}") from None
    except UnicodeDecodeError:
        raise invalid("The request body is not UTF-8.") from None
    except RecursionError:
        raise invalid(_TOO_DEEP) from None


def _check_items(raw: bytes) -> None:
    """Counts the marks that stand outside strings, a part at a time so that other threads run."""
    if len(raw) <= min([most for _, most in MAX_ITEMS.values()]):
        return
    counts = dict.fromkeys(MAX_ITEMS, 0)
    start, is_in_string = 0, False
    while start < len(raw):
        part = raw[start : start + _SCAN_BYTES]
        start += _SCAN_BYTES
        if b"\\" in part:
            part = part.replace(b"\\\\", b"").replace(b'\\"', b"")
            start += part.endswith(b"\\")  # it escapes the first byte of the next part
        if is_in_string and b'"' not in part:
            continue
        chars = np.frombuffer(part, np.uint8)
        # A string's opening quote counts as inside it, and its closing one does not.
        is_inside = np.logical_xor.accumulate(chars == ord('"')) ^ is_in_string
        is_in_string = bool(is_inside[-1]) if part else is_in_string
        outside = chars[~is_inside].tobytes()
        for kind, (marks, most) in MAX_ITEMS.items():
            counts[kind] += sum(map(outside.count, marks))
            if counts[kind] > most:
                raise invalid(f"The request body holds more than {most} {kind}.")


def _intricacy(value: Any, keys: set[str]) -> int:
    """A template may print each value on a line of its own, indented by its depth.

    This visits every object, so it also adds their keys to `keys`.
    """
    total, level = 0, [value]
    for depth in range(1, MAX_DEPTH):
        below = []
        for values in level:
            if type(values) is dict:
                keys.update(values)
                values = values.values()
            total += depth * len(values)
            if len(values) <= _LONG_LIST or not {dict, list}.isdisjoint(map(type, values)):
                for each in values:
                    if type(each) is dict or type(each) is list:
                        below.append(each)
        if not (level := below):
            return total
    raise invalid(_TOO_DEEP)
