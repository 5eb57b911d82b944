"""One sweep times every request, since a timer for each read and write would cost too much."""

import asyncio
from collections import deque
from time import monotonic

from kvgate.gateway.exchange import Awaiting, Exchange
from kvgate.gateway.keep_alive import keep_alive
from kvgate.gateway.replies import Replies
from kvgate.outcome import Outcome, Refusal

SWEEP_SECONDS = 0.25
_LAG_SAMPLES = 60


class Watchdog:
    def __init__(self, exchanges: set[Exchange], replies: Replies) -> None:
        self._exchanges = exchanges
        self._replies = replies
        self._lags = deque([0.0], maxlen=_LAG_SAMPLES)

    @property
    def lag_seconds(self) -> float:
        return max(self._lags)

    async def run(self) -> None:
        while True:
            due = monotonic() + SWEEP_SECONDS
            await asyncio.sleep(SWEEP_SECONDS)
            now = monotonic()
            self._lags.append(lag := max(now - due, 0.0))
            for exchange in [e for e in self._exchanges if e.awaiting is not Awaiting.OURSELVES]:
                exchange.since = min(exchange.since + lag, now)  # our pause is nobody's silence
                self._check(exchange, now - exchange.since)
            for exchange in [each for each in self._exchanges if _is_silent(each, now)]:
                await keep_alive(exchange, self._replies)

    def _check(self, exchange: Exchange, seconds: float) -> None:
        timeouts = exchange.config.settings.timeouts
        match exchange.awaiting:
            case Awaiting.BODY if seconds > timeouts.body_seconds:
                message = f"The request body did not arrive within {timeouts.body_seconds:g} s."
                exchange.interrupt(Refusal(Outcome.BODY_TIMEOUT, message))
            case Awaiting.UPSTREAM if seconds > timeouts.silence_seconds and _overdue(exchange):
                message = f"vLLM sent nothing for {timeouts.silence_seconds:g} s."
                exchange.interrupt(Refusal(Outcome.UPSTREAM_TIMEOUT, message))
            case Awaiting.REST_OF_REPLY if seconds > min(
                timeouts.stall_seconds, timeouts.silence_seconds
            ):
                message = "vLLM stopped in the middle of its reply."
                exchange.interrupt(Refusal(Outcome.UPSTREAM_TIMEOUT, message))
            case Awaiting.CLIENT if seconds > timeouts.client_write_seconds:
                exchange.disconnect()


def _is_silent(exchange: Exchange, now: float) -> bool:
    return 0 < exchange.config.settings.timeouts.keep_alive_seconds < now - exchange.sent_at


def _overdue(exchange: Exchange) -> bool:
    """A plain answer is silent until it is whole, so on a healthy replica it may take any time.

    So may a stream that hides its reasoning, or that sends its tokens in large batches.
    """
    if exchange.record.shadow or exchange.replica is None:
        return False
    return (exchange.record.stream and not exchange.may_be_silent) or not exchange.replica.up
