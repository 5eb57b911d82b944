"""The core's refusals. Each says what happened and what to do."""

from kvgate.admission.messages import Priority, TenantPolicy
from kvgate.outcome import Outcome, Refusal


def queue_full(policy: TenantPolicy, wait_seconds: float) -> Refusal:
    # Room comes as the queue moves, long before it has drained.
    return _overloaded(Outcome.QUEUE_FULL, "its queue is full", policy, wait_seconds / 2)


def wait_too_long(policy: TenantPolicy, wait_seconds: float, allowed_seconds: float) -> Refusal:
    cause = (
        f"the request would wait about {wait_seconds:.1f} s, and may wait {allowed_seconds:.1f} s"
    )
    return _overloaded(Outcome.WAIT_TOO_LONG, cause, policy, wait_seconds - allowed_seconds)


def queue_timeout(policy: TenantPolicy, waited_seconds: float, wait_seconds: float) -> Refusal:
    cause = f"the request found no room in {waited_seconds:.1f} s"
    return _overloaded(Outcome.QUEUE_TIMEOUT, cause, policy, wait_seconds - waited_seconds)


def tenant_timeout(waited_seconds: float, wait_seconds: float) -> Refusal:
    message = (
        f"The request waited {waited_seconds:.1f} s for this tenant's other requests to end. "
        "Send fewer at once, or ask the operator to raise `max_concurrent` or `max_kv_share`."
    )
    retry_seconds = max(1.0, wait_seconds - waited_seconds)
    return Refusal(Outcome.QUEUE_TIMEOUT, message, retry_after_seconds=retry_seconds)


def no_replica() -> Refusal:
    message = "No replica of this model is available. Try again shortly."
    return Refusal(Outcome.UPSTREAM_UNAVAILABLE, message, retry_after_seconds=2.0)


def too_many_sequences(num_sequences: int, max_concurrent: int) -> Refusal:
    message = (
        f"The request has {num_sequences} sequences, and this tenant may run {max_concurrent} at "
        "once. Lower `n`."
    )
    return Refusal(Outcome.REQUEST_TOO_LARGE_FOR_TENANT, message)


def over_kv_share(num_tokens: int, share_tokens: int) -> Refusal:
    message = (
        f"The request needs {num_tokens} tokens of KV cache, and this tenant's share is "
        f"{share_tokens}. Shorten it, or ask the operator to raise `max_kv_share`."
    )
    return Refusal(Outcome.REQUEST_TOO_LARGE_FOR_TENANT, message)


def _overloaded(outcome: Outcome, cause: str, policy: TenantPolicy, seconds: float) -> Refusal:
    message = f"The server is overloaded: {cause}. Try again after the time in Retry-After."
    if policy.priority is Priority.STANDARD and not policy.patient:
        message += " For bulk work, use a tenant with `priority: batch`, which waits its turn."
    return Refusal(outcome, message, retry_after_seconds=max(1.0, seconds))
