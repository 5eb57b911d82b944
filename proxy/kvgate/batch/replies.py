"""What a reply means for its line, and for the job."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import msgspec
from msgspec import Raw

from kvgate.admission import Usage
from kvgate.api import Api
from kvgate.api.fields import as_object
from kvgate.api.usage import read_usage
from kvgate.batch.endings import is_cut_off
from kvgate.batch.rows import Error, Response
from kvgate.outcome import Outcome

_MAX_MESSAGE_CHARS = 1000
_DOWN = (Outcome.UPSTREAM_UNAVAILABLE, Outcome.SHUTTING_DOWN)
_GATEWAY_TIMEOUTS = (504, 524)  # the second is Cloudflare's
_IDLE_ADVICE = " Set kvgate's timeouts.keep_alive_seconds below the load balancer's idle time."


class Verdict(Enum):
    ANSWERED = auto()
    REJECTED = auto()  # the line is at fault, and another try would end the same way
    FAULT = auto()  # the line or the server may be at fault
    BUSY = auto()  # a queue or a quota is full
    DOWN = auto()
    BARRED = auto()  # no line can be served until the key, the address or the budget changes


class _Gist(msgspec.Struct):
    """The few fields that are read. The rest of a reply is checked, and never built."""

    usage: Any = None
    error: Any = None
    message: Any = None


@dataclass(slots=True)
class Reply:
    status: int | None  # None if no whole reply came. Then `body` says why
    headers: Mapping[str, str]
    body: bytes
    _gist: _Gist | None = field(init=False)  # None if the body is not a JSON object

    def __post_init__(self) -> None:
        try:
            self._gist = msgspec.json.decode(self.body, type=_Gist)
        except (ValueError, RecursionError):
            self._gist = None

    @property
    def verdict(self) -> Verdict:
        status, is_final = self.status, self.headers.get("x-should-retry") == "false"
        if status is None:
            return Verdict.FAULT
        if status < 300:
            # The headers of a large reply left before its end was known, so the body is read too.
            has_failed = self.outcome == Outcome.UPSTREAM_ERROR or is_cut_off(self.body)
            is_whole = self._gist is not None and not has_failed
            return Verdict.ANSWERED if is_whole else Verdict.FAULT
        if status < 400 or status == 401 or (status == 429 and is_final):
            return Verdict.BARRED
        if is_final or status == 501:
            return Verdict.REJECTED
        if self.outcome in _DOWN or (status == 503 and not self.outcome):
            return Verdict.DOWN
        if status in (429, 503):
            return Verdict.BUSY
        # A load balancer that has lost kvgate may answer with a page of its own.
        is_stray = status in (403, 404) and self._gist is None
        return Verdict.FAULT if status >= 500 or status == 408 or is_stray else Verdict.REJECTED

    @property
    def outcome(self) -> str | None:
        return self.headers.get("x-kvgate-outcome")

    @property
    def is_lost(self) -> bool:
        """Whether a failure is neither kvgate's nor vLLM's, so that the request may have run."""
        return not (self.outcome or (self._gist and as_object(self._gist.error)))

    @property
    def lacks_route(self) -> bool:
        """vLLM serves only the routes that suit its model."""
        is_vllms = self._gist is not None and self.outcome in (None, Outcome.UPSTREAM_REFUSED)
        return is_vllms and self.status in (404, 501)

    @property
    def retry_seconds(self) -> float | None:
        precise = self._seconds("retry-after-ms", 1000)
        return self._seconds("retry-after", 1) if precise is None else precise

    @property
    def waited_seconds(self) -> float | None:
        return self._seconds("x-kvgate-queue-ms", 1000)

    @property
    def code(self) -> str:
        """Of a reply that failed."""
        if self.outcome:
            return Outcome.UPSTREAM_ERROR if self.outcome == Outcome.OK else _text(self.outcome)
        return "connection_error" if self.status is None else f"http_{self.status}"

    @property
    def message(self) -> str:
        if self.status is None:
            return self.body.decode()
        if self._gist is None:
            advice = _IDLE_ADVICE if self.status in _GATEWAY_TIMEOUTS else ""
            return f"HTTP {self.status}, with a body that is not JSON.{advice}"
        if self.status < 300:
            return "vLLM gave the answer up before its end."
        error = self._gist.error
        said = as_object(error).get("message") or self._gist.message or error
        return said[:_MAX_MESSAGE_CHARS] if isinstance(said, str) else f"HTTP {self.status}."

    def usage(self, api: Api) -> Usage | None:
        return read_usage(api, self._gist.usage) if self._gist else None

    def response(self) -> Response | None:
        if self.status is None:
            return None
        body = self.body if self._gist else b"null"
        return Response(self.status, _text(self.headers.get("x-request-id", "")), Raw(body))

    def error(self, line_number: int) -> Error:
        param = as_object(self._gist.error).get("param") if self._gist else None
        param = param if isinstance(param, str) else None
        return Error(self.code, self.message, param, line_number)

    def _seconds(self, header: str, per_second: int) -> float | None:
        try:
            seconds = float(self.headers.get(header, "")) / per_second
        except ValueError:
            return None
        return seconds if 0 <= seconds < math.inf else None


def _text(header: str) -> str:
    """A header may hold bytes that are not UTF-8."""
    return header.encode(errors="replace").decode()
