"""Whose turn it is: the one fair order, which every waiting line uses.

    everybody -> class -> tenant -> member -> its items, oldest first

Each node is a `Share`, and counts the cost of the service that it has had. Three rules give the
order, at whichever level they apply:

1. A higher class goes first. Among tenants, and among a tenant's members, the one that has had the
   least for its weight goes first.
2. Nobody saves up. A share that begins to wait is lifted to its siblings' *level*, which is one
   typical request beyond the least served of them. Were it to join level with that one, a stream
   of new names would keep everybody else waiting for ever.
3. A share with a *floor* is owed that fraction of all the service that is given while it waits, and
   goes ahead of rule 1 when it is short of it. Tenants have `min_share`, and a lower class has
   `CLASS_FLOOR`, so that it never starves.

The unit of cost is the user's: tokens, bytes or turns. A part of it may be a forecast, which is
taken back when the work ends.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Generic, NamedTuple, TypeVar

from kvgate.admission.ranking import Ranking

T = TypeVar("T")

CLASS_FLOOR = 1 / 21  # which is 5% of what the others get
_MEMORY_REQUESTS = 16  # of the typical cost
# What a share was given beyond its floor counts against it for this many requests, and no longer.
_DEBT_REQUESTS = 2


class Place(NamedTuple):
    """Where in the tree a request belongs."""

    rank: int = 0  # of its class; the lowest goes first
    tenant: str = ""
    weight: float = 1.0
    floor: float = 0.0
    member: str = ""
    member_weight: float = 1.0


@dataclass(eq=False, slots=True)
class Share(Generic[T]):
    name: str
    parent: "Share[T] | None"
    weight: float = 1.0
    floor: float = 0.0
    rank: int = 0
    children: "dict[str, Share[T]]" = field(default_factory=dict)
    waiting: "Ranking[Share[T]]" = field(default_factory=Ranking)  # children, in their order
    items: OrderedDict[T, None] = field(default_factory=OrderedDict)  # of a member
    num_open: int = 0  # items and turns, of it and all below. With none it is forgotten
    is_held: bool = False  # by a limit of its own, so it is no part of the order
    settled: float = 0.0  # cost, divided by its weight
    forecast: float = 0.0  # cost. No level follows this, since it may be taken back
    level: float = 0.0  # of its children
    log_typical: float | None = None  # cost of theirs; a logarithm, so one giant moves it little
    mark: float = -math.inf  # it is owed a turn once the total service has reached this

    @property
    def service(self) -> float:
        return self.settled + self.forecast / self.weight

    @property
    def typical(self) -> float:
        return 0.0 if self.log_typical is None else math.exp(self.log_typical)

    @property
    def first(self) -> T:
        return next(iter(self.items)) if self.items else self.waiting.first.first

    def lead(self, other: "Share[T]") -> float:
        """How much more cost it has had than is fair beside a sibling."""
        return (self.service - other.service) * self.weight

    def in_order(self) -> Iterator[T]:
        """The first item of each member that waits."""
        if self.items:
            return iter([self.first])
        return chain.from_iterable(child.in_order() for child in self.waiting)


@dataclass(frozen=True, slots=True)
class Turn(Generic[T]):
    """Service that has begun. Give it back to `FairTree.end`."""

    member: Share[T]
    forecast: float
    owed_to: Share[T] | None  # whose floor it was given for


class FairTree(Generic[T]):
    def __init__(self) -> None:
        self._root: Share[T] = Share("", None)
        self._tenants: dict[str, Share[T]] = {}
        self._member_of: dict[T, Share[T]] = {}
        self._floors: Ranking[Share[T]] = Ranking()  # of those that wait, by their marks
        self._total = 0.0

    def __len__(self) -> int:
        return len(self._member_of)

    def __contains__(self, item: T) -> bool:
        return item in self._member_of

    def __iter__(self) -> Iterator[T]:
        """The first item of each member, in the order to serve them. One may come twice."""
        owed = (share.first for share in self.owed())
        return chain(owed, self._root.in_order())

    @property
    def classes(self) -> Ranking[Share[T]]:
        """Those with a tenant that waits and is not held, the highest first."""
        return self._root.waiting

    def owed(self) -> Iterator[Share[T]]:
        """The tenants and classes that are short of their floors, if anybody is in their way."""
        due = takewhile(lambda share: share.mark <= self._total, self._floors)
        return (share for share in due if self._is_contested(share))

    def tenant(self, name: str) -> Share[T] | None:
        return self._tenants.get(name)

    def member_of(self, item: T) -> Share[T]:
        return self._member_of[item]

    def add(self, item: T, place: Place, *, front: bool = False) -> None:
        member = self._member_of[item] = self._open(place)
        member.items[item] = None
        member.items.move_to_end(item, last=not front)
        self._sort(member)

    def remove(self, item: T) -> None:
        member = self._member_of.pop(item)
        del member.items[item]
        self._sort(member)
        self._close(member)

    def hold(self, name: str, *, is_held: bool) -> None:
        """A tenant that is held by a limit of its own earns nothing meanwhile."""
        if (tenant := self._tenants.get(name)) and tenant.is_held != is_held:
            tenant.is_held = is_held
            self._sort(tenant)

    def move(self, place: Place) -> None:
        """A tenant's class, weight or floor has changed."""
        if tenant := self._tenants.get(place.tenant):
            self._settle_in(tenant, place)
            self._sort(tenant)

    def begin(self, place: Place, cost: float, forecast: float = 0.0, lead: float = 0.0) -> Turn[T]:
        """Charges for service. Call it before `remove`, for an item that has waited.

        `lead` is how far the user lets a share run ahead of the least served one. It also bounds
        what one gains that waits for something special while its siblings go on.
        """
        member = self._open(place)
        path = _path(member)
        owed_to = next(filter(self._is_owed, path), None) if self._member_of else None
        for share in path:
            self._raise_level(share, cost + forecast, lead / share.weight)
            if share.floor and (owed_to is None or share is owed_to):
                ahead = (share.mark - self._total) * share.floor
                ahead = min(max(ahead, -lead), _DEBT_REQUESTS * (cost + forecast))
                share.mark = self._total + (ahead + cost + forecast) / share.floor
        self._total += cost + forecast
        self._charge(path, cost, forecast)
        return Turn(member, forecast, owed_to)

    def end(self, turn: Turn[T], cost: float = 0.0) -> None:
        """`cost` takes the place of its forecast."""
        path, correction = _path(turn.member), cost - turn.forecast
        self._total += correction
        if (owed_to := turn.owed_to) is None:
            # What was given beyond a floor may have been forgiven, so its refund earns no credit.
            for share in path:
                share.mark += correction
        elif owed_to.floor:
            owed_to.mark += correction / owed_to.floor
        self._charge(path, cost, -turn.forecast)
        self._close(turn.member)

    def _is_owed(self, share: Share[T]) -> bool:
        return share in self._floors and share.mark <= self._total

    def _is_contested(self, share: Share[T]) -> bool:
        first = self.classes.first
        if share.parent is self._root:
            return share is not first
        return len(self.classes) > 1 or len(first.waiting) > 1

    def _raise_level(self, share: Share[T], cost: float, lead: float) -> None:
        parent = share.parent
        assert parent is not None
        sample, before = math.log(max(cost, 1) / share.weight), parent.log_typical
        after = sample if before is None else before + (sample - before) / _MEMORY_REQUESTS
        parent.log_typical, typical = after, math.exp(after)
        least, lowest = share, parent.level
        if parent.waiting:
            least = parent.waiting.first
            lowest -= (share in parent.waiting) * (lead + typical)
        share.settled += max(0.0, lowest - share.service)
        parent.level = max(parent.level, least.settled + typical, share.settled - lead + typical)

    def _charge(self, path: list[Share[T]], cost: float, forecast: float) -> None:
        for share in path:
            share.settled += cost / share.weight
            share.forecast += forecast
        if self._member_of:  # with nobody waiting there is no order to keep
            self._sort(path[0])

    def _sort(self, lowest: Share[T]) -> None:
        """Gives a share, and each above it, its place among those that wait."""
        for share in _path(lowest):
            parent = share.parent
            assert parent is not None
            if share.is_held or not (share.items or share.waiting):
                parent.waiting.discard(share)
                self._floors.discard(share)
                continue
            if share not in parent.waiting:
                share.settled += max(0.0, parent.level - share.service)
                typical = self._root.typical or 1  # or every floor would be owed the first turn
                share.mark = max(share.mark, self._total + typical / (share.floor or 1))
            parent.waiting.put(share, share.rank if parent is self._root else share.service)
            if share.floor:
                self._floors.put(share, share.mark)

    def _open(self, place: Place) -> Share[T]:
        if (tenant := self._tenants.get(place.tenant)) is None:
            tenant = self._tenants[place.tenant] = Share(place.tenant, None)
            self._settle_in(tenant, place)
        if (member := tenant.children.get(place.member)) is None:
            member = tenant.children[place.member] = Share(place.member, tenant)
        member.weight = place.member_weight
        member.num_open += 1
        tenant.num_open += 1
        return member

    def _settle_in(self, tenant: Share[T], place: Place) -> None:
        """Service counts only within a class, so a tenant brings none to another."""
        classes, name = self._root.children, str(place.rank)
        if name not in classes:
            classes[name] = Share(name, self._root, floor=CLASS_FLOOR, rank=place.rank)
        self._floors.discard(tenant)
        if (old := tenant.parent) is not classes[name]:
            tenant.parent, tenant.settled = classes[name], 0.0
            if old is not None:
                old.waiting.discard(tenant)
                self._sort(old)
        tenant.rank, tenant.weight, tenant.floor = place.rank, place.weight, place.floor

    def _close(self, member: Share[T]) -> None:
        """Names that come and go leave nothing behind."""
        tenant = member.parent
        assert tenant is not None
        member.num_open -= 1
        tenant.num_open -= 1
        if not member.num_open:
            del tenant.children[member.name]
        if not tenant.num_open:
            del self._tenants[tenant.name]


def _path(share: Share[T]) -> list[Share[T]]:
    """It and those above it, without the root."""
    path = []
    while share.parent is not None:
        path.append(share)
        share = share.parent
    return path
