"""Shadow mode: start a request at once, and estimate what enforcing would have done with it."""

from kvgate.admission import refusals
from kvgate.admission.messages import Limit
from kvgate.admission.selection import Choice, Selection
from kvgate.admission.ticket import Ticket
from kvgate.outcome import Refusal


def judge(ticket: Ticket, selection: Selection) -> tuple[Choice, float, Refusal | None]:
    """Where it starts, how long it would have waited, and how it would have been refused."""
    request, policy, now = ticket.request, ticket.profile.policy, selection.now
    engine = selection.preferred(ticket)[0][0]
    match = selection.look_up(ticket).matches[engine]
    limit = selection.check(ticket, engine, aged=False)
    wait = 0.0
    if limit is not Limit.NOTHING or not selection.within_tenant_limits(ticket):
        # What would be our queue is inside vLLM. The whole cache turns over in one answer's time.
        answer_seconds = ticket.num_output_tokens / request.num_sequences * engine.seconds_per_token
        turnovers = max(engine.load(ticket, match) - 1, 1 / (1 + engine.ledger.num_sequences))
        wait = max(engine.prefill.backlog_seconds(now), turnovers * answer_seconds)
    allowed = ticket.deadline - ticket.arrived_at
    refusal = refusals.wait_too_long(policy, wait, allowed) if wait > allowed else None
    return Choice(ticket, engine, match), wait, refusal
