"""Token usage, as each API reports it."""

from typing import Any

import orjson

from kvgate.admission.messages import Usage
from kvgate.api.demand import Api, Json
from kvgate.api.fields import as_object

_TAIL_BYTES = 2048
# Where a usage keeps its cache figures, and their names: tokens read, and tokens written.
_CACHE_KEYS = {
    Api.CHAT: ("prompt_tokens_details", "cached_tokens", "created_cache_tokens"),
    Api.RESPONSES: ("input_tokens_details", "cached_tokens", "cache_write_tokens"),
    Api.MESSAGES: (None, "cache_read_input_tokens", "cache_creation_input_tokens"),
}


def usage_of_reply(api: Api, body: bytes) -> Usage | None:
    if api is Api.EMBEDDINGS and len(body) > _TAIL_BYTES:
        # Megabytes of vectors come first, and parsing them would stall every stream.
        start = body.rfind(b'"usage"', -_TAIL_BYTES)
        if start >= 0 and (tail := load_object(b"{" + body[start:])):
            return read_usage(api, tail.get("usage"))
    return read_usage(api, load_object(body).get("usage"))


def with_limited_cached(api: Api, data: bytes, max_tokens: int) -> bytes:
    """The JSON of a reply or an event, reporting at most this cache hit.

    vLLM counts our slices as a hit. For the client they were written to the cache by its request.
    """
    reply = load_object(data)
    return orjson.dumps(reply) if _limit_cached(api, reply, max_tokens) else data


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


def _limit_cached(api: Api, reply: Json, max_tokens: int) -> bool:
    """Gives whether it has changed anything."""
    holder = as_object(reply.get("response") or reply.get("message")) or reply
    usage = as_object(holder.get("usage"))
    details_key, read_key, written_key = _CACHE_KEYS.get(api, _CACHE_KEYS[Api.CHAT])
    details = as_object(usage.get(details_key)) if details_key else usage
    excess = (_count(details, read_key) or 0) - max_tokens
    if excess <= 0:
        return False
    details[read_key] = max_tokens
    if _count(details, written_key) is not None:
        details[written_key] += excess
    elif api is Api.MESSAGES:  # its three kinds of input add up to the prompt
        usage["input_tokens"] = (_count(usage, "input_tokens") or 0) + excess
    if (turns := details.get("cached_tokens_per_turn")) and isinstance(turns, list):
        turns[0] = max_tokens
    return True


def load_object(data: bytes) -> Json:
    """Empty if `data` is not a JSON object: a reply that we cannot read is still relayed."""
    try:
        return as_object(orjson.loads(data))
    except orjson.JSONDecodeError:
        return {}


def _count(holder: Any, key: str) -> int | None:
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if type(value) is int and value >= 0 else None
