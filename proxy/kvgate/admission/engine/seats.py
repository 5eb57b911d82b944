"""Conversations keep their seat.

Between an agent's turns its blocks look free. If cold requests take them, every turn recomputes
the whole context. A seat counts those blocks as taken for as long as that is likely to pay.
"""

from collections import Counter, OrderedDict

from kvgate.admission.conversations import Seat
from kvgate.admission.engine.prefix_tree import Node

MAX_REMEMBERED = 16_384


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

    def resume(self, nodes: list[Node], tenant: str, num_tokens: int, now: float) -> Seat | None:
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
