"""Tenants' guaranteed shares of one model, which hold across classes.

One total counts the service given to everybody. A tenant with a floor is owed a start once that
total reaches its mark, and each of its starts moves the mark on by the cost divided by its share.
A tenant that has nothing to serve saves nothing up, so its share is lent to the others.
"""

from collections.abc import Iterator
from itertools import takewhile

from kvgate.admission.queue.tenant_queue import TenantQueue
from kvgate.admission.ranking import Ranking
from kvgate.admission.ticket import Ticket

# What a tenant was given beyond its floor counts against it for this many requests, and no longer.
_DEBT_REQUESTS = 2


class Floors:
    def __init__(self) -> None:
        self._total = 0.0
        self._marks: dict[TenantQueue, float] = {}
        self._waiting: Ranking[TenantQueue] = Ranking()  # by their marks
        self._borrowed: set[Ticket] = set()  # running, and started beyond their tenant's floor

    def owed(self) -> Iterator[TenantQueue]:
        return takewhile(self.is_owed, self._waiting)

    def is_owed(self, queue: TenantQueue) -> bool:
        return queue in self._waiting and self._marks[queue] <= self._total

    def enter(self, queue: TenantQueue) -> None:
        if not queue.profile.policy.min_share:
            self.close(queue)
        elif queue and queue not in self._waiting:
            self._marks[queue] = max(self._marks.get(queue, 0.0), self._total)
            self._waiting.put(queue, self._marks[queue])

    def leave(self, queue: TenantQueue) -> None:
        self._waiting.discard(queue)

    def close(self, queue: TenantQueue) -> None:
        self.leave(queue)
        self._marks.pop(queue, None)

    def started(self, queue: TenantQueue, ticket: Ticket, max_lead: float) -> None:
        """`max_lead` bounds the credit of a tenant that waited for one replica while others ran."""
        if share := queue.profile.policy.min_share:
            if not self.is_owed(queue):
                self._borrowed.add(ticket)
            ahead = (self._marks.get(queue, self._total) - self._total) * share
            ahead = min(max(ahead, -max_lead), _DEBT_REQUESTS * ticket.cost)
            self._marks[queue] = self._total + ahead / share
        self._charge(queue, ticket.cost, share)

    def stopped(self, queue: TenantQueue, ticket: Ticket, correction: int) -> None:
        """`correction` is negative if its forecast was too high.

        What a tenant borrowed may have been forgiven already, so a refund of it earns no credit:
        the tenant's mark then only moves along with the total.
        """
        share = 1.0 if ticket in self._borrowed else queue.profile.policy.min_share
        self._borrowed.discard(ticket)
        self._charge(queue, correction, share)

    def _charge(self, queue: TenantQueue, cost: int, share: float) -> None:
        self._total += cost
        if share and queue in self._marks:
            self._marks[queue] += cost / share
            if queue in self._waiting:
                self._waiting.put(queue, self._marks[queue])
