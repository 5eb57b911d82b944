"""One sequence's blocks, in each kind of layer. Positions and counts are in blocks.

Full attention keeps every block. A window or a state keeps only its last blocks, and caches them
only where a later request is likely to resume: at the end of the prompt, and at a *junction*, where
a prompt was seen to part from an earlier one.
"""

from collections.abc import Iterable

from kvgate_loadtest.sim.blocks import Block, BlockPool
from kvgate_loadtest.sim.config import EngineConfig


class Tail:
    """The blocks of the window layers, or of the state layers."""

    def __init__(self, config: EngineConfig, num_groups: int, *, is_state: bool) -> None:
        self.num_groups = num_groups
        self.is_state = is_state
        self.reach_tokens = 1 if is_state else config.layout.window - 1
        self.span = -(-self.reach_tokens // config.block_size)  # what a hit needs
        self.blocks: dict[int, Block] = {}  # by position

    def before(self, end: int) -> range:
        return range(max(0, end - self.span), end)

    def missing(self, end: int) -> range:
        """The positions to allocate, for a sequence that now reaches `end`."""
        have = next(reversed(self.blocks), -1) + 1
        return range(max(have, end - 1) if self.is_state else have, end)


class Tables:
    def __init__(
        self, config: EngineConfig, pool: BlockPool, keys: list[int], num_prompt_tokens: int
    ) -> None:
        self._config, self._pool = config, pool
        self._keys = keys  # of every block that the sequence will fill
        self._num_prompt_tokens = num_prompt_tokens
        self._num_full_groups, *others = config.layout.num_groups
        kinds = zip(others, (False, True), strict=True)
        self._tails = [Tail(config, count, is_state=kind) for count, kind in kinds if count]
        self._blocks: list[Block] = []
        self._num_keyed = 0
        self._resume_points: list[int] = []

    def try_start(self, num_tokens: int) -> int | None:
        """Take the cached prefix, if the whole sequence would fit. Gives its tokens."""
        size, pool = self._config.block_size, self._pool
        # The last token is always computed, since its logits are needed.
        hit = pool.longest_hit(self._keys[: (num_tokens - 1) // size])
        junction, tail_hits = len(hit), []
        for end in range(junction, -1, -1):
            tail_hits = [self._tail_hit(tail, end) for tail in self._tails]
            if all(len(h) == len(t.before(end)) for t, h in self._pairs(tail_hits)):
                break
        del hit[end:]
        length = -(-num_tokens // size)
        needed = self._num_full_groups * (length - end)
        for tail in self._tails:
            most = end + 1 if tail.is_state else min(length, self._config.max_window_blocks)
            needed += tail.num_groups * max(0, most - end)
        reused = [block for blocks in (hit, *tail_hits) for block in blocks]
        needed += sum(block.num_groups for block in reused if not block.num_holders)
        if needed > pool.num_free_blocks:
            return None
        pool.hold(reused)
        self._blocks, self._num_keyed = hit, end
        for tail, blocks in self._pairs(tail_hits):
            tail.blocks = dict(zip(tail.before(end), blocks, strict=True))
        self._resume_points = [(self._num_prompt_tokens - 1) // size, junction]
        return end * size

    def chunk_tokens(self, computed: int, wanted: int, num_tokens: int) -> int:
        """A state can be cached only where a step ends, so a prefill stops at such places."""
        if not (self._keys and self._config.layout.num_state_layers):
            return wanted
        size, end = self._config.block_size, computed + wanted
        if end < num_tokens and size <= self._config.max_num_batched_tokens:
            end -= end % size
        stops = [point * size for point in self._resume_points if point * size > computed]
        return max(0, min([end, *stops]) - computed)

    def try_grow(self, computed: int, num_tokens: int) -> bool:
        """Free what has slid out of reach, then make room for `num_tokens` if there is any."""
        size, pool = self._config.block_size, self._pool
        end = -(-num_tokens // size)
        num_new = max(0, end - len(self._blocks))
        needed = self._num_full_groups * num_new
        growth = []
        for tail in self._tails:
            fixed = tail.is_state and not self._config.prefix_caching
            growth.append(tail.missing(1 if fixed else end))
            needed += tail.num_groups * len(growth[-1])
            if not fixed:
                self._slide(tail, computed)
        if needed > pool.num_free_blocks:
            return False
        self._blocks += pool.allocate(num_new, self._num_full_groups)
        for tail, positions in zip(self._tails, growth, strict=True):
            blocks = pool.allocate(len(positions), tail.num_groups)
            tail.blocks.update(zip(positions, blocks, strict=True))
        self._cache(min(num_tokens // size, len(self._keys)))
        return True

    def release(self) -> None:
        self._pool.release(self._blocks)
        self._blocks = []
        for tail in self._tails:
            self._pool.release(list(tail.blocks.values()))
            tail.blocks = {}

    def _pairs(self, tail_hits: list[list[Block]]) -> Iterable[tuple[Tail, list[Block]]]:
        return zip(self._tails, tail_hits, strict=True)

    def _tail_hit(self, tail: Tail, end: int) -> list[Block]:
        return self._pool.longest_hit((tail.is_state, self._keys[i]) for i in tail.before(end))

    def _slide(self, tail: Tail, computed: int) -> None:
        size = self._config.block_size
        first = (computed - tail.reach_tokens) // size
        if tail.is_state and computed // size > self._num_prompt_tokens // size:
            first = computed // size - 1  # the answer's last whole state is kept, for a next turn
        gone = []
        while tail.blocks and (position := next(iter(tail.blocks))) < first:
            gone.append(tail.blocks.pop(position))
        self._pool.release(gone)

    def _cache(self, num_full: int) -> None:
        """Full blocks can be shared from now, before they are computed, as in vLLM."""
        for position in range(self._num_keyed, num_full):
            key = self._keys[position]
            self._pool.cache(self._blocks[position], key)
            for tail in self._tails:
                wanted = any(0 < point - position <= tail.span for point in self._resume_points)
                if wanted and position in tail.blocks:
                    self._pool.cache(tail.blocks[position], (tail.is_state, key))
        self._num_keyed = max(self._num_keyed, num_full)
