"""The events that the core gives to whoever reports on it.

An observer may read the tickets and engines that it is shown, and changes none of them. The core
decides nothing by it, so its decisions are the same with any observer or with none.
"""

from kvgate.admission.engine.interval import Interval
from kvgate.admission.engine.run import Run
from kvgate.admission.engine.state import EngineState
from kvgate.admission.messages import Priority
from kvgate.admission.ticket import Ticket


class Observer:
    """Hears one model's events. This one ignores them all."""

    def turned_away(self, priority: Priority) -> None:
        """A full queue has refused a request before its size was known."""

    def arrived(self, ticket: Ticket) -> None:
        """A request has been submitted. It may yet be refused."""

    def starting(self, ticket: Ticket, engine: EngineState, now: float) -> None:
        """The engine is about to take the request."""

    def stopping(self, run: Run, engine: EngineState, now: float, *, served: bool) -> None:
        """The engine is about to release the request. It was `served` if its answer is complete."""

    def scraped(self, engine: EngineState, interval: Interval, now: float) -> None:
        """The engine has taken in a scrape of its metrics."""

    def polled(self, now: float, *, is_held: bool) -> None:
        """The core has decided all that it can. `is_held` if a request waits for the engines."""
