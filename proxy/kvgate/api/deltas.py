"""What one event of a chat or a completion adds to its answer."""

from collections.abc import Iterator
from enum import Enum

import msgspec

_PROMPT_IDS = b'"prompt_token_ids":['


class Kind(Enum):
    REASONING = "reasoning"
    TEXT = "text"


# A part of an answer: one of those kinds, or a tool call's index with "name" or "arguments".
Part = Kind | tuple[int, str]


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct, gc=False):
    index: int = 0
    function: _Function | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class Choice(msgspec.Struct, gc=False):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None

    def parts(self) -> Iterator[tuple[Part, str]]:
        delta = self.delta
        if reasoning := delta.reasoning or delta.reasoning_content:
            yield Kind.REASONING, reasoning
        if text := delta.content or self.text:
            yield Kind.TEXT, text
        for call in delta.tool_calls or ():
            if call.function and call.function.name:
                yield (call.index, "name"), call.function.name
            if call.function and call.function.arguments:
                yield (call.index, "arguments"), call.function.arguments


class _Event(msgspec.Struct, gc=False):
    choices: list[Choice]


_DECODER = msgspec.json.Decoder(_Event)


def choices_of(data: bytes) -> list[Choice] | None:
    """None for an error, or anything else that is no event of an answer."""
    try:
        return _DECODER.decode(data).choices
    except msgspec.DecodeError:
        return None


def prompt_ids_of(data: bytes) -> bytes:
    """As vLLM wrote them, without the brackets. They are parsed only if they are needed."""
    if (start := data.find(_PROMPT_IDS)) < 0:
        return b""
    return data[start + len(_PROMPT_IDS) : data.find(b"]", start)]
