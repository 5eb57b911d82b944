"""One model's queue: its tenants' queues, their deadlines and its bounds."""

from collections import OrderedDict
from collections.abc import Iterable

from kvgate.admission.fair_tree import FairTree, Share
from kvgate.admission.messages import QueueLimits, Request, TenantPolicy
from kvgate.admission.queue.holds import Holds
from kvgate.admission.queue.patience import Exit
from kvgate.admission.queue.tenant_queue import TenantQueue
from kvgate.admission.ranking import Ranking
from kvgate.admission.ticket import OUTPUT_TOKEN_COST, Profile, Ticket

# What was learned of a tenant is dropped after this long. A daily job keeps its own.
FORGET_SECONDS = 25 * 3600.0
_CLASS_APART = 1 << 48  # more than any queue's length, so that class sorts first


class Waiting:
    def __init__(self) -> None:
        self.queues: dict[str, TenantQueue] = {}
        self.tickets: dict[Request, Ticket] = {}
        self.tree: FairTree[Ticket] = FairTree()
        self.holds = Holds()
        self.num_paused_tokens = 0
        self._held: dict[TenantQueue, None] = {}  # by their tenants' own limits
        self._used_at: OrderedDict[str, float] = OrderedDict()  # least recent first
        self._by_deadline: Ranking[Ticket] = Ranking()
        # The order of shedding: the longest of the lowest class, so that a flood locks nobody out.
        self._by_length: Ranking[TenantQueue] = Ranking()

    def __len__(self) -> int:
        return len(self.tickets)

    @property
    def needs_engines(self) -> bool:
        """Whether a request waits that its tenant's own limits do not hold."""
        return bool(self.tickets and self.tree.classes)

    @property
    def most_urgent(self) -> Ticket:
        return self._by_deadline.first

    @property
    def backlogged(self) -> list[TenantQueue]:
        return list(self._by_length)

    def queue_for(self, policy: TenantPolicy, now: float) -> TenantQueue:
        if (queue := self.queues.get(policy.name)) is None:
            queue = self.queues[policy.name] = TenantQueue(Profile(policy), self.tree)
        self._touch(policy.name, now)
        return queue

    def forget_idle(self, now: float) -> None:
        while self._used_at and now - next(iter(self._used_at.values())) > FORGET_SECONDS:
            name, _ = self._used_at.popitem(last=False)
            if (queue := self.queues[name]) or queue.num_running:
                self._touch(name, now)
            else:
                del self.queues[name]

    def configure(self, policies: dict[str, TenantPolicy], now: float) -> None:
        for name, queue in self.queues.items():
            queue.profile.policy = policies.get(name, queue.profile.policy)
            self.tree.move(queue.profile.place())
            self._measure(queue)
        self.release_all(now)

    def tenants_of(self, share: Share[Ticket]) -> Iterable[Share[Ticket]]:
        """A class's tenants that wait, least served first; or a tenant by itself."""
        return [share] if self.tree.tenant(share.name) is share else share.waiting

    def add(self, ticket: Ticket, now: float, *, front: bool = False) -> None:
        queue = self.queues[ticket.request.tenant]
        ticket.pools = ticket.request.pools
        queue.add(ticket, now, front=front)
        self.tickets[ticket.request] = ticket
        self.holds.entered(ticket.request, queue.at_own_limit, now)
        self.num_paused_tokens += ticket.is_paused * ticket.num_prompt_tokens
        self.set_deadline(ticket, ticket.deadline)
        self._measure(queue)

    def set_deadline(self, ticket: Ticket, deadline: float) -> None:
        ticket.deadline = deadline
        self._by_deadline.put(ticket, deadline)

    def start(self, ticket: Ticket, now: float, max_lead: float) -> list[Ticket]:
        """Charges for a request, which need not have waited. Gives its neighbours by prompt."""
        queue, has_waited = self.queues[ticket.request.tenant], ticket.request in self.tickets
        was_first = has_waited and ticket is queue.first  # the charge may change whose turn it is
        queue.num_running, queue.max_lead = queue.num_running + 1, max_lead
        forecast = OUTPUT_TOKEN_COST * ticket.num_output_tokens
        ticket.turn = self.tree.begin(ticket.place, _prompt_cost(ticket), forecast, max_lead)
        return self._remove(ticket, now, Exit.STARTED, was_first=was_first) if has_waited else []

    def stop(self, ticket: Ticket, num_output_tokens: int, *, refund_prompt: bool) -> None:
        assert ticket.turn is not None
        self.queues[ticket.request.tenant].num_running -= 1
        refund = _prompt_cost(ticket) * refund_prompt
        self.tree.end(ticket.turn, OUTPUT_TOKEN_COST * num_output_tokens - refund)

    def drop(self, ticket: Ticket, now: float, how: Exit) -> list[Ticket]:
        """Takes a request out unserved. Gives its neighbours by prompt."""
        was_first = ticket is self.queues[ticket.request.tenant].first
        return self._remove(ticket, now, how, was_first=was_first)

    def hold(self, queue: TenantQueue, now: float) -> None:
        """Its tenant is at its own limit, so no decision looks at it until it is released."""
        self._held[queue] = None
        queue.at_own_limit.set_running(True, now)
        self.tree.hold(queue.profile.policy.name, is_held=True)

    def release(self, tenant: str, now: float) -> None:
        if (queue := self.queues.get(tenant)) in self._held:
            del self._held[queue]
            queue.at_own_limit.set_running(False, now)
            self.tree.hold(tenant, is_held=False)

    def release_all(self, now: float) -> None:
        for queue in list(self._held):
            self.release(queue.profile.policy.name, now)

    def overflow(self, limits: QueueLimits, now: float) -> Ticket | None:
        """The request to shed, if the whole is over its bound."""
        if len(self) <= limits.max_requests:
            return None
        return next(
            (t for queue in self._by_length if not (t := queue.to_shed(now)).is_paused), None
        )

    def would_shed(
        self, limits: QueueLimits, queue: TenantQueue, member: str, weight: float, now: float
    ) -> bool:
        """Whether one more request of this member would be the one to go."""
        if len(self) < limits.max_requests:
            return False
        is_first = _score(queue, len(queue) + 1, len(self)) <= self._by_length.lowest_score
        return is_first and queue.would_shed(member, weight, now)

    def _remove(self, ticket: Ticket, now: float, how: Exit, *, was_first: bool) -> list[Ticket]:
        queue = self.queues[ticket.request.tenant]
        self.holds.left(ticket.request, queue.at_own_limit, now)
        del self.tickets[ticket.request]
        self.num_paused_tokens -= ticket.is_paused * ticket.num_prompt_tokens
        self._by_deadline.discard(ticket)
        self.release(ticket.request.tenant, now)  # its next request may be smaller
        neighbours = queue.remove(ticket, now, how, was_first=was_first)
        self._measure(queue)
        return neighbours

    def _touch(self, tenant: str, now: float) -> None:
        self._used_at[tenant] = now
        self._used_at.move_to_end(tenant)

    def _measure(self, queue: TenantQueue) -> None:
        if queue:
            self._by_length.put(queue, _score(queue, len(queue), len(self)))
        else:
            self._by_length.discard(queue)


def _prompt_cost(ticket: Ticket) -> int:
    """What is computed again after a pause is no service to its tenant."""
    return 0 if ticket.is_paused else ticket.num_uncached_tokens


def _score(queue: TenantQueue, length: int, total: int) -> int:
    """Whatever its class, a tenant keeps its `min_share` of a full queue."""
    is_within_floor = 0 < length <= queue.profile.policy.min_share * total
    return -((-1 if is_within_floor else queue.rank) * _CLASS_APART + length)
