"""Replay of a trace in Mooncake's format: one JSON object to a line, one request to an object."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvgate_loadtest.jsonl import InputError, count_in, is_whole, number_in, read_rows
from kvgate_loadtest.workloads.model import (
    CHAT_PATIENCE_SECONDS,
    UNSCALED,
    Conversation,
    Sizes,
    Span,
    Turn,
)

TRACE_BLOCK_TOKENS = 512


@dataclass(frozen=True, slots=True)
class _Row:
    timestamp_ms: float
    input_length: int
    output_length: int
    hash_ids: list[int]


def from_trace(
    path: Path,
    *,
    max_rows: int | None = None,
    sizes: Sizes = UNSCALED,
    block_tokens: int = TRACE_BLOCK_TOKENS,
    whole_blocks: bool = False,
    max_prompt_tokens: int | None = None,
) -> list[Conversation]:
    """One chat for each of the first `max_rows` rows. `sizes.load` multiplies the recorded pace.

    `whole_blocks` rounds each prompt up to its last block's end. Prompts that are longer than
    `max_prompt_tokens` once scaled are left out.
    """
    all_rows = read_rows(path, lambda row: _parse_row(row, block_tokens))
    rows = list(itertools.islice(all_rows, max_rows))
    if not rows:
        raise InputError(f"{path}: the trace has no rows")
    first_ms = min(row.timestamp_ms for row in rows)
    chats = []
    for row in rows:
        spans = _spans(row, block_tokens, sizes.prompt, whole_blocks)
        if max_prompt_tokens and sum(span.num_tokens for span in spans) > max_prompt_tokens:
            continue
        answer = max(2, int(row.output_length * sizes.answer))
        turn = Turn(spans, answer, max(answer, sizes.max_tokens))
        at = (row.timestamp_ms - first_ms) / (1000 * sizes.load)
        chats.append(Conversation("chat", at, (turn,), patience_seconds=CHAT_PATIENCE_SECONDS))
    if not chats:
        raise InputError(f"{path}: every prompt is longer than {max_prompt_tokens} tokens")
    return chats


def _spans(row: _Row, block_tokens: int, scale: float, whole_blocks: bool) -> tuple[Span, ...]:
    lengths = [block_tokens] * len(row.hash_ids)
    if not whole_blocks:
        lengths[-1] = row.input_length - block_tokens * (len(lengths) - 1)
    return tuple(
        Span(hash_id, max(1, round(length * scale)))
        for hash_id, length in zip(row.hash_ids, lengths, strict=True)
    )


def _parse_row(row: dict[str, Any], block_tokens: int) -> _Row:
    timestamp_ms = number_in(row, "timestamp")
    input_length, output_length = count_in(row, "input_length"), count_in(row, "output_length")
    hash_ids = row.get("hash_ids")
    if not isinstance(hash_ids, list) or not all(map(is_whole, hash_ids)):
        raise ValueError("`hash_ids` must be a list of integers")
    if not input_length:
        raise ValueError("`input_length` must be at least 1")
    if len(hash_ids) != (num_blocks := -(-input_length // block_tokens)):
        raise ValueError(
            f"{input_length} tokens make {num_blocks} blocks of {block_tokens}, but `hash_ids`"
            f" has {len(hash_ids)}; does the trace use another block size?"
        )
    return _Row(timestamp_ms, input_length, output_length, [int(item) for item in hash_ids])
