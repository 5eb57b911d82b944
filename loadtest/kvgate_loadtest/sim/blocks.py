"""The KV block pool and its prefix cache, in vLLM's eviction order."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Block:
    key: int | None = None  # set once it is full: a hash of its tokens and of all before them
    num_holders: int = 1


class BlockPool:
    """A cached block that nobody holds counts as free, and is evicted when no blank one is left."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._num_blank = num_blocks
        self._idle: OrderedDict[Block, None] = OrderedDict()  # the next to be evicted comes first
        # As in vLLM, two sequences that compute the same block each keep their own copy.
        self._cached: dict[int, list[Block]] = {}

    @property
    def num_free_blocks(self) -> int:
        return self._num_blank + len(self._idle)

    def longest_hit(self, keys: Iterable[int]) -> list[Block]:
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
            block.num_holders += 1

    def allocate(self, count: int) -> list[Block]:
        num_blank = min(count, self._num_blank)
        self._num_blank -= num_blank
        for _ in range(count - num_blank):
            self._evict()
        return [Block() for _ in range(count)]

    def cache(self, block: Block, key: int) -> None:
        block.key = key
        self._cached.setdefault(key, []).append(block)

    def release(self, blocks: Sequence[Block]) -> None:
        """The tail goes first, so the head of a prompt, which more requests share, lasts longer."""
        for block in reversed(blocks):
            block.num_holders -= 1
            if block.num_holders:
                continue
            if block.key is None:
                self._num_blank += 1
            else:
                self._idle[block] = None

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        assert block.key is not None
        copies = self._cached[block.key]
        copies.remove(block)
        if not copies:
            del self._cached[block.key]
