"""Remembers the token ids of recent turns, so that a conversation pays for its new turn only.

A tokenizer splits text at its special tokens before it does anything else. So text can be cut
just before one, and the pieces encoded apart, unless that token reaches into its neighbours.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

_ENTRY_OVERHEAD_BYTES = 250


class PieceCache:
    """A hit must equal the text, so that no request can plant ids for another. Thread-safe."""

    def __init__(self, marker: str, max_bytes: int = 64 << 20) -> None:
        self.num_bytes = 0
        self._marker = marker
        self._max_bytes = max_bytes
        self._entries: OrderedDict[int, tuple[str, bytes]] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, text: str, encode: Callable[[str], bytes]) -> bytes:
        return b"".join([self._encode_piece(piece, encode) for piece in self._cut(text)])

    def _cut(self, text: str) -> Iterator[str]:
        start = 0
        while (end := text.find(self._marker, start + 1)) >= 0:
            yield text[start:end]
            start = end
        yield text[start:]

    def _encode_piece(self, piece: str, encode: Callable[[str], bytes]) -> bytes:
        key = xxh3_64_intdigest(piece.encode())  # several times faster than a string's own hash
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None and entry[0] == piece:
                self._entries.move_to_end(key)
                return entry[1]
        ids = encode(piece)
        size = _size(piece, ids)
        with self._lock:
            # One huge prompt must not push every conversation out.
            if size <= self._max_bytes // 16 and key not in self._entries:
                self._entries[key] = piece, ids
                self.num_bytes += size
                while self.num_bytes > self._max_bytes:
                    self.num_bytes -= _size(*self._entries.popitem(last=False)[1])
        return ids


def _size(piece: str, ids: bytes) -> int:
    return sys.getsizeof(piece) + len(ids) + _ENTRY_OVERHEAD_BYTES


def choose_marker(added_tokens: Sequence[Any], chats: str) -> str | None:
    """The token to cut at: the most frequent in `chats` of those that always stand alone."""
    if any(token.single_word for token in added_tokens):
        return None
    used = [token for token in added_tokens if token.special and token.content in chats]
    used.sort(key=lambda token: -chats.count(token.content))
    for token in used:
        marker: str = token.content
        if not token.normalized and not any(_disturbs(other, marker) for other in added_tokens):
            return marker
    return None


def _disturbs(token: Any, marker: str) -> bool:
    """Whether a match of `token` can span a cut made just before `marker`."""
    text = token.content
    tails = (text[start:] for start in range(0 if token.lstrip else 1, len(text)))
    return any(tail.startswith(marker) or marker.startswith(tail) for tail in tails)
