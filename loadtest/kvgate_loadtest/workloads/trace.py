"""Replay of a trace, with one request to a row.

Rows are kept as columns of numbers, and become conversations one at a time as they are sent.
"""

import hashlib
import itertools
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kvgate_loadtest.jsonl import InputError
from kvgate_loadtest.workloads.model import (
    CHAT_PATIENCE_SECONDS,
    UNSCALED,
    Conversation,
    Sizes,
    Span,
    Turn,
)
from kvgate_loadtest.workloads.shape import Shape, Spread
from kvgate_loadtest.workloads.trace_clock import Clock
from kvgate_loadtest.workloads.trace_rows import BURSTGPT, Row, TimeUnit, open_trace

_MAX_TOKENS = 10_000_000  # in a prompt or an answer; more is a misread column
_ROUNDING_WORTH_A_NOTE = 0.02


@dataclass(slots=True)
class Replay:
    """The requests, already scaled, in the file's order."""

    sizes: Sizes
    block_tokens: int | None  # as recorded; None if the trace has no hash ids
    time_unit: TimeUnit | None = None  # None if it has dates
    notes: list[str] = field(default_factory=list)  # how the file was read
    starts: "array[float]" = field(default_factory=lambda: array("d"))  # in seconds
    prompts: "array[int]" = field(default_factory=lambda: array("q"))  # in tokens
    answers: "array[int]" = field(default_factory=lambda: array("q"))
    # Request i has the blocks from block_bounds[i] up to block_bounds[i + 1].
    block_ids: "array[int]" = field(default_factory=lambda: array("Q"))
    block_bounds: "array[int]" = field(default_factory=lambda: array("q", [0]))

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Conversation]:
        return map(self.conversation, range(len(self)))

    def by_time(self) -> Iterator[int]:
        return map(int, np.argsort(self.starts, kind="stable"))

    def conversation(self, index: int) -> Conversation:
        spans = tuple(itertools.starmap(Span, self._blocks(index)))
        answer = self.answers[index]
        turn = Turn(spans, answer, max(answer, self.sizes.max_tokens))
        return Conversation(
            "chat", self.starts[index], (turn,), patience_seconds=CHAT_PATIENCE_SECONDS
        )

    def scaled(self, num_tokens: int) -> int:
        return max(1, round(num_tokens * self.sizes.prompt))

    def shape(self) -> Shape:
        """What `shape_of` gives, without an object for each request and block."""
        prompts, answers = np.asarray(self.prompts), np.asarray(self.answers)
        return Shape(
            prompt_tokens=_spread(prompts),
            answer_tokens=_spread(answers),
            longest_request_tokens=int((prompts + answers).max()),
            shared_share=round(self._num_shared_tokens() / int(prompts.sum()), 3),
        )

    def digest(self) -> str:
        """Equal for equal traffic, however the file was saved."""
        digest = hashlib.sha256()
        for column in (self.starts, self.prompts, self.answers, self.block_ids, self.block_bounds):
            digest.update(column)
        return digest.hexdigest()

    def _blocks(self, index: int) -> list[tuple[int, int]]:
        """Each one's id and tokens."""
        if self.block_tokens is None:
            return [(index, self.prompts[index])]
        *whole, last = self.block_ids[self.block_bounds[index] : self.block_bounds[index + 1]]
        size = self.scaled(self.block_tokens)
        return [*((each, size) for each in whole), (last, self.prompts[index] - size * len(whole))]

    def _num_shared_tokens(self) -> int:
        if self.block_tokens is None:
            return 0
        prefixes, lengths = array("q"), array("q")
        for index in range(len(self)):
            prefix = 0
            for block in self._blocks(index):
                prefixes.append(prefix := hash((prefix, block)))
                lengths.append(block[1])
        _, firsts = np.unique(prefixes, return_index=True)
        return sum(self.prompts) - int(np.asarray(lengths)[firsts].sum())


def from_trace(
    path: Path,
    *,
    max_rows: int | None = None,
    sizes: Sizes = UNSCALED,
    time_unit: TimeUnit | None = None,
    block_tokens: int | None = None,
    whole_blocks: bool = False,
    max_prompt_tokens: int | None = None,
) -> Replay:
    """One chat for each of the first `max_rows` rows. `sizes.load` multiplies the recorded pace.

    `time_unit` and `block_tokens` replace the format's own. `whole_blocks` rounds each prompt up to
    its last block's end. Prompts that are longer than `max_prompt_tokens` once scaled are left out.
    """
    kind, rows = open_trace(path, block_tokens)
    if kind.block_tokens is None and (block_tokens or whole_blocks):
        flag = "--block-tokens" if block_tokens else "--whole-blocks"
        raise InputError(f"{flag} does not apply to {path}: {kind.name}'s format has no hash ids")
    replay = Replay(sizes, block_tokens or kind.block_tokens)
    clock = Clock(path, kind, time_unit, sizes.load, block_size_given=block_tokens is not None)
    left_out: Counter[str] = Counter()
    for row in itertools.islice(rows, max_rows):
        if max(row.prompt_tokens, row.answer_tokens) > _MAX_TOKENS:
            raise InputError(f"{path}, line {row.line}: a length is over {_MAX_TOKENS:,} tokens")
        if not row.prompt_tokens or (kind is BURSTGPT and not row.answer_tokens):
            left_out["had 0 tokens, as failed requests do"] += 1
            continue
        time = clock.read(row)
        num_tokens = _prompt_tokens(replay, row, whole_blocks)
        if max_prompt_tokens and num_tokens > max_prompt_tokens:
            left_out[f"had a prompt longer than {max_prompt_tokens:,} tokens"] += 1
            continue
        replay.starts.append(time)
        replay.prompts.append(num_tokens)
        replay.answers.append(max(2, int(row.answer_tokens * sizes.answer)))
        if row.hash_ids:
            replay.block_ids.extend([int(each) % 2**64 for each in row.hash_ids])
            replay.block_bounds.append(len(replay.block_ids))
    reasons = ", and ".join(f"{count:,} {reason}" for reason, count in left_out.items())
    if not replay:
        raise InputError(f"{path}: the trace has no rows{reasons and f' to replay: {reasons}'}")
    replay.time_unit, replay.notes = clock.settle(replay.starts)
    if left_out:
        replay.notes.append(f"Rows left out: {reasons}.")
    replay.notes += _rounding_notes(replay)
    return replay


def _prompt_tokens(replay: Replay, row: Row, whole_blocks: bool) -> int:
    """Blocks are scaled one by one, so that equal ids keep equal text."""
    if (size := replay.block_tokens) is None:
        return replay.scaled(row.prompt_tokens)
    num_whole = len(row.hash_ids) - 1
    last = size if whole_blocks else row.prompt_tokens - size * num_whole
    return replay.scaled(size) * num_whole + replay.scaled(last)


def _rounding_notes(replay: Replay) -> list[str]:
    if (size := replay.block_tokens) is None:
        return []
    scale = replay.scaled(size) / size
    if abs(scale / replay.sizes.prompt - 1) <= _ROUNDING_WORTH_A_NOTE:
        return []
    return [f"A block of {size} tokens becomes {replay.scaled(size)}: a prompt scale of {scale:g}."]


def _spread(values: "np.typing.NDArray[np.int64]") -> Spread:
    places = [len(values) // 2, len(values) * 95 // 100, len(values) - 1]
    return Spread(*np.partition(values, places)[places].tolist())
