"""Under overload, a patient tenant's newest request passes its late ones.

A request is *late* once it has waited the standing wait. Serving in order of arrival would make
everyone late, and refusing would lose the calls of a script that is content to wait. But a closed
loop, whose workers each wait for an answer, wants order of arrival, and its queue looks just like
an overload's. Only an excess of arrivals tells them apart, so each pass has to be paid for:

- By *excess*. An arrival earns one, a start spends one, and passing spends another. A closed loop's
  arrivals only replace its starts, so it earns nothing. At twice the capacity every start is a
  pass. In between, the longest wait is about what it would have been in order of arrival.
  A caller who hangs up late is worth a few: where most do, order of arrival serves nobody in time.
- By a *loss*: a late request that the queue had to refuse. Losses are saved up, so that when the
  overload ends, newcomers still pass the backlog that it leaves. A pass delays the backlog by one
  request, and so causes one loss at most. That is why a loop cannot be trapped in passing.
"""

from enum import Enum, auto

# One burst must not pay for passing long after it, so excess and its debt are bounded: by this
# share of the queue, or by a few requests, since starts and arrivals come in bunches.
EXCESS_SHARE = 0.125
MIN_EXCESS = 16
# With this, every start is a pass from a third over the capacity. A loop beside which one caller in
# ten hangs up waits up to half as long again, and its deadlines still hold: see `_needs_order`.
HANG_UP_EXCESS = 3


class Exit(Enum):
    """How a request has left the queue."""

    STARTED = auto()
    REFUSED = auto()
    GONE = auto()  # its caller has hung up


class Patience:
    def __init__(self) -> None:
        self._excess = 0.0
        self._num_losses = 0

    def arrived(self) -> None:
        self._excess += 1

    def left(self, num_waiting: int, how: Exit, *, is_late: bool) -> None:
        is_loss = is_late and how is Exit.REFUSED
        worth = HANG_UP_EXCESS if is_late and how is Exit.GONE else is_loss
        bound = max(MIN_EXCESS, EXCESS_SHARE * num_waiting)
        self._excess = min(max(self._excess - 1 + worth, -bound), bound)
        # At two thirds of the capacity, two newcomers arrive for each late request that is served.
        self._num_losses = min(self._num_losses + is_loss, 2 * num_waiting)

    def can_pay(self, *, by_excess: bool) -> bool:
        return bool(self._num_losses) or (by_excess and self._excess >= 1)

    def pay(self, *, by_excess: bool) -> None:
        if by_excess and self._excess >= 1:
            self._excess -= 1
        else:
            self._num_losses -= 1
