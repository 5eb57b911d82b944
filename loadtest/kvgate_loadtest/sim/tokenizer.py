"""The simulated model's tokenizer and chat template. They need no files.

A known word is one token. Other text is cut into pieces of up to three bytes, and such a piece's id
is its bytes behind a leading 1, so any text can be decoded again without a table.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from kvgate_loadtest.sim.engine import ANSWER_IDS
from kvgate_loadtest.words import WORDS

VOCABULARY_SIZE = 1 << 25
MEDIA_TOKENS = 256  # what an image, a sound or a video costs

_PIECE = re.compile(r" ?\w+|.", re.DOTALL)
_MAX_PIECE_BYTES = 3
_ANSWER = _PIECE.findall(
    " This reply comes from a simulated model, which says the same few words forever."
)
_START, _END, _MEDIA = 1, 2, 3
_TEXTS = {_START: "<|start|>", _END: "<|end|>", _MEDIA: "<|media|>"} | dict(
    enumerate(dict.fromkeys([*_ANSWER, *WORDS]), start=ANSWER_IDS.start)
)
_IDS = {text: token for token, text in _TEXTS.items()}


def encode(text: str) -> list[int]:
    tokens = []
    for piece in _PIECE.findall(text):
        if token := _IDS.get(piece):
            tokens.append(token)
        else:
            tokens.extend(_spell(piece.encode()))
    return tokens


def decode(tokens: Iterable[int]) -> str:
    return b"".join(map(_bytes_of, tokens)).decode(errors="replace")


def answer_ids(start: int, stop: int, *, ends: bool) -> list[int]:
    """An answer's tokens from `start` up to `stop`, of which the last `ends` it."""
    return [_IDS[_ANSWER[index % len(_ANSWER)]] for index in range(start, stop - ends)] + [
        _END
    ] * ends


def answer_text(start: int, stop: int) -> str:
    return decode(answer_ids(start, stop, ends=False))


def num_answered(prompt: list[int]) -> int:
    """How much of an answer a prompt ends with. Like a real model, this one goes on from there."""
    cycle = answer_ids(0, len(_ANSWER), ends=False)
    if prompt[-1] not in cycle:
        return 0
    count = cycle.index(prompt[-1]) + 1
    if prompt[-count:] != cycle[:count]:
        return 0
    while prompt[-count - len(cycle) : -count] == cycle:
        count += len(cycle)
    return count


def encode_chat(
    messages: list[dict[str, Any]],
    *,
    tools: list[Any] | None,
    add_generation_prompt: bool,
    continue_final_message: bool,
) -> list[int]:
    """Raises ValueError for a message that cannot be rendered."""
    if tools:
        messages = [{"role": "system", "content": orjson.dumps(tools).decode()}, *messages]
    tokens = []
    for message in messages:
        if not isinstance(role := message.get("role"), str):
            raise ValueError("Each message needs a role.")
        tokens += [_START, *encode(f"{role}\n"), *_encode_content(message.get("content"))]
        if calls := message.get("tool_calls"):
            tokens += encode(orjson.dumps(calls).decode())
        tokens.append(_END)
    if continue_final_message:
        return tokens[:-1]
    return [*tokens, _START, *encode("assistant\n")] if add_generation_prompt else tokens


def _encode_content(content: Any) -> Iterator[int]:
    for part in content if isinstance(content, list) else [content or ""]:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)} | {"thinking": str(text)}:
                yield from encode(text)
            case {"image_url": _} | {"audio_url": _} | {"input_audio": _} | {"video_url": _}:
                yield from [_MEDIA] * MEDIA_TOKENS
            case _:
                raise ValueError("A message's content must be text or a list of known parts.")


def _spell(data: bytes) -> Iterator[int]:
    for start in range(0, len(data), _MAX_PIECE_BYTES):
        yield int.from_bytes(b"\x01" + data[start : start + _MAX_PIECE_BYTES])


def _bytes_of(token: int) -> bytes:
    if token in _TEXTS:
        return _TEXTS[token].encode()
    spelt = token.to_bytes(4).lstrip(b"\0")
    return spelt[1:] if spelt.startswith(b"\x01") else b""
