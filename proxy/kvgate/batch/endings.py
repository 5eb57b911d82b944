"""Whether vLLM cut an answer off. Only the fields that say so are built, since answers are long."""

from typing import Any, TypedDict

import msgspec
from msgspec import Raw

from kvgate.api.usage import is_given_up


class _Choice(TypedDict, total=False):
    finish_reason: Any


class _Ending(TypedDict, total=False):
    choices: list[_Choice]
    type: Any
    stop_reason: Any
    status: Any


_DECODER = msgspec.json.Decoder(_Ending)


def is_cut_off(body: bytes | Raw) -> bool:
    try:
        return is_given_up(dict(_DECODER.decode(body)))
    except (ValueError, RecursionError):
        return False
