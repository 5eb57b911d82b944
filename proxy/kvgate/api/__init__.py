"""Wire formats: what a request body demands, and what a reply reports. No I/O."""

from kvgate.api.demand import Api, Chat, Demand, Json, Prompt, Trait
from kvgate.api.errors import error_body, error_event
from kvgate.api.forward import slice_body, upstream_body
from kvgate.api.parse import parse_request
from kvgate.api.policy import FieldPolicy
from kvgate.api.stream import StreamError, StreamReader
from kvgate.api.usage import usage_of_reply, with_limited_cached
from kvgate.api.window import OutputLimit, check_window

__all__ = [
    "Api",
    "Chat",
    "Demand",
    "FieldPolicy",
    "Json",
    "OutputLimit",
    "Prompt",
    "StreamError",
    "StreamReader",
    "Trait",
    "check_window",
    "error_body",
    "error_event",
    "parse_request",
    "slice_body",
    "upstream_body",
    "usage_of_reply",
    "with_limited_cached",
]
