"""What a request is charged: vLLM's own figures wherever it gave them, else a marked estimate."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kvgate.admission import Usage
from kvgate.api import Api, Body, Demand, Output, Trait
from kvgate.counting import Counter
from kvgate.fleet.accounts import NOTHING
from kvgate.fleet.booking import Booking, Bookings
from kvgate.fleet.replicas import Fleet
from kvgate.gateway.exchange import Exchange
from kvgate.outcome import Outcome, Refusal
from kvgate.telemetry.held import add_booked
from kvgate.tenancy import Grant
from kvgate.turns import Caller

Settle = Callable[[Usage | None], None]  # takes None for a request that vLLM did nothing for


class Ending:
    """Leaving this, by whatever way, calls `finish` with how the request has gone."""

    def __init__(self, exchange: Exchange, finish: Callable[[Outcome], None]) -> None:
        self._record, self._finish = exchange.record, finish

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        outcome = Outcome.OK if error is None else Outcome.CLIENT_CLOSED
        outcome = error.outcome if isinstance(error, Refusal) else outcome
        self._finish(self._record.outcome or outcome)


def close_booking(exchange: Exchange, booking: Booking, counter: Counter, outcome: Outcome) -> None:
    request, output, usage = booking.request, exchange.output, exchange.usage
    is_whole = outcome is Outcome.OK
    if usage is None and is_whole and output and output.num_tokens and not request.hides_tokens:
        # The core learns answers' lengths from whole ones alone.
        usage = Usage(request.num_asked_tokens, output.num_tokens, is_estimate=True)
    exchange.booking = None
    used = booking.release(usage, is_computed=is_whole or exchange.has_output)
    if not exchange.record.shadow:
        exchange.record.predicted_wait_ms = round(request.predicted_wait_seconds * 1000, 1)
        add_booked(exchange.record.held_ms, request.held_seconds, booking.held_seconds)
        exchange.record.paused_ms = round(booking.paused_seconds * 1000, 1)
    if outcome is Outcome.UPSTREAM_REFUSED:
        _settle(exchange, booking.sliced_usage, booking.settle)
    else:
        _charge(exchange, outcome, used, counter, booking.settle)


def charge_unbooked(
    exchange: Exchange,
    fleet: Fleet,
    bookings: Bookings,
    grant: Grant | None,
    prompt_tokens: int,
    outcome: Outcome,
) -> None:
    """For a request that the core has no account of. `prompt_tokens` is our count, if any."""
    assert exchange.tenant is not None
    member, model = exchange.record.member or "", exchange.record.model or ""
    is_work = exchange.api.uses_engine if exchange.api else exchange.is_unknown_work
    is_served = outcome is Outcome.OK or exchange.has_output
    used = exchange.usage or Usage(prompt_tokens, 0, is_estimate=is_work) if is_served else None
    settle = partial(bookings.accounts.settle, exchange.tenant, member, model, grant)
    _charge(exchange, outcome, used, fleet.counters.get(model), settle)


def _charge(
    exchange: Exchange,
    outcome: Outcome,
    used: Usage | None,
    counter: Counter | None,
    settle: Settle,
) -> None:
    """`used` is the best account so far, which what a stream has shown of itself may improve.

    A client pays for what it broke off, but not for what failed with no answer.
    """
    output = exchange.output
    has_failed = outcome not in (Outcome.OK, Outcome.CLIENT_CLOSED) and not exchange.has_output
    if used is None or has_failed:
        _settle(exchange, None, settle)
    elif exchange.usage is not None or output is None or not output.has_begun:
        _settle(exchange, used, settle)
    elif output.num_told_tokens or counter is None or not output.text:
        _settle(exchange, _shown(exchange, output, used, output.num_tokens), settle)
    else:
        exchange.afterwards(_count_text(exchange, output, used, counter, settle))


def _shown(exchange: Exchange, output: Output, used: Usage, output_tokens: int) -> Usage:
    cached_tokens = used.cached_tokens if output.cached_tokens is None else output.cached_tokens
    if exchange.max_cached_tokens is not None:
        cached_tokens = min(cached_tokens or 0, exchange.max_cached_tokens)
    if exchange.may_be_silent and not output.num_told_tokens:
        output_tokens = max(output_tokens, used.output_tokens)
    is_told = bool(output.prompt_tokens and output.num_told_tokens)
    is_told &= output.cached_tokens is not None or not cached_tokens
    prompt_tokens = output.prompt_tokens or used.prompt_tokens
    return Usage(prompt_tokens, output_tokens, cached_tokens, is_estimate=not is_told)


async def _count_text(
    exchange: Exchange, output: Output, used: Usage, counter: Counter, settle: Settle
) -> None:
    text, output_tokens = output.text, output.num_tokens
    demand = Demand(Api.COMPLETIONS, Body({}), len(text), prompts=[text])
    demand.traits = frozenset({Trait.TEXT})
    try:
        with suppress(Refusal):
            counted = await counter.count(demand, Caller(exchange.caller.place))
            output_tokens = output.tokens_given(counted.num_tokens)
    finally:
        _settle(exchange, _shown(exchange, output, used, output_tokens), settle)


def _settle(exchange: Exchange, usage: Usage | None, settle: Settle) -> None:
    record, noted = exchange.record, usage or NOTHING
    record.prompt_tokens, record.output_tokens = noted.prompt_tokens, noted.output_tokens
    record.cached_tokens = min(noted.cached_tokens or 0, noted.prompt_tokens)
    record.usage_estimated = noted.is_estimate
    settle(usage)
