"""One tenant's waiting requests for one model.

They are kept in several orders, so that no decision reads the whole queue: by arrival, by how much
is cached or is not, and by the prompt itself. In the last, the requests that share the most
with a prompt are its two neighbours: one start caches for the next, so a group runs together.

Whose turn it is, is for `members` to say. A tenant whose callers give no names has one member.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from itertools import chain, islice

from kvgate.admission.queue.holds import Stopwatch
from kvgate.admission.queue.members import Members
from kvgate.admission.queue.patience import Patience
from kvgate.admission.queue.wait_estimate import WaitEstimate
from kvgate.admission.ranking import Ranking
from kvgate.admission.ticket import Profile, Ticket

NUM_QUARTERS = 4  # requests are filed by how many whole quarters of their prompt are cached
LOOKAHEAD = 16


def _prompt_order(ticket: Ticket) -> tuple[str, bytes, int]:
    return ticket.request.cache_namespace, ticket.request.prompts[0], ticket.number


class TenantQueue:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.estimate = WaitEstimate()
        self.members = Members()
        self.at_own_limit = Stopwatch()
        self.num_bytes = 0
        self.num_prompt_tokens = 0
        self.num_running = 0
        self.head_since = 0.0
        self._patience = Patience()
        self._work_by_quarter = [0] * NUM_QUARTERS
        self._by_arrival: OrderedDict[Ticket, int] = OrderedDict()  # to its quarter
        self._by_quarter: list[OrderedDict[Ticket, None]] = [
            OrderedDict() for _ in range(NUM_QUARTERS)
        ]
        self._by_prompt: list[Ticket] = []
        self._by_uncached: Ranking[Ticket] = Ranking()

    def __len__(self) -> int:
        return len(self._by_arrival)

    @property
    def rank(self) -> int:
        return self.profile.policy.priority.rank

    @property
    def head(self) -> Ticket:
        return self._patience.passing or next(iter(self.members.waiting.first.tickets))

    @property
    def is_passing(self) -> bool:
        return self._patience.passing is not None

    def to_shed(self, *, by_bytes: bool) -> Ticket:
        return self.members.to_shed(next(reversed(self._by_arrival)), by_bytes=by_bytes)

    def in_turn(self) -> list[Ticket]:
        """The head, and those behind it."""
        if passing := self._patience.passing:
            return list(dict.fromkeys(chain([passing], islice(self._patience.fresh, LOOKAHEAD))))
        members = list(islice(self.members.waiting, LOOKAHEAD))
        num_each = LOOKAHEAD // len(members)
        return [ticket for member in members for ticket in islice(member.tickets, num_each)]

    def cheapest(self) -> list[Ticket]:
        return list(filter(self.members.may_pass, islice(self._by_uncached, LOOKAHEAD)))

    def most_cached(self) -> list[Ticket]:
        tickets = islice(chain.from_iterable(self._by_quarter[:0:-1]), LOOKAHEAD)
        if len(self.members.waiting) == 1:
            return list(tickets)
        # Those may all belong to members that are too far ahead to use them.
        own = islice(self.members.waiting.first.cached, LOOKAHEAD)
        return list(dict.fromkeys(chain(filter(self.members.may_pass, tickets), own)))

    def wait_seconds(self, newcomer: Ticket, now: float) -> float:
        """A conversation's next turn goes ahead of cold requests, so it is not shed for them."""
        ahead_work = self._work_by_quarter[-1] if newcomer.seat else self.estimate.backlog_work
        fair_work = self.members.work_ahead(newcomer.request, self.estimate.typical_work)
        return self.estimate.wait_seconds(now, min(ahead_work, fair_work))

    def add(self, ticket: Ticket, now: float, *, front: bool = False) -> None:
        if front or not self._by_arrival:
            self.head_since, self._patience.passing = now, None
        if self.profile.policy.patient and not front:
            self._patience.arrived(ticket)
        self._by_arrival[ticket] = 0
        self._by_arrival.move_to_end(ticket, last=not front)
        ticket.queued_work = ticket.work
        self.members.add(ticket, front=front)
        self._by_quarter[0][ticket] = None
        self._work_by_quarter[0] += ticket.queued_work
        self.file(ticket)
        insort(self._by_prompt, ticket, key=_prompt_order)
        self.num_bytes += ticket.request.num_bytes
        self.num_prompt_tokens += ticket.num_prompt_tokens
        self.estimate.entered(ticket.queued_work, now)

    def file(self, ticket: Ticket) -> None:
        """Sort a ticket again, after its cached tokens or its seat have changed."""
        if self.profile.policy.patient:
            self._by_uncached.put(ticket, ticket.num_uncached_tokens)
        quarter = NUM_QUARTERS * ticket.num_cached_tokens // (ticket.num_prompt_tokens + 1)
        if ticket.seat is not None:
            quarter = NUM_QUARTERS - 1
        if quarter != self._by_arrival[ticket]:
            self._unfile(ticket)
            self._by_quarter[quarter][ticket] = None
            self._work_by_quarter[quarter] += ticket.queued_work
            self._by_arrival[ticket] = quarter
            if quarter:
                self.members.of(ticket).cached[ticket] = None

    def remove(self, ticket: Ticket, now: float, *, served: bool, was_head: bool) -> list[Ticket]:
        """Gives its neighbours by prompt."""
        self._unfile(ticket)
        del self._by_arrival[ticket]
        self._by_uncached.discard(ticket)
        self.members.remove(ticket)
        self._patience.left(ticket, now, len(self), served=served)
        if was_head and self._by_arrival:
            self.head_since = now
            self._patience.choose(self.head, now, self.members.may_pass)
        index = bisect_left(self._by_prompt, _prompt_order(ticket), key=_prompt_order)
        del self._by_prompt[index]
        self.num_bytes -= ticket.request.num_bytes
        self.num_prompt_tokens -= ticket.num_prompt_tokens
        self.estimate.left(ticket.queued_work, now, served=served)
        return self._by_prompt[max(0, index - 1) : index + 1]

    def _unfile(self, ticket: Ticket) -> None:
        quarter = self._by_arrival[ticket]
        del self._by_quarter[quarter][ticket]
        self._work_by_quarter[quarter] -= ticket.queued_work
        self.members.of(ticket).cached.pop(ticket, None)
