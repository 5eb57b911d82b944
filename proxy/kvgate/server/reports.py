"""What the admin port reports. It is made in small parts, or of few tenants."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from time import monotonic

from kvgate.server.views import tenant_views
from kvgate.settings import Mode, Tenant
from kvgate.telemetry import Metrics
from kvgate.telemetry.history.tenants import LASTING_SECONDS, MAX_MEMBERS_EACH, NOBODY
from kvgate.telemetry.history.timeline import levels_of
from kvgate.telemetry.status import Status, TenantView, to_json
from kvgate.tenancy import Quotas

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 1.0
MAX_ROWS = 50
MAX_NAMED = 3  # tenants in the banner


class Reports:
    def __init__(
        self, metrics: Metrics, quotas: Quotas, tenants: Callable[[], Mapping[str, Tenant]]
    ) -> None:
        self._metrics, self._quotas, self._tenants = metrics, quotas, tenants
        self._history = metrics.history
        self._latest: Status | None = None

    async def run(self) -> None:
        while True:
            try:
                self.sample(monotonic())
            except Exception:
                self._latest = None  # or the page would show it as live for ever
                log.exception("Sampling the status failed.")
            await asyncio.sleep(SAMPLE_SECONDS)

    def sample(self, now: float) -> Status:
        status = self._latest = self._metrics.snapshot()
        is_trial = Mode.SHADOW in {tenant.mode for tenant in self._tenants().values()}
        self._history.sample(status, now, is_trial=is_trial)
        return status

    def status(self) -> Iterator[bytes]:
        """The JSON of a whole snapshot, in parts that each take little time."""
        status = self._metrics.snapshot()
        rest = {name: value for name, value in vars(status).items() if name != "tenants"}
        yield to_json(rest).removesuffix(b"}") + b',"tenants":['
        for number, view in enumerate(self._views(status, self._tenants().values())):
            yield b"," * bool(number) + to_json(view)
        yield b"]}"

    def overview(self, now: float, span_seconds: int, find: str, opened: str) -> Iterator[bytes]:
        """The JSON of all that the page shows, in parts that each take little time.

        It is drawn from the last sample, however many people watch.
        """
        status, history = self._latest or self.sample(now), self._history
        tenants, since = self._tenants(), now - span_seconds
        yield to_json(self._summary(status, now, span_seconds)).removesuffix(b"}") + b","
        found = {n: t for n, t in tenants.items() if find in n.casefold()} if find else tenants
        rows: dict[str, Tenant] = {}
        for name in history.tenants.in_order(found, MAX_ROWS, now):
            rows[name] = replace(found[name], members={})  # a closed row shows none of them
            if len(rows) == MAX_ROWS:
                break
        members = history.tenants.members(opened, since, now)
        if opened in found:  # it stays on the page, whoever overtakes it
            rows[opened] = _with_few_members(found[opened], (member.name for member in members))
        table = {
            "num_tenants": len(tenants),
            "num_found": len(found),
            "nobody": history.tenants.counts(NOBODY, since, now),
            "members": members,
            "num_named_members": len(found[opened].members) if opened in found else 0,
        }
        yield to_json(table)[1:-1] + b',"tenants":['
        for number, view in enumerate(self._views(status, rows.values())):
            counts = history.tenants.counts(view.name, since, now)
            troubles = history.tenants.troubles(view.name, now)
            yield b"," * bool(number) + to_json(
                vars(view) | {"counts": counts, "troubles": troubles}
            )
        yield b"]}"

    def _summary(self, status: Status, now: float, span_seconds: int) -> dict[str, object]:
        history, timeline = self._history, self._history.timelines[span_seconds]
        worst = history.tenants.worst(self._tenants(), MAX_NAMED, now)
        return {
            "now": now,
            "status": status,
            "levels": levels_of(status),
            "limits": history.limits.by_model,
            "has_quota_waits": history.limits.has_quota_waits,
            "lasting_seconds": LASTING_SECONDS,
            "troubled": [[name, history.tenants.troubles(name, now)] for name in worst],
            "num_troubled": history.tenants.num_troubled,
            "span_seconds": span_seconds,
            "step_seconds": timeline.step_seconds,
            "points": timeline.points(now),
            "events": list(history.events.latest),
            "trial": history.trial,
        }

    def _views(self, status: Status, tenants: Iterable[Tenant]) -> Iterator[TenantView]:
        models = [model.admission for model in status.models]
        return tenant_views(tenants, models, status.quota_waits, self._quotas, self._metrics)


def _with_few_members(tenant: Tenant, seen: Iterable[str]) -> Tenant:
    """Those seen lately come first. Thousands of budgets, read each second, would pause streams."""
    names = chain((name for name in seen if name in tenant.members), tenant.members)
    few = list(dict.fromkeys(islice(names, 2 * MAX_MEMBERS_EACH)))[:MAX_MEMBERS_EACH]
    return replace(tenant, members={name: tenant.members[name] for name in few})
