"""How one tenant's conversations come back, and the seat that a turn leaves for the next."""

from collections import deque
from dataclasses import dataclass
from itertools import accumulate

MEMORY_TURNS = 100
# Until a tenant has shown otherwise, one conversation is taken to return after this share of the
# refill time. Without it, a tenant's first conversations would be evicted before they could tell.
PRIOR_PAUSE_SHARE = 0.2


class Returns:
    """How often one tenant's requests have a next turn, and how soon."""

    def __init__(self) -> None:
        self.seat_chance = 0.0  # that a running request leaves a seat which is then used
        self._num_ended = 1.0
        self._num_returned = 1.0
        self._pauses: deque[float] = deque(maxlen=MEMORY_TURNS)

    @property
    def probability(self) -> float:
        return min(1.0, self._num_returned / self._num_ended)

    def ended(self) -> None:
        self._num_ended += 1 - self._num_ended / MEMORY_TURNS
        self._num_returned -= self._num_returned / MEMORY_TURNS

    def returned(self, pause_seconds: float) -> None:
        self._num_returned += 1
        self._pauses.append(pause_seconds)

    def hold_seconds(self, refill_seconds: float) -> float:
        """The most profitable time to keep a seat.

        `refill_seconds` is the time to prefill the whole cache. Keeping any part of the cache for
        that long costs as much of the engine as computing that part again.
        """
        pauses = sorted(self._pauses) or [PRIOR_PAUSE_SHARE * refill_seconds]
        share = self.probability / len(pauses)
        best_gain = best_seconds = 0.0
        for count, (pause, total) in enumerate(zip(pauses, accumulate(pauses), strict=True), 1):
            gain = count * share * refill_seconds - share * total - (1 - count * share) * pause
            if gain > best_gain:
                best_gain, best_seconds = gain, pause
        self.seat_chance = self.probability if best_seconds and self._pauses else 0.0
        return 1.25 * best_seconds  # the next pause may be longer than those seen


@dataclass(eq=False, slots=True)
class Seat:
    tenant: str
    rank: int
    returns: Returns
    released_at: float
    num_prompt_tokens: int
    room: float  # that only this conversation uses
    is_resumed: bool = False  # its next turn has come
