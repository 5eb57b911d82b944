"""Token usage, as each API reports it."""

import json
import re
from typing import Any

import orjson

from kvgate.admission.messages import Usage
from kvgate.api.fields import Json, as_object
from kvgate.api.routes import Api

_MAX_USAGE_BYTES = 4096
_MAX_KEY_BYTES = 32
_MAX_TOKENS = 1 << 32  # no real count is higher, and sums of counts must fit in 64 bits
# No JSON string can hold a bare quote, so the model's text cannot pass for this.
_GAVE_UP = re.compile(rb'"finish_reason": ?"(?:abort|error)"')


def usage_of_reply(api: Api, body: bytes) -> Usage | None:
    reply = load_object(body)
    holder = api.wire.usage.holder
    return read_usage(api, reply.get(holder) or as_object(reply.get("meta")).get(holder))


def engine_gave_up(data: bytes) -> bool:
    """Whether a reply or an event has an answer that vLLM ended for a reason of its own."""
    return _GAVE_UP.search(data) is not None


class LargeReply:
    """Finds the usage in a reply that is passed on piece by piece, without parsing the rest.

    Objects that echo the request come before it, so the last one that looks like a usage counts.
    """

    def __init__(self, api: Api, max_cached_tokens: int | None) -> None:
        self.usage: Usage | None = None
        self.gave_up = False
        self._api, self._max_cached_tokens = api, max_cached_tokens
        self._key = re.compile(rb'"%b": ?(?=\{)' % api.wire.usage.holder.encode())
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        """What can go to the client now. An empty chunk ends the reply."""
        data, passed, start = self._held + chunk, list[bytes](), 0
        self.gave_up |= engine_gave_up(data)
        ready = len(data) - _MAX_USAGE_BYTES - _MAX_KEY_BYTES if chunk else len(data)
        while (key := self._key.search(data, start)) and key.start() < ready:
            usage, size = self._read(data[key.end() : key.end() + _MAX_USAGE_BYTES])
            passed += data[start : key.end()], usage
            start = key.end() + size
        ready = max(start, ready)
        self._held = data[ready:]
        return b"".join([*passed, data[start:ready]])

    def _read(self, text: bytes) -> tuple[bytes, int]:
        """The object that the text starts with, as the client is to get it, and its old size."""
        try:
            _, size = json.JSONDecoder().raw_decode(text.decode("latin-1"))
        except (ValueError, RecursionError):
            return b"", 0
        text = text[:size]
        usage = load_object(text)
        self.usage = read_usage(self._api, usage) or self.usage
        most = self._max_cached_tokens
        is_changed = most is not None and _limit_cached(self._api, usage, most)
        return _rewritten(usage, text) if is_changed else text, size


def with_limited_cached(api: Api, data: bytes, max_tokens: int) -> bytes:
    """The JSON of a reply or an event, reporting at most this cache hit.

    vLLM counts our slices as a hit. For the client they were written to the cache by its request.
    """
    reply = load_object(data)
    holder = as_object(reply.get("response") or reply.get("message")) or reply
    is_changed = _limit_cached(api, as_object(holder.get("usage")), max_tokens)
    return _rewritten(reply, data) if is_changed else data


def _rewritten(changed: Json, original: bytes) -> bytes:
    try:
        return orjson.dumps(changed)
    except orjson.JSONEncodeError:  # orjson reads deeper nesting than it writes
        return original


def read_usage(api: Api, usage: Any) -> Usage | None:
    keys = api.wire.usage
    prompt = _count(usage, keys.prompt)
    if prompt is None:
        return None
    cached = _count(usage.get(keys.details) if keys.details else usage, keys.cache_read)
    if api.wire.is_anthropic:  # its input is only what the cache had no part in
        prompt += (cached or 0) + (_count(usage, keys.cache_written) or 0)
    return Usage(prompt, _count(usage, keys.output) or 0, cached)


def _limit_cached(api: Api, usage: Json, max_tokens: int) -> bool:
    """Gives whether it has changed anything."""
    keys = api.wire.usage
    details = as_object(usage.get(keys.details)) if keys.details else usage
    excess = (_count(details, keys.cache_read) or 0) - max_tokens
    if excess <= 0:
        return False
    details[keys.cache_read] = max_tokens
    if _count(details, keys.cache_written) is not None:
        details[keys.cache_written] += excess
    elif api.wire.is_anthropic:  # its three kinds of input add up to the prompt
        usage[keys.prompt] = (_count(usage, keys.prompt) or 0) + excess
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
    return value if type(value) is int and 0 <= value <= _MAX_TOKENS else None
