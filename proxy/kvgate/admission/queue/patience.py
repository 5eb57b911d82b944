"""Under overload, a patient tenant's fresh requests pass its late ones.

A request is *late* once it has waited the standing wait. Serving in order of arrival would make
everyone late, and refusing would lose the calls of a script that is content to wait.

Passing is paid for by excess demand: each arrival earns one credit, each start spends one, and
passing spends another. So a closed loop, whose arrivals only replace its starts, is served in
order. At twice the capacity every start is a fresh one. In between, the longest wait is about what
it would have been in order of arrival.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

from kvgate.admission.queue.wait_estimate import STANDING_AIM
from kvgate.admission.ticket import Ticket

# Credit and debt are bounded by the fresh requests, or by this share of a longer queue. Else one
# burst would pay for passing long after it.
CREDIT_QUEUE_SHARE = 0.125
_MAX_LOOKED_AT = 64  # fresh requests, in search of one whose member may pass


class Patience:
    def __init__(self) -> None:
        self.fresh: OrderedDict[Ticket, None] = OrderedDict()  # oldest first
        self.passing: Ticket | None = None  # it stays first until it leaves, however large it is
        self._credit = 0.0

    def arrived(self, ticket: Ticket) -> None:
        self.fresh[ticket] = None
        self._credit += 1

    def left(self, ticket: Ticket, now: float, num_waiting: int, *, served: bool) -> None:
        self.fresh.pop(ticket, None)
        bound = max(len(self.fresh), CREDIT_QUEUE_SHARE * num_waiting)
        if served:
            self._credit -= 2 if ticket is self.passing else 1
        elif _is_late(ticket, now):
            self._credit = bound  # callers give up, so order of arrival would serve nobody in time
        else:
            self._credit -= 1
        self._credit = min(max(self._credit, -bound), bound)
        if ticket is self.passing:
            self.passing = None

    def choose(self, oldest: Ticket, now: float, may_pass: Callable[[Ticket], bool]) -> None:
        """The first place in the queue is free."""
        while self.fresh and _is_late(next(iter(self.fresh)), now):
            self.fresh.popitem(last=False)
        if self.fresh and oldest not in self.fresh and self._credit >= 1:
            self.passing = next(filter(may_pass, islice(self.fresh, _MAX_LOOKED_AT)), None)


def _is_late(ticket: Ticket, now: float) -> bool:
    return now - ticket.arrived_at > STANDING_AIM * ticket.profile.policy.standing_wait_seconds
