"""One model's queue: its tenants' queues, their deadlines and its bounds."""

from collections import OrderedDict

from kvgate.admission.messages import QueueLimits, Request, TenantPolicy
from kvgate.admission.queue.fair_share import FairShare
from kvgate.admission.queue.holds import Holds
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
        self.holds = Holds()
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

    def configure(self, policies: dict[str, TenantPolicy], now: float) -> None:
        for name, queue in self.queues.items():
            queue.profile.policy = policies.get(name, queue.profile.policy)
            self.shares.change_policy(queue)
            self._measure(queue)
        self.release_all(now)

    def add(self, ticket: Ticket, now: float, *, front: bool = False) -> None:
        queue = self.queues[ticket.request.tenant]
        queue.add(ticket, now, front=front)
        if len(queue) == 1:
            self.shares.enter(queue)
        self.tickets[ticket.request] = ticket
        self.holds.entered(ticket.request, queue.at_own_limit, now)
        self._num_bytes += ticket.request.num_bytes
        self._by_deadline.put(ticket, ticket.deadline)
        self._measure(queue)

    def start(self, ticket: Ticket, now: float, max_lead: float) -> list[Ticket]:
        """Charges for a request, which need not have waited. Gives its neighbours by prompt."""
        queue, has_waited = self.queues[ticket.request.tenant], ticket.request in self.tickets
        was_head = has_waited and ticket is queue.head  # the charge may change whose turn it is
        queue.num_running += 1
        self.shares.started(queue, ticket, max_lead)
        return self._remove(ticket, now, served=True, was_head=was_head) if has_waited else []

    def drop(self, ticket: Ticket, now: float) -> list[Ticket]:
        """Takes a request out unserved. Gives its neighbours by prompt."""
        was_head = ticket is self.queues[ticket.request.tenant].head
        return self._remove(ticket, now, served=False, was_head=was_head)

    def _remove(self, ticket: Ticket, now: float, *, served: bool, was_head: bool) -> list[Ticket]:
        queue = self.queues[ticket.request.tenant]
        self.holds.left(ticket.request, queue.at_own_limit, now)
        del self.tickets[ticket.request]
        self._num_bytes -= ticket.request.num_bytes
        self._by_deadline.discard(ticket)
        neighbours = queue.remove(ticket, now, served=served, was_head=was_head)
        self.release(ticket.request.tenant, now)  # its next request may be smaller
        if not queue:
            self.shares.leave(queue)
        self._measure(queue)
        return neighbours

    def hold(self, queue: TenantQueue, now: float) -> None:
        """Its tenant is at its own limit, so no decision looks at it until it is released."""
        self._held[queue] = None
        queue.at_own_limit.set_running(True, now)
        self.shares.leave(queue)

    def release(self, tenant: str, now: float) -> None:
        if (queue := self.queues.get(tenant)) in self._held:
            del self._held[queue]
            queue.at_own_limit.set_running(False, now)
            self.shares.enter(queue)

    def release_all(self, now: float) -> None:
        for queue in list(self._held):
            self.release(queue.profile.policy.name, now)

    def overflow(self, limits: QueueLimits) -> Ticket | None:
        """The request to shed, if the whole is over its bounds."""
        if len(self) > limits.max_requests:
            return self._by_length.first.to_shed(by_bytes=False)
        is_over = self._num_bytes > limits.max_bytes
        return self._by_bytes.first.to_shed(by_bytes=True) if is_over else None

    def would_shed(
        self, limits: QueueLimits, queue: TenantQueue, member: str, weight: float, num_bytes: int
    ) -> bool:
        """Whether one more request of this member would be the one to go."""
        if len(self) + 1 > limits.max_requests:
            is_first = _score(queue, len(queue) + 1, len(self)) <= self._by_length.lowest_score
            return is_first and queue.members.would_be_heaviest(member, weight, None)
        if self._num_bytes + num_bytes > limits.max_bytes:
            score = _score(queue, queue.num_bytes + num_bytes, self._num_bytes)
            is_first = score <= self._by_bytes.lowest_score
            return is_first and queue.members.would_be_heaviest(member, weight, num_bytes)
        return False

    def _touch(self, tenant: str, now: float) -> None:
        self._used_at[tenant] = now
        self._used_at.move_to_end(tenant)

    def _measure(self, queue: TenantQueue) -> None:
        for ranking, size, total in (
            (self._by_length, len(queue), len(self)),
            (self._by_bytes, queue.num_bytes, self._num_bytes),
        ):
            if queue:
                ranking.put(queue, _score(queue, size, total))
            else:
                ranking.discard(queue)


def _score(queue: TenantQueue, size: int, total: int) -> int:
    """Whatever its class, a tenant keeps its `min_share` of a full queue."""
    is_within_floor = 0 < size <= queue.profile.policy.min_share * total
    return -((-1 if is_within_floor else queue.rank) * _CLASS_APART + size)
