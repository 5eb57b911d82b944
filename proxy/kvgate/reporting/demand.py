"""The work that one model is offered, in engines: the signal for an autoscaler.

    demand = the capacity that our requests use + the work that arrived and did not begin

The first part is measured. The second is what was refused, given up, or added to a queue, ours or
vLLM's. It is counted in prices. The prices of the work that was done, against the time that it
used, say what a price is worth, so the cost model only has to compare requests with each other.

An event only adds to the sums of the present *tick*. The rest is done once a second, as it ends.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvgate.admission.engine.group import Engines
from kvgate.admission.engine.interval import Interval
from kvgate.admission.engine.run import Run
from kvgate.admission.engine.state import EngineState
from kvgate.admission.messages import Priority, Request
from kvgate.admission.ticket import Ticket
from kvgate.reporting.price import Price, Shape
from kvgate.reporting.utilisation import Utilisation

TICK_SECONDS = 1.0
WINDOW_SECONDS = 30.0
# Work counts as done only when a request begins or ends, so the memory outlasts a few answers.
MEMORY_SECONDS = 30.0
MEMORY_ANSWERS = 3.0
PRIOR_SECONDS = 1.0  # the prices are believed as if they had proved right for this long
# Prices move as the cost model learns. The latest few requests show by how much.
NUM_SAMPLES = 32
# vLLM is overrun when the work abandoned in it is this share of the work that it gets done.
OVERRUN_SHARE = 0.5


def _by_rank() -> list[float]:
    return [0.0] * len(Priority)


@dataclass(slots=True)
class _Tick:
    began_at: float
    used_seconds: float = 0.0
    # Prices.
    unserved: list[float] = field(default_factory=_by_rank)  # what arrived, less what began
    done: list[float] = field(default_factory=_by_rank)
    abandoned: float = 0.0  # inside vLLM, by clients that had seen no output


class DemandMeter:
    def __init__(self, engines: Engines, on_begun: Callable[[Request], None]) -> None:
        self._on_begun = on_begun
        self._engines = engines
        self._utilisations: dict[EngineState, Utilisation] = {}
        self._ticks = deque([_Tick(-math.inf)])
        self._unbegun: dict[Request, tuple[Ticket, EngineState]] = {}
        self._prices: dict[int, Price] = {}  # by ticket number, so that a tick prices each once
        self._samples: deque[Shape] = deque(maxlen=NUM_SAMPLES)
        self._priced: list[Shape] = []  # the samples at the last tick, and their price then
        self._priced_seconds = 0.0
        self._memory_seconds = MEMORY_SECONDS
        self._done = _by_rank()  # prices, and the time used for them; both fade
        self._used_seconds = 0.0
        self._held_seconds = 0.0  # in which a request waited for the engines, up to `_held_at`
        self._held_at = 0.0
        self._is_held = False

    def arrived(self, ticket: Ticket) -> None:
        self._advance(ticket.arrived_at)
        # More engines would not start one over its cap sooner, and a retry was counted before.
        if not (ticket.is_over_cap or ticket.request.is_retry):
            self._samples.append(shape := Shape.of(ticket))
            price = self._prices[ticket.number] = self._price(shape)
            self._ticks[-1].unserved[ticket.rank] += price.seconds

    def turned_away(self, priority: Priority) -> None:
        """Its size is unknown, so it counts as the mean of the latest requests."""
        self._ticks[-1].unserved[priority.rank] += self._priced_seconds / max(1, len(self._priced))

    def starting(self, ticket: Ticket, engine: EngineState, now: float) -> None:
        self._utilisation(engine, now).count_time(now)
        self._unbegun[ticket.request] = ticket, engine

    def stopping(self, run: Run, engine: EngineState, now: float, *, served: bool) -> None:
        self._utilisation(engine, now).count_time(now)
        ticket, request, tick = run.ticket, run.ticket.request, self._ticks[-1]
        price, rank = self._price_of(ticket), ticket.rank
        if self._unbegun.pop(request, None):
            if not (served or _has_begun(ticket, engine)):
                tick.abandoned += price.seconds
                return
            self._begin(ticket, price)
        answer, missing = price.decode + price.weights, 0.0
        # A reader may have had enough of a stream. Of a plain answer it has had nothing.
        if not (served or request.stream or ticket.is_over_cap) and price.num_steps:
            missing = answer * max(0.0, 1 - run.generated_tokens / price.num_steps)
        tick.done[rank] += answer / 2 - missing
        tick.unserved[rank] += missing
        tick.abandoned += missing

    def scraped(self, engine: EngineState, interval: Interval, now: float) -> None:
        self._advance(now)
        self._take(engine, interval, now)

    def polled(self, now: float, *, is_held: bool) -> None:
        if is_held != self._is_held:
            self._count_held(now)
            self._is_held = is_held

    def in_engines(self, now: float) -> dict[Priority, float]:
        """The mean over the window."""
        self._advance(now)
        used, done = sum(tick.used_seconds for tick in self._ticks), sum(self._done)
        demand = {}
        for priority in Priority:
            share = self._done[priority.rank] / done if done else 0.0
            unserved = max(0.0, sum(tick.unserved[priority.rank] for tick in self._ticks))
            demand[priority] = (used * share + unserved / self._scale) / WINDOW_SECONDS
        return demand

    @property
    def _scale(self) -> float:
        """The seconds of price that an engine gets through in one second."""
        return (sum(self._done) + PRIOR_SECONDS) / (self._used_seconds + PRIOR_SECONDS)

    def _price(self, shape: Shape) -> Price:
        """Replicas of one model are much alike, so any of them can say."""
        engine = next(iter(self._engines.available or self._engines.by_name.values()), None)
        if engine is None:
            return Price()
        use = self._utilisations.get(engine)
        return shape.price(engine, use.max_num_seqs if use else math.inf)

    def _price_of(self, ticket: Ticket) -> Price:
        return self._prices.get(ticket.number) or self._price(Shape.of(ticket))

    def _utilisation(self, engine: EngineState, now: float) -> Utilisation:
        if engine not in self._utilisations:
            self._utilisations[engine] = Utilisation(engine, now, self._count_held(now))
        return self._utilisations[engine]

    def _take(self, engine: EngineState, interval: Interval, now: float) -> None:
        used = self._utilisation(engine, now).take(interval, now, self._count_held(now))
        if engine.available:
            self._ticks[-1].used_seconds += used

    def _begin(self, ticket: Ticket, price: Price) -> None:
        """Its answer's work counts as done half now, and half at its end."""
        tick, rank, seconds = self._ticks[-1], ticket.rank, price.seconds
        tick.done[rank] += (price.prefill + seconds) / 2
        if not ticket.is_over_cap:
            tick.unserved[rank] -= seconds
        self._on_begun(ticket.request)

    def _count_held(self, now: float) -> float:
        if self._is_held:
            self._held_seconds += now - self._held_at
        self._held_at = now
        return self._held_seconds

    def _advance(self, now: float) -> None:
        """End the tick if it is due."""
        if (seconds := now - self._ticks[-1].began_at) < TICK_SECONDS:
            return
        self._follow_prices()
        for request in [r for r, entry in self._unbegun.items() if _has_begun(*entry)]:
            ticket, _ = self._unbegun.pop(request)
            self._begin(ticket, self._price_of(ticket))
        self._prices.clear()
        engines = self._engines.by_name
        self._utilisations = {
            e: use for e, use in self._utilisations.items() if engines.get(e.name) is e
        }
        for engine in self._utilisations:
            if not engine.cache.correction.fresh(now):
                self._take(engine, Interval(), now)
        self._learn(self._ticks[-1], math.exp(-seconds / self._memory_seconds))
        self._ticks.append(_Tick(now))
        while self._ticks[0].began_at < now - WINDOW_SECONDS:
            self._ticks.popleft()

    def _follow_prices(self) -> None:
        """Bring the sums of old prices to today's."""
        before, after = self._priced_seconds, sum(self._price(s).seconds for s in self._priced)
        self._priced = list(self._samples)
        latest = [self._price(shape) for shape in self._priced]
        self._priced_seconds = sum(price.seconds for price in latest)
        if latest and self._engines.available:
            steps = sum(price.num_steps for price in latest) / len(latest)
            seconds = steps * self._engines.available[0].seconds_per_token
            self._memory_seconds = max(MEMORY_SECONDS, MEMORY_ANSWERS * seconds)
        if before and after:
            for prices in self._done, *(tick.unserved for tick in list(self._ticks)[:-1]):
                prices[:] = (price * after / before for price in prices)

    def _learn(self, tick: _Tick, kept: float) -> None:
        done = max(0.0, sum(tick.done))
        if tick.abandoned > OVERRUN_SHARE * done:
            # It spends its time on prompts whose clients are about to leave. That says nothing of
            # what it can do, and those requests are counted as unserved already.
            tick.used_seconds = min(tick.used_seconds, done / self._scale)
        elif tick.used_seconds or any(tick.done):  # what was learned outlasts a pause
            self._used_seconds = kept * self._used_seconds + tick.used_seconds
            pairs = zip(self._done, tick.done, strict=True)
            self._done = [max(0.0, kept * old + new) for old, new in pairs]


def _has_begun(ticket: Ticket, engine: EngineState) -> bool:
    run = engine.ledger.runs.get(ticket.request)
    return run is not None and not run.is_sliced and run not in engine.prefill.pending
