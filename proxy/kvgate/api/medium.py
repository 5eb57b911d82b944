"""What counting needs to know of an image, a sound or a video: its identity, kind and size."""

from dataclasses import dataclass, field
from typing import Any

import xxhash

from kvgate.api.codec import dump_body
from kvgate.api.fields import Json, as_object, invalid
from kvgate.api.media_headers import Size, read_size

# This text takes a medium's place while its prompt is rendered and tokenized. Its words stand
# apart, so that the inner ones give the same ids beside any text.
STAND_IN = "( kvgate puts its medium just here )"

UNKNOWN_KIND = "other"
MAX_MEDIA = 16_384  # in one request

_KINDS = ("image", "audio", "video")
# A header is read in Python, so this bounds the time that one request can take.
_MAX_MEASURED = 256


@dataclass(slots=True)
class Medium:
    key: int  # 64 bits, which are equal where vLLM takes two media for the same
    kind: str  # the media of one kind are priced by one rule
    size: Size | None = None
    # The text that holds its bytes in base64, and where they start. Only until it is measured.
    data: tuple[str, int] | None = field(default=None, repr=False)


def medium_of(part: Any) -> Medium:
    """Any content part that is not text."""
    fields = as_object(part)
    kind, source, start = _source(fields)
    if (given_id := fields.get("uuid")) is not None:
        identity = f"{kind} id {given_id}".encode()
    else:
        identity = dump_body(part) if source is None else source.encode()
    medium = Medium(xxhash.xxh3_64_intdigest(identity), kind)
    if source and start is not None:
        medium.data = source, start
    elif kind == UNKNOWN_KIND and given_id is None:
        medium.size = Size(len(identity))
    return medium


def check_num_media(num_media: int) -> None:
    if num_media > MAX_MEDIA:
        raise invalid(f"The request needs more than {MAX_MEDIA} media. Split it up.")


def measure(media: list[Medium], options: bytes) -> None:
    """`options` are those of the request that change what vLLM makes of a medium."""
    check_num_media(len(media))
    variant = xxhash.xxh3_64_intdigest(options) if options else 0
    measured: dict[int, Medium] = {}
    for medium in {id(each): each for each in media}.values():
        medium.key ^= variant
        if first := measured.get(medium.key):
            medium.kind, medium.size = first.kind, first.size
        else:
            if medium.data is not None and len(measured) < _MAX_MEASURED:
                unit, medium.size = read_size(medium.kind, *medium.data)
                medium.kind += f" by {unit}"
                measured[medium.key] = medium
            medium.kind += f" with {variant}" if variant else ""
        medium.data = None


def _source(fields: Json) -> tuple[str, str | None, int | None]:
    """Its kind, the URL or text that holds it, and where in that its base64 starts."""
    for kind in _KINDS:
        if (key := f"{kind}_url") in fields and (fields[key] or fields.get("type") == key):
            url = fields[key].get("url") if isinstance(fields[key], dict) else fields[key]
            if not isinstance(url, str):
                return kind, None, None
            return kind, url, url.find(",") + 1 if url[:5].lower() == "data:" else None
    if isinstance(data := as_object(fields.get("input_audio")).get("data"), str):
        return "audio", data, 0
    named = (kind for kind in _KINDS if fields.get("type") == f"input_{kind}")
    return next(named, UNKNOWN_KIND), None, None
