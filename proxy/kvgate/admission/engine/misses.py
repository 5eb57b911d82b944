"""Slack for conversations, learned from cache hits that the mirror promised and vLLM missed.

The mirror is exact for full attention. With windows or states, a prefill briefly takes more blocks
than it keeps, and a context is lost as soon as its last few blocks are. Then fewer conversations
fit than the ledger says, and one too many makes them all recompute.
"""

import math

MAX_SLACK = 0.25
SLACK_PER_MISS = 2.0  # times the share of the cache that had to be computed again
MEMORY_REFILLS = 20.0


class Misses:
    def __init__(self) -> None:
        self.slack = 0.0  # a share of the capacity
        self._owed_tokens = 0.0

    def expect(self, num_cached_tokens: int) -> None:
        """A request with this hit has been sent."""
        self._owed_tokens += num_cached_tokens

    def observe(
        self, hit_tokens: float | None, pending_tokens: int, size_tokens: float, refills: float
    ) -> None:
        """`pending_tokens` are expected hits that vLLM may not have looked up yet."""
        owed = 0.0 if hit_tokens is None else max(0.0, self._owed_tokens - hit_tokens)
        self._owed_tokens = min(owed, pending_tokens)
        missed_share = (owed - self._owed_tokens) / size_tokens
        faded = self.slack * math.exp(-refills / MEMORY_REFILLS)
        self.slack = min(MAX_SLACK, faded + SLACK_PER_MISS * missed_share)
