"""Recorded agent conversations: one request to a line, with the ids of its prompt's blocks."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kvgate_loadtest.jsonl import InputError, count_in, is_whole, number_in, read_rows
from kvgate_loadtest.workloads.model import Conversation, Span, Turn

BLOCK_TOKENS = 64
MAX_PROMPT_TOKENS = 10_000_000
MAX_TURNS = 20
MAX_PAUSE_SECONDS = 60.0
START_SPREAD_SECONDS = 60.0
# Block ids are local to a conversation, but agents of one kind start with the same tools.
COMMON_TOKENS = 12_000
AGENT_MAX_TOKENS = 32_000


@dataclass(frozen=True, slots=True)
class _Row:
    conversation: str
    is_main_agent: bool
    num_prompt_tokens: int
    num_output_tokens: int
    pause_before_seconds: float
    block_runs: list[range]


def from_recording(path: Path, *, count: int, seed: int = 1) -> list[Conversation]:
    """The main agent's first turns, in `count` conversations that the seed chooses."""
    recorded: defaultdict[str, list[_Row]] = defaultdict(list)
    for row in read_rows(path, _parse_row):
        if row.is_main_agent and len(recorded[row.conversation]) < MAX_TURNS:
            recorded[row.conversation].append(row)
    if len(recorded) < count:
        raise InputError(f"{path}: {count} conversations are wanted, and it has {len(recorded)}")
    rng, ids = random.Random(seed), itertools.count(COMMON_TOKENS)

    def new_span(num_tokens: int) -> Span:
        return Span(next(ids), num_tokens)

    return [
        Conversation("agents", rng.uniform(0, START_SPREAD_SECONDS), _turns(rows, new_span))
        for rows in rng.sample(list(recorded.values()), count)
    ]


def _turns(rows: list[_Row], new_span: Callable[[int], Span]) -> tuple[Turn, ...]:
    first_blocks = itertools.islice(
        itertools.chain(*rows[0].block_runs), COMMON_TOKENS // BLOCK_TOKENS
    )
    common = {block: Span(index, BLOCK_TOKENS) for index, block in enumerate(first_blocks)}
    span_of = cache(lambda block: common.get(block) or new_span(BLOCK_TOKENS))
    pauses = [min(row.pause_before_seconds, MAX_PAUSE_SECONDS) for row in rows[1:]]
    return tuple(
        Turn(
            (
                *map(span_of, itertools.chain(*row.block_runs)),
                new_span(row.num_prompt_tokens % BLOCK_TOKENS),
            ),
            max(1, row.num_output_tokens),
            max(AGENT_MAX_TOKENS, row.num_output_tokens),
            pause,
            resends_history=False,
        )
        for row, pause in zip(rows, [*pauses, 0.0], strict=True)
    )


def _parse_row(row: dict[str, Any]) -> _Row:
    if not isinstance(row.get("session"), str):
        raise ValueError("`session` must be text")
    num_prompt_tokens, runs = count_in(row, "in"), row.get("hash_runs")
    if not 0 < num_prompt_tokens <= MAX_PROMPT_TOKENS:
        raise ValueError(f"`in` must be from 1 to {MAX_PROMPT_TOKENS:,}")
    if not isinstance(runs, list) or not all(map(_is_run, runs)):
        raise ValueError("`hash_runs` must be a list of [first id, count]")
    if (num_blocks := sum(count for _, count in runs)) != num_prompt_tokens // BLOCK_TOKENS:
        raise ValueError(
            f"{num_prompt_tokens} tokens make {num_prompt_tokens // BLOCK_TOKENS} whole blocks of"
            f" {BLOCK_TOKENS}, but `hash_runs` has {num_blocks}"
        )
    return _Row(
        row["session"],
        row.get("sub_agent") is None,
        num_prompt_tokens,
        count_in(row, "out"),
        0.0 if row.get("think_time") is None else number_in(row, "think_time"),
        [range(int(first), int(first + count)) for first, count in runs],
    )


def _is_run(run: object) -> bool:
    return isinstance(run, list) and len(run) == 2 and all(map(is_whole, run)) and run[1] >= 0
