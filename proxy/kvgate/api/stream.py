"""Follows an event stream on its way to the client, and takes out what only we asked for.

Nearly every chunk is one whole event with a token in it, and is counted without being parsed.
A few substring searches pick out the rest. The model's text cannot pass for any of their marks,
since no JSON string holds a bare quote or a line break.
"""

import re
from dataclasses import dataclass

from kvgate.admission.messages import Usage
from kvgate.api.answer import Answer
from kvgate.api.demand import Demand
from kvgate.api.errors import ANTHROPIC_ERROR_TYPES
from kvgate.api.events import DONE, Events, data_of
from kvgate.api.fields import Json, as_object
from kvgate.api.output import Output
from kvgate.api.usage import GIVEN_UP, limit_cached, load_object, read_usage, rewritten

_UNUSUAL = re.compile(rb'"(?:error"|abort"|usage"(?!:null)|token_ids":(?!null))')
_IDS = re.compile(rb',"token_ids":\[([^\]]+)\]')
_PROMPT_IDS = b',"prompt_token_ids":['
_STATUS_OF_TYPE = {kind: status for status, kind in ANTHROPIC_ERROR_TYPES.items()}

# vLLM sends these while the request may still be queued.
_BEFORE_OUTPUT = ("response.created", "response.queued", "response.in_progress", "ping")


@dataclass(frozen=True, slots=True)
class StreamError:
    status: int
    message: str


class StreamReader:
    def __init__(
        self, demand: Demand, max_cached_tokens: int | None = None, answer: Answer | None = None
    ) -> None:
        """With an `answer`, it reads on through that answer's continuations."""
        self.output = Output(demand.api)
        self.usage: Usage | None = None  # once the stream has ended
        self.done = False
        self.gave_up = False  # the engine ended an answer early, and reported no error
        self.error: StreamError | None = None
        self.max_cached_tokens = max_cached_tokens  # for the client to see; `usage` stays vLLM's
        self._api = demand.api
        self._n = demand.n
        self._hides_tokens = demand.hides_tokens
        self._hides_usage = demand.stream and not demand.wants_usage
        self._hides_running_usage = not (demand.offers_ids or demand.wants_running_usage)
        self._hides_ids = not demand.wants_ids
        self._delta_mark = demand.api.wire.delta_mark
        self._answer, self._events = answer, Events()
        self._usage_so_far: Json = {}

    def feed(self, chunk: bytes) -> bytes:
        """The whole events that `chunk` completes, as the client is to get them."""
        if (answer := self._answer) is not None:
            passed = []
            for event in self._events.feed(chunk):
                passed += answer.follow(event)
            return self.pass_on(passed)
        if self._events.partial or (ordinary := self._ordinary(chunk)) is None:
            return self.pass_on(self._events.feed(chunk))
        return ordinary

    def pass_on(self, events: list[bytes]) -> bytes:
        return b"".join([self._ordinary(event) or self._read(event) for event in events])

    def go_on(self) -> None:
        """Its answer has gone back to a point, and a continuation follows."""
        self._events = Events()
        if self._answer is not None and self._hides_ids:
            self.output.num_told_tokens = len(self._answer.ids)

    def _ordinary(self, events: bytes) -> bytes | None:
        """None unless the answer is under way, and each event is whole and has only output."""
        output = self.output
        if not (output.num_events and events.endswith(b"}\n\n")):
            return None
        num_events = events.count(b"\n\n")
        if self._delta_mark is not None:
            if events.count(self._delta_mark) != num_events:
                return None
        elif output.num_told_tokens:
            parts = _IDS.split(events)
            if not len(parts) // 2 == num_events == events.count(b'"finish_reason":null'):
                return None
            if b'"delta":{}' in events or _PROMPT_IDS in events:
                return None
            output.num_events += num_events
            output.num_told_tokens += b",".join(parts[1::2]).count(b",") + 1
            return b"".join(parts[::2]) if self._hides_ids else events
        elif _UNUSUAL.search(events) or (b"}\n\n" + events).count(b"}\n\ndata:") != num_events:
            return None
        output.num_events += num_events
        output.add_text(events)
        return events

    def _read(self, event: bytes) -> bytes:
        """Takes note of one event, and gives it as the client is to get it."""
        num_prompt_ids = 0
        if self._hides_ids and self._delta_mark is None and _PROMPT_IDS in event:
            event, num_prompt_ids = _without_prompt_ids(event)
        data = data_of(event)
        if not data:
            return event  # a keep-alive comment
        if data == DONE:
            self._finish()
            return event
        payload, is_changed = load_object(data), False
        if payload.get("error") or "error" in (payload.get("type"), payload.get("object")):
            self.error = _read_error(payload.get("error") or payload)
        elif self._delta_mark is not None:
            self._read_typed_event(payload, data)
        elif choices := _choices(payload):
            self._read_choices(payload, choices, data, num_prompt_ids)
            if self._hides_ids and all(map(_has_only_ids, choices)):
                return b""  # vLLM would not have sent it to the client
            is_changed = self._take_out_ours(payload, choices)
        elif usage := as_object(payload.get("usage")):
            self.usage = read_usage(self._api, usage)
            if self._hides_usage:
                return b""
        if self.max_cached_tokens is not None:
            is_changed |= limit_cached(self._api, payload, self.max_cached_tokens)
        # Data that was spread over several lines is not found, and so stays as it came.
        return event.replace(data, rewritten(payload, data), 1) if is_changed else event

    def _read_choices(
        self, payload: Json, choices: list[Json], data: bytes, num_prompt_ids: int
    ) -> None:
        output, told_before = self.output, self.output.num_told_tokens
        for choice in choices:
            self.gave_up |= choice.get("finish_reason") in GIVEN_UP
            index = choice["index"] if isinstance(choice.get("index"), int) else 0
            prompt_ids = payload.get("prompt_token_ids") or choice.get("prompt_token_ids")
            if num_tokens := len(prompt_ids) if isinstance(prompt_ids, list) else num_prompt_ids:
                output.add_prompt(index // self._n, num_tokens)
            if isinstance(ids := choice.get("token_ids"), list):
                output.num_told_tokens += len(ids)
        if payload.get("usage") and (usage := read_usage(self._api, payload["usage"])):
            self._usage_so_far = payload["usage"]
            output.add_running_usage(index, index // self._n, usage)
        if output.num_told_tokens > told_before or (not told_before and output.add_text(data)):
            output.num_events += 1
        # A chat's role comes with its first token, and is all that shows of hidden reasoning.
        output.has_begun |= self._hides_tokens or output.num_events > 0 or b'"tool_calls"' in data

    def _take_out_ours(self, payload: Json, choices: list[Json]) -> bool:
        is_changed = False
        if self._hides_running_usage and payload.get("usage") is not None:
            is_changed = True
            del payload["usage"]
        for holder in (payload, *choices) if self._hides_ids else ():
            for key in "token_ids", "prompt_token_ids":
                if key in holder and holder[key] is not None:
                    is_changed = True
                    del holder[key]
        return is_changed

    def _read_typed_event(self, payload: Json, data: bytes) -> None:
        kind, output = str(payload.get("type")), self.output
        response = as_object(payload.get("response"))
        if kind in ("response.completed", "response.incomplete", "response.cancelled"):
            self._usage_so_far = as_object(response.get("usage"))
            self.gave_up = response.get("status") == "cancelled"
            self._finish()
        elif kind == "response.failed":
            self.error = _read_error(response.get("error"))
        elif kind == "message_stop":
            self._finish()
        elif kind == "message_delta":
            self._usage_so_far |= as_object(payload.get("usage"))
            self.gave_up = as_object(payload.get("delta")).get("stop_reason", "") is None
        elif kind not in _BEFORE_OUTPUT:
            output.has_begun = True
            if kind.endswith("delta"):
                output.num_events += 1
                output.add_text(data)
            elif kind == "message_start":
                self._usage_so_far = as_object(as_object(payload.get("message")).get("usage"))
                if usage := read_usage(self._api, self._usage_so_far):
                    output.add_prompt(0, usage.prompt_tokens)
                    output.cached_tokens = usage.cached_tokens

    def _finish(self) -> None:
        self.done = True
        if self.error is None and self.usage is None:
            self.usage = read_usage(self._api, self._usage_so_far)


def _without_prompt_ids(event: bytes) -> tuple[bytes, int]:
    """Parsing those of a long prompt would cost as much as all the rest of its request."""
    start = event.find(_PROMPT_IDS)
    if (end := event.find(b"]", start)) < 0:
        return event, 0
    return event[:start] + event[end + 1 :], event.count(b",", start, end)


def _choices(payload: Json) -> list[Json]:
    choices = payload.get("choices")
    return [each for each in choices if isinstance(each, dict)] if isinstance(choices, list) else []


def _has_only_ids(choice: Json) -> bool:
    """As for a token that a parser holds back."""
    if (ids := choice.get("token_ids")) is None:
        return False
    is_empty = choice["delta"] == {} if "delta" in choice else not (ids or choice.get("text"))
    return is_empty and not (choice.get("finish_reason") or choice.get("logprobs"))


def _read_error(error: object) -> StreamError:
    fields = as_object(error)
    code = fields.get("code")
    if not (isinstance(code, int) and 400 <= code < 600):
        code = _STATUS_OF_TYPE.get(str(fields.get("type")), 500)
    return StreamError(code, str(fields.get("message") or error or "The engine failed."))
