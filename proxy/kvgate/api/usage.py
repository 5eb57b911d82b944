"""Token usage, as each API reports it."""

from typing import Any

import orjson

from kvgate.admission.messages import Usage
from kvgate.api.demand import Api, Json
from kvgate.api.fields import as_object

_TAIL_BYTES = 2048


def usage_of_reply(api: Api, body: bytes) -> Usage | None:
    if api is Api.EMBEDDINGS and len(body) > _TAIL_BYTES:
        # Megabytes of vectors come first, and parsing them would stall every stream.
        start = body.rfind(b'"usage"', -_TAIL_BYTES)
        if start >= 0 and (tail := load_object(b"{" + body[start:])):
            return read_usage(api, tail.get("usage"))
    return read_usage(api, load_object(body).get("usage"))


def read_usage(api: Api, usage: Any) -> Usage | None:
    if api is Api.MESSAGES or api is Api.RESPONSES:
        prompt_key, output_key = "input_tokens", "output_tokens"
    else:
        prompt_key, output_key = "prompt_tokens", "completion_tokens"
    prompt = _count(usage, prompt_key)
    if prompt is None:
        return None
    if api is Api.MESSAGES:
        # Anthropic's input is only what the cache had no part in.
        cached = _count(usage, "cache_read_input_tokens")
        prompt += (cached or 0) + (_count(usage, "cache_creation_input_tokens") or 0)
    else:
        cached = _count(usage.get(f"{prompt_key}_details"), "cached_tokens")
    return Usage(prompt, _count(usage, output_key) or 0, cached)


def load_object(data: bytes) -> Json:
    """Empty if `data` is not a JSON object: a reply that we cannot read is still relayed."""
    try:
        return as_object(orjson.loads(data))
    except orjson.JSONDecodeError:
        return {}


def _count(holder: Any, key: str) -> int | None:
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if type(value) is int and value >= 0 else None
