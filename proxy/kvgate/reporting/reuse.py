"""The prefix hits that a much larger cache would have given, beside those that vLLM found.

Their difference is evidence for enforcing, so it errs on the low side. All of vLLM's hits count as
found, since nothing says which of them belong to traffic that bypassed us.
"""

from kvgate.admission.engine.group import Engines
from kvgate.admission.engine.prefix_tree import PrefixTree
from kvgate.admission.messages import Request

IDLE_SECONDS = 600.0  # a trial is over this long after its last shadow request
# Prompts are remembered up to this many times the engines' caches, and 4 bytes a token.
MEMORY_CACHES = 8
MAX_TOKENS = 4 << 20
# Each request counts as at least this many, which bounds the number of the tree's nodes too.
MIN_REQUEST_TOKENS = 512


class Reuse:
    """It holds prompts' token ids, so it works only during a shadow trial."""

    def __init__(self, engines: Engines) -> None:
        self.repeated_tokens = 0  # of prompts: an earlier one began the same way
        self.found_tokens = 0.0
        self._repeated_at_scrape = 0
        self._engines = engines
        self._tree: PrefixTree | None = None
        self._ends_at: float | None = None  # None between trials

    def keep_on(self, now: float) -> None:
        """A shadow request has arrived."""
        self._ends_at = now + IDLE_SECONDS

    def begun(self, request: Request) -> None:
        """vLLM has looked for this request's prompts in its cache."""
        engines = self._engines.available
        if self._ends_at is None or not (engines and request.reads_cache):
            return
        spec = engines[0].spec
        if not spec.prefix_caching or engines[0].reading.prefix_hits_total is None:
            return
        if self._tree is None or self._tree.block_size != spec.block_size:
            self._tree = PrefixTree(spec.block_size)
        tree, namespace = self._tree, request.cache_namespace
        for prompt in request.prompts:
            self.repeated_tokens += tree.match(namespace, prompt).cached_tokens
            leaf = tree.acquire(namespace, prompt, "")
            tree.release(leaf, "", max(0, MIN_REQUEST_TOKENS - leaf.num_tokens))
        cache_tokens = len(engines) * engines[0].cache.usable_tokens
        tree.evict(int(min(MEMORY_CACHES * cache_tokens, MAX_TOKENS)))

    def scraped(self, hit_tokens: float | None, now: float) -> None:
        """Where vLLM's count has a gap, what repeated meanwhile is taken as found."""
        if hit_tokens is None:
            hit_tokens = self.repeated_tokens - self._repeated_at_scrape
        self._repeated_at_scrape = self.repeated_tokens
        if self._ends_at is not None:
            self.found_tokens += hit_tokens
            if now > self._ends_at:
                self._ends_at = self._tree = None
