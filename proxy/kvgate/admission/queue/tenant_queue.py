"""One tenant's waiting requests for one model.

Its *first* request is the oldest of the member whose turn it is, or one that `patience` has let
pass. Until that request is *promoted*, others may start before it where that saves work.

The requests are kept in several orders, so that no decision reads the whole queue. In the order by
prompt, those that share the most with a prompt are its two neighbours: one start caches for the
next, so a group runs together.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, islice

from kvgate.admission.fair_tree import FairTree, Share
from kvgate.admission.queue.holds import Stopwatch
from kvgate.admission.queue.patience import Exit, Patience
from kvgate.admission.queue.wait_estimate import STANDING_AIM, WaitEstimate
from kvgate.admission.ranking import Ranking
from kvgate.admission.ticket import Profile, Ticket

LOOKAHEAD = 16  # requests, in any one order
# Requests are ranked by whole quarters of their prompt that are cached. Finer steps would put long
# conversations ahead of short ones for good.
NUM_QUARTERS = 4
# By then, keeping conversations and prefixes together has saved most of what it can.
PROMOTION_REFILLS = 4.0
LAST_SHARE = 0.25  # of its wait, in which a request is passed no more


class TenantQueue:
    def __init__(self, profile: Profile, tree: FairTree[Ticket]) -> None:
        self.profile = profile
        self.estimate = WaitEstimate()
        self.at_own_limit = Stopwatch()
        self.num_prompt_tokens = 0
        self.num_running = self.num_paused = 0
        self.max_lead = 0.0  # how far a member may run ahead of its share
        self._tree = tree
        self._patience = Patience()
        self._passing: Ticket | None = None  # it stays first until it leaves, however large it is
        self._first_since = 0.0
        self._by_arrival: OrderedDict[Ticket, None] = OrderedDict()
        self._by_pools: dict[frozenset[str] | None, OrderedDict[Ticket, None]] = {}
        self._by_cached: Ranking[Ticket] = Ranking()  # only those with a quarter or more
        self._by_prompt: list[Ticket] = []
        self._members_by_length: Ranking[Share[Ticket]] = Ranking()  # the heaviest first

    def __len__(self) -> int:
        return len(self._by_arrival)

    @property
    def rank(self) -> int:
        return self.profile.policy.priority.rank

    @property
    def share(self) -> Share[Ticket]:
        """Only while it has a request that waits or runs."""
        share = self._tree.tenant(self.profile.policy.name)
        assert share is not None
        return share

    @property
    def first(self) -> Ticket:
        return self._passing or self.share.first

    def promoted_at(self, refill_seconds: float) -> float:
        """From then on nothing passes its first request, and no room is kept from it."""
        policy = self.profile.policy
        can_wait = policy.patient and not self._passing  # a pass is for a prompt start
        seconds = (policy.max_wait_seconds if can_wait else policy.standing_wait_seconds) / 2
        seconds = min(seconds, PROMOTION_REFILLS * refill_seconds or seconds)
        left_seconds = _last_stretch_at(self.first) - self._first_since
        # Conversations keep coming back, so they could hold up each request in turn for that long.
        num_sharers = len(self) if self.profile.returns.seat_chance else 1
        return self._first_since + min(seconds, left_seconds / num_sharers)

    def most_cached(self) -> Iterator[Ticket]:
        return filter(self._may_pass, islice(self._by_cached, LOOKAHEAD))

    def in_turn(self) -> Iterator[Ticket]:
        """The first, those behind it, and the newest, which may be small enough to slip through."""
        members = list(islice(self.share.waiting, LOOKAHEAD))
        behind = (islice(member.items, LOOKAHEAD // len(members)) for member in members)
        newest = filter(self._may_pass, islice(reversed(self._by_arrival), LOOKAHEAD))
        if self._passing:
            return chain([self._passing], newest, *behind)
        return chain(*behind, newest)

    def first_for_each_pools(self) -> Iterator[Ticket]:
        """However many wait for one replica, they must not hide a request for another."""
        return (next(iter(tickets)) for tickets in self._by_pools.values())

    def wait_seconds(self, newcomer: Ticket, now: float) -> float:
        """Only what will be served before it counts."""
        if self._may_pass_late(now):
            return 0.0
        members, request = self.share.waiting, newcomer.request
        num_ahead: float = len(members)  # one turn for each
        if (own := self.share.children.get(request.member)) and own.items:
            others = len(members) - 1
            num_ahead = len(own.items) * (1 + others / own.weight) + others
        if newcomer.seat:
            num_ahead = min(num_ahead, len(self._by_cached))
        return self.estimate.wait_seconds(now, min(num_ahead, len(self)))

    def to_shed(self, now: float) -> Ticket:
        """One of the heaviest member's: its stalest if that is late, and else its newest."""
        newest = next(reversed(self._by_arrival))
        member = self._members_by_length.first
        if _length(self._tree.member_of(newest)) >= _length(member):
            member = self._tree.member_of(newest)
        oldest = member.first
        return oldest if self._is_late(oldest, now) else next(reversed(member.items))

    def would_shed(self, member_name: str, weight: float, now: float) -> bool:
        """Whether one more request of this member would be the one to go."""
        if (member := self.share.children.get(member_name)) is None or not member.items:
            return 1 / weight >= _length(self._members_by_length.first)
        is_heaviest = _length(member) + 1 / weight >= _length(self._members_by_length.first)
        return is_heaviest and not self._is_late(member.first, now)

    def add(self, ticket: Ticket, now: float, *, front: bool = False) -> None:
        if front or not self:
            self._first_since, self._passing = now, None
        if not front:
            self._patience.arrived()
        self._tree.add(ticket, ticket.place, front=front)
        same_pools = self._by_pools.setdefault(ticket.pools, OrderedDict())
        for order in self._by_arrival, same_pools:
            order[ticket] = None
            order.move_to_end(ticket, last=not front)
        self.file(ticket)
        insort(self._by_prompt, ticket, key=_prompt_order)
        self._measure(self._tree.member_of(ticket))
        self.num_prompt_tokens += ticket.num_prompt_tokens
        self.num_paused += ticket.is_paused
        ticket.queued_work = ticket.work
        self.estimate.entered(ticket.queued_work, now)

    def file(self, ticket: Ticket) -> None:
        """Rank a ticket again, after its cached tokens or its seat have changed."""
        quarter = NUM_QUARTERS * ticket.num_cached_tokens // (ticket.num_prompt_tokens + 1)
        if quarter := NUM_QUARTERS - 1 if ticket.seat else quarter:
            self._by_cached.put(ticket, -quarter)
        else:
            self._by_cached.discard(ticket)

    def remove(self, ticket: Ticket, now: float, how: Exit, *, was_first: bool) -> list[Ticket]:
        """Gives its neighbours by prompt."""
        member = self._tree.member_of(ticket)
        self._tree.remove(ticket)
        self._measure(member)
        del self._by_arrival[ticket], self._by_pools[ticket.pools][ticket]
        if not self._by_pools[ticket.pools]:
            del self._by_pools[ticket.pools]
        self._by_cached.discard(ticket)
        index = bisect_left(self._by_prompt, _prompt_order(ticket), key=_prompt_order)
        del self._by_prompt[index]
        self.num_prompt_tokens -= ticket.num_prompt_tokens
        self.num_paused -= ticket.is_paused
        self.estimate.left(ticket.queued_work, now, served=how is Exit.STARTED)
        self._patience.left(len(self), how, is_late=self._is_late(ticket, now))
        if was_first:
            self._first_since, self._passing = now, None
            self._choose_passing(now)
        return self._by_prompt[max(0, index - 1) : index + 1]

    def _choose_passing(self, now: float) -> None:
        if self and self._may_pass_late(now):
            newest = filter(self._may_pass, islice(reversed(self._by_arrival), LOOKAHEAD))
            if (ticket := next(newest, None)) and not self._is_late(ticket, now):
                self._patience.pay(by_excess=not self._needs_order(now))
                self._passing = ticket

    def _may_pass_late(self, now: float) -> bool:
        is_late = self._is_late(self.share.first, now)
        return is_late and self._patience.can_pay(by_excess=not self._needs_order(now))

    def _needs_order(self, now: float) -> bool:
        """While all can still be served in time, nobody is lost for the sake of promptness."""
        oldest = self.share.first
        is_possible = self.estimate.wait_seconds(now) <= oldest.deadline - oldest.arrived_at
        return now >= _last_stretch_at(oldest) and is_possible

    def _is_late(self, ticket: Ticket, now: float) -> bool:
        policy = self.profile.policy
        is_late = now - ticket.arrived_at > STANDING_AIM * policy.standing_wait_seconds
        return is_late and policy.patient and not ticket.is_paused

    def _may_pass(self, ticket: Ticket) -> bool:
        """Whether its member is close enough to its share to go before the least served one."""
        return self._tree.member_of(ticket).lead(self.share.waiting.first) <= self.max_lead

    def _measure(self, member: Share[Ticket]) -> None:
        if member.items:
            self._members_by_length.put(member, -_length(member))
        else:
            self._members_by_length.discard(member)


def _length(member: Share[Ticket]) -> float:
    return len(member.items) / member.weight


def _last_stretch_at(ticket: Ticket) -> float:
    return ticket.deadline - LAST_SHARE * (ticket.deadline - ticket.arrived_at)


def _prompt_order(ticket: Ticket) -> tuple[str, bytes, int]:
    return ticket.request.cache_namespace, ticket.request.prompts[0], ticket.number
