"""Conversations keep their seat.

Between an agent's turns its blocks look free. If cold requests take them, every turn recomputes
the whole context. A seat counts those blocks as taken for as long as that is likely to pay.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from kvgate.admission.conversations import Seat
from kvgate.admission.engine.prefix_tree import Node
from kvgate.admission.messages import Priority
from kvgate.admission.ranking import Ranking

MAX_REMEMBERED = 16_384
NUM_LARGEST_OWNERS = 4


@dataclass(slots=True)
class _End:
    """Where a turn's prompt ended."""

    num_prompt_tokens: int
    seat: Seat  # of its conversation's latest turn
    latest: Node  # where that one ended


class Seats:
    """The seats of one engine."""

    def __init__(self) -> None:
        self._room_by_rank = [0.0] * len(Priority)
        self._room_by_tenant: dict[str, float] = {}  # only of tenants that have a seat
        self._owners: Ranking[str] = Ranking()  # the one with the most room first
        self._by_leaf: OrderedDict[Node, _End] = OrderedDict()  # every recent turn, kept or not
        self._by_expiry: Ranking[Seat] = Ranking()
        self._kept: set[Seat] = set()
        self._num_kept: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._kept)

    def __contains__(self, seat: Seat | None) -> bool:
        return seat in self._kept

    def room_up_to(self, rank: int) -> float:
        """That of this class and the higher ones."""
        return sum(self._room_by_rank[: rank + 1]) if self._kept else 0.0

    def room_of(self, tenant: str) -> float:
        return self._room_by_tenant.get(tenant, 0.0)

    def largest_owners(self) -> Iterator[str]:
        return islice(self._owners, NUM_LARGEST_OWNERS)

    def leave(self, leaf: Node, seat: Seat, hold_seconds: float) -> None:
        """A turn has ended at `leaf`."""
        turns = self._by_leaf
        # A template that drops earlier thinking makes the next prompt part from an earlier turn's.
        for node in leaf.path():
            if (end := turns.get(node)) and end.seat.is_resumed:
                end.seat, end.latest = seat, leaf
        turns[leaf] = _End(seat.num_prompt_tokens, seat, leaf)
        turns.move_to_end(leaf)
        while turns and (len(turns) > MAX_REMEMBERED or not next(iter(turns)).num_tokens):
            turns.popitem(last=False)
        if hold_seconds:
            self._by_expiry.put(seat, seat.released_at + hold_seconds)
            self._keep(seat)

    def resume(self, nodes: list[Node], tenant: str, num_tokens: int, now: float) -> Seat | None:
        """The seat of the turn that this prompt continues. It is then kept until dropped."""
        for node in reversed(nodes):
            if (end := self._by_leaf.get(node)) is None or (seat := end.seat).is_resumed:
                continue
            is_mostly_same = 2 * end.num_prompt_tokens >= seat.num_prompt_tokens
            is_mostly_same &= end.latest.num_tokens > 0  # else its end was evicted, not rewritten
            if seat.tenant == tenant and num_tokens > end.num_prompt_tokens and is_mostly_same:
                seat.is_resumed = True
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
            self._count(seat, -1)

    def expire(self, now: float) -> None:
        while self._by_expiry and self._by_expiry.lowest_score <= now:
            self.drop(self._by_expiry.first)

    def _keep(self, seat: Seat) -> None:
        self._kept.add(seat)
        self._count(seat, 1)

    def _count(self, seat: Seat, sign: int) -> None:
        tenant = seat.tenant
        self._num_kept[tenant] += sign
        self._room_by_rank[seat.rank] += sign * seat.room
        self._room_by_tenant[tenant] = self.room_of(tenant) + sign * seat.room
        self._owners.put(tenant, -self._room_by_tenant[tenant])
        if not self._num_kept[tenant]:
            del self._num_kept[tenant], self._room_by_tenant[tenant]
            self._owners.discard(tenant)
