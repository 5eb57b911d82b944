"""Who is next, and where: one pass over the front of a model's queue.

`Selection.choose` is the whole rule. It tries requests in the order of `_candidates`, and starts
the first that an engine can take. The first request that an engine cannot take *blocks* it for
this pass, so that room gathers for that request.

A pass changes neither the queue nor what an engine holds. It keeps what it finds on the way, and
the scheduler applies that afterwards.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from kvgate.admission.conversations import Seat
from kvgate.admission.engine.group import Engines
from kvgate.admission.engine.prefix_tree import Match
from kvgate.admission.engine.speeds import fast_enough
from kvgate.admission.engine.state import EngineState, KeptRoom
from kvgate.admission.fair_tree import Share
from kvgate.admission.lanes import both_lanes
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
# Recomputing a prefix elsewhere also delays others there, and evicts their prefixes.
HOME_WAIT_RECOMPUTES = 3.0
MAX_CANDIDATES = 128  # in one pass
_FOR_ROOM = (Limit.KV_CACHE, Limit.CONVERSATIONS, Limit.SEQUENCES)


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
    """The first request that an engine could not take."""

    ticket: Ticket
    is_passable: bool  # it is not promoted and lacks room, or it waits for another long prompt
    is_for_room: bool  # which it has won in its turn, so only its own tenant may use that meanwhile

    def lets_pass(self, ticket: Ticket) -> bool:
        """Only what takes little: a turn that has its seat, or half as much as it would itself."""
        is_small = 2 * ticket.num_uncached_tokens <= self.ticket.num_uncached_tokens
        is_allowed = ticket.profile is self.ticket.profile or not self.is_for_room
        return self.is_passable and is_allowed and (is_small or ticket.seat is not None)


@dataclass(frozen=True, slots=True)
class Shortage:
    """The first request that an engine had no room or no slot for."""

    ticket: Ticket
    limit: Limit
    kept: KeptRoom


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
    held: dict[Request, Limit] = field(default_factory=dict)  # those that were tried in vain
    shortages: dict[EngineState, Shortage] = field(default_factory=dict)
    _by_floor: TenantQueue | None = None  # while its requests are tried ahead of their class
    _blockers: dict[EngineState, Blocker] = field(default_factory=dict)
    _least_full: dict[frozenset[str] | None, list[EngineState]] = field(default_factory=dict)

    @property
    def max_lead(self) -> float:
        available = self.engines.available
        return CREDIT_SHARE * available[0].cache.usable_tokens if available else 0.0

    def choose(self) -> Choice | None:
        for ticket, is_promoted in self._candidates():
            if len(self.lookups) >= MAX_CANDIDATES or self._is_blocked(None):
                break
            if self._is_blocked(ticket):
                continue
            if choice := self.place(ticket, is_promoted=is_promoted):
                return choice
        return None

    def place(self, ticket: Ticket, *, is_promoted: bool = False) -> Choice | None:
        if not self.within_tenant_limits(ticket):
            return None
        matches = self.look_up(ticket).matches
        engines, home = self.preferred(ticket)
        # That ends sooner than computing the prefix again would, here or on another engine.
        if engines and engines[0].compute.awaits_prefix(ticket, matches[engines[0]].cached_tokens):
            self._hold(ticket, Limit.PREFILL)
            return None
        if home and not is_promoted:
            self.awaiting_home.append(ticket)
            since = self.now if ticket.awaits_home_since is None else ticket.awaits_home_since
            seconds = matches[home].cached_tokens / home.prefill.tokens_per_second
            if self.now - since < HOME_WAIT_RECOMPUTES * seconds:
                engines = [home]
        for engine in engines:
            blocker = self._blockers.get(engine)
            if blocker is None or blocker.lets_pass(ticket):
                limit = self.check(ticket, engine, is_promoted=is_promoted)
                if limit is Limit.NOTHING:
                    return Choice(ticket, engine, matches[engine])
                self._hold(ticket, limit)
                self._blockers[engine] = self._blocker(ticket, engine, limit, is_promoted)
        return None

    def check(self, ticket: Ticket, engine: EngineState, *, is_promoted: bool) -> Limit:
        engine.catch_up(self.now)  # depends on the time alone; engines that nobody asks skip it
        match = self.look_up(ticket).matches[engine]
        kept = self._kept_room(ticket, engine, is_promoted)
        limit, until = engine.limit(ticket, match, kept, self.now)
        self.verdicts.append((engine, limit, until))
        if limit in _FOR_ROOM and engine not in self.shortages:
            self.shortages[engine] = Shortage(ticket, limit, kept)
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
        if len(matches) > 1:
            matches = fast_enough(ticket, matches, self.now)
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
        if policy.max_concurrent is None and policy.max_kv_share is None:
            return True
        lanes, queues = both_lanes(request.tenant), self.waiting.queues
        running = sum(self.running_sequences[lane] for lane in lanes)
        if running and running + request.num_sequences > (policy.max_concurrent or math.inf):
            return False
        if policy.max_kv_share is None or not self.engines.capacity:
            return True
        if not any(queues[lane].num_running for lane in lanes if lane in queues):
            return True
        held = sum(e.ledger.tenant_room(lane) for e in self.engines.available for lane in lanes)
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

    def _kept_room(self, ticket: Ticket, engine: EngineState, is_promoted: bool) -> KeptRoom:
        # A floor's request goes before waiting interactive ones, so it keeps no room for them.
        by_floor = self._by_floor is not None
        holds_them_up = by_floor and self.waiting.tree.classes.first.rank == 0
        share = self.interactive_share if ticket.rank and not holds_them_up else 0.0
        kept = KeptRoom(share, keeps_slots=share > MIN_SHARE, by_floor=by_floor)
        if not (engine.seats or engine.ledger.seated_tenants()):
            return kept
        found = self.look_up(ticket)
        if found.seat in engine.seats:
            # Its room was kept for it. A turn that has grown much leaves room like any newcomer.
            growth = ticket.num_prompt_tokens - found.cached_tokens
            is_small = growth <= MIN_SHARE * engine.cache.usable_tokens
            return KeptRoom(by_floor=kept.by_floor) if is_small else kept
        if is_promoted:
            return kept
        own = self.waiting.queues[ticket.request.tenant]
        if own is not self._by_floor:
            kept.seated_room = engine.seats.room_up_to(own.rank)
        # Looking at every tenant with a seat would make each decision pay for all that have come
        # and gone. A tenant's own seats matter, and those of the few that hold the most.
        owners = [*engine.seats.largest_owners()]
        owners += [ticket.request.tenant] * bool(engine.seats.room_of(ticket.request.tenant))
        for tenant in dict.fromkeys(chain(owners, engine.ledger.seated_tenants())):
            if (owner := self.waiting.queues.get(tenant)) is None:
                continue
            is_counted = own is not self._by_floor and owner.rank <= own.rank
            if yields := self._yields_to(own, owner):
                kept.return_chances[tenant] = owner.profile.returns.seat_chance
            kept.seated_room += (yields - is_counted) * engine.seats.room_of(tenant)
        return kept

    def _yields_to(self, queue: TenantQueue, owner: TenantQueue) -> bool:
        """Seats do not bind a higher class, nor a tenant that is owed service."""
        if queue is self._by_floor:
            return owner is queue
        if owner.rank != queue.rank:
            return owner.rank < queue.rank
        tree = self.waiting.tree
        own, theirs = (tree.tenant(each.profile.policy.name) for each in (queue, owner))
        return own is None or theirs is None or theirs.lead(own) <= self.max_lead

    def _candidates(self) -> Iterator[tuple[Ticket, bool]]:
        """Requests in the order to try them, each with whether it is promoted."""
        tree = self.waiting.tree
        for share in islice(tree.owed(), LOOKAHEAD_TENANTS):
            for queue in islice(self._servable(share), 1):
                self._by_floor = queue
                yield from self._ahead_of_turn([queue])
                yield queue.first, False
        self._by_floor = None
        for share in tree.classes:
            others = self._servable(share)
            front = list(islice(others, LOOKAHEAD_TENANTS))
            yield from self._ahead_of_turn(front)
            for queue in chain(front, islice(others, MAX_CANDIDATES)):
                tickets = queue.in_turn() if queue in front else [queue.first]
                yield from ((each, False) for each in chain(tickets, queue.first_for_each_pools()))

    def _servable(self, share: Share[Ticket]) -> Iterator[TenantQueue]:
        for tenant in self.waiting.tenants_of(share):
            if self.within_tenant_limits((queue := self.waiting.queues[tenant.name]).first):
                yield queue
            else:
                self.at_own_limit[queue] = None

    def _ahead_of_turn(self, front: list[TenantQueue]) -> Iterator[tuple[Ticket, bool]]:
        """The least served tenant's first request if it is promoted, then those with a prefix."""
        refill_seconds = self.engines.available[0].cache.refill_seconds
        if front and self.now >= front[0].promoted_at(refill_seconds):
            yield front[0].first, True
        for queue in front:
            if queue.share.lead(front[0].share) > self.max_lead:
                continue
            first = queue.first
            for ticket in queue.most_cached():
                found = self.look_up(ticket)
                # A prefix that the first request has too, such as a system prompt, earns nothing.
                advantage = found.cached_tokens - self.look_up(first).cached_tokens
                worthwhile = advantage >= WORTHWHILE_SHARE * ticket.num_prompt_tokens
                if ticket is first or found.seat or worthwhile:
                    yield ticket, False

    def _blocker(
        self, ticket: Ticket, engine: EngineState, limit: Limit, is_promoted: bool
    ) -> Blocker:
        if limit is Limit.PREFILL or limit is Limit.PACE:
            cached = self.look_up(ticket).matches[engine].cached_tokens
            return Blocker(ticket, engine.compute.awaits_long(ticket, cached), is_for_room=False)
        return Blocker(ticket, not (is_promoted or limit is Limit.SEQUENCES), is_for_room=True)

    def _is_blocked(self, ticket: Ticket | None) -> bool:
        """Whether every engine that it could go to is. With no ticket, whether they are for all."""
        blockers = map(self._blockers.get, self._nearest(ticket.request.pools if ticket else None))
        return all(b and not (b.lets_pass(ticket) if ticket else b.is_passable) for b in blockers)
