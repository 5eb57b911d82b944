"""Who is next, and where: one pass over the front of a model's queue.

The order is guaranteed shares, class, the least served tenant, cached prefixes, and then the turn
of the tenant's least served member.
The first request that does not fit an engine blocks it for this pass, so that room gathers for it.

A pass changes neither the queue nor what an engine holds. It keeps what it finds on the way, and
the scheduler applies that afterwards.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from kvgate.admission.conversations import Seat
from kvgate.admission.engine.group import Engines
from kvgate.admission.engine.prefix_tree import Match
from kvgate.admission.engine.state import EngineState, KeptRoom
from kvgate.admission.messages import Limit, Request
from kvgate.admission.queue.interactive_room import MIN_SHARE
from kvgate.admission.queue.tenant_queue import TenantQueue
from kvgate.admission.queue.waiting import Waiting
from kvgate.admission.ticket import Ticket

# How far a tenant may run ahead of its fair share to use a cached prefix, as a share of a cache.
CREDIT_SHARE = 0.125
# Only this many of a class's least served tenants are searched for cached prefixes.
LOOKAHEAD_TENANTS = 4
# A prefix is worth overtaking for, or waiting for, if it saves this share of the prompt.
WORTHWHILE_SHARE = 0.25
# A tenant's first request is overtaken for at most this many refill times.
AGED_REFILLS = 4.0
# The time to serve a queue in order is a rough figure, and too low a one would lose calls.
COLD_TIME_MARGIN = 2.5
# Recomputing a prefix elsewhere also delays others there, and evicts their prefixes.
HOME_WAIT_RECOMPUTES = 3.0
MAX_CANDIDATES = 128  # in one pass


@dataclass(slots=True)
class Choice:
    ticket: Ticket
    engine: EngineState
    match: Match


@dataclass(slots=True)
class Lookup:
    """What the engines that were asked have of one prompt."""

    matches: dict[EngineState, Match]
    cached_tokens: int  # on the best
    seat: Seat | None  # None also once its context is mostly gone: it then starts over as cold


@dataclass(frozen=True, slots=True)
class Blocker:
    """The first request that did not fit an engine. A few may still pass it."""

    ticket: Ticket
    passed_by_seated: bool = False  # it waits for their seats, so holding them helps nobody
    passed_by_smaller: bool = False  # the room that it is gathering would otherwise lie idle
    passed_by_short: bool = False  # of any tenant: it waits for another long prompt, not for room

    def is_final_for(self, ticket: Ticket) -> bool:
        lenient = self.passed_by_seated or self.passed_by_smaller
        return not (self.passed_by_short or (lenient and ticket.profile is self.ticket.profile))

    def lets_pass(self, ticket: Ticket) -> bool:
        if self.is_final_for(ticket):
            return False
        if self.passed_by_short:
            return 2 * ticket.num_uncached_tokens <= self.ticket.num_uncached_tokens
        if self.passed_by_seated:
            return ticket.seat is not None
        return 2 * ticket.num_prompt_tokens <= self.ticket.num_prompt_tokens


@dataclass(slots=True)
class Selection:
    waiting: Waiting
    engines: Engines
    running_sequences: Counter[str]  # by tenant, over all models
    interactive_share: float
    now: float
    # What the pass has found.
    limit: Limit = Limit.NOTHING
    lookups: dict[Ticket, Lookup] = field(default_factory=dict)
    verdicts: list[tuple[EngineState, Limit, float]] = field(default_factory=list)
    at_own_limit: dict[TenantQueue, None] = field(default_factory=dict)
    awaiting_home: list[Ticket] = field(default_factory=list)
    awaiting_prefix: list[Ticket] = field(default_factory=list)
    held: dict[Request, Limit] = field(default_factory=dict)  # those that were tried in vain
    _by_floor: TenantQueue | None = None  # while its requests are tried ahead of their class
    _blockers: dict[EngineState, Blocker] = field(default_factory=dict)
    _least_full: dict[frozenset[str] | None, list[EngineState]] = field(default_factory=dict)

    @property
    def max_lead(self) -> float:
        return CREDIT_SHARE * self.engines.available[0].cache.usable_tokens

    def choose(self) -> Choice | None:
        for ticket, aged in islice(self._candidates(), MAX_CANDIDATES):
            if self._is_over(ticket):
                break
            if choice := self.place(ticket, aged=aged):
                return choice
        return None

    def place(self, ticket: Ticket, *, aged: bool = False) -> Choice | None:
        if not self.within_tenant_limits(ticket):
            return None
        matches = self.look_up(ticket).matches
        engines, home = self.preferred(ticket)
        # That ends sooner than computing the prefix again would, here or on another engine.
        if engines and engines[0].compute.awaits_prefix(ticket, matches[engines[0]].cached_tokens):
            self._hold(ticket, Limit.PREFILL)
            self.awaiting_prefix.append(ticket)
            return None
        if home and not aged:
            self.awaiting_home.append(ticket)
            since = self.now if ticket.awaits_home_since is None else ticket.awaits_home_since
            seconds = matches[home].cached_tokens / home.prefill.tokens_per_second
            if self.now - since < HOME_WAIT_RECOMPUTES * seconds:
                engines = [home]
        for engine in engines:
            blocker = self._blockers.get(engine)
            if blocker is None or blocker.lets_pass(ticket):
                limit = self.check(ticket, engine, aged=aged)
                if limit is Limit.NOTHING:
                    return Choice(ticket, engine, matches[engine])
                self._hold(ticket, limit)
                self._blockers[engine] = self._blocker(ticket, engine, limit, aged)
        return None

    def check(self, ticket: Ticket, engine: EngineState, *, aged: bool) -> Limit:
        engine.catch_up(self.now)  # depends on the time alone; engines that nobody asks skip it
        match = self.look_up(ticket).matches[engine]
        limit, until = engine.limit(ticket, match, self._kept_room(ticket, engine, aged), self.now)
        self.verdicts.append((engine, limit, until))
        return limit

    def look_up(self, ticket: Ticket) -> Lookup:
        if ticket not in self.lookups:
            request, seat = ticket.request, ticket.seat
            engines = chain(self._nearest(request.pools), self.engines.with_prefix(ticket))
            matches = {engine: engine.ledger.match(request) for engine in dict.fromkeys(engines)}
            cached = max((match.cached_tokens for match in matches.values()), default=0)
            kept = seat is not None and 2 * cached >= seat.num_prompt_tokens
            self.lookups[ticket] = Lookup(matches, cached, seat if kept else None)
        return self.lookups[ticket]

    def preferred(self, ticket: Ticket) -> tuple[list[EngineState], EngineState | None]:
        """The engines from best to worst, and its home: the one with its prefix, if any."""
        matches = self.look_up(ticket).matches
        if len(matches) <= 1:
            return list(matches), None
        saving = {engine: m.cached_tokens - m.popular_tokens for engine, m in matches.items()}
        own_tokens = ticket.num_prompt_tokens - max(m.popular_tokens for m in matches.values())
        worthwhile = max(saving.values()) - WORTHWHILE_SHARE * own_tokens

        def order(engine: EngineState) -> tuple[bool, int, float, float]:
            clash = engine.compute.clash(ticket, matches[engine].cached_tokens)
            load = engine.load(ticket, matches[engine])
            return saving[engine] < worthwhile, clash, load, engine.last_started_at

        engines = sorted(matches, key=order)
        return engines, engines[0] if saving[engines[1]] < worthwhile else None

    def within_tenant_limits(self, ticket: Ticket) -> bool:
        request, policy = ticket.request, ticket.profile.policy
        running = self.running_sequences[request.tenant]
        if running and running + request.num_sequences > (policy.max_concurrent or math.inf):
            return False
        if policy.max_kv_share is None or not self.engines.capacity:
            return True
        if not self.waiting.queues[request.tenant].num_running:
            return True
        held = sum(engine.ledger.tenant_room(request.tenant) for engine in self.engines.available)
        answer_tokens = ticket.num_output_tokens // request.num_sequences
        matches = self.look_up(ticket).matches.items()
        wanted = min((e.ledger.new_room(ticket, m, answer_tokens) for e, m in matches), default=0)
        return held + wanted <= policy.max_kv_share * self.engines.capacity

    def _hold(self, ticket: Ticket, limit: Limit) -> None:
        self.limit = limit if self.limit is Limit.NOTHING else self.limit
        self.held.setdefault(ticket.request, limit)

    def _nearest(self, allowed: frozenset[str] | None) -> list[EngineState]:
        if allowed not in self._least_full:
            self._least_full[allowed] = self.engines.least_full(allowed, self.now)
        return self._least_full[allowed]

    def _kept_room(self, ticket: Ticket, engine: EngineState, aged: bool) -> KeptRoom:
        # A floor's request goes before waiting interactive ones, so it keeps no room for them.
        by_floor = self._by_floor is not None
        holds_them_up = by_floor and self.waiting.shares.has_interactive
        share = self.interactive_share if ticket.rank and not holds_them_up else 0.0
        kept = KeptRoom(share, keeps_slots=share > MIN_SHARE, by_floor=by_floor)
        found = self.look_up(ticket)
        if found.seat in engine.seats:
            # Its room was kept for it. A turn that has grown much leaves room like any newcomer.
            growth = ticket.num_prompt_tokens - found.cached_tokens
            is_small = growth <= MIN_SHARE * engine.cache.usable_tokens
            return KeptRoom(by_floor=kept.by_floor) if is_small else kept
        if aged or self._is_short_of_time(self.waiting.queues[ticket.request.tenant]):
            return kept
        own, seated = self.waiting.queues[ticket.request.tenant], engine.seats.room_by_tenant
        for tenant in dict.fromkeys(chain(seated, engine.ledger.seated_tenants())):
            owner = self.waiting.queues.get(tenant)
            if owner is not None and self._yields_to(own, owner):
                kept.seated_room += seated.get(tenant, 0)
                kept.return_chances[tenant] = owner.profile.returns.seat_chance
        return kept

    def _yields_to(self, queue: TenantQueue, owner: TenantQueue) -> bool:
        """Seats do not bind a higher class, nor a tenant that is owed service."""
        if queue is self._by_floor:
            return owner is queue
        if owner.rank != queue.rank:
            return owner.rank < queue.rank
        return self.waiting.shares.lead(owner, queue) <= self.max_lead

    def _candidates(self) -> Iterator[tuple[Ticket, bool]]:
        """Tickets in the order to try them, each with whether it is aged."""
        for queue in islice(self._servable(self.waiting.shares.owed()), LOOKAHEAD_TENANTS):
            self._by_floor, is_aged = queue, self._is_aged(queue)
            if not is_aged:
                yield from ((ticket, False) for ticket in self._overtakers(queue))
            yield queue.head, is_aged
        for ranking, by_floor in self.waiting.shares.classes():
            others = self._servable(ranking)
            if not (front := list(islice(others, LOOKAHEAD_TENANTS))):
                continue
            self._by_floor = front[0] if by_floor else None
            if by_floor or self._is_aged(front[0]):
                yield front[0].head, True
            if by_floor:
                continue
            for queue in front:
                if self.waiting.shares.lead(queue, front[0]) <= self.max_lead:
                    yield from ((ticket, False) for ticket in self._overtakers(queue))
            for queue in chain(front, others):
                if self._goes_cheapest_first(queue):
                    yield from ((ticket, False) for ticket in queue.cheapest())
                yield from ((ticket, False) for ticket in queue.in_turn())

    def _servable(self, queues: Iterable[TenantQueue]) -> Iterator[TenantQueue]:
        for queue in queues:
            if self.within_tenant_limits(queue.head):
                yield queue
            else:
                self.at_own_limit[queue] = None

    def _overtakers(self, queue: TenantQueue) -> Iterator[Ticket]:
        head = queue.head
        # Requests that have waited about as long only change the order of the same work.
        joined_by = (head.arrived_at + self.now) / 2 if self._is_short_of_time(queue) else self.now
        for ticket in queue.most_cached():
            if ticket.arrived_at > joined_by:
                continue
            found = self.look_up(ticket)
            # A prefix that the first request has too, such as a system prompt, earns nothing.
            advantage = found.cached_tokens - self.look_up(head).cached_tokens
            worthwhile = advantage >= WORTHWHILE_SHARE * ticket.num_prompt_tokens
            if ticket is head or found.seat or worthwhile:
                yield ticket

    def _goes_cheapest_first(self, queue: TenantQueue) -> bool:
        """Behind conversations, a whole context waits long for room. A chat need not wait too."""
        has_conversations = queue.profile.policy.patient and queue.profile.returns.seat_chance > 0
        return has_conversations and not (queue.is_passing or self._is_short_of_time(queue))

    def _is_aged(self, queue: TenantQueue) -> bool:
        head, policy = queue.head, queue.profile.policy
        seconds = (policy.max_wait_seconds if policy.patient else policy.standing_wait_seconds) / 2
        if refill_seconds := self.engines.available[0].cache.refill_seconds:
            seconds = min(seconds, AGED_REFILLS * refill_seconds)
        late = self.now >= head.deadline - (head.deadline - head.arrived_at) / 4
        return late or self.now - queue.head_since >= seconds

    def _is_short_of_time(self, queue: TenantQueue) -> bool:
        """Whether conversations under way would keep a patient queue past its deadlines."""
        if not (queue and queue.profile.policy.patient):
            return False
        engines, head = self.engines.available, queue.head
        answer_tokens = head.profile.lengths.typical_tokens(head.request.max_tokens)
        seconds = engines[0].cold_seconds(len(queue), queue.num_prompt_tokens, answer_tokens)
        return self.now + COLD_TIME_MARGIN * seconds / len(engines) >= head.deadline

    def _blocker(self, ticket: Ticket, engine: EngineState, limit: Limit, aged: bool) -> Blocker:
        if limit is Limit.PREFILL or limit is Limit.PACE:
            cached = self.look_up(ticket).matches[engine].cached_tokens
            return Blocker(ticket, passed_by_short=engine.compute.awaits_long(ticket, cached))
        waited = self.now - ticket.arrived_at
        can_wait = not aged and waited < ticket.profile.policy.standing_wait_seconds
        return Blocker(ticket, limit is Limit.CONVERSATIONS, can_wait and limit is Limit.KV_CACHE)

    def _is_over(self, ticket: Ticket) -> bool:
        blockers = map(self._blockers.get, self._nearest(None))
        return all(blocker and blocker.is_final_for(ticket) for blocker in blockers)
