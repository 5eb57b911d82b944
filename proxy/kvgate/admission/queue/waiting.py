"""One model's queue: its queues, their deadlines, its bounds, and the order of the queues."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import groupby

from kvgate.admission.messages import QueueLimits, Request
from kvgate.admission.queue.fair_share import FairShare
from kvgate.admission.queue.tenant_queue import TenantQueue
from kvgate.admission.ticket import Ticket


def _deadline_order(ticket: Ticket) -> tuple[float, int]:
    return ticket.deadline, ticket.number


class Waiting:
    def __init__(self) -> None:
        self.tickets: dict[Request, tuple[Ticket, TenantQueue]] = {}
        self.queues: dict[TenantQueue, None] = {}  # those that are not empty
        self._num_bytes = 0
        self._by_deadline: list[Ticket] = []
        self.shares = FairShare()

    def __len__(self) -> int:
        return len(self.tickets)

    @property
    def most_urgent(self) -> Ticket:
        return self._by_deadline[0]

    def join(self, queue: TenantQueue) -> None:
        """A tenant has work again. Idling has earned it no credit."""
        if not queue:
            self.shares.join(queue.profile)

    def add(self, ticket: Ticket, queue: TenantQueue, now: float, *, front: bool = False) -> None:
        self.join(queue)
        queue.add(ticket, now, front=front)
        self.queues[queue] = None
        self.tickets[ticket.request] = (ticket, queue)
        self._num_bytes += ticket.request.num_bytes
        insort(self._by_deadline, ticket, key=_deadline_order)

    def remove(self, ticket: Ticket, now: float, *, served: bool) -> list[Ticket]:
        """Gives its neighbours by prompt."""
        _, queue = self.tickets.pop(ticket.request)
        self._num_bytes -= ticket.request.num_bytes
        order = _deadline_order(ticket)
        del self._by_deadline[bisect_left(self._by_deadline, order, key=_deadline_order)]
        neighbours = queue.remove(ticket, now, served=served)
        if not queue:
            del self.queues[queue]
        return neighbours

    def classes(self) -> Iterator[tuple[list[TenantQueue], bool]]:
        """Each class's queues, least served first, and whether it is there by its floor."""
        queues = sorted(
            self.queues, key=lambda queue: (queue.rank, self.shares.service[queue.profile])
        )
        classes = [list(group) for _, group in groupby(queues, key=lambda queue: queue.rank)]
        for group in classes[1:]:
            if self.shares.floor_credit[group[0].rank] >= group[0].head.cost:
                yield group, True
        for group in classes:
            yield group, False

    def overflow(
        self, limits: QueueLimits, queue: TenantQueue | None, num_bytes: int = 0
    ) -> TenantQueue | None:
        """The queue to shed from, if the queue is over its bounds with one more request in `queue`.

        It is the longest of the lowest class, so that a flood cannot lock others out.
        """
        queues = [*self.queues] if queue is None else [queue, *self.queues]
        if len(self) + (queue is not None) > limits.max_requests:
            return max(queues, key=lambda each: (each.rank, len(each) + (each is queue)))
        if self._num_bytes + num_bytes > limits.max_bytes:
            return max(queues, key=lambda e: (e.rank, e.num_bytes + num_bytes * (e is queue)))
        return None
