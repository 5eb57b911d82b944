"""The admission core's one entry point."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from kvgate.admission import refusals
from kvgate.admission.engine.group import Engines
from kvgate.admission.engine.interval import STALE_SECONDS
from kvgate.admission.engine.state import EngineState
from kvgate.admission.lanes import both_lanes
from kvgate.admission.messages import (
    Decision,
    ModelStatus,
    PoolSpec,
    Priority,
    QueueLimits,
    Reading,
    Request,
    Start,
    TenantPolicy,
    Usage,
)
from kvgate.admission.observer import Observer
from kvgate.admission.queue.waiting import FORGET_SECONDS
from kvgate.admission.ranking import Ranking
from kvgate.admission.scheduler import Scheduler

BUSY_SCRAPE_SECONDS = 0.2
CALM_SCRAPE_SECONDS = 1.0


class Admission:
    """Tell it of each event, then `poll` for decisions. Poll again at `next_poll_at`.

    A submitted request gets one `Start` or one `Refuse` (and another after each `requeue` or
    `paused`), unless it is finished first. `Slice`s may come before a `Start`, one at a time. It
    holds room from its first `Slice` or its `Start` until `finish`. One that says `can_pause` may
    get a `Pause`.
    """

    def __init__(
        self,
        limits: QueueLimits | None = None,
        *,
        tenants: Iterable[TenantPolicy] = (),
        observer_for: Callable[[str, Engines], Observer] | None = None,
    ) -> None:
        """`observer_for` is asked once for each model, with its name and its engines."""
        self._observer_for = observer_for
        self.next_poll_at: float | None = None
        self._schedulers: dict[str, Scheduler] = {}
        self._engines: dict[str, tuple[EngineState, Scheduler]] = {}
        self._policies: dict[str, TenantPolicy] = {}
        self._removed: Ranking[str] = Ranking()  # by when their policies are forgotten
        self._running_sequences: Counter[str] = Counter()
        self._now = 0.0
        self.configure(tenants, limits or QueueLimits())

    def configure(self, tenants: Iterable[TenantPolicy], limits: QueueLimits) -> None:
        """A removed tenant's policy is kept for a time, for its requests that are on their way."""
        policies = {policy.name: policy for policy in tenants}
        for name, old in self._policies.items():
            if name in policies:
                self._removed.discard(name)
            elif name not in self._removed:
                self._removed.put(name, self._now + old.max_wait_seconds + FORGET_SECONDS)
        self._policies |= policies
        self._limits = limits
        self._has_interactive = any(p.priority is Priority.INTERACTIVE for p in policies.values())
        for scheduler in self._schedulers.values():
            scheduler.keeps_interactive_room = self._has_interactive
            scheduler.waiting.configure(policies, self._now)

    def set_pool(self, model: str, name: str, spec: PoolSpec) -> None:
        """Add an engine, or change it. With another block size its old blocks mean nothing."""
        scheduler = self._scheduler(model)
        engine = scheduler.engines.by_name.get(name)
        blocks = (spec.block_size, spec.prefix_caching)
        if engine and (engine.spec.block_size, engine.spec.prefix_caching) == blocks:
            engine.change_spec(spec)
        else:
            self.remove_pool(name)
            engine = scheduler.engines.by_name[name] = EngineState(name, spec)
            self._engines[name] = (engine, scheduler)
        scheduler.engines_changed(self._now)

    def remove_pool(self, name: str) -> None:
        if entry := self._engines.pop(name, None):
            del entry[1].engines.by_name[name]
            entry[1].engines_changed(self._now)

    def set_available(self, name: str, available: bool) -> None:
        engine, scheduler = self._engines[name]
        engine.available = available
        scheduler.engines_changed(self._now)

    def forget_cache(self, name: str) -> None:
        self._engines[name][0].forget_cache()

    def observe(self, name: str, reading: Reading, now: float) -> None:
        engine, scheduler = self._engines[name]
        scheduler.observe(engine, reading, now)

    def scrape_interval_seconds(self, name: str) -> float:
        """A scrape costs vLLM some milliseconds, so it is frequent only when it matters."""
        engine, scheduler = self._engines[name]
        is_busy = scheduler.waiting or engine.wants_readings
        return BUSY_SCRAPE_SECONDS if is_busy else CALM_SCRAPE_SECONDS

    def check_room(
        self, tenant: str, model: str, member: str = "", member_weight: float = 1.0
    ) -> None:
        """Refuse a request that a full queue would shed, before it costs a count."""
        waiting = self._scheduler(model).waiting
        queue = waiting.queues.get(tenant)
        if queue and waiting.would_shed(self._limits, queue, member, member_weight, self._now):
            self._scheduler(model).observer.turned_away(queue.profile.policy.priority)
            raise refusals.queue_full(queue.profile.policy, queue.estimate.wait_seconds(self._now))

    def forecast_output_tokens(self, request: Request) -> int:
        waiting = self._scheduler(request.model).waiting
        queue = waiting.queue_for(self._policies[request.tenant], self._now)
        return queue.profile.forecast_output_tokens(request)

    def forecast_cached_tokens(self, request: Request) -> int:
        return self._scheduler(request.model).cached_tokens(request)

    def policy_of(self, tenant: str) -> TenantPolicy:
        return self._policies[tenant]

    def has(self, request: Request) -> bool:
        scheduler = self._scheduler(request.model)
        return request in scheduler.running or request in scheduler.waiting.tickets

    def disown(self, request: Request, now: float) -> None:
        """It may run on, as other traffic. Nothing starts beside it until the gauge shows that."""
        if engine := self._scheduler(request.model).running.get(request):
            # The first reading is still compared with a ledger that had it.
            engine.rest(now, STALE_SECONDS, num_readings=2)

    def adopt(self, start: Start, now: float, policy: TenantPolicy, *, is_underway: bool) -> None:
        """Another core has started this request. If it `is_underway`, its prompt is computed."""
        scheduler = self._scheduler(start.request.model)
        scheduler.adopt(start, self._policies.get(policy.name, policy), now)
        if is_underway:
            scheduler.first_output(start.request, now)

    def submit(self, request: Request, now: float, policy: TenantPolicy | None = None) -> None:
        """Queue a request, or raise a `Refusal`. `policy` is for a tenant unknown here."""
        policy = self._policies.get(request.tenant, policy)
        assert policy is not None
        self._scheduler(request.model).submit(request, policy, now)

    def poll(self, now: float) -> list[Decision]:
        self._now = now
        decisions: list[Decision] = []
        soonest = math.inf
        while self._removed and self._removed.lowest_score < now:
            del self._policies[self._removed.first]
            self._removed.discard(self._removed.first)
        for scheduler in self._schedulers.values():
            scheduler.waiting.forget_idle(now)
            decisions += scheduler.take_decided()
            if scheduler.waiting:
                decisions += scheduler.poll(self._limits, now)
                soonest = min(soonest, scheduler.next_poll_at)
            if scheduler.feeding:
                decisions += scheduler.feed(now)
            if scheduler.feeding:
                soonest = min(soonest, scheduler.next_feed_at(now))
            scheduler.observer.polled(now, is_held=scheduler.waiting.needs_engines)
        self.next_poll_at = soonest if soonest < math.inf else None
        return decisions

    def sliced(self, request: Request, now: float, usage: Usage | None) -> None:
        """A `Slice` has come back with this usage, or has failed."""
        self._scheduler(request.model).sliced(request, now, usage)

    def first_output(self, request: Request, now: float) -> None:
        """A stream's prefill has ended."""
        self._scheduler(request.model).first_output(request, now)

    def requeue(self, request: Request, now: float, *, busy: bool) -> None:
        """Put a started request back in front, after its replica failed or was `busy`."""
        self._scheduler(request.model).requeue(request, now, busy=busy)
        self._release(request.tenant, now)

    def paused(self, request: Request, now: float, answer: bytes) -> None:
        """A started request has stopped with these token ids so far, and is to go on from them.

        It has followed a `Pause`, or has lost its replica.
        """
        self._scheduler(request.model).paused(request, now, answer)
        self._release(request.tenant, now)

    def finish(self, request: Request, now: float, usage: Usage | None = None) -> Usage:
        """Release whatever the request holds, and give what to charge for it.

        `usage` is for a completed answer; without it the charge is an estimate. A request that is
        not running, or whose prompt has not been computed, is charged nothing. After a pause the
        charge is for the last run alone, with its longer prompt.
        """
        charge = self._scheduler(request.model).finish(request, now, usage)
        self._release(request.tenant, now)
        return charge

    def is_gap_unreachable(self, name: str) -> bool:
        return self._engines[name][0].compute.pace.is_unreachable

    def status(self, now: float) -> list[ModelStatus]:
        schedulers = self._schedulers.values()
        return [s.status(now) for s in schedulers if s.engines.by_name or s.waiting or s.running]

    def _release(self, tenant: str, now: float) -> None:
        """`max_concurrent` counts over all models, so an end on one frees the others' queues."""
        for scheduler in self._schedulers.values():
            for lane in both_lanes(tenant):
                scheduler.waiting.release(lane, now)

    def _scheduler(self, model: str) -> Scheduler:
        if model not in self._schedulers:
            scheduler = self._schedulers[model] = Scheduler(model, self._running_sequences)
            scheduler.keeps_interactive_room = self._has_interactive
            if self._observer_for:
                scheduler.observer = self._observer_for(model, scheduler.engines)
        return self._schedulers[model]
