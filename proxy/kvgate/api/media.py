"""Finds media wherever it stands in a request, checks it, and makes its ids private.

vLLM keeps adding items and fields that can hold media, so the search follows no schema. An object
is a medium if its `type` names one, or if it stands in a list of content parts and has a medium's
key. Only the values that are known to be the caller's own data are not searched.
"""

import hashlib
import hmac
import re
from collections.abc import Collection, Iterable
from typing import Any

from kvgate.api.codec import Body, Place
from kvgate.api.fields import Json, as_object, must_be
from kvgate.api.policy import EMBEDS_SUFFIX, FieldPolicy

Found = list[tuple[Place, Json]]

_URL_KEYS = ("image_url", "audio_url", "video_url", "file_url")
_MEDIA_KEYS = frozenset({*_URL_KEYS, "image_pil", "input_audio", "source"})
_MEDIA_TYPE = re.compile(r"image|audio|video|screenshot|_file\Z|_embeds\Z")
_PART_LISTS = frozenset({"content", "output", "input", "reasoning", "reasoning_content"})
# Schemas, arguments and labels may use any key. vLLM never takes media from them.
_OWN_DATA = frozenset(
    {"tools", "functions", "tool_calls", "function_call", "arguments", "metadata"}
    | {"response_format", "structured_outputs", "guided_json", "output_config", "text"}
    | {"chat_template_kwargs"}
)
# Without one of these keys, a medium has nothing to check or replace. Embeddings may be in `data`.
_TELLING_KEYS = frozenset({*_URL_KEYS, "url", "uuid", "source", "data"})
_CONTAINERS = frozenset({dict, list})
# A field that nothing else reads is decoded only if it may have such a key, perhaps in escapes.
# One pattern for all would be many times slower.
_ID_SIGNS = (re.compile(rb'uuid"'), re.compile(rb"\\u00[5-7]"))
_MEDIA_SIGNS = (*_ID_SIGNS, re.compile(rb'url"'), re.compile(rb'_embeds"'))
# Each level above an id is read again to replace it. vLLM takes none from half this deep.
_MAX_ID_DEPTH = 16


def guard_media(body: Body, policy: FieldPolicy, namespace: str | None) -> None:
    """Refuse the media that `policy` does not allow, and make the ids of the rest private."""
    if found := _find(body, _MEDIA_SIGNS):
        for place, part in found:
            _check(part, place, policy)
        _replace_ids(body, found, namespace)


def make_ids_private(body: Body, namespace: str | None) -> bool:
    """For a body that is otherwise passed on unread. True if that changed it.

    Raises a Refusal if a field that may hold an id cannot be decoded.
    """
    try:
        return namespace is not None and _replace_ids(body, _find(body, _ID_SIGNS), namespace)
    finally:
        body.forget_decoded()


def _find(body: Body, signs: tuple[re.Pattern[bytes], ...]) -> Found:
    for name, raw in body.undecoded():
        text = memoryview(raw)
        if text[0] in b"[{" and name not in _OWN_DATA and any(sign.search(text) for sign in signs):
            body.get(name)
    found: Found = []
    # A request of text alone ends here, having cost no walk of its own.
    if _has_telling_key(body.inner_keys):
        for name, value in body.decoded():
            if name not in _OWN_DATA and type(value) in _CONTAINERS:
                _search(value, (name,), name in _PART_LISTS and type(value) is list, found)
    return found


def _search(value: Json | list[Any], place: Place, is_part: bool, found: Found) -> None:
    if isinstance(value, list):
        if not _CONTAINERS.isdisjoint(map(type, value)):  # this passes quickly over token ids
            for index, item in enumerate(value):
                if type(item) in _CONTAINERS:
                    _search(item, (*place, index), is_part, found)
        return
    if _is_medium(value, is_part):
        found.append((place, value))
    for key, item in value.items():
        if type(item) is list and key not in _OWN_DATA:
            _search(item, (*place, key), key in _PART_LISTS, found)
        # An `input` that is an object holds the arguments of a tool call.
        elif type(item) is dict and key not in _OWN_DATA and key != "input":
            _search(item, (*place, key), False, found)


def _is_medium(fields: Json, is_part: bool) -> bool:
    if not _has_telling_key(fields):
        return False
    has_media_key = any(key in _MEDIA_KEYS or key.endswith(EMBEDS_SUFFIX) for key in fields)
    return _has_media_type(fields) or (is_part and has_media_key)


def _has_telling_key(keys: Collection[str]) -> bool:
    return not _TELLING_KEYS.isdisjoint(keys) or EMBEDS_SUFFIX in " ".join(keys)


def _has_media_type(fields: Json) -> bool:
    kind = fields.get("type")
    return isinstance(kind, str) and _MEDIA_TYPE.search(kind) is not None


def _check(part: Json, place: Place, policy: FieldPolicy) -> None:
    has_id = part.get("uuid") is not None
    given = [key for key, value in part.items() if value is not None or has_id]
    for name in (str(part.get("type")), *given):
        if name.endswith(EMBEDS_SUFFIX):
            policy.check_field(name)
    for key, url in _urls(part):
        param = "".join(f"[{step}]" if type(step) is int else f".{step:.40}" for step in place)
        param = f"{param[1:200]}.{key}"
        if not isinstance(url, str):
            raise must_be("a URL", param)
        policy.check_media_url(url, param)


def _urls(part: Json) -> Iterable[tuple[str, Any]]:
    given = {key: part.get(key) for key in _URL_KEYS}
    urls = {key: each.get("url") if type(each) is dict else each for key, each in given.items()}
    urls["source.url"] = as_object(part.get("source")).get("url")
    if _has_media_type(part):
        urls["url"] = part.get("url")
    return [(key, url) for key, url in urls.items() if url is not None]


def _replace_ids(body: Body, found: Found, namespace: str | None) -> bool:
    """vLLM keys its media caches by the bare id, whatever the request's `cache_salt`."""
    if namespace is None:
        return False
    secret = namespace.encode()
    ids = {
        # vLLM takes any value for an id, and uses it as a string.
        (*place, "uuid"): hmac.new(secret, str(part["uuid"]).encode(), hashlib.sha256).hexdigest()
        for place, part in found
        if part.get("uuid") is not None and len(place) <= _MAX_ID_DEPTH
    }
    if ids:
        body.replace(ids)
    return bool(ids)
