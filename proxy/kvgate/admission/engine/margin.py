"""The share of a cache that is kept free because our picture of it has lately proved wrong.

It shows in work that vLLM had to do twice: a preemption, or a conversation's next turn that missed
the hit which its seat had promised. With windows or states, a prefill briefly takes more blocks
than it keeps, and a context is lost as soon as its last few blocks are. Then fewer conversations
fit than the ledger says, and one too many makes them all recompute.
"""

import math

from kvgate.admission.engine.interval import Interval

MAX_SHARE = 0.35  # more would cost more throughput than the repeated work does
SHARE_PER_PREEMPTION = 0.002
SHARE_PER_MISS = 2.0  # times the share of the cache that had to be computed again
MEMORY_REFILLS = 20.0  # so that a conversation has several turns before the margin is tested again


class Margin:
    def __init__(self) -> None:
        self.share = 0.0
        self._owed_tokens = 0.0
        self._recent_tokens = 0.0  # of those, the ones that were pending since the last scrape

    def expect(self, num_cached_tokens: int) -> None:
        """A turn with this hit has been sent."""
        self._owed_tokens += num_cached_tokens
        self._recent_tokens += num_cached_tokens

    def observe(
        self, interval: Interval, pending_tokens: int, size_tokens: float, refill_seconds: float
    ) -> None:
        """`pending_tokens` are expected hits that vLLM may not have looked up yet."""
        hits = interval.hit_tokens
        owed = 0.0 if hits is None else max(0.0, self._owed_tokens - hits)
        # A first token may overtake a scrape that was made before its hit was counted.
        self._owed_tokens = min(owed, self._recent_tokens)
        self._recent_tokens = pending_tokens
        added = SHARE_PER_MISS * (owed - self._owed_tokens) / size_tokens
        added += SHARE_PER_PREEMPTION * (interval.preemptions or 0)
        kept = math.exp(-interval.seconds / refill_seconds / MEMORY_REFILLS)
        self.share = min(MAX_SHARE, kept * self.share + added)
