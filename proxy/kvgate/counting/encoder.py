"""Text to token ids, by the fastest way that proves equal to the tokenizer's own."""

import logging
import math
import os
import re
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kvgate.admission.messages import TOKEN_BYTES
from kvgate.counting.pieces import PieceCache, choose_marker
from kvgate.counting.slices import SLICE_CHARS, slice_rules, slices

log = logging.getLogger(__name__)

Encode = Callable[[str], bytes]

QUICK_CHARS = 32 << 10  # fastokens takes a fraction of a millisecond over this much ordinary text
# fastokens encodes this much about as fast as the piece cache would cut and store it.
_UNCACHED_CHARS = 8 << 10
# One word takes the tokenizer some fifty times its length in memory.
_MAX_UNCUT_CHARS = 1 << 20


class TooLong(Exception):
    """Counting has stopped, since the text has at least this many tokens."""

    def __init__(self, num_tokens: int) -> None:
        self.num_tokens = num_tokens


class Encoder:
    def __init__(self, backend: Any, samples: Sequence[str], chats: Sequence[str]) -> None:
        """`backend` is a `tokenizers.Tokenizer`, which becomes ours.

        The fast paths are tried on `samples` of awkward text and on rendered `chats`.
        """
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.prefix, self.suffix = _special_tokens(backend)

        added = list(backend.get_added_tokens_decoder().values())
        marker = choose_marker(added, "".join(chats))
        tokens = [marker or "", *(token.content for token in added[:4] + added[-4:])]
        around = [f"{text}{token}{text}{token} " for token in tokens for text in samples]
        expected = {text: self._encode_slowly(text) for text in (*samples, *chats, *around)}

        self._pieces: PieceCache | None = None
        if marker is not None:
            trial = PieceCache(marker)
            if _agrees(lambda text: trial.encode(text, self._encode_slowly), expected):
                self._pieces = PieceCache(marker)
        self._slice_rule: re.Pattern[str] | None = None
        for rule in slice_rules(added):
            if _agrees(partial(_in_slices, self._encode_slowly, rule, 1), expected):
                self._slice_rule = rule
                break
        fast = _load_fastokens(backend)
        self._fast = fast if fast is not None and _agrees(fast, expected) else None

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    @property
    def fast_paths(self) -> list[str]:
        paths = {"fastokens": self._fast, "piece cache": self._pieces}
        return [name for name, path in paths.items() if path is not None]

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool,
        quickly: bool = False,
        max_tokens: float = math.inf,
    ) -> bytes:
        """Raises ValueError rather than take long with `quickly`, or take much memory without.

        May raise `TooLong` once it has found over `max_tokens`.
        """
        if quickly and self._fast is not None:
            encode = _rationed(self._fast)
        else:
            encode = self._encode_surely
            if len(text) > min(SLICE_CHARS, max_tokens):
                encode = _limited(encode, max_tokens)
            if len(text) > SLICE_CHARS and self._slice_rule is not None:
                encode = partial(_in_slices, encode, self._slice_rule, SLICE_CHARS)
        if self._pieces is None or (quickly and len(text) <= _UNCACHED_CHARS and self.is_fast):
            ids = encode(text)
        else:
            ids = self._pieces.encode(text, encode)
        return self.prefix + ids + self.suffix if add_special_tokens else ids

    def _encode_surely(self, text: str) -> bytes:
        if self._fast is not None:
            try:
                return self._fast(text)
            except ValueError:
                log.debug("fastokens refused a text; using the tokenizer itself")
        return self._encode_slowly(text)

    def _encode_slowly(self, text: str) -> bytes:
        # Unlike `encode`, the batch call releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return array("I", encoding.ids).tobytes()


def _rationed(encode: Encode) -> Encode:
    num_chars = 0

    def encode_some(text: str) -> bytes:
        nonlocal num_chars
        num_chars += len(text)
        if num_chars > QUICK_CHARS:
            raise ValueError("too much new text")
        return encode(text)

    return encode_some


def _limited(encode: Encode, max_tokens: float) -> Encode:
    num_tokens = 0

    def encode_some(text: str) -> bytes:
        nonlocal num_tokens
        if len(text) > 2 * SLICE_CHARS:
            # It has no safe place to cut. Cutting it anywhere still shows if it is far too long.
            roughly = num_tokens
            for start in range(0, len(text), SLICE_CHARS):
                roughly += len(encode(text[start : start + SLICE_CHARS])) // TOKEN_BYTES
                if roughly > max_tokens:
                    raise TooLong(roughly)
            if len(text) > _MAX_UNCUT_CHARS:
                raise ValueError("too much text in one piece")
        ids = encode(text)
        num_tokens += len(ids) // TOKEN_BYTES
        if num_tokens > max_tokens:
            raise TooLong(num_tokens)
        return ids

    return encode_some


def _in_slices(encode: Encode, rule: re.Pattern[str], size: int, text: str) -> bytes:
    return b"".join(map(encode, slices(text, rule, size)))


def _special_tokens(backend: Any) -> tuple[bytes, bytes]:
    """What `add_special_tokens` puts before and after a text."""
    encoding = backend.encode("a", add_special_tokens=True)
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    ids = array("I", encoding.ids)
    return ids[: own[0]].tobytes(), ids[own[-1] + 1 :].tobytes()


def _load_fastokens(backend: Any) -> Encode | None:
    # Its worker threads spin while they wait, which costs more CPU than they save.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    try:
        import fastokens  # type: ignore[import-untyped]

        tokenizer = fastokens.Tokenizer.from_json_str(backend.to_str())
    except Exception as error:  # not installed, or a kind of tokenizer that it lacks
        log.debug("fastokens is not used: %s", error)
        return None
    return lambda text: tokenizer.encode_batch_flat([text])[0]


def _agrees(encode: Encode, expected: dict[str, bytes]) -> bool:
    """No wrong ids, and few errors: an error only sends its own request the slow way."""
    num_errors = 0
    for text, ids in expected.items():
        try:
            if encode(text) != ids:
                return False
        except ValueError:
            num_errors += 1
    return num_errors <= len(expected) // 4
