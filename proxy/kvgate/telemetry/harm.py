"""What can go wrong for a request that kvgate does not refuse."""

from enum import StrEnum

from kvgate.outcome import Outcome
from kvgate.settings import Tenant
from kvgate.telemetry.record import Record

LATE_SECONDS = 5.0
STALL_SECONDS = 1.0


class Harm(StrEnum):
    LATE = "late"  # its first token, or its start if it does not stream
    STALLED = "stalled"
    GAVE_UP = "gave_up"  # its client left before any output


def late_seconds(tenant: Tenant | None, *, flex: bool) -> float:
    """A tenant that has agreed to a longer standing wait is not late within it."""
    tenant = tenant.as_flex() if tenant and flex else tenant
    return max(LATE_SECONDS, tenant.standing_wait_seconds if tenant else 0)


def harms_of(record: Record, tenant: Tenant | None) -> list[Harm]:
    if record.outcome is Outcome.CLIENT_CLOSED and record.first_token_ms is None:
        return [Harm.GAVE_UP]
    harms = []
    if (record.first_token_ms or record.queue_ms or 0) > 1000 * late_seconds(
        tenant, flex=record.flex
    ):
        harms.append(Harm.LATE)
    if (record.longest_gap_ms or 0) > 1000 * STALL_SECONDS:
        harms.append(Harm.STALLED)
    return harms
