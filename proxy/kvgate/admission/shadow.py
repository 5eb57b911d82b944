"""Shadow mode: a request starts at once, and the real check says what would have held it.

The check is of the engines as they are, with every shadow request that started before. So it tells
what enforcing would do if it began with this request. It cannot tell how long the wait would be,
or whether it would end in a refusal: those depend on a queue that never formed.
"""

from kvgate.admission.messages import Limit
from kvgate.admission.selection import Selection
from kvgate.admission.ticket import Ticket


def would_wait_for(ticket: Ticket, selection: Selection) -> Limit:
    """The caller must discard this selection, since no engine has really held the request."""
    if not selection.look_up(ticket).matches:
        return Limit.NO_REPLICA
    if not selection.within_tenant_limits(ticket):
        return Limit.TENANT
    return Limit.NOTHING if selection.place(ticket) else selection.limit
