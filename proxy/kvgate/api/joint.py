"""Whether a point can be cut at, and whether a continuation joins on to it.

Both are judged by the *raw* text of the tokens, which has what a parser holds back or swallows.
"""

from collections.abc import Sequence

from kvgate.api.answer import Answer, Diverged, Point, Stretch
from kvgate.api.deltas import Kind, Part, choices_of, prompt_ids_of
from kvgate.api.events import DONE, Events, data_of
from kvgate.api.usage import GIVEN_UP

# The end of the text is compared with the raw text of enough tokens to cover it in any script.
TAIL_TOKENS = 48
_TAIL_BYTES = 12
_HALF_CHARACTER = "\ufffd"


def holds_nothing_back(answer: Answer, point: Point, raw_tail: str) -> bool:
    assert point.kind is not None
    size = point.reasoning_bytes if point.kind is Kind.REASONING else point.text_bytes
    tail = bytes(answer.texts[point.kind][max(0, size - _TAIL_BYTES) : size])
    # Some tokenizers leave out the space that a text begins with.
    return raw_tail.encode().endswith(tail.lstrip() or tail)


def num_markers(stretch: Stretch, raw_tokens: Sequence[str]) -> int:
    """Of an event's tokens, those that open or close its reasoning, or come after it."""
    num_inside = 0
    for raw in raw_tokens:
        if raw.strip() in stretch.text or _HALF_CHARACTER in raw:
            num_inside += 1
        elif num_inside:
            break
    return len(raw_tokens) - num_inside


class Opening:
    """A continuation's stream up to its first text, which shows what its parser has made of it."""

    def __init__(self) -> None:
        self.prompt_ids = b""
        self.ids: list[int] = []
        self.part: Part | None = None
        self.text = ""
        self.is_whole = self.has_failed = False
        self._events = Events()

    def feed(self, chunk: bytes) -> None:
        for data in filter(None, map(data_of, self._events.feed(chunk))):
            if self.is_whole:
                return
            choices = [] if data == DONE else choices_of(data)
            self.prompt_ids = self.prompt_ids or prompt_ids_of(data)
            self.has_failed = choices is None or any(c.finish_reason in GIVEN_UP for c in choices)
            for choice in choices or ():
                self.ids += choice.token_ids or ()
                self.part, self.text = next(choice.parts(), (None, ""))
            self.is_whole = not choices or self.part is not None or self.has_failed

    def gap_after(self, point: Point, raw: str) -> str:
        """White space that the parser has dropped. Raises if it has mistaken where it is."""
        gap = raw[: max(0, raw.find(self.text))]
        if self.part is point.kind:
            return gap if gap.isspace() else ""
        if isinstance(self.part, Kind) and point.kind and self.text in raw and not gap.strip():
            raise Diverged  # only a marker changes the kind of text
        return ""
