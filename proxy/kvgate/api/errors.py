"""Refusals in the shape of the API that was called."""

import math

import orjson

from kvgate.api.fields import Json, as_object
from kvgate.api.routes import Api
from kvgate.api.usage import load_object
from kvgate.outcome import Refusal

ANTHROPIC_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# LiteLLM turns an `invalid_request_error` into a final failure whatever the status.
_OPENAI_ERROR_TYPES = {
    400: "invalid_request_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "service_unavailable_error",
}


def error_body(api: Api | None, refusal: Refusal, status: int) -> bytes:
    return orjson.dumps(_error(api, refusal, status))


def error_event(api: Api, refusal: Refusal) -> bytes:
    """What ends a stream that has already had its 200."""
    error = _error(api, refusal, refusal.status or refusal.outcome.status())
    if refusal.retry_after_seconds is not None:  # it is too late for the header
        error["error"]["message"] += f" (Retry-After: {math.ceil(refusal.retry_after_seconds)})"
    if api is Api.RESPONSES:
        # The API defines the flat fields, but OpenAI's SDK raises only on a nested `error`.
        error = {**error["error"], "type": "error", **error}
    elif not api.wire.is_anthropic:
        return b"data: %b\n\ndata: [DONE]\n\n" % orjson.dumps(error)
    return b"event: error\ndata: %b\n\n" % orjson.dumps(error)


def error_message(body: bytes) -> str:
    """The reason in an error of vLLM's, if it has one."""
    reply = load_object(body)
    message = as_object(reply.get("error")).get("message") or reply.get("message")
    return message if isinstance(message, str) else ""


def _error(api: Api | None, refusal: Refusal, status: int) -> Json:
    # A message may quote a header or a path, and those can hold bytes that are not UTF-8.
    message = refusal.message.encode(errors="replace").decode()
    if api is not None and api.wire.is_anthropic:
        kind = _type_of(status, ANTHROPIC_ERROR_TYPES)
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = _type_of(status, _OPENAI_ERROR_TYPES)
    code = refusal.outcome.value
    return {"error": {"message": message, "type": kind, "param": refusal.param, "code": code}}


def _type_of(status: int, types: dict[int, str]) -> str:
    return types.get(status) or types[500 if status >= 500 else 400]
