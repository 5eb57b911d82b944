"""Wire formats: what a request body demands, and what a reply reports. No I/O."""

from kvgate.api.codec import Body, Piece
from kvgate.api.demand import Chat, Demand, Prompt, Trait
from kvgate.api.errors import error_body, error_event, error_message
from kvgate.api.fields import Json
from kvgate.api.forward import ask_for_tokens, slice_body, upstream_body
from kvgate.api.media import make_ids_private
from kvgate.api.output import Output
from kvgate.api.parse import parse_request
from kvgate.api.policy import FieldPolicy
from kvgate.api.routes import API_OF_PATH, Api
from kvgate.api.stream import StreamError, StreamReader
from kvgate.api.usage import LargeReply, engine_gave_up, usage_of_reply, with_limited_cached
from kvgate.api.window import OutputLimit, check_window

__all__ = [
    "API_OF_PATH",
    "Api",
    "Body",
    "Chat",
    "Demand",
    "FieldPolicy",
    "Json",
    "LargeReply",
    "Output",
    "OutputLimit",
    "Piece",
    "Prompt",
    "StreamError",
    "StreamReader",
    "Trait",
    "ask_for_tokens",
    "check_window",
    "engine_gave_up",
    "error_body",
    "error_event",
    "error_message",
    "make_ids_private",
    "parse_request",
    "slice_body",
    "upstream_body",
    "usage_of_reply",
    "with_limited_cached",
]
