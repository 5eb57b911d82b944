"""Cuts a stream of server-sent events into whole events."""

import re

_EVENT_END = re.compile(rb"\n\r?\n")
_DATA_LINE = re.compile(rb"^data: ?([^\r\n]*)", re.MULTILINE)
DONE = b"[DONE]"


class Events:
    def __init__(self) -> None:
        self.partial = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """Those that `chunk` completes."""
        buffer = self.partial
        if not buffer and chunk.find(b"\n") == len(chunk) - 2 and chunk.endswith(b"\n\n"):
            return [chunk]
        searched = max(0, len(buffer) - 2)
        buffer += chunk
        events, start = [], 0
        for match in _EVENT_END.finditer(buffer, searched):
            events.append(bytes(buffer[start : match.end()]))
            start = match.end()
        del buffer[:start]
        return events


def data_of(event: bytes) -> bytes:
    """Empty for a comment."""
    is_bare = event.startswith(b"data: ") and event.find(b"\n") == len(event) - 2
    return event[6:-2].rstrip(b"\r") if is_bare else b"\n".join(_DATA_LINE.findall(event))
