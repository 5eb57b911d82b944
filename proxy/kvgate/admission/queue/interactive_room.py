"""Room kept free for interactive tenants, so that they need not wait for an answer to end."""

import math

BURST_SECONDS = 0.5  # about the time that lower classes take to free some room
MEMORY_SECONDS = 15.0
MIN_SHARE = 0.02  # for the first request after a silence
MAX_SHARE = 0.25


class InteractiveRoom:
    """The largest recent burst of interactive demand."""

    def __init__(self) -> None:
        self._burst_tokens = 0.0
        self._peak_tokens = 0.0
        self._at = -math.inf

    def arrived(self, num_tokens: float, now: float) -> None:
        self._burst_tokens *= math.exp((self._at - now) / BURST_SECONDS)
        self._burst_tokens += num_tokens
        self._peak_tokens = max(self._faded_peak(now), self._burst_tokens)
        self._at = now

    def share(self, capacity_tokens: int, now: float) -> float:
        return min(MAX_SHARE, max(MIN_SHARE, self._faded_peak(now) / max(1, capacity_tokens)))

    def _faded_peak(self, now: float) -> float:
        return self._peak_tokens * math.exp((self._at - now) / MEMORY_SECONDS)
