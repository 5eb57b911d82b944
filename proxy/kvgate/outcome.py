"""How a request ends. The outcome decides its status, error code and metric label."""

from enum import StrEnum


class Outcome(StrEnum):
    OK = "ok"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    INVALID_REQUEST = "invalid_request"
    FIELD_NOT_ALLOWED = "field_not_allowed"
    REQUEST_TOO_LARGE_FOR_TENANT = "request_too_large_for_tenant"
    INVALID_API_KEY = "invalid_api_key"
    MODEL_NOT_FOUND = "model_not_found"
    ROUTE_NOT_FOUND = "route_not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    BODY_TIMEOUT = "body_timeout"
    BODY_TOO_LARGE = "body_too_large"
    RATE_LIMIT_EXCEEDED = "rate_limit_exceeded"
    BUDGET_EXCEEDED = "budget_exceeded"
    QUEUE_FULL = "queue_full"
    WAIT_TOO_LONG = "wait_too_long"
    QUEUE_TIMEOUT = "queue_timeout"
    UPSTREAM_UNAVAILABLE = "upstream_unavailable"
    SHUTTING_DOWN = "shutting_down"
    UPSTREAM_REFUSED = "upstream_refused"
    INTERNAL_ERROR = "internal_error"
    UPSTREAM_ERROR = "upstream_error"
    UPSTREAM_TIMEOUT = "upstream_timeout"
    CLIENT_CLOSED = "client_closed"

    def status(self, overload_status: int = 503) -> int:
        """The HTTP status. `upstream_refused` has vLLM's own, and `client_closed` is never sent."""
        return overload_status if self in OVERLOAD else _STATUS[self]


OVERLOAD = frozenset({Outcome.QUEUE_FULL, Outcome.WAIT_TOO_LONG, Outcome.QUEUE_TIMEOUT})

_STATUS = {
    Outcome.OK: 200,
    Outcome.CONTEXT_LENGTH_EXCEEDED: 400,
    Outcome.INVALID_REQUEST: 400,
    Outcome.FIELD_NOT_ALLOWED: 400,
    Outcome.REQUEST_TOO_LARGE_FOR_TENANT: 400,
    Outcome.INVALID_API_KEY: 401,
    Outcome.MODEL_NOT_FOUND: 404,
    Outcome.ROUTE_NOT_FOUND: 404,
    Outcome.METHOD_NOT_ALLOWED: 405,
    Outcome.BODY_TIMEOUT: 408,
    Outcome.BODY_TOO_LARGE: 413,
    Outcome.RATE_LIMIT_EXCEEDED: 429,
    Outcome.BUDGET_EXCEEDED: 429,
    Outcome.UPSTREAM_UNAVAILABLE: 503,
    Outcome.SHUTTING_DOWN: 503,
    Outcome.UPSTREAM_REFUSED: 400,
    Outcome.INTERNAL_ERROR: 500,
    Outcome.UPSTREAM_ERROR: 502,
    Outcome.UPSTREAM_TIMEOUT: 504,
    Outcome.CLIENT_CLOSED: 499,
}


class Refusal(Exception):
    """Ends a request early. The message is for the client, and says what to do."""

    def __init__(
        self,
        outcome: Outcome,
        message: str,
        *,
        param: str | None = None,
        retry_after_seconds: float | None = None,
        is_final: bool = False,
        status: int | None = None,
    ) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.message = message
        self.param = param
        self.retry_after_seconds = retry_after_seconds
        self.is_final = is_final  # clients would retry its status, and are told not to
        self.status = status  # vLLM's own, in place of the outcome's
