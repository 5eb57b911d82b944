"""What each class, tenant and member has been given. Every start and stop is charged here.

The members' accounts are in `members`, and the tenants' guaranteed shares in `floors`.

Only tenants that can be served are ranked. One that is idle, or held by its own limits, earns no
credit: it comes back at its class's *level*, the service of the least served tenant.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kvgate.admission.messages import Priority
from kvgate.admission.queue.floors import Floors
from kvgate.admission.queue.tenant_queue import TenantQueue
from kvgate.admission.ranking import Ranking
from kvgate.admission.ticket import OUTPUT_TOKEN_COST, Ticket

# A waiting class earns this share of what higher classes are given, so that it never starves.
CLASS_FLOOR_SHARE = 0.05


@dataclass(slots=True)
class _Account:
    rank: int
    settled: float = 0.0  # cost received, divided by weight
    # The level rises with settled service alone. A forecast may be refunded, and a level that had
    # followed it would keep newcomers behind everyone else.
    forecast_cost: int = 0  # of its running answers


class FairShare:
    def __init__(self) -> None:
        self.floors = Floors()
        self._accounts: dict[TenantQueue, _Account] = {}
        self._classes: list[Ranking[TenantQueue]] = [Ranking() for _ in Priority]
        self._levels = [0.0] * len(Priority)
        self._floor_credit = [0.0] * len(Priority)

    def __bool__(self) -> bool:
        """Whether anyone who can be served is waiting."""
        return any(self._classes)

    @property
    def has_interactive(self) -> bool:
        return bool(self._classes[Priority.INTERACTIVE.rank])

    def owed(self) -> Iterator[TenantQueue]:
        """The tenants that are short of their `min_share`. One that waits alone has it all."""
        return self.floors.owed() if sum(map(len, self._classes)) > 1 else iter(())

    def classes(self) -> Iterator[tuple[Ranking[TenantQueue], bool]]:
        """Each class's tenants, least served first, and whether it is there by its floor."""
        ranked = [(rank, queues) for rank, queues in enumerate(self._classes) if queues]
        for rank, queues in ranked[1:]:
            if self._floor_credit[rank] >= queues.first.head.cost:
                yield queues, True
        for _, queues in ranked:
            yield queues, False

    def lead(self, queue: TenantQueue, other: TenantQueue) -> float:
        """How much more cost a tenant has received than its share beside another."""
        return (self._service(queue) - self._service(other)) * queue.profile.policy.weight

    def open(self, queue: TenantQueue) -> None:
        self._accounts[queue] = _Account(queue.rank)

    def close(self, queue: TenantQueue) -> None:
        del self._accounts[queue]
        self.floors.close(queue)

    def enter(self, queue: TenantQueue) -> None:
        """The tenant has a request that can be served."""
        self._lift(queue, self._levels[queue.rank])
        if queue:
            self._classes[queue.rank].put(queue, self._service(queue))
        self.floors.enter(queue)

    def leave(self, queue: TenantQueue) -> None:
        self.floors.leave(queue)
        self._classes[self._accounts[queue].rank].discard(queue)

    def change_policy(self, queue: TenantQueue) -> None:
        """Service counts only within a class."""
        account = self._accounts[queue]
        if account.rank != queue.rank:
            self.leave(queue)
            account.rank, account.settled = queue.rank, self._levels[queue.rank]
            self.enter(queue)
        self.floors.enter(queue)
        self._sort(queue)

    def started(self, queue: TenantQueue, ticket: Ticket, max_lead: float) -> None:
        """`max_lead` bounds what a tenant gains by waiting for one replica while others go on."""
        rank, account = queue.rank, self._accounts[queue]
        allowance = max_lead / queue.profile.policy.weight
        least = self._accounts[self._classes[rank].first] if self._classes[rank] else account
        self._lift(queue, self._levels[rank] - allowance)
        self._levels[rank] = max(self._levels[rank], least.settled, account.settled - allowance)
        self._charge(queue, ticket.num_uncached_tokens, ticket.num_output_tokens)
        if not self.floors.is_owed(queue):  # else the class's floor is still due to the others
            self._floor_credit[rank] = max(0.0, self._floor_credit[rank] - ticket.cost)
        self.floors.started(queue, ticket, max_lead)
        queue.members.started(ticket, max_lead)
        for lower in range(rank + 1, len(Priority)):
            if queues := self._classes[lower]:  # it saves up for one request, and no more
                saved = min(self._floor_credit[lower], queues.first.head.cost)
                self._floor_credit[lower] = saved + CLASS_FLOOR_SHARE * ticket.cost

    def stopped(
        self, queue: TenantQueue, ticket: Ticket, num_output_tokens: int, *, refund_prompt: bool
    ) -> None:
        cost = OUTPUT_TOKEN_COST * num_output_tokens - ticket.num_uncached_tokens * refund_prompt
        self._charge(queue, cost, -ticket.num_output_tokens)
        self.floors.stopped(queue, ticket, cost - OUTPUT_TOKEN_COST * ticket.num_output_tokens)
        queue.members.stopped(ticket, cost)

    def _service(self, queue: TenantQueue) -> float:
        account = self._accounts[queue]
        return account.settled + account.forecast_cost / queue.profile.policy.weight

    def _lift(self, queue: TenantQueue, service: float) -> None:
        self._accounts[queue].settled += max(0.0, service - self._service(queue))

    def _charge(self, queue: TenantQueue, cost: int, forecast_tokens: int) -> None:
        account = self._accounts[queue]
        account.settled += cost / queue.profile.policy.weight
        account.forecast_cost += OUTPUT_TOKEN_COST * forecast_tokens
        self._sort(queue)

    def _sort(self, queue: TenantQueue) -> None:
        if queue in (queues := self._classes[queue.rank]):
            queues.put(queue, self._service(queue))
