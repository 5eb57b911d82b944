"""The plain reply for an answer that vLLM has streamed.

Releases and front ends differ in their fields, so it is written into a reply of the same server's.
"""

from typing import Any

import orjson

from kvgate.api.answer import Answer
from kvgate.api.deltas import Kind
from kvgate.api.events import data_of
from kvgate.api.fields import Json, as_object
from kvgate.api.usage import load_object

_REASONING_KEYS = ("reasoning", "reasoning_content")


def plain_reply(answer: Answer, ending: bytes, sample: Json, *, shows_ids: bool) -> bytes:
    """`ending` has the stream's events from its finish reason on."""
    first = load_object(answer.first_event)
    events = [load_object(data_of(each + b"\n\n")) for each in ending.split(b"\n\n")]
    told = first | {key: value for event in events for key, value in event.items() if value}
    reply = {key: told.get(key) for key in sample} | {"object": sample["object"]}
    reply["usage"] = _shaped(told.get("usage"), sample["usage"])
    last, [form] = told["choices"][0], sample["choices"]
    choice = {key: last.get(key) for key in form}
    text, reasoning = (answer.texts[kind].decode() for kind in (Kind.TEXT, Kind.REASONING))
    if "message" in form:
        # A reasoning parser gives no content where there is none, and without one it is empty.
        has_parser = bool(reasoning or as_object(reply["usage"]).get("completion_tokens_details"))
        message = {key: value if value == [] else None for key, value in form["message"].items()}
        message["role"] = as_object(first["choices"][0].get("delta")).get("role", "assistant")
        message["content"] = text or (None if has_parser else "")
        if reasoning:
            keys = [key for key in _REASONING_KEYS if key in message] or _REASONING_KEYS[:1]
            message |= dict.fromkeys(keys, reasoning)
        choice["message"] = message
    else:
        choice["text"] = text
    prompt_ids = orjson.Fragment(b"[%b]" % answer.prompt_ids)
    _set(reply if "message" in form else choice, "prompt_token_ids", prompt_ids, shows_ids)
    _set(choice, "token_ids", answer.ids.tolist(), shows_ids)
    return orjson.dumps(reply | {"choices": [choice]})


def _set(holder: Json, key: str, value: object, is_shown: bool) -> None:
    if is_shown or key in holder:
        holder[key] = value if is_shown else None


def _shaped(value: Any, form: Any) -> Any:
    """A stream leaves out the nulls that a plain reply has."""
    if not (isinstance(value, dict) and isinstance(form, dict)):
        return value
    return value | {key: _shaped(value.get(key), form[key]) for key in form}
