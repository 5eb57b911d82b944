"""The prefix hits that a much larger cache would have given, beside those that vLLM found."""

from kvgate.admission.engine.prefix_tree import PrefixTree
from kvgate.admission.messages import Request

# Prompts are remembered up to this many times the engines' caches, and 4 bytes a token.
MEMORY_CACHES = 8
MAX_TOKENS = 4 << 20
# Each request counts as at least this many, which bounds the number of the tree's nodes too.
MIN_REQUEST_TOKENS = 512


class Reuse:
    def __init__(self) -> None:
        self.repeated_tokens = 0  # of prompts: an earlier one began the same way
        self.found_tokens = 0.0
        self._tree: PrefixTree | None = None

    def computed(self, request: Request, block_size: int, cache_tokens: float) -> None:
        if self._tree is None or self._tree.block_size != block_size:
            self._tree = PrefixTree(block_size)
        tree, namespace = self._tree, request.cache_namespace
        for prompt in request.prompts:
            self.repeated_tokens += tree.match(namespace, prompt).cached_tokens
            leaf = tree.acquire(namespace, prompt, "")
            tree.release(leaf, "", max(0, MIN_REQUEST_TOKENS - leaf.num_tokens))
        tree.evict(int(min(MEMORY_CACHES * cache_tokens, MAX_TOKENS)))

    def forget(self) -> None:
        self._tree = None
