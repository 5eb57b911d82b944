"""An answer so far, kept so that it can be continued, and the splice that hides where it was.

vLLM continues an answer if it is given the prompt's ids and the answer's as a new prompt. Its
parsers then start afresh, so that is right only at a *point*: just after a token that came out as
text, with nothing held back. A parser may hold white space, the start of a marker, or half a
character, and it cannot start inside a tool call.

An answer that breaks off elsewhere goes back to its last point. Whatever the client has had since
is then *owed*: the continuation must say it again, and only what follows is passed on. If it says
something else, it is thrown away unseen.

The events that end an answer are held until its stream is whole, so a break among them is like any
other.
"""

from array import array
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from kvgate.api.deltas import Choice, Kind, Part, choices_of, prompt_ids_of
from kvgate.api.events import DONE, data_of
from kvgate.api.fields import Json, as_object
from kvgate.api.usage import GIVEN_UP, load_object

NUM_POINTS = 16
# Characters take a few tokens at most, so after this many with no text, a parser is holding a call.
MAX_SILENT_TOKENS = 16
_TEXT_KEYS = {Kind.REASONING: ("reasoning", "reasoning_content"), Kind.TEXT: ("content", "text")}


class Diverged(Exception):
    """A continuation does not fit what the client has had."""


class Stretch(NamedTuple):
    """One event's tokens, and the reasoning that they came out as."""

    begin: int
    end: int
    text: str


class Point(NamedTuple):
    num_tokens: int = 0
    kind: Kind | None = None  # of the text that it ends; None before the first token
    reasoning_bytes: int = 0
    text_bytes: int = 0
    num_reasoning_tokens: int = 0  # in the events that had reasoning
    last_reasoning: Stretch | None = None

    @property
    def phase(self) -> tuple[Kind | None, bool]:
        """What a parser has to work out from the prompt."""
        return self.kind, self.reasoning_bytes > 0


@dataclass(frozen=True, slots=True)
class Earlier:
    """What a continuation's usage lacks, or has wrong."""

    num_tokens: int
    num_reasoning_tokens: int
    cached_tokens: int  # of the client's prompt, at its first start
    block_size: int


class Answer:
    def __init__(self, *, is_shown: bool, shows_ids: bool) -> None:
        """It `is_shown` to the client as it comes, unless that has asked for a plain reply."""
        self.prompt_ids = b""
        self.ids = array("I")
        self.texts: dict[Part, bytearray] = {kind: bytearray() for kind in Kind}
        self.points: deque[Point] = deque(maxlen=NUM_POINTS)  # the latest, not yet checked
        self.checked = Point()
        self.first_reasoning: Stretch | None = None
        self.first_event = b""  # without its prompt
        self.ending: list[bytes] = []  # held until the stream is whole
        self.has_failed = False  # vLLM has ended it with an error, which is held too
        self.is_intact = True  # every token of it is known
        self.found_tokens: int | None = None  # in the cache, by the last continuation
        self._is_shown, self._shows_ids = is_shown, shows_ids and is_shown
        self._tip = Point()
        self._earlier: Earlier | None = None
        self._owed: dict[Part, str] = {}
        self._owed_ids = array("I")
        self._gap = ""

    @property
    def num_prompt_tokens(self) -> int:
        return self.prompt_ids.count(b",") + 1

    @property
    def num_bytes(self) -> int:
        texts = sum(map(len, self.texts.values()))
        return len(self.prompt_ids) + len(self.ids) * self.ids.itemsize + texts

    @property
    def can_go_on(self) -> bool:
        return self.is_intact and bool(self.prompt_ids)

    @property
    def tip(self) -> Point | None:
        """Where it stands, unless it is in a tool call, at its end, or still owes something."""
        is_held = len(self.ids) - self._tip.num_tokens > MAX_SILENT_TOKENS
        is_busy = is_held or self.ending or self._owed or self._owed_ids or len(self.texts) > 2
        return None if is_busy or not self.can_go_on else self._tip

    def follow(self, event: bytes) -> list[bytes]:
        """Takes note of an event, and gives those that an uncut stream would have had here."""
        if not (data := data_of(event)):
            return [event]
        if data == DONE:
            self.ending.append(event)
            return [] if self.has_failed else self.release()
        choices = choices_of(data)
        if self.ending or not choices or choices[0].finish_reason:
            is_failure = choices is None or any(c.finish_reason in GIVEN_UP for c in choices)
            if is_failure and not (self.ids or self._earlier):
                return [event]  # as if it were not followed, since there is nothing to go on from
            self.has_failed |= is_failure
            self.ending.append(event)
            return []
        return self._take(event, data, choices)

    def release(self) -> list[bytes]:
        """The events that end it."""
        events = []
        for event in self.ending:
            choices = choices_of(data := data_of(event))
            events += [event] if choices is None else self._take(event, data, choices)
        if (self._owed or self._owed_ids) and not self.has_failed:
            raise Diverged
        return events

    def go_back(self, point: Point, earlier: Earlier) -> None:
        """The events that follow are those of a continuation from this point."""
        kept = {Kind.REASONING: point.reasoning_bytes, Kind.TEXT: point.text_bytes}
        for part, text in self.texts.items():
            size = kept[part] if isinstance(part, Kind) else 0
            if self._is_shown and len(text) > size:
                self._owed[part] = text[size:].decode() + self._owed.get(part, "")
            del text[size:]
        self.texts = {kind: self.texts[kind] for kind in Kind}
        if self._shows_ids:
            self._owed_ids = self.ids[point.num_tokens :] + self._owed_ids
        del self.ids[point.num_tokens :]
        self.first_reasoning = self.first_reasoning if point.reasoning_bytes else None
        self.points.clear()
        self.checked = self._tip = point
        self.ending, self.has_failed, self._earlier, self._gap = [], False, earlier, ""

    def bridge(self, gap: str) -> None:
        """The continuation's parser has taken this white space for the start of an answer."""
        self._gap = gap

    def _take(self, event: bytes, data: bytes, choices: list[Choice]) -> list[bytes]:
        if not (self.prompt_ids or self.ids):
            self.prompt_ids = prompt_ids_of(data)
            self.first_event = data.replace(self.prompt_ids, b"") if self.prompt_ids else data
        if self._earlier is not None:
            return self._splice(load_object(data), choices, self._earlier)
        for choice in choices:
            self._record(choice.token_ids, list(choice.parts()), is_last=bool(choice.finish_reason))
        return [event]

    def _record(
        self, ids: list[int] | None, parts: list[tuple[Part, str]], *, is_last: bool
    ) -> None:
        begin, texts = len(self.ids), self.texts
        if ids:
            self.ids.extend(ids)
        elif parts and not is_last:
            self.is_intact = False
        *_, num_reasoning_tokens, last_reasoning = self._tip
        for part, text in parts:
            texts.setdefault(part, bytearray()).extend(text.encode())
            if part is Kind.REASONING:
                last_reasoning = Stretch(begin, len(self.ids), text)
                num_reasoning_tokens += len(self.ids) - begin
                self.first_reasoning = self.first_reasoning or last_reasoning
        if parts and len(texts) == len(Kind) and not is_last:
            sizes, kind = (len(texts[Kind.REASONING]), len(texts[Kind.TEXT])), parts[-1][0]
            assert isinstance(kind, Kind)
            self._tip = Point(len(self.ids), kind, *sizes, num_reasoning_tokens, last_reasoning)
            self.points.append(self._tip)

    def _splice(self, payload: Json, choices: list[Choice], earlier: Earlier) -> list[bytes]:
        first = load_object(self.first_event)
        payload |= {key: first[key] for key in ("id", "created") if key in first}
        if usage := as_object(payload.get("usage")):
            self._mend_usage(usage, earlier)
        for choice, written in zip(choices, payload["choices"], strict=True):
            if written.get("prompt_token_ids"):
                written["prompt_token_ids"] = None
            if not self._leave_out_owed(choice, written) and not choice.finish_reason:
                return []
        return [b"data: %b\n\n" % orjson.dumps(payload)]

    def _leave_out_owed(self, choice: Choice, written: Json) -> bool:
        """Gives whether anything is left of the event."""
        parts, ids = list(choice.parts()), choice.token_ids or []
        if parts and self._gap:
            parts[0], self._gap = (parts[0][0], self._gap + parts[0][1]), ""
        owed, new = dict(self._owed), dict[Part, str]()
        for part, text in parts:
            due = owed.pop(part, "")
            if not (text.startswith(due) or due.startswith(text)):
                raise Diverged
            new[part] = text[len(due) :]
            owed |= {part: due[len(text) :]} if len(due) > len(text) else {}
        num_repeated = min(len(ids), len(self._owed_ids))
        if (owed and any(new.values())) or ids[:num_repeated] != [*self._owed_ids[:num_repeated]]:
            raise Diverged
        self._owed, self._owed_ids = owed, self._owed_ids[num_repeated:]
        self._record(choice.token_ids, parts, is_last=bool(choice.finish_reason))
        if num_repeated:
            written["token_ids"] = ids[num_repeated:]
        _write(written, new)
        return any(new.values()) or len(ids) > num_repeated

    def _mend_usage(self, usage: Json, earlier: Earlier) -> None:
        usage["prompt_tokens"] = num_prompt_tokens = self.num_prompt_tokens
        usage["completion_tokens"] = earlier.num_tokens + (usage.get("completion_tokens") or 0)
        usage["total_tokens"] = num_prompt_tokens + usage["completion_tokens"]
        output = as_object(usage.get("completion_tokens_details"))
        if output.get("reasoning_tokens") is not None:
            output["reasoning_tokens"] += earlier.num_reasoning_tokens
        prompt = as_object(usage.get("prompt_tokens_details"))
        if prompt.get("cached_tokens") is not None:
            self.found_tokens = prompt["cached_tokens"]
            prompt["cached_tokens"] = earlier.cached_tokens
        if prompt.get("created_cache_tokens") is not None:
            in_blocks = num_prompt_tokens - num_prompt_tokens % earlier.block_size
            prompt["created_cache_tokens"] = max(0, in_blocks - earlier.cached_tokens)


def _write(choice: Json, new: dict[Part, str]) -> None:
    """Puts these texts in place of the event's own. A call keeps the id that it first had."""
    holder = choice.get("delta", choice)
    for kind, keys in _TEXT_KEYS.items():
        for key in filter(holder.get, keys):
            holder[key] = new[kind]
            if not new[kind] and holder is not choice:
                del holder[key]
    if calls := holder.get("tool_calls"):
        for call in calls:
            function = as_object(call.get("function"))
            for key in filter(function.get, ("name", "arguments")):
                function[key] = new[call.get("index", 0), key]
            if function.get("name") == "":
                del function["name"]
                call.pop("id", None)
                call.pop("type", None)
        holder["tool_calls"] = [c for c in calls if any(as_object(c.get("function")).values())]
        if not holder["tool_calls"]:
            del holder["tool_calls"]
            if holder.get("content", "") is None:
                del holder["content"]
