"""Who inside one tenant is next: the member that has had the least, for its weight.

A member is remembered only while it has a request waiting or running. So made-up names leave
nothing behind, and callers who send one request at a time are served in order of arrival.

A member that starts to wait joins one typical request behind the least served. Were it to join
level with that one, a stream of new names would keep every other member waiting for ever.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

from kvgate.admission.messages import Request
from kvgate.admission.ranking import Ranking
from kvgate.admission.ticket import OUTPUT_TOKEN_COST, Ticket

_MEMORY_REQUESTS = 16  # of the typical cost


@dataclass(eq=False, slots=True)
class Member:
    weight: float
    tickets: OrderedDict[Ticket, None] = field(default_factory=OrderedDict)  # oldest first
    cached: OrderedDict[Ticket, None] = field(default_factory=OrderedDict)  # those with a prefix
    work: int = 0  # of its tickets
    num_bytes: int = 0
    num_running: int = 0
    settled: float = 0.0  # cost received, divided by weight
    forecast_cost: int = 0  # of its running answers

    @property
    def service(self) -> float:
        return self.settled + self.forecast_cost / self.weight


class Members:
    def __init__(self) -> None:
        self.waiting: Ranking[Member] = Ranking()  # least served first
        self._by_name: dict[str, Member] = {}
        self._by_length: Ranking[Member] = Ranking()  # the heaviest first
        self._by_bytes: Ranking[Member] = Ranking()
        self._waiting_weight = 0.0
        self._level = 0.0  # the service with which a member joins
        self._log_typical_cost: float | None = (
            None  # a logarithm, so that one giant moves it little
        )
        self._max_lead = 0.0

    def __len__(self) -> int:
        return len(self._by_name)

    def of(self, ticket: Ticket) -> Member:
        return self._by_name[ticket.request.member]

    def may_pass(self, ticket: Ticket) -> bool:
        """Whether its member is close enough to its share to go before the least served one."""
        member = self.of(ticket)
        return (member.service - self.waiting.lowest_score) * member.weight <= self._max_lead

    def work_ahead(self, request: Request, typical_work: float) -> float:
        """At most this much is served before a newcomer, if every other member keeps sending."""
        member = self._by_name.get(request.member)
        if member is None or not member.tickets:
            return len(self.waiting) * typical_work
        others = len(self.waiting) - 1
        return member.work * self._waiting_weight / member.weight + others * typical_work

    def to_shed(self, newest: Ticket, *, by_bytes: bool) -> Ticket:
        """The heaviest member's newest request. Among equals, the newest of all."""
        ranking, member = self._by_bytes if by_bytes else self._by_length, self.of(newest)
        if self._load(member, by_bytes=by_bytes) < -ranking.lowest_score:
            member = ranking.first
        return next(reversed(member.tickets))

    def would_be_heaviest(self, name: str, weight: float, num_bytes: int | None) -> bool:
        """With one more request. It is measured in bytes if they are given, else in requests."""
        member = self._by_name.get(name) or Member(weight)
        ranking = self._by_length if num_bytes is None else self._by_bytes
        size = len(member.tickets) + 1 if num_bytes is None else member.num_bytes + num_bytes
        return size / member.weight >= -ranking.lowest_score

    def add(self, ticket: Ticket, *, front: bool) -> None:
        member = self._join(ticket.request)
        if not member.tickets:
            self._waiting_weight += member.weight
            self.waiting.put(member, member.service)
        member.tickets[ticket] = None
        member.tickets.move_to_end(ticket, last=not front)
        self._resize(member, ticket, 1)

    def remove(self, ticket: Ticket) -> None:
        member = self.of(ticket)
        del member.tickets[ticket]
        self._resize(member, ticket, -1)
        if not member.tickets:
            self.waiting.discard(member)
            self._waiting_weight = self._waiting_weight - member.weight if self.waiting else 0.0
            self._forget_if_idle(ticket.request)

    def started(self, ticket: Ticket, max_lead: float) -> None:
        """`max_lead` is how far a member may run ahead of its share, to use a cached prefix."""
        member, self._max_lead = self._join(ticket.request), max_lead
        sample, typical = math.log(max(ticket.cost, 1) / member.weight), self._log_typical_cost
        typical = sample if typical is None else typical + (sample - typical) / _MEMORY_REQUESTS
        self._log_typical_cost = typical
        # The level follows settled service alone, since a forecast may be refunded.
        least = self.waiting.first if self.waiting else member
        self._level = max(self._level, least.settled + math.exp(typical))
        member.num_running += 1
        self._charge(member, ticket.num_uncached_tokens, ticket.num_output_tokens)

    def stopped(self, ticket: Ticket, cost: int) -> None:
        member = self.of(ticket)
        member.num_running -= 1
        self._charge(member, cost, -ticket.num_output_tokens)
        self._forget_if_idle(ticket.request)

    def _join(self, request: Request) -> Member:
        if (member := self._by_name.get(request.member)) is None:
            member = self._by_name[request.member] = Member(request.member_weight)
        if not member.tickets:  # a member that was not waiting has earned no credit
            member.weight = request.member_weight
            member.settled += max(0.0, self._level - member.service)
        elif member.weight != request.member_weight:  # after a reload
            self._waiting_weight += request.member_weight - member.weight
            member.weight = request.member_weight
        return member

    def _forget_if_idle(self, request: Request) -> None:
        member = self._by_name[request.member]
        if not (member.tickets or member.num_running):
            del self._by_name[request.member]
        if not self._by_name:
            self._level = 0.0

    def _charge(self, member: Member, cost: int, forecast_tokens: int) -> None:
        member.settled += cost / member.weight
        member.forecast_cost += OUTPUT_TOKEN_COST * forecast_tokens
        if member.tickets:
            self.waiting.put(member, member.service)

    def _resize(self, member: Member, ticket: Ticket, sign: int) -> None:
        member.work += sign * ticket.queued_work
        member.num_bytes += sign * ticket.request.num_bytes
        for ranking, by_bytes in (self._by_length, False), (self._by_bytes, True):
            if member.tickets:
                ranking.put(member, -self._load(member, by_bytes=by_bytes))
            else:
                ranking.discard(member)

    @staticmethod
    def _load(member: Member, *, by_bytes: bool) -> float:
        return (member.num_bytes if by_bytes else len(member.tickets)) / member.weight
