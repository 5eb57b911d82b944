"""What a tenant is told when its own limits stop a request.

Clients act on these words. LiteLLM retries anything that says "rate limit", so a final refusal must
not. opencode takes "exceeds the limit of N" for a full context, and Cline "too many tokens".
"""

from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Tenant
from kvgate.tenancy.account import Shortage


def too_many_tokens(tenant: Tenant, needed_tokens: int) -> Refusal:
    return Refusal(
        Outcome.REQUEST_TOO_LARGE_FOR_TENANT,
        f"This request needs {needed_tokens} tokens, and your whole quota is "
        f"{tenant.tokens_per_minute} a minute. Send a smaller one, or ask for a larger quota.",
    )


def too_many_sequences(tenant: Tenant, num_sequences: int) -> Refusal:
    return Refusal(
        Outcome.REQUEST_TOO_LARGE_FOR_TENANT,
        f"This request has {num_sequences} sequences, and you may run {tenant.max_concurrent} at "
        "once. Lower `n`.",
    )


def line_full(retry_after_seconds: float) -> Refusal:
    return Refusal(
        Outcome.QUEUE_FULL,
        "The queue of requests that wait on your own limits is full. Send fewer at once.",
        retry_after_seconds=retry_after_seconds,
    )


def short_of(shortage: Shortage, tenant: Tenant, retry_after_seconds: float) -> Refusal:
    if shortage is Shortage.SEQUENCES:
        return Refusal(
            Outcome.QUEUE_TIMEOUT,
            f"You may run {tenant.max_concurrent} sequences at once, and none ended in time for "
            "this request. Send fewer at once, or retry.",
            retry_after_seconds=retry_after_seconds,
        )
    is_requests = shortage is Shortage.REQUESTS
    limit = tenant.requests_per_minute if is_requests else tenant.tokens_per_minute
    return Refusal(
        Outcome.RATE_LIMIT_EXCEEDED,
        f"Rate limit reached: your quota of {limit} {shortage} a minute is in use. "
        "Retry after the time in Retry-After.",
        retry_after_seconds=retry_after_seconds,
    )
