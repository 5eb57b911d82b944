"""Cuts a huge text between words, so that no one step holds the GIL or much memory for long.

Most tokenizers never join a word to the space or the full stop after it. Whether this one does
is tried at start-up.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

SLICE_CHARS = 1 << 17

_LETTER = r"[^\W\d_]"
# Each matches the letter after which to cut. The first also serves scripts without spaces.
_RULES = (
    re.compile(rf"{_LETTER}(?= {_LETTER}|[,.\uff0c\u3002])"),
    re.compile(rf"{_LETTER}(?= {_LETTER})"),
)


def slice_rules(added_tokens: Sequence[Any]) -> list[re.Pattern[str]]:
    """The rules that can never cut into an added token, or part it from a space that it takes."""
    if any(token.single_word for token in added_tokens):
        return []
    texts = [token.content + (" a" if token.rstrip else "") for token in added_tokens]
    return [rule for rule in _RULES if not any(map(rule.search, texts))]


def slices(text: str, rule: re.Pattern[str], size: int) -> Iterator[str]:
    start = 0
    # A bounded search, since one that fails holds the GIL too.
    for position in range(size, len(text), size):
        match = rule.search(text, position, position + max(size // 16, 4))
        if match and match.end() > start:
            yield text[start : match.end()]
            start = match.end()
    yield text[start:]
