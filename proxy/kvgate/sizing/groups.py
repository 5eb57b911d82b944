"""How vLLM arranges layers into one pool of blocks, and how many blocks a sequence takes.

Layers of one kind form groups, and a block holds one page for each layer of some group. So pages
are made equal in size, and a group with fewer layers than the largest wastes the rest of its block.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kvgate.admission.engine.footprint import Footprint
from kvgate.sizing.layers import Attention, LayerCache, State

BLOCK_TOKENS = 64
_LATENT_HYBRID_BLOCK_TOKENS = 128
# With prefix caching: the running state, the last block's, and a checkpoint within a prompt.
_STATE_BLOCKS = 3
# The 8-bit format of sparse latent attention adds scales, and keeps the positions in 16 bits.
_PACKED_LATENT_BYTES = 656
_SIMILAR_COUNTS = 1.5


@dataclass(frozen=True, slots=True)
class CacheFormat:
    tensor_parallel_size: int
    kv_element_bytes: int
    model_element_bytes: int
    packs_sparse_latent: bool
    in_flight_tokens: int  # in all the batches that run at once


@dataclass(frozen=True, slots=True)
class Group:
    footprint: Footprint  # in tokens of this group's blocks
    block_tokens: int
    page_bytes: dict[int, int]  # on one GPU, by layer

    def num_blocks(self, num_tokens: int) -> int:
        """The most that one sequence of this length ever holds."""
        return math.ceil(self.footprint.room(num_tokens) / self.block_tokens)


def token_bytes(cache: Attention, form: CacheFormat) -> int:
    """On one GPU, which needs at least one KV head, or its own copy of the latent."""
    if cache.is_sparse and form.kv_element_bytes == 1 and form.packs_sparse_latent:
        return _PACKED_LATENT_BYTES + cache.index_bytes
    num_heads = max(cache.num_kv_heads // form.tensor_parallel_size, 1)
    return num_heads * cache.head_elements * form.kv_element_bytes + cache.index_bytes


def make_groups(caches: Sequence[LayerCache], form: CacheFormat) -> list[Group]:
    attention = [cache for cache in caches if isinstance(cache, Attention)]
    states = [cache for cache in caches if isinstance(cache, State)]
    widest = max(token_bytes(cache, form) for cache in attention)
    block_tokens = BLOCK_TOKENS
    if states:  # blocks grow until a page of attention can hold a state
        step = _LATENT_HYBRID_BLOCK_TOKENS if attention[0].is_latent else BLOCK_TOKENS
        block_tokens = step * max(math.ceil(_state_bytes(states[0], form) / (step * widest)), 1)
    elif len({(cache.window, cache.is_chunked) for cache in attention}) == 1:
        pages = {cache.layer: block_tokens * token_bytes(cache, form) for cache in attention}
        return [Group(_footprint(attention[0], block_tokens, form), block_tokens, pages)]

    page_bytes = block_tokens * widest
    kinds: dict[tuple[Footprint, int], list[int]] = defaultdict(list)
    for cache in caches:
        size = block_tokens
        # A narrower layer gets longer blocks if that fills the page exactly, and else padding.
        if isinstance(cache, Attention) and widest % token_bytes(cache, form) == 0:
            size = page_bytes // token_bytes(cache, form)
        kinds[_footprint(cache, size, form), size].append(cache.layer)
    fewest, most = min(map(len, kinds.values())), max(map(len, kinds.values()))
    group_size = most if most < _SIMILAR_COUNTS * fewest else fewest
    return [
        Group(footprint, size, dict.fromkeys(layers[first::num_groups], page_bytes))
        for (footprint, size), layers in kinds.items()
        for num_groups in [math.ceil(len(layers) / group_size)]
        for first in range(num_groups)
    ]


def _footprint(cache: LayerCache, block_tokens: int, form: CacheFormat) -> Footprint:
    if isinstance(cache, State):
        return Footprint(per_token=0, state=_STATE_BLOCKS * block_tokens)
    if cache.window is None:
        return Footprint()
    # Tokens that have left the window are freed only once the batches in flight have ended.
    kept = cache.window + form.in_flight_tokens
    if cache.is_chunked:
        return Footprint(per_token=0, per_window_token=1, window_tokens=kept)
    # A sliding window may begin in the middle of a block, which takes one more.
    return Footprint(per_token=0, per_window_token=1, window_tokens=kept - 1, state=block_tokens)


def _state_bytes(state: State, form: CacheFormat) -> float:
    size = form.tensor_parallel_size
    width = state.conv_width + state.group_width * max(state.num_groups, size)
    matrix_bytes = state.matrix_elements * (4 if state.is_float32 else form.model_element_bytes)
    return (state.conv_length * width * form.model_element_bytes + matrix_bytes) / size
