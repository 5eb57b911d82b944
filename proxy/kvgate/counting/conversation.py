"""The messages as vLLM hands them to a chat template, which is not as the client sent them."""

import json
from typing import Any

from kvgate.api import Json
from kvgate.api.chat import TEXT_KEYS
from kvgate.api.messages import BILLING_HEADER

# Keys of any part type that vLLM knows. It passes the other keys of a text part to the template.
_KNOWN_PART_KEYS = frozenset(
    {"type", "uuid", "data", "file", "closed", "input_audio", "image_pil", *TEXT_KEYS.values()}
    | {f"{medium}_{form}" for medium in ("image", "audio", "video") for form in ("url", "embeds")}
)


# The order of a tool call's keys shows in templates that print a call as JSON.
CallOrder = tuple[tuple[str, ...], tuple[str, ...]]  # the call's first keys, and its function's
AS_SENT: CallOrder = (), ()
PYTHON_ORDER: CallOrder = ("id", "function", "type"), ("arguments", "name")
RUST_ORDER: CallOrder = ("id", "type", "function"), ("name", "arguments")


def template_messages(messages: list[Json], *, as_parts: bool, order: CallOrder) -> list[Json]:
    return [_convert(message, as_parts, order) for message in messages]


def without_developer(messages: list[Json]) -> list[Json]:
    """For a template that has no such role. It changes the messages in place."""
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"
            del message["tools"]
    if any(message["role"] == "system" for message in messages[1:]):
        return merge_system(messages, "\n\n")
    return messages


def merge_system(messages: list[Json], separator: str) -> list[Json]:
    """All system text in one leading message."""
    texts = [_text_of(message["content"]) for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    if not texts:
        return others
    return [{"role": "system", "content": separator.join(filter(None, texts))}, *others]


def _convert(message: Json, as_parts: bool, order: CallOrder) -> Json:
    role = message["role"]
    is_bare = len(message) == 2 and type(message.get("content")) is str
    if is_bare and not as_parts and role in ("user", "assistant"):
        return message
    result = {"role": role, "content": _content(message, as_parts)}
    if role == "assistant":
        if message.get("tool_calls"):
            result["tool_calls"] = [_tool_call(call, order) for call in message["tool_calls"]]
        if message.get("reasoning") is not None:
            result["reasoning"] = result["reasoning_content"] = message["reasoning"]
    elif role == "tool" and message.get("tool_call_id") is not None:
        result["tool_call_id"] = message["tool_call_id"]
    for key in ("name", "task"):
        if isinstance(message.get(key), str):
            result[key] = message[key]
    if role == "developer":
        result["tools"] = message.get("tools")
    return result


def _content(message: Json, as_parts: bool) -> str | list[Json]:
    role, content = message["role"], message.get("content")
    if role == "assistant" and not content and isinstance(message.get("refusal"), str):
        content = message["refusal"] or content
    if isinstance(content, str):
        if not as_parts and not (role == "system" and content.startswith(BILLING_HEADER)):
            return content
        content = [content]
    given = [{"type": "text", "text": p} if isinstance(p, str) else p for p in content or ()]
    if role == "system":
        given = list(filter(None, map(_without_billing_header, given)))
    parts = [_part(part) for part in given if part.get(TEXT_KEYS[part["type"]]) is not None]
    if not as_parts:
        return "\n".join(filter(None, (part[TEXT_KEYS[part["type"]]] for part in parts)))
    if role == "tool" and all(part["type"] == "text" for part in parts):
        return _text_of(parts)
    return parts


def _without_billing_header(part: Json) -> Json | None:
    if part["type"] != "text" or not (part.get("text") or "").startswith(BILLING_HEADER):
        return part
    rest = part["text"].partition("\n")[2]
    return {**part, "text": rest} if rest else None


def _part(part: Json) -> Json:
    if part["type"] == "tool_reference":
        return {"type": "tool_reference", "name": part["name"]}
    extras = {key: value for key, value in part.items() if key not in _KNOWN_PART_KEYS}
    return {"type": "text", "text": part[TEXT_KEYS[part["type"]]], **extras}


def _tool_call(call: Json, order: CallOrder) -> Json:
    function = {**call["function"], "arguments": _arguments(call["function"].get("arguments"))}
    return _reordered({**call, "function": _reordered(function, *order[1])}, *order[0])


def _reordered(holder: Json, *first_keys: str) -> Json:
    return {**{key: holder[key] for key in first_keys if key in holder}, **holder}


def _arguments(given: Any) -> Json:
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except json.JSONDecodeError:
            return {}
    return given if isinstance(given, dict) else {}


def _text_of(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)
