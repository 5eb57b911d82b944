"""The admission core's one entry point."""

import math
from collections import Counter
from collections.abc import Iterable

from kvgate.admission import refusals
from kvgate.admission.engine.state import EngineState
from kvgate.admission.messages import (
    Decision,
    ModelStatus,
    PoolSpec,
    Priority,
    QueueLimits,
    Reading,
    Request,
    TenantPolicy,
    Usage,
)
from kvgate.admission.scheduler import Scheduler

BUSY_SCRAPE_SECONDS = 0.2
CALM_SCRAPE_SECONDS = 1.0


class Admission:
    """Tell it of each event, then `poll` for decisions. Poll again at `next_poll_at`.

    A submitted request gets one `Start` or one `Refuse` (and another after each `requeue`), unless
    it is finished first. It holds room from its `Start` until `finish`.
    """

    def __init__(
        self, limits: QueueLimits | None = None, *, tenants: Iterable[TenantPolicy] = ()
    ) -> None:
        self.next_poll_at: float | None = None
        self._schedulers: dict[str, Scheduler] = {}
        self._pools: dict[str, tuple[EngineState, Scheduler]] = {}
        self._policies: dict[str, TenantPolicy] = {}
        self._running_sequences: Counter[str] = Counter()
        self._draining = False
        self._now = 0.0
        self.configure(tenants, limits or QueueLimits())

    def configure(self, tenants: Iterable[TenantPolicy], limits: QueueLimits) -> None:
        """A removed tenant's policy is kept, for its requests that are under way."""
        policies = {policy.name: policy for policy in tenants}
        self._policies |= policies
        self._limits = limits
        self._has_interactive = any(p.priority is Priority.INTERACTIVE for p in policies.values())
        for scheduler in self._schedulers.values():
            scheduler.keeps_interactive_room = self._has_interactive
            scheduler.configure(self._policies)

    def set_pool(self, model: str, pool: str, spec: PoolSpec) -> None:
        """Add a pool, or change it. With another block size its old blocks mean nothing."""
        scheduler = self._scheduler(model)
        old = scheduler.pools.get(pool)
        blocks = (spec.block_size, spec.prefix_caching)
        if old and (old.spec.block_size, old.spec.prefix_caching) == blocks:
            old.spec = spec
            return
        self.remove_pool(pool)
        scheduler.pools[pool] = EngineState(pool, spec)
        self._pools[pool] = (scheduler.pools[pool], scheduler)

    def remove_pool(self, pool: str) -> None:
        if entry := self._pools.pop(pool, None):
            del entry[1].pools[pool]

    def set_available(self, pool: str, available: bool) -> None:
        self._pools[pool][0].available = available

    def set_share(self, pool: str, fraction: float) -> None:
        self._pools[pool][0].share = fraction

    def forget_cache(self, pool: str) -> None:
        self._pools[pool][0].forget_cache()

    def observe(self, pool: str, reading: Reading, now: float) -> None:
        self._pools[pool][0].observe(reading, now)

    def scrape_interval_seconds(self, pool: str) -> float:
        """A scrape costs vLLM some milliseconds, so it is frequent only when it matters."""
        target, scheduler = self._pools[pool]
        half_full = scheduler.waiting or target.is_half_full(self._now)
        return BUSY_SCRAPE_SECONDS if half_full else CALM_SCRAPE_SECONDS

    def check_room(self, tenant: str, model: str, num_bytes: int) -> None:
        """Refuse a request that a full queue would shed, before it costs a count."""
        scheduler, policy = self._scheduler(model), self._policies[tenant]
        queue = scheduler.queue(policy)
        if queue and scheduler.waiting.overflow(self._limits, queue, num_bytes) is queue:
            raise refusals.queue_full(policy, queue.estimate.wait_seconds(self._now))

    def forecast_output_tokens(self, request: Request) -> int:
        queue = self._scheduler(request.model).queue(self._policies[request.tenant])
        return queue.profile.forecast_output_tokens(request)

    def submit(self, request: Request, now: float) -> None:
        """Queue a request, or raise a `Refusal`."""
        if self._draining:
            raise refusals.shutting_down()
        self._scheduler(request.model).submit(request, self._policies[request.tenant], now)

    def poll(self, now: float) -> list[Decision]:
        self._now = now
        decisions: list[Decision] = []
        soonest = math.inf
        for scheduler in self._schedulers.values():
            decisions += scheduler.started.values()
            scheduler.started.clear()
            if not scheduler.waiting:
                continue
            if self._draining:
                decisions += scheduler.refuse_all(refusals.shutting_down(), now)
            else:
                decisions += scheduler.poll(self._limits, now)
            soonest = min(soonest, scheduler.next_poll_at)
        self.next_poll_at = soonest if soonest < math.inf else None
        return decisions

    def first_output(self, request: Request, now: float) -> None:
        """A stream's prefill has ended."""
        self._scheduler(request.model).first_output(request, now)

    def requeue(self, request: Request, now: float, *, busy: bool) -> None:
        """Put a started request back in front, after its replica failed or was `busy`."""
        self._scheduler(request.model).requeue(request, now, busy=busy)

    def finish(self, request: Request, now: float, usage: Usage | None = None) -> Usage:
        """Release whatever the request holds, and give what to charge for it.

        `usage` is for a completed answer; without it the charge is an estimate. A request that is
        not running is charged nothing, so a second call is harmless.
        """
        return self._scheduler(request.model).finish(request, now, usage)

    def drain(self) -> None:
        self._draining = True

    def status(self, now: float) -> list[ModelStatus]:
        schedulers = self._schedulers.values()
        return [s.status(now) for s in schedulers if s.pools or s.waiting or s.running]

    def _scheduler(self, model: str) -> Scheduler:
        if model not in self._schedulers:
            self._schedulers[model] = Scheduler(model, self._running_sequences)
            self._schedulers[model].keeps_interactive_room = self._has_interactive
        return self._schedulers[model]
