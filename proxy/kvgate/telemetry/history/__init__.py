"""The proxy's memory of the last hour, for the status page. Every part of it is bounded.

It is fed a record as each request ends, and a snapshot once a second. Times are the caller's, in
seconds.
"""

from kvgate.telemetry.harm import Harm
from kvgate.telemetry.history.events import Events
from kvgate.telemetry.history.limits import Limits
from kvgate.telemetry.history.tenants import Tenants, kind_of
from kvgate.telemetry.history.timeline import Timeline
from kvgate.telemetry.history.trial import Trial
from kvgate.telemetry.record import Record
from kvgate.telemetry.status import Status

# The spans that the page can show, each with the length of its charts' steps.
STEP_SECONDS = {300: 2, 3600: 20}


class History:
    def __init__(self, now: float) -> None:
        self.timelines = {span: Timeline(span, step, now) for span, step in STEP_SECONDS.items()}
        self.tenants = Tenants()
        self.limits = Limits()
        self.events = Events(now)
        self.trial: Trial | None = None

    def add(self, record: Record, harms: list[Harm], now: float) -> None:
        kind = kind_of(record, harms)
        for timeline in self.timelines.values():
            timeline.add(record, kind, now)
        self.tenants.add(record, kind, harms, now)
        if record.shadow and self.trial:
            self.trial.add(record, harms)

    def sample(self, status: Status, now: float, *, is_trial: bool) -> None:
        """`is_trial` while any tenant is in shadow mode."""
        limits = self.limits.sample(status)
        for timeline in self.timelines.values():
            timeline.sample(status, limits, now)
        self.tenants.sample(status, now)
        self.events.sample(status, now)
        self.trial = (self.trial or Trial(now)) if is_trial else None
        if self.trial:
            self.trial.sample(status)
