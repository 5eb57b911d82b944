"""Token usage, as each API reports it."""

import json
import re
from typing import Any

import orjson

from kvgate.admission.messages import Usage
from kvgate.api.fields import Json, as_object
from kvgate.api.routes import Api

GIVEN_UP = ("abort", "error")  # the reasons for an end that are the engine's own
_MAX_USAGE_BYTES = 4096
_MAX_KEY_BYTES = 32
_MAX_TOKENS = 1 << 32  # no real count is higher, and sums of counts must fit in 64 bits
# For a reply that is too large to parse. No JSON string can hold a bare quote, so the model's text
# cannot pass for these. A response's own status follows one of two fields, by the front end.
_GAVE_UP = re.compile(
    rb'"(?:finish_reason": ?"(?:abort|error)'
    rb'|(?:service_tier|created_at)": ?[^,]{1,32}, ?"status": ?"(?:cancelled|failed))"'
)
_STOP_REASON = re.compile(rb'"stop_reason": ?"')


def usage_of_reply(api: Api | None, body: bytes) -> Usage | None:
    reply, holder = load_object(body), _holder(api)
    return read_usage(api, reply.get(holder) or as_object(reply.get("meta")).get(holder))


def engine_gave_up(data: bytes) -> bool:
    """Whether a reply or an event has an answer that vLLM ended for a reason of its own."""
    return is_given_up(load_object(data))


def is_given_up(reply: Json) -> bool:
    if isinstance(choices := reply.get("choices"), list):
        return any(as_object(each).get("finish_reason") in GIVEN_UP for each in choices)
    if reply.get("type") == "message":
        return reply.get("stop_reason") is None
    return reply.get("status") in ("cancelled", "failed")


class LargeReply:
    """Finds the usage in a reply that is passed on piece by piece, without parsing the rest.

    Objects that echo the request come before it, so the last one that looks like a usage counts.
    """

    def __init__(self, api: Api | None, max_cached_tokens: int | None) -> None:
        self.usage: Usage | None = None
        self._is_aborted = False
        self._lacks_stop_reason = api is Api.MESSAGES
        self._api, self._max_cached_tokens = api, max_cached_tokens
        self._key = re.compile(rb'"%b": ?(?=\{)' % _holder(api).encode())
        self._held = b""

    @property
    def gave_up(self) -> bool:
        return self._is_aborted or self._lacks_stop_reason

    def feed(self, chunk: bytes) -> bytes:
        """What can go to the client now. An empty chunk ends the reply."""
        data, passed, start = self._held + chunk, list[bytes](), 0
        self._is_aborted |= _GAVE_UP.search(data) is not None
        self._lacks_stop_reason = self._lacks_stop_reason and not _STOP_REASON.search(data)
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
        api, most = self._api, self._max_cached_tokens
        is_changed = api and most is not None and _limit_cached(api, usage, most)
        return rewritten(usage, text) if is_changed else text, size


def with_limited_cached(api: Api, data: bytes, max_tokens: int) -> bytes:
    """The JSON of a reply or an event, reporting at most this cache hit.

    vLLM counts our slices as a hit. For the client they were written to the cache by its request.
    """
    reply = load_object(data)
    return rewritten(reply, data) if limit_cached(api, reply, max_tokens) else data


def limit_cached(api: Api, reply: Json, max_tokens: int) -> bool:
    """The same, in place. Gives whether it has changed anything."""
    holder = as_object(reply.get("response") or reply.get("message")) or reply
    return _limit_cached(api, as_object(holder.get("usage")), max_tokens)


def rewritten(changed: Json, original: bytes) -> bytes:
    try:
        return orjson.dumps(changed)
    except orjson.JSONEncodeError:  # orjson reads deeper nesting than it writes
        return original


def read_usage(api: Api | None, usage: Any) -> Usage | None:
    """With no `api`, the route is not one that we know, and any API's words for it will do."""
    if api is None:
        usage = as_object(usage).get("billed_units") or usage
        return read_usage(Api.CHAT, usage) or read_usage(Api.RESPONSES, usage)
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
        value = orjson.loads(data)
    except orjson.JSONDecodeError:
        return {}
    return value if type(value) is dict else {}


def _holder(api: Api | None) -> str:
    return api.wire.usage.holder if api else "usage"


def _count(holder: Any, key: str) -> int | None:
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if type(value) is int and 0 <= value <= _MAX_TOKENS else None
