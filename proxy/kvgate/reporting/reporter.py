"""Hands each model's events to its meters, and reads them."""

from dataclasses import dataclass

from kvgate.admission.engine.group import Engines
from kvgate.admission.engine.interval import Interval
from kvgate.admission.engine.run import Run
from kvgate.admission.engine.state import EngineState
from kvgate.admission.messages import Priority
from kvgate.admission.observer import Observer
from kvgate.admission.ticket import Ticket
from kvgate.reporting.demand import DemandMeter
from kvgate.reporting.reuse import Reuse


@dataclass(frozen=True, slots=True)
class Report:
    """Of one model."""

    demand_engines: dict[Priority, float]  # the work offered lately, refused work included
    # During shadow trials: prompt tokens that repeated a recent prompt, and vLLM's hits.
    repeated_tokens: int
    found_tokens: int


class Reporters:
    """Give its `observer_for` to the core."""

    def __init__(self) -> None:
        self._by_model: dict[str, _Reporter] = {}

    def observer_for(self, model: str, engines: Engines) -> Observer:
        reporter = self._by_model[model] = _Reporter(engines)
        return reporter

    def report(self, model: str, now: float) -> Report:
        demand, reuse = self._by_model[model].demand, self._by_model[model].reuse
        return Report(demand.in_engines(now), reuse.repeated_tokens, round(reuse.found_tokens))


class _Reporter(Observer):
    def __init__(self, engines: Engines) -> None:
        self.reuse = Reuse(engines)
        self.demand = DemandMeter(engines, on_begun=self.reuse.begun)

    def turned_away(self, priority: Priority) -> None:
        self.demand.turned_away(priority)

    def arrived(self, ticket: Ticket) -> None:
        self.demand.arrived(ticket)
        if ticket.request.shadow:
            self.reuse.keep_on(ticket.arrived_at)

    def starting(self, ticket: Ticket, engine: EngineState, now: float) -> None:
        self.demand.starting(ticket, engine, now)

    def stopping(self, run: Run, engine: EngineState, now: float, *, served: bool) -> None:
        self.demand.stopping(run, engine, now, served=served)

    def scraped(self, engine: EngineState, interval: Interval, now: float) -> None:
        self.demand.scraped(engine, interval, now)
        self.reuse.scraped(interval.hit_tokens, now)

    def polled(self, now: float, *, is_held: bool) -> None:
        self.demand.polled(now, is_held=is_held)
