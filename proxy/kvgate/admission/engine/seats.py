"""Conversations keep their seat.

Between an agent's turns its blocks look free. If cold requests take them, every turn recomputes
the whole context. A seat counts those blocks as taken for as long as that is likely to pay.
"""

from collections import Counter, OrderedDict

from kvgate.admission.conversations import Seat
from kvgate.admission.engine.prefix_tree import Node
from kvgate.admission.ranking import Ranking

MAX_REMEMBERED = 16_384


class Seats:
    """The seats of one engine."""

    def __init__(self) -> None:
        self.room_by_tenant: dict[str, float] = {}  # only of tenants that have a seat
        self._by_leaf: OrderedDict[Node, Seat] = OrderedDict()  # every recent turn, kept or not
        self._by_expiry: Ranking[Seat] = Ranking()
        self._kept: set[Seat] = set()
        self._num_kept: Counter[str] = Counter()

    def __contains__(self, seat: Seat | None) -> bool:
        return seat in self._kept

    def leave(self, leaf: Node, seat: Seat, hold_seconds: float) -> None:
        """A turn has ended at `leaf`."""
        turns = self._by_leaf
        turns[leaf] = seat
        turns.move_to_end(leaf)
        while turns and (len(turns) > MAX_REMEMBERED or not next(iter(turns)).num_tokens):
            turns.popitem(last=False)
        if hold_seconds:
            self._by_expiry.put(seat, seat.released_at + hold_seconds)
            self._keep(seat)

    def resume(self, nodes: list[Node], tenant: str, num_tokens: int, now: float) -> Seat | None:
        """The seat of the turn that this prompt continues. It is then kept until dropped."""
        for node in reversed(nodes):
            seat = self._by_leaf.get(node)
            if seat and seat.tenant == tenant and num_tokens > seat.num_prompt_tokens:
                del self._by_leaf[node]
                seat.returns.returned(now - seat.released_at)
                self._by_expiry.discard(seat)
                if seat not in self._kept:
                    self._keep(seat)
                return seat
        return None

    def drop(self, seat: Seat) -> None:
        if seat in self._kept:
            self._kept.remove(seat)
            self._by_expiry.discard(seat)
            self.room_by_tenant[seat.tenant] -= seat.room
            self._num_kept[seat.tenant] -= 1
            if not self._num_kept[seat.tenant]:
                del self._num_kept[seat.tenant], self.room_by_tenant[seat.tenant]

    def expire(self, now: float) -> None:
        while self._by_expiry and self._by_expiry.lowest_score <= now:
            self.drop(self._by_expiry.first)

    def _keep(self, seat: Seat) -> None:
        self._kept.add(seat)
        self._num_kept[seat.tenant] += 1
        self.room_by_tenant[seat.tenant] = self.room_by_tenant.get(seat.tenant, 0) + seat.room
