"""Puts prompts with a shared prefix side by side, holding only two of them at a time.

It works like quicksort. Each prompt of a group is compared with one pivot, and filed by where it
parts from the pivot and by the block that it has there. Prompts that are filed together share a
longer prefix, and become a group in turn. So a prompt is read about once for each level of sharing
(system prompt, document, question), however long those are.
"""

import random
from collections.abc import Callable

import numpy as np
import xxhash

BLOCK_BYTES = 64  # about one of vLLM's blocks. A shorter prefix is not cached


def by_shared_prefix(items: list[int], prompt_of: Callable[[int], bytes]) -> list[int]:
    """A prompt comes before those that continue it. Ties keep their order."""
    draw = random.Random(0)
    ordered: list[int] = []
    stack = [(items, False)]  # groups, the next one last, and whether each is settled
    while stack:
        group, is_settled = stack.pop()
        if is_settled or len(group) <= 1:
            ordered += group
            continue
        pivot = prompt_of(draw.choice(group))
        branches: dict[tuple[int, bool, int], list[int]] = {}
        for item in group:
            branches.setdefault(_branch(prompt_of(item), pivot), []).append(item)
        in_order = sorted(branches, key=lambda branch: branch[:2])
        stack += [(branches.pop(branch), not branch[1]) for branch in reversed(in_order)]
    return ordered


def _branch(prompt: bytes, pivot: bytes) -> tuple[int, bool, int]:
    """The bytes shared in whole blocks, whether a whole block follows, and that block's hash."""
    length = min(len(prompt), len(pivot))
    differs = np.frombuffer(prompt, np.uint8, length) != np.frombuffer(pivot, np.uint8, length)
    shared = int(differs.argmax()) if differs.any() else length
    shared -= shared % BLOCK_BYTES
    block = prompt[shared : shared + BLOCK_BYTES]
    goes_on = len(block) == BLOCK_BYTES
    return shared, goes_on, xxhash.xxh3_64_intdigest(block) if goes_on else 0
