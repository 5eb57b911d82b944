"""What the admin port reports. It is made in small parts, or of few tenants."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from time import monotonic, time

from kvgate.server.member_table import member_table, share_spent, tightest_budget
from kvgate.server.spending import Spending, Spent
from kvgate.server.trial_keeper import TrialKeeper
from kvgate.server.views import tenant_views
from kvgate.settings import Holder, Settings, Tenant
from kvgate.telemetry import Metrics
from kvgate.telemetry.history.limits import INSIDE_VLLM
from kvgate.telemetry.history.tally import start_of
from kvgate.telemetry.history.tenants import LASTING_SECONDS, NOBODY
from kvgate.telemetry.history.timeline import levels_of
from kvgate.telemetry.status import Status, to_json
from kvgate.telemetry.waits import Stage, Waiting
from kvgate.tenancy import BudgetStatus, Quotas

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 1.0
MAX_ROWS = 50
MAX_NAMED = 3  # tenants in one line of the banner
NEARLY_SPENT = 0.9
BUDGETS_PER_SAMPLE = 100  # reading thousands at once would pause streams


class Reports:
    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        quotas: Quotas,
        tenants: Callable[[], Mapping[str, Tenant]],
        snapshot: Callable[[], Status],
    ) -> None:
        self.snapshot = snapshot
        self._metrics, self._quotas, self._tenants = metrics, quotas, tenants
        self._history = metrics.history
        self.trial_keeper = TrialKeeper(settings, metrics.history)
        self._spending = Spending(settings)
        self._latest: Status | None = None
        self._low_budgets: dict[str, BudgetStatus] = {}  # by tenant
        self._unread_budgets: list[str] = []

    async def run(self) -> None:
        while True:
            try:
                self.sample(monotonic())
            except Exception:
                self._latest = None  # or the page would show it as live for ever
                log.exception("Sampling the status failed.")
            await asyncio.sleep(SAMPLE_SECONDS)

    def sample(self, now: float) -> Status:
        status = self._latest = self.snapshot()
        self._history.sample(status, self._tenants(), now, time())
        self._read_some_budgets()
        return status

    def status(self) -> Iterator[bytes]:
        """The JSON of a whole snapshot, in parts that each take little time."""
        status, health = self.snapshot(), self._history.health
        verdict = {"state": health.state, "cause": health.cause, "tenants": health.tenants}
        yield to_json(status.in_brief() | {"health": verdict}).removesuffix(b"}") + b',"tenants":['
        views = tenant_views(self._tenants().values(), status, self._quotas, self._metrics)
        for number, view in enumerate(views):
            yield b"," * bool(number) + to_json(view)
        yield b"]}"

    async def spent_by(self, name: str) -> Spent | None:
        if (tenant := self._tenants().get(name)) is None:
            return None
        holders: list[Holder] = [tenant, *filter(None, [tenant.member_defaults])]
        budgets = [each for holder in holders for each in self._quotas.budgets_of(tenant, holder)]
        return await self._spending.of(tenant, budgets) if budgets else None

    def overview(
        self,
        now: float,
        span_seconds: int,
        find: str,
        opened: str,
        focused: str,
        spent: Spent | None,
    ) -> Iterator[bytes]:
        """The JSON of all that the page shows, in parts that each take little time.

        It is drawn from the last sample, however many people watch. Every count is read before the
        first part leaves, since requests end between the parts.
        """
        status, counts = self._latest or self.sample(now), self._history.tenants
        tenants = self._tenants()
        found = {n: t for n, t in tenants.items() if find in n.casefold()} if find else tenants
        names: dict[str, None] = {}
        for name in counts.in_order(found, MAX_ROWS, now):
            names[name] = None
            if len(names) == MAX_ROWS:
                break
        # These two stay on the page, whoever overtakes them.
        names |= dict.fromkeys(name for name in (opened, focused) if name in found)
        extras = {
            name: {
                "counts": counts.counts(name, span_seconds, now),
                "troubles": counts.troubles(name, span_seconds, now),
            }
            for name in names
        }
        head = self._summary(status, now, span_seconds) | {
            "num_tenants": len(tenants),
            "num_found": len(found),
            "nobody": counts.counts(NOBODY, span_seconds, now),
        }
        if opened in found:
            table = member_table(found[opened], counts, self._quotas, spent, span_seconds, now)
            head["members"] = table
        yield to_json(head).removesuffix(b"}") + b',"tenants":['
        rows = (replace(found[name], members={}) for name in names)
        for number, view in enumerate(tenant_views(rows, status, self._quotas, self._metrics)):
            yield b"," * bool(number) + to_json(vars(view) | extras[view.name])
        yield b"]}"

    def _summary(self, status: Status, now: float, span_seconds: int) -> dict[str, object]:
        history, timeline = self._history, self._history.timelines[span_seconds]
        health, counts = history.health, history.tenants
        worst = [*counts.worst(self._tenants(), MAX_NAMED, now), NOBODY]
        whom = set(health.tenants)
        stages = [Stage.VLLM] if health.cause == INSIDE_VLLM else [Stage.ROOM, Stage.INTAKE]
        waiting = (waiter for waiter in status.waiting if waiter.stage in stages)
        low = sorted(self._low_budgets.items(), key=lambda item: -share_spent(item[1]))
        return {
            "now": now,
            "wall_time": time(),
            "status": status.in_brief(),
            "health": {
                "state": health.state,
                "cause": health.cause,
                "tenants": health.tenants[:MAX_NAMED],
                "num_tenants": len(whom),
                "waiting": Waiting.of(w for w in waiting if w.tenant in whom),
            },
            "levels": levels_of(status),
            "limits": history.limits.by_model,
            "has_quota_waits": history.limits.has_quota_waits,
            "low_budgets": low[:MAX_NAMED],
            "num_low_budgets": len(low),
            "lasting_seconds": LASTING_SECONDS,
            "troubled": [t for name in worst if (t := counts.troubles(name, span_seconds, now))],
            "num_troubled": counts.num_troubled,
            "span_seconds": span_seconds,
            "since": start_of(span_seconds, now),
            "counts": counts.counts(None, span_seconds, now),
            "step_seconds": timeline.step_seconds,
            "points": timeline.points(now),
            "events": list(history.events.latest),
            "trial": history.trial and history.trial.view(),
            "trial_problem": self.trial_keeper.problem,
        }

    def _read_some_budgets(self) -> None:
        if not self._unread_budgets and (budgets := self._metrics.budgets):
            self._unread_budgets = [*{*(each.name for each in budgets.tenants), *self._low_budgets}]
        for name in self._unread_budgets[-BUDGETS_PER_SAMPLE:]:
            tenant = self._tenants().get(name)
            budget = tightest_budget(tenant, self._quotas) if tenant else None
            if budget and share_spent(budget) >= NEARLY_SPENT:
                self._low_budgets[name] = budget
            else:
                self._low_budgets.pop(name, None)
        del self._unread_budgets[-BUDGETS_PER_SAMPLE:]
