"""One tenant's waiting requests for one model.

They are kept in three orders, so that no decision reads the whole queue: by arrival, by how much
of the prompt is cached, and by the prompt itself. In the last, the requests that share the most
with a prompt are its two neighbours: starting one warms the next, and a group runs together.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from itertools import chain, islice

from kvgate.admission.queue.wait_estimate import WaitEstimate
from kvgate.admission.ticket import Profile, Ticket

NUM_WARMTHS = 4  # by quarters of the prompt that are cached; the first is cold
LOOKAHEAD = 16


def _prompt_order(ticket: Ticket) -> tuple[str, bytes, int]:
    return ticket.request.cache_namespace, ticket.request.prompts[0], ticket.number


class TenantQueue:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.estimate = WaitEstimate()
        self.num_bytes = 0
        self.num_prompt_tokens = 0
        self.head_since = 0.0
        self._work_by_warmth = [0] * NUM_WARMTHS
        self._by_arrival: OrderedDict[Ticket, int] = OrderedDict()  # to its warmth
        self._by_warmth: list[OrderedDict[Ticket, None]] = [
            OrderedDict() for _ in range(NUM_WARMTHS)
        ]
        self._by_prompt: list[Ticket] = []

    def __len__(self) -> int:
        return len(self._by_arrival)

    @property
    def rank(self) -> int:
        return self.profile.policy.priority.rank

    @property
    def head(self) -> Ticket:
        return next(iter(self._by_arrival))

    @property
    def newest(self) -> Ticket:
        return next(reversed(self._by_arrival))

    def oldest(self) -> list[Ticket]:
        return list(islice(self._by_arrival, LOOKAHEAD))

    def warmest(self) -> list[Ticket]:
        return list(islice(chain.from_iterable(self._by_warmth[:0:-1]), LOOKAHEAD))

    def wait_seconds(self, newcomer: Ticket, now: float) -> float:
        """A conversation's next turn goes ahead of cold requests, so it is not shed for them."""
        ahead_work = self._work_by_warmth[-1] if newcomer.seat else None
        return self.estimate.wait_seconds(now, newcomer.work, ahead_work)

    def add(self, ticket: Ticket, now: float, *, front: bool = False) -> None:
        if front or not self._by_arrival:
            self.head_since = now
        self._by_arrival[ticket] = 0
        self._by_arrival.move_to_end(ticket, last=not front)
        ticket.queued_work = ticket.work
        self._by_warmth[0][ticket] = None
        self._work_by_warmth[0] += ticket.queued_work
        self.file(ticket)
        insort(self._by_prompt, ticket, key=_prompt_order)
        self.num_bytes += ticket.request.num_bytes
        self.num_prompt_tokens += ticket.num_prompt_tokens
        self.estimate.entered(ticket.queued_work, now)

    def file(self, ticket: Ticket) -> None:
        """Sort a ticket again, after its cached tokens or its seat have changed."""
        warmth = NUM_WARMTHS * ticket.num_cached_tokens // (ticket.num_prompt_tokens + 1)
        if ticket.seat is not None:
            warmth = NUM_WARMTHS - 1
        if warmth != self._by_arrival[ticket]:
            self._unfile(ticket)
            self._by_warmth[warmth][ticket] = None
            self._work_by_warmth[warmth] += ticket.queued_work
            self._by_arrival[ticket] = warmth

    def remove(self, ticket: Ticket, now: float, *, served: bool) -> list[Ticket]:
        """Gives its neighbours by prompt."""
        if ticket is self.head:
            self.head_since = now
        self._unfile(ticket)
        del self._by_arrival[ticket]
        index = bisect_left(self._by_prompt, _prompt_order(ticket), key=_prompt_order)
        del self._by_prompt[index]
        self.num_bytes -= ticket.request.num_bytes
        self.num_prompt_tokens -= ticket.num_prompt_tokens
        self.estimate.left(ticket.queued_work, now, served=served)
        return self._by_prompt[max(0, index - 1) : index + 1]

    def _unfile(self, ticket: Ticket) -> None:
        warmth = self._by_arrival[ticket]
        del self._by_warmth[warmth][ticket]
        self._work_by_warmth[warmth] -= ticket.queued_work
