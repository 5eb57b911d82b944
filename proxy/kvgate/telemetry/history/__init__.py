"""The proxy's memory of the last hour, for the status page. Every part of it is bounded.

It is fed a record as each request ends, and a snapshot once a second, and knows nothing else.
Times are the caller's, in seconds.
"""

from collections.abc import Mapping

from kvgate.settings import Mode, Tenant
from kvgate.telemetry.harm import Harm
from kvgate.telemetry.history.events import Events
from kvgate.telemetry.history.health import Health, health_of
from kvgate.telemetry.history.limits import Limits
from kvgate.telemetry.history.tally import HOUR_SECONDS, SHORT_SECONDS
from kvgate.telemetry.history.tenants import Tenants, kind_of
from kvgate.telemetry.history.timeline import Timeline
from kvgate.telemetry.history.trial import Trial, followed
from kvgate.telemetry.record import Record
from kvgate.telemetry.status import Status

# The spans that the page can show, each with the length of its charts' steps.
STEP_SECONDS = {SHORT_SECONDS: 2, HOUR_SECONDS: 20}


class History:
    def __init__(self, now: float) -> None:
        self.timelines = {span: Timeline(span, step, now) for span, step in STEP_SECONDS.items()}
        self.tenants = Tenants()
        self.limits = Limits()
        self.events = Events(now)
        self.health = Health()
        self.trial: Trial | None = None
        self._on_trial: set[str] = set()

    def add(self, record: Record, harms: list[Harm], tenant: Tenant | None, now: float) -> None:
        kind = kind_of(record, harms)
        for timeline in self.timelines.values():
            timeline.add(record, kind, now)
        self.tenants.add(record, kind, harms, now)
        if self.trial:
            self.trial.add(record, harms, tenant)

    def sample(
        self, status: Status, tenants: Mapping[str, Tenant], now: float, wall_time: float
    ) -> None:
        on_trial = {name for name, tenant in tenants.items() if tenant.mode is Mode.SHADOW}
        for name in on_trial ^ self._on_trial:
            self.tenants.switched(name, now, is_enforced=name not in on_trial)
        self._on_trial = on_trial
        self.trial = followed(self.trial, on_trial, wall_time)
        if self.trial:
            self.trial.sample(status, tenants, wall_time)
        limits = self.limits.sample(status, now)
        for timeline in self.timelines.values():
            timeline.sample(status, limits, now)
        self.tenants.sample(status, now)
        self.events.sample(status, now)
        self.health = health_of(status, self.tenants, self.limits, tenants, now)
