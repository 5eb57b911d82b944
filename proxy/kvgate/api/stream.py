"""Follows a server-sent event stream on its way to the client.

Nearly every chunk is one whole event with a token in it, and is counted without being parsed.
A few substring searches pick out the rest. The model's text can at worst send a chunk the slow
way, where only the parsed JSON decides what it is.
"""

import re
from dataclasses import dataclass

from kvgate.admission.messages import Usage
from kvgate.api.demand import Demand
from kvgate.api.errors import ANTHROPIC_ERROR_TYPES
from kvgate.api.fields import Json, as_object
from kvgate.api.routes import Api
from kvgate.api.usage import engine_gave_up, load_object, read_usage, with_limited_cached

_EVENT_END = re.compile(rb"\n\r?\n")
_DATA_LINE = re.compile(rb"^data: ?([^\r\n]*)", re.MULTILINE)
_UNUSUAL = re.compile(rb'"(?:error"|abort"|usage"(?!:null))')
_STATUS_OF_TYPE = {kind: status for status, kind in ANTHROPIC_ERROR_TYPES.items()}

# vLLM sends these while the request may still be queued.
_BEFORE_OUTPUT = ("response.created", "response.queued", "response.in_progress", "ping")


@dataclass(frozen=True, slots=True)
class StreamError:
    status: int
    message: str


class StreamReader:
    def __init__(self, demand: Demand, max_cached_tokens: int | None = None) -> None:
        self.num_events = 0  # of output; none until prefill has ended
        self.usage: Usage | None = None
        self.done = False
        self.gave_up = False  # the engine ended an answer early, and reported no error
        self.error: StreamError | None = None
        self.max_cached_tokens = max_cached_tokens  # for the client to see; `usage` stays vLLM's
        self._api = demand.api
        self._wants_usage = demand.wants_usage
        self._delta_mark = demand.api.wire.delta_mark
        self._tokens_per_event = demand.tokens_per_event
        # Each choice opens with one token, whatever the interval, and a chat with its role too.
        self._num_opening_events = demand.n * (2 if demand.api is Api.CHAT else 1)
        self._partial_event = bytearray()
        self._usage_so_far: Json = {}

    @property
    def progress(self) -> int:
        """The events so far, counting one as several if the client asked for that."""
        if self._tokens_per_event == 1:
            return self.num_events
        later = max(0, self.num_events - self._num_opening_events)
        return self.num_events + later * (self._tokens_per_event - 1)

    def feed(self, chunk: bytes) -> bytes:
        """The whole events that `chunk` completes, as the client is to get them."""
        if not self._partial_event and self._count_ordinary(chunk):
            return chunk
        return self._feed_slowly(chunk)

    def _count_ordinary(self, events: bytes) -> bool:
        """Count the events if each is whole and carries nothing but output."""
        if not events.endswith(b"}\n\n"):
            return False
        num_events = events.count(b"\n\n")
        if self._delta_mark is not None:
            ordinary = events.count(self._delta_mark) == num_events
        else:
            ordinary = (
                events.startswith(b"data:")
                and (num_events == 1 or events.count(b"}\n\ndata:") == num_events - 1)
                and not _UNUSUAL.search(events)
            )
        if ordinary:
            self.num_events += num_events
        return ordinary

    def _feed_slowly(self, chunk: bytes) -> bytes:
        buffer = self._partial_event
        searched = max(0, len(buffer) - 2)
        buffer += chunk
        events, start = [], 0
        for end in [match.end() for match in _EVENT_END.finditer(buffer, searched)]:
            events.append(bytes(buffer[start:end]))
            start = end
        del buffer[:start]
        passed = [event for event in events if self._count_ordinary(event) or self._read(event)]
        return b"".join(passed if self.max_cached_tokens is None else map(self._limited, passed))

    def _limited(self, event: bytes) -> bytes:
        assert self.max_cached_tokens is not None
        if b'"usage"' not in event or not (line := _DATA_LINE.search(event)):
            return event
        data = with_limited_cached(self._api, line[1], self.max_cached_tokens)
        return event[: line.start(1)] + data + event[line.end(1) :]

    def _read(self, event: bytes) -> bool:
        """Take note of one event. False if the client must not see it."""
        data = b"\n".join(_DATA_LINE.findall(event))
        if not data:
            return True  # a keep-alive comment
        if data == b"[DONE]":
            self._finish()
            return True
        payload = load_object(data)
        if payload.get("error") or "error" in (payload.get("type"), payload.get("object")):
            self.error = _read_error(payload.get("error") or payload)
        elif self._delta_mark is None:
            self.gave_up |= engine_gave_up(data)
            return self._read_completion_chunk(payload)
        else:
            self._read_typed_event(payload)
        return True

    def _read_completion_chunk(self, payload: Json) -> bool:
        usage = as_object(payload.get("usage"))
        self._usage_so_far = usage or self._usage_so_far
        if payload.get("choices") or not usage:
            self.num_events += 1
            return True
        self.usage = read_usage(self._api, usage)
        return self._wants_usage

    def _read_typed_event(self, payload: Json) -> None:
        kind = payload.get("type")
        response = as_object(payload.get("response"))
        if kind in ("response.completed", "response.incomplete"):
            self._usage_so_far = as_object(response.get("usage"))
            self.gave_up = response.get("status") == "cancelled"
            self._finish()
        elif kind == "response.failed":
            self.error = _read_error(response.get("error"))
        elif kind == "message_stop":
            self._finish()
        elif kind == "message_delta":
            self._usage_so_far |= as_object(payload.get("usage"))
        elif kind not in _BEFORE_OUTPUT:
            self.num_events += 1
            if kind == "message_start":
                self._usage_so_far = as_object(as_object(payload.get("message")).get("usage"))

    def _finish(self) -> None:
        self.done = True
        if self.error is None and self.usage is None:
            self.usage = read_usage(self._api, self._usage_so_far)


def _read_error(error: object) -> StreamError:
    fields = as_object(error)
    code = fields.get("code")
    if not (isinstance(code, int) and 400 <= code < 600):
        code = _STATUS_OF_TYPE.get(str(fields.get("type")), 500)
    return StreamError(code, str(fields.get("message") or error or "The engine failed."))
