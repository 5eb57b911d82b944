"""What a caller is told when its own limits stop a request.

Clients act on these words. LiteLLM retries anything that says "rate limit", so a final refusal must
not. opencode takes "exceeds the limit of N" for a full context, and Cline "too many tokens".
"""

from datetime import datetime

from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Holder, Member
from kvgate.tenancy.account import Shortage


def too_many_tokens(holder: Holder, needed_tokens: int) -> Refusal:
    return Refusal(
        Outcome.REQUEST_TOO_LARGE_FOR_TENANT,
        f"This request needs {needed_tokens} tokens, and your whole quota is "
        f"{holder.tokens_per_minute} a minute. Send a smaller one, or ask for a larger quota.",
    )


def too_many_sequences(holder: Holder, num_sequences: int) -> Refusal:
    return Refusal(
        Outcome.REQUEST_TOO_LARGE_FOR_TENANT,
        f"This request has {num_sequences} sequences, and you may run {holder.max_concurrent} at "
        "once. Lower `n`.",
    )


def line_full(retry_after_seconds: float) -> Refusal:
    return Refusal(
        Outcome.QUEUE_FULL,
        "The queue of requests that wait on your own limits is full. Send fewer at once.",
        retry_after_seconds=retry_after_seconds,
    )


def short_of(shortage: Shortage, holder: Holder, retry_after_seconds: float) -> Refusal:
    if shortage is Shortage.SEQUENCES:
        return Refusal(
            Outcome.QUEUE_TIMEOUT,
            f"You may run {holder.max_concurrent} sequences at once, and none ended in time for "
            "this request. Send fewer at once, or retry.",
            retry_after_seconds=retry_after_seconds,
        )
    is_requests = shortage is Shortage.REQUESTS
    limit = holder.requests_per_minute if is_requests else holder.tokens_per_minute
    return Refusal(
        Outcome.RATE_LIMIT_EXCEEDED,
        f"Rate limit reached: {_whose(holder)} quota of {limit} {shortage} a minute is in use. "
        "Retry after the time in Retry-After.",
        retry_after_seconds=retry_after_seconds,
    )


def over_budget(
    holder: Holder,
    period: str,
    left_tokens: int,
    needed_tokens: int,
    *,
    until: datetime,
    now: float,
) -> Refusal:
    return Refusal(
        Outcome.BUDGET_EXCEEDED,
        f"This request needs {needed_tokens} tokens, and {_whose(holder)} budget for the {period} "
        f"has {left_tokens} left. It is renewed at {until:%Y-%m-%d %H:%M} UTC. Until then, ask the "
        f"operator to raise `tokens_per_{period}`.",
        retry_after_seconds=until.timestamp() - now,
        is_final=True,
    )


def budget_in_use() -> Refusal:
    return Refusal(
        Outcome.RATE_LIMIT_EXCEEDED,
        "Rate limit reached: what is left of your budget is reserved for requests that have not "
        "ended. Retry after the time in Retry-After.",
    )


def too_many_names() -> Refusal:
    return Refusal(
        Outcome.RATE_LIMIT_EXCEEDED,
        "Rate limit reached: your tenant's callers have given more new names than kvgate keeps "
        "limits for. Name each person, and not each request or conversation.",
    )


def _whose(holder: Holder) -> str:
    if not isinstance(holder, Member):
        return "your"
    if holder.has_keys:
        return "your key's"
    return "your personal" if holder.name else "the unnamed callers' shared"
