"""The KV block pool and its prefix cache, in vLLM's eviction order."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Block:
    """Groups of one kind take and free their blocks together, so one of these stands for all."""

    num_groups: int
    key: Hashable = None  # set once it is full: a hash of its tokens and of all before them
    num_holders: int = 1


class BlockPool:
    """A cached block that nobody holds counts as free, and is evicted when no blank one is left."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = self.num_free_blocks = self._num_blank = num_blocks
        self._idle: OrderedDict[Block, None] = OrderedDict()  # the next to be evicted comes first
        # As in vLLM, two sequences that compute the same block each keep their own copy.
        self._cached: dict[Hashable, list[Block]] = {}

    def longest_hit(self, keys: Iterable[Hashable]) -> list[Block]:
        hit = []
        for key in keys:
            if not (copies := self._cached.get(key)):
                break
            hit.append(copies[0])
        return hit

    def hold(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if not block.num_holders:
                del self._idle[block]
                self.num_free_blocks -= block.num_groups
            block.num_holders += 1

    def allocate(self, count: int, num_groups: int) -> list[Block]:
        self.num_free_blocks -= count * num_groups
        self._num_blank -= count * num_groups
        while self._num_blank < 0:
            self._evict()
        return [Block(num_groups) for _ in range(count)]

    def cache(self, block: Block, key: Hashable) -> None:
        block.key = key
        self._cached.setdefault(key, []).append(block)

    def release(self, blocks: list[Block]) -> None:
        """The tail goes first, so the head of a prompt, which more requests share, lasts longer."""
        for block in reversed(blocks):
            block.num_holders -= 1
            if block.num_holders:
                continue
            self.num_free_blocks += block.num_groups
            if block.key is None:
                self._num_blank += block.num_groups
            else:
                self._idle[block] = None

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        self._num_blank += block.num_groups
        copies = self._cached[block.key]
        copies.remove(block)
        if not copies:
            del self._cached[block.key]
