"""One model's queue: its tenants' queues, their deadlines and its bounds."""

from collections import OrderedDict

from kvgate.admission.messages import QueueLimits, Request, TenantPolicy
from kvgate.admission.queue.fair_share import FairShare
from kvgate.admission.queue.tenant_queue import TenantQueue
from kvgate.admission.ranking import Ranking
from kvgate.admission.ticket import Profile, Ticket

# What was learned of a tenant is dropped after this long. A daily job keeps its own.
FORGET_SECONDS = 25 * 3600.0
_CLASS_APART = 1 << 48  # more than any queue's length or bytes, so that class sorts first


class Waiting:
    def __init__(self) -> None:
        self.queues: dict[str, TenantQueue] = {}
        self.tickets: dict[Request, Ticket] = {}
        self.shares = FairShare()
        self._held: dict[TenantQueue, None] = {}  # by their tenants' own limits
        self._used_at: OrderedDict[str, float] = OrderedDict()  # least recent first
        self._num_bytes = 0
        self._by_deadline: Ranking[Ticket] = Ranking()
        # The order of shedding: the longest of the lowest class, so that a flood locks nobody out.
        self._by_length: Ranking[TenantQueue] = Ranking()
        self._by_bytes: Ranking[TenantQueue] = Ranking()

    def __len__(self) -> int:
        return len(self.tickets)

    @property
    def most_urgent(self) -> Ticket:
        return self._by_deadline.first

    @property
    def backlogged(self) -> list[TenantQueue]:
        return list(self._by_length)

    def queue_for(self, policy: TenantPolicy, now: float) -> TenantQueue:
        if (queue := self.queues.get(policy.name)) is None:
            queue = self.queues[policy.name] = TenantQueue(Profile(policy))
            self.shares.open(queue)
        self._touch(policy.name, now)
        return queue

    def forget_idle(self, now: float) -> None:
        while self._used_at and now - next(iter(self._used_at.values())) > FORGET_SECONDS:
            name, _ = self._used_at.popitem(last=False)
            if (queue := self.queues[name]) or queue.num_running:
                self._touch(name, now)
            else:
                self.shares.close(self.queues.pop(name))

    def configure(self, policies: dict[str, TenantPolicy]) -> None:
        for name, queue in self.queues.items():
            queue.profile.policy = policies.get(name, queue.profile.policy)
            self.shares.change_policy(queue)
            self._measure(queue)
        self.release_all()

    def add(self, ticket: Ticket, now: float, *, front: bool = False) -> None:
        queue = self.queues[ticket.request.tenant]
        queue.add(ticket, now, front=front)
        if len(queue) == 1:
            self.shares.enter(queue)
        self.tickets[ticket.request] = ticket
        self._num_bytes += ticket.request.num_bytes
        self._by_deadline.put(ticket, ticket.deadline)
        self._measure(queue)

    def remove(self, ticket: Ticket, now: float, *, served: bool) -> list[Ticket]:
        """Gives its neighbours by prompt."""
        queue = self.queues[ticket.request.tenant]
        del self.tickets[ticket.request]
        self._num_bytes -= ticket.request.num_bytes
        self._by_deadline.discard(ticket)
        neighbours = queue.remove(ticket, now, served=served)
        self.release(ticket.request.tenant)  # its next request may be smaller
        if not queue:
            self.shares.leave(queue)
        self._measure(queue)
        return neighbours

    def hold(self, queue: TenantQueue) -> None:
        """Its tenant is at its own limit, so no decision looks at it until it is released."""
        self._held[queue] = None
        self.shares.leave(queue)

    def release(self, tenant: str) -> None:
        if (queue := self.queues.get(tenant)) in self._held:
            del self._held[queue]
            self.shares.enter(queue)

    def release_all(self) -> None:
        for queue in list(self._held):
            self.release(queue.profile.policy.name)

    def overflow(self, limits: QueueLimits) -> TenantQueue | None:
        """The queue to shed from, if the whole is over its bounds."""
        if len(self) > limits.max_requests:
            return self._by_length.first
        return self._by_bytes.first if self._num_bytes > limits.max_bytes else None

    def would_shed(self, limits: QueueLimits, queue: TenantQueue, num_bytes: int) -> bool:
        """Whether one more request in this queue would be the one to go."""
        if len(self) + 1 > limits.max_requests:
            return _score(queue, len(queue) + 1) <= self._by_length.lowest_score
        if self._num_bytes + num_bytes > limits.max_bytes:
            return _score(queue, queue.num_bytes + num_bytes) <= self._by_bytes.lowest_score
        return False

    def _touch(self, tenant: str, now: float) -> None:
        self._used_at[tenant] = now
        self._used_at.move_to_end(tenant)

    def _measure(self, queue: TenantQueue) -> None:
        for ranking, size in (self._by_length, len(queue)), (self._by_bytes, queue.num_bytes):
            if queue:
                ranking.put(queue, _score(queue, size))
            else:
                ranking.discard(queue)


def _score(queue: TenantQueue, size: int) -> int:
    return -(queue.rank * _CLASS_APART + size)
