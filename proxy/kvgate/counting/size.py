"""Whether a request's prompts are too large to render and tokenize within our bounds."""

from collections.abc import Iterator
from typing import Any

from kvgate.api import Chat, Demand

MAX_CHARS = 8 << 20  # twice the text of a million tokens
MAX_MESSAGES = 10_000
# A template may indent each value by its depth, and parses the JSON in a tool call's arguments.
_CHARS_PER_INTRICACY = 8
_CHARS_PER_OBJECT = 32
_SURELY_SMALL_BYTES = MAX_CHARS // _CHARS_PER_OBJECT


def longest_of_oversized(demand: Demand) -> str | None:
    """If so, the start of their longest string, which alone may show that they cannot fit."""
    chats = [prompt for prompt in demand.prompts if isinstance(prompt, Chat)]
    size = _CHARS_PER_INTRICACY * demand.body.intricacy
    size += MAX_CHARS * (sum(len(chat.messages) for chat in chats) > MAX_MESSAGES)
    size += sum(len(prompt) for prompt in demand.prompts if isinstance(prompt, str))
    if demand.num_bytes <= _SURELY_SMALL_BYTES and size < MAX_CHARS:
        return None
    longest = max((each for each in demand.prompts if isinstance(each, str)), key=len, default="")
    for key, text in _strings([[chat.messages, chat.options] for chat in chats]):
        size += len(text)
        if key == "arguments":
            size += _CHARS_PER_OBJECT * sum(map(text.count, "[{,"))
        longest = max(longest, text, key=len)
    return longest[:MAX_CHARS] if size >= MAX_CHARS else None


def _strings(root: list[Any]) -> Iterator[tuple[str, str]]:
    """Each string, keys among them, with the key that it stands under."""
    pending: list[Any] = [root]
    while pending:
        container = pending.pop()
        if isinstance(container, dict):
            yield from (("", key) for key in container)
            pairs = iter(container.items())
        else:
            pairs = (("", value) for value in container if not isinstance(value, int))
        for key, value in pairs:
            if isinstance(value, str):
                yield key, value
            elif isinstance(value, dict | list):
                pending.append(value)
