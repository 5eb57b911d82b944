"""Conversations keep their seat.

Between an agent's turns its blocks look free. If cold requests take them, every turn recomputes
the whole context. A seat counts those blocks as taken for as long as that is likely to pay.
"""

from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from itertools import accumulate

from kvgate.admission.prefix_tree import Node

MEMORY_TURNS = 100
# Until a tenant has shown otherwise, one conversation is taken to return after this share of the
# refill time. Without it, a tenant's first conversations would be evicted before they could tell.
PRIOR_PAUSE_SHARE = 0.2
MAX_REMEMBERED = 16_384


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
    returns: Returns
    released_at: float
    num_prompt_tokens: int
    num_tokens: int  # that only this conversation uses


class Seats:
    """The seats of one pool."""

    def __init__(self) -> None:
        self._by_leaf: OrderedDict[Node, Seat] = OrderedDict()  # every recent turn, kept or not
        self._expiries: dict[str, OrderedDict[Seat, float]] = {}  # by tenant, oldest first
        self._kept: set[Seat] = set()
        self._tokens: Counter[str] = Counter()

    def __contains__(self, seat: Seat | None) -> bool:
        return seat in self._kept

    def leave(self, leaf: Node, seat: Seat, hold_seconds: float) -> None:
        """A turn has ended at `leaf`."""
        turns = self._by_leaf
        turns[leaf] = seat
        turns.move_to_end(leaf)
        while turns and (len(turns) > MAX_REMEMBERED or not next(iter(turns)).num_tokens):
            turns.popitem(last=False)
        self._expire(seat.released_at)
        if hold_seconds:
            expiries = self._expiries.setdefault(seat.tenant, OrderedDict())
            expiries[seat] = seat.released_at + hold_seconds
            self._keep(seat)

    def claim(self, nodes: list[Node], tenant: str, num_tokens: int, now: float) -> Seat | None:
        """The seat of the turn that this prompt continues. It is then kept until dropped."""
        for node in reversed(nodes):
            seat = self._by_leaf.get(node)
            if seat and seat.tenant == tenant and num_tokens > seat.num_prompt_tokens:
                del self._by_leaf[node]
                seat.returns.returned(now - seat.released_at)
                if seat in self._kept:
                    del self._expiries[tenant][seat]
                else:
                    self._keep(seat)
                return seat
        return None

    def drop(self, seat: Seat | None) -> None:
        if seat is not None and seat in self._kept:
            self._kept.remove(seat)
            self._tokens[seat.tenant] -= seat.num_tokens

    def tokens_by_tenant(self, now: float) -> Counter[str]:
        self._expire(now)
        return self._tokens

    def _keep(self, seat: Seat) -> None:
        self._kept.add(seat)
        self._tokens[seat.tenant] += seat.num_tokens

    def _expire(self, now: float) -> None:
        for expiries in self._expiries.values():
            while expiries and next(iter(expiries.values())) <= now:
                self.drop(expiries.popitem(last=False)[0])
