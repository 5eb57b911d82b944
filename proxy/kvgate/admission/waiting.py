"""One model's queue: its lanes, their deadlines, its bounds, and the order of the lanes."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import groupby

from kvgate.admission.lane import Lane
from kvgate.admission.model import Priority, QueueLimits, Request
from kvgate.admission.ticket import Ticket

# A waiting class earns this share of what higher classes are given, so that it never starves.
CLASS_FLOOR_SHARE = 0.05


def _deadline_order(ticket: Ticket) -> tuple[float, int]:
    return ticket.deadline, ticket.number


class Waiting:
    def __init__(self) -> None:
        self.tickets: dict[Request, tuple[Ticket, Lane]] = {}
        self.lanes: dict[Lane, None] = {}  # those that are not empty
        self._num_bytes = 0
        self._by_deadline: list[Ticket] = []
        self._floor_credit = [0.0] * len(Priority)
        self.service_levels = [0.0] * len(Priority)  # of the least served lane of each class

    def __len__(self) -> int:
        return len(self.tickets)

    @property
    def most_urgent(self) -> Ticket:
        return self._by_deadline[0]

    def join(self, lane: Lane) -> None:
        """A tenant has work again. Idling has earned it no credit."""
        if not lane:
            lane.profile.service = max(lane.profile.service, self.service_levels[lane.rank])

    def add(self, ticket: Ticket, lane: Lane, now: float, *, front: bool = False) -> None:
        self.join(lane)
        lane.add(ticket, now, front=front)
        self.lanes[lane] = None
        self.tickets[ticket.request] = (ticket, lane)
        self._num_bytes += ticket.request.num_bytes
        insort(self._by_deadline, ticket, key=_deadline_order)

    def remove(self, ticket: Ticket, now: float, *, served: bool) -> list[Ticket]:
        """Gives its neighbours by prompt."""
        _, lane = self.tickets.pop(ticket.request)
        self._num_bytes -= ticket.request.num_bytes
        order = _deadline_order(ticket)
        del self._by_deadline[bisect_left(self._by_deadline, order, key=_deadline_order)]
        neighbours = lane.remove(ticket, now, served=served)
        if not lane:
            del self.lanes[lane]
        return neighbours

    def classes(self) -> Iterator[tuple[list[Lane], bool]]:
        """Each class's lanes, least served first, and whether it is there by its floor."""
        lanes = sorted(self.lanes, key=lambda lane: (lane.rank, lane.profile.service))
        classes = [list(group) for _, group in groupby(lanes, key=lambda lane: lane.rank)]
        for group in classes[1:]:
            if self._floor_credit[group[0].rank] >= group[0].head.cost:
                yield group, True
        for group in classes:
            yield group, False

    def overflow(self, limits: QueueLimits, lane: Lane | None, num_bytes: int = 0) -> Lane | None:
        """The lane to shed from, if the queue is over its bounds with one more request in `lane`.

        It is the longest of the lowest class, so that a flood cannot lock others out.
        """
        lanes = [*self.lanes] if lane is None else [lane, *self.lanes]
        if len(self) + (lane is not None) > limits.max_requests:
            return max(lanes, key=lambda each: (each.rank, len(each) + (each is lane)))
        if self._num_bytes + num_bytes > limits.max_bytes:
            return max(lanes, key=lambda e: (e.rank, e.num_bytes + num_bytes * (e is lane)))
        return None

    def charge(self, ticket: Ticket) -> None:
        """A request starts."""
        rank, cost = ticket.rank, ticket.cost
        rivals = [other.profile.service for other in self.lanes if other.rank == rank]
        least = min(rivals) if rivals else ticket.profile.service
        self.service_levels[rank] = max(self.service_levels[rank], least)
        ticket.profile.charge(cost)
        self._floor_credit[rank] = max(0.0, self._floor_credit[rank] - cost)
        for lower in {other.rank for other in self.lanes if other.rank > rank}:
            self._floor_credit[lower] += CLASS_FLOOR_SHARE * cost
