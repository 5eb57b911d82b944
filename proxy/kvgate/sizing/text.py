"""Plain text layout for both reports."""

import re
import textwrap
from collections.abc import Sequence

_WIDTH = 100
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def paragraph(text: str, indent: str = "", hanging: str | None = None) -> str:
    # Flags stay whole, so that they can be copied.
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=hanging or indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def table(rows: Sequence[tuple[str, str]]) -> list[str]:
    width = max((len(name) for name, _ in rows), default=0)
    return [paragraph(value, f"  {name:<{width}}  ", " " * (width + 4)) for name, value in rows]


def printable(text: str) -> str:
    """Names come from servers and files, and must not steer the terminal."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)
