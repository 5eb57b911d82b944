"""Who is next, and where: one pass over the front of a model's queue.

The order is class, then the least served tenant, then cached prefixes, then arrival. The first
request that does not fit a pool blocks it for this pass, so that freed room gathers for it.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvgate.admission.engine.prefix_tree import Match
from kvgate.admission.engine.state import EngineState, KeptRoom
from kvgate.admission.messages import Limit
from kvgate.admission.queue.interactive_room import MIN_SHARE
from kvgate.admission.queue.tenant_queue import TenantQueue
from kvgate.admission.queue.waiting import Waiting
from kvgate.admission.ticket import Profile, Ticket

# How far a tenant may run ahead of its fair share to use a cached prefix, as a share of a pool.
CREDIT_SHARE = 0.125
# A prefix is worth overtaking for, or waiting for, if it saves this share of the prompt.
WARM_SHARE = 0.25
# A queue's oldest request is overtaken for at most this many refill times.
PATIENCE_REFILLS = 4.0
# Recomputing a prefix elsewhere also delays others there, and evicts their prefixes.
HOME_WAIT_RECOMPUTES = 3.0


@dataclass(slots=True)
class Choice:
    ticket: Ticket
    pool: EngineState
    match: Match


@dataclass(frozen=True, slots=True)
class Blocker:
    """The first request that did not fit a pool. A few of its own tenant's may still pass it."""

    ticket: Ticket
    passed_by_seated: bool = False  # it waits for their seats, so holding them helps nobody
    passed_by_smaller: bool = False  # the room that it is gathering would otherwise lie idle

    def is_final_for(self, ticket: Ticket) -> bool:
        lenient = self.passed_by_seated or self.passed_by_smaller
        return not lenient or ticket.profile is not self.ticket.profile

    def lets_pass(self, ticket: Ticket) -> bool:
        if self.is_final_for(ticket):
            return False
        if self.passed_by_seated:
            return ticket.seat is not None
        return 2 * ticket.num_prompt_tokens <= self.ticket.num_prompt_tokens


@dataclass(slots=True)
class Selection:
    waiting: Waiting
    queues: dict[str, TenantQueue]
    pools: list[EngineState]  # the available ones
    capacity_tokens: int  # of all the model's pools
    running_sequences: Counter[str]  # by tenant, over all models
    interactive_share: float
    now: float
    limit: Limit = Limit.NOTHING
    _blockers: dict[EngineState, Blocker] = field(default_factory=dict)
    _matches: dict[Ticket, dict[EngineState, Match]] = field(default_factory=dict)

    def choose(self) -> Choice | None:
        for ticket, aged in self._candidates():
            if self._is_over(ticket):
                break
            if choice := self.place(ticket, aged=aged):
                return choice
        return None

    def place(self, ticket: Ticket, *, aged: bool = False) -> Choice | None:
        if not self.within_tenant_limits(ticket):
            self._note(Limit.TENANT)
            return None
        matches = self.look_up(ticket)
        pools, home = self.preferred(ticket)
        if home and not aged:
            if ticket.leaves_home_at is None:
                seconds = matches[home].cached_tokens / home.prefill.tokens_per_second
                ticket.leaves_home_at = self.now + HOME_WAIT_RECOMPUTES * seconds
            if self.now < ticket.leaves_home_at:
                pools = [home]
        for pool in pools:
            blocker = self._blockers.get(pool)
            if blocker is None or blocker.lets_pass(ticket):
                kept_room = self.kept_room(ticket, pool, aged=aged)
                limit = pool.limit(ticket, matches[pool], kept_room, self.now)
                if limit is Limit.NOTHING:
                    return Choice(ticket, pool, matches[pool])
                self._note(limit)
                self._blockers[pool] = self._blocker(ticket, limit, aged)
        return None

    def look_up(self, ticket: Ticket) -> dict[EngineState, Match]:
        """Match a ticket against each pool that can serve it, and file it by the result."""
        if ticket not in self._matches:
            request = ticket.request
            matches = self._matches[ticket] = {}
            ticket.num_cached_tokens = 0
            for pool in self.pools:
                if request.pools is None or pool.name in request.pools:
                    match = matches[pool] = pool.ledger.match(request)
                    ticket.num_cached_tokens = max(ticket.num_cached_tokens, match.cached_tokens)
            if ticket.seat and 2 * ticket.num_cached_tokens < ticket.seat.num_prompt_tokens:
                for pool in self.pools:  # its context is mostly gone, so it starts over as cold
                    pool.seats.drop(ticket.seat)
                ticket.seat = None
            if entry := self.waiting.tickets.get(ticket.request):
                entry[1].file(ticket)
        return self._matches[ticket]

    def preferred(self, ticket: Ticket) -> tuple[list[EngineState], EngineState | None]:
        """The pools from best to worst, and its home: the one pool with its prefix, if any."""
        matches = self.look_up(ticket)
        if len(matches) <= 1:
            return list(matches), None
        saving = {pool: m.cached_tokens - m.popular_tokens for pool, m in matches.items()}
        own_tokens = ticket.num_prompt_tokens - max(m.popular_tokens for m in matches.values())
        worthwhile = max(saving.values()) - WARM_SHARE * own_tokens

        def order(pool: EngineState) -> tuple[bool, float, float]:
            load = pool.load(ticket, matches[pool], self.now)
            return saving[pool] < worthwhile, load, pool.last_started_at

        pools = sorted(matches, key=order)
        return pools, pools[0] if saving[pools[1]] < worthwhile else None

    def within_tenant_limits(self, ticket: Ticket) -> bool:
        request, policy = ticket.request, ticket.profile.policy
        running = self.running_sequences[request.tenant]
        if running and running + request.num_sequences > (policy.max_concurrent or math.inf):
            return False
        if policy.max_kv_share is None or not self.capacity_tokens:
            return True
        held = sum(pool.ledger.tenant_tokens(request.tenant) for pool in self.pools)
        shared = max((match.held_tokens for match in self.look_up(ticket).values()), default=0)
        wanted = ticket.num_prompt_tokens - shared + ticket.num_output_tokens
        return not held or held + wanted <= policy.max_kv_share * self.capacity_tokens

    def kept_room(self, ticket: Ticket, pool: EngineState, *, aged: bool) -> KeptRoom:
        share = self.interactive_share if ticket.rank > 0 else 0.0
        if ticket.seat in pool.seats:
            return KeptRoom()
        if aged:
            return KeptRoom(share, share > MIN_SHARE)
        kept_room = KeptRoom(share, share > MIN_SHARE)
        for tenant, num_tokens in pool.seats.tokens_by_tenant(self.now).items():
            if self._yields_to(ticket, tenant):
                kept_room.seated_tokens += num_tokens
                kept_room.return_chances[tenant] = self.queues[tenant].profile.returns.seat_chance
        return kept_room

    def _yields_to(self, ticket: Ticket, tenant: str) -> bool:
        """Seats do not bind a higher class, nor a tenant that is owed service."""
        owner = self.queues[tenant]
        if owner.profile is ticket.profile:
            return True
        if owner.rank != ticket.rank:
            return owner.rank < ticket.rank
        return self._has_credit(owner, ticket.profile)

    def _candidates(self) -> Iterator[tuple[Ticket, bool]]:
        """Tickets in the order to try them, each with whether it is aged."""
        for group, by_floor in self.waiting.classes():
            queues = [queue for queue in group if self.within_tenant_limits(queue.head)]
            if not queues:
                self._note(Limit.TENANT)
                continue
            if by_floor or self._is_aged(queues[0]):
                yield queues[0].head, True
            if by_floor:
                continue
            for queue in queues:
                if self._has_credit(queue, queues[0].profile):
                    yield from ((ticket, False) for ticket in self._overtakers(queue))
            for queue in queues:
                yield from ((ticket, False) for ticket in queue.oldest())

    def _overtakers(self, queue: TenantQueue) -> Iterator[Ticket]:
        head = queue.head
        self.look_up(head)
        for ticket in queue.warmest():
            self.look_up(ticket)
            # A prefix that the oldest request has too, such as a system prompt, earns nothing.
            advantage = ticket.num_cached_tokens - head.num_cached_tokens
            if ticket is head or ticket.seat or advantage >= WARM_SHARE * ticket.num_prompt_tokens:
                yield ticket

    def _is_aged(self, queue: TenantQueue) -> bool:
        head, policy = queue.head, queue.profile.policy
        patience = policy.standing_wait_seconds / 2
        if refill_seconds := self.pools[0].refill_seconds:
            patience = min(patience, PATIENCE_REFILLS * refill_seconds)
        late = self.now >= head.deadline - (head.deadline - head.arrived_at) / 4
        return late or self.now - queue.head_since >= patience

    def _has_credit(self, queue: TenantQueue, least: Profile) -> bool:
        service = self.waiting.shares.service
        lead = (service[queue.profile] - service[least]) * queue.profile.policy.weight
        return lead <= CREDIT_SHARE * self.pools[0].capacity_tokens

    def _blocker(self, ticket: Ticket, limit: Limit, aged: bool) -> Blocker:
        waited = self.now - ticket.arrived_at
        patient = not aged and waited < ticket.profile.policy.standing_wait_seconds
        return Blocker(ticket, limit is Limit.CONVERSATIONS, patient and limit is Limit.KV_CACHE)

    def _is_over(self, ticket: Ticket) -> bool:
        blockers = self._blockers.values()
        return len(blockers) == len(self.pools) and all(b.is_final_for(ticket) for b in blockers)

    def _note(self, limit: Limit) -> None:
        if self.limit in (Limit.NOTHING, Limit.TENANT):
            self.limit = limit
