"""Where vLLM's Rust front end hands a template other messages than the Python one does.

These rules come first, and then the conversion that both share. Like any local count, the result
is compared with vLLM's at start-up and after each reply.
"""

from itertools import takewhile
from typing import Any

from kvgate.api import Json

_USUAL_ROLES = frozenset({"system", "user", "assistant", "tool"})
_SEPARATOR = "\n\n"
_EMPTY_PART = {"type": "text", "text": ""}


class AskVllm(Exception):
    """We cannot tell what vLLM makes of this request, so /tokenize must count it."""


def may_have_parts(messages: list[Json]) -> bool:
    """With any unusual role in a chat, all of its content is given as strings."""
    return all(message["role"] in _USUAL_ROLES for message in messages)


def plain(message: Json) -> Json:
    """A message loses its name, a text part its other keys, and a tool's result its empty parts."""
    message = {key: value for key, value in message.items() if key != "name"}
    if isinstance(parts := message.get("content"), list):
        parts = [_text_part(part["text"]) if _has_text(part) else part for part in parts]
        is_result = message["role"] == "tool"
        message["content"] = [part for part in parts if not (is_result and part == _EMPTY_PART)]
    return message


def without_developer(messages: list[Json], *, takes_late_system: bool) -> list[Json]:
    """For a template that has no such role. Only neighbours are merged, which keeps the order."""
    leading = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    rest = [m for m in messages[len(leading) :] if m["role"] != "developer" or not _is_empty(m)]
    if any(message["role"] == "developer" for message in leading):
        leading = [_joined("system", leading)]
    if not takes_late_system:
        return [*leading, *_developer_as_user(rest)]
    return [*leading, *(_joined("system", [m]) if m["role"] == "developer" else m for m in rest)]


def check_numbers(value: Any) -> None:
    """Rust writes very small and very large numbers in another way, as in 0.00001 for 1e-05."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            if each and not isinstance(each, str):
                check_numbers(each)
    elif isinstance(value, int | float) and not 1e-4 <= abs(value) < 2**63:
        raise AskVllm


def _developer_as_user(messages: list[Json]) -> list[Json]:
    """Each run of developer messages joins the user's turn after it, or else the one before it."""
    turns: list[Json] = []
    waiting: list[Json] = []

    def join_backwards() -> None:
        before = [turns.pop()] if turns and turns[-1]["role"] == "user" else []
        turns.append(_joined("user", [*before, *waiting]))

    for message in messages:
        if message["role"] == "developer":
            waiting.append(message)
            continue
        if waiting and message["role"] == "user":
            message = _joined("user", [*waiting, message])
        elif waiting:
            join_backwards()
        waiting.clear()
        turns.append(message)
    if waiting:
        join_backwards()
    return turns


def _joined(role: str, messages: list[Json]) -> Json:
    contents = [message["content"] for message in messages if not _is_empty(message)]
    if all(isinstance(content, str) for content in contents):
        return {"role": role, "content": _SEPARATOR.join(contents)}
    parts: list[Any] = []
    for content in contents:
        given = [content] if isinstance(content, str) else content
        first, *others = (_text_part(part) if isinstance(part, str) else part for part in given)
        if parts and _has_text(parts[-1]) and _has_text(first):  # the two that meet become one
            first = _text_part(parts.pop()["text"] + _SEPARATOR + first["text"])
        parts += [first, *others]
    return {"role": role, "content": parts}


def _is_empty(message: Json) -> bool:
    return all(part == _EMPTY_PART for part in message.get("content") or ())


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _has_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
