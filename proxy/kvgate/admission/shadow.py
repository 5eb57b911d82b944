"""Shadow mode: start a request at once, and estimate what enforcing would have done with it.

The engines cannot say, since they also hold all that enforcing would have refused. So the arrivals
go through an imagined queue as well, which is served by class and weight at the engines' measured
rate, and sheds by the real queue's rule. What it refuses adds no work to it.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from kvgate.admission import refusals
from kvgate.admission.engine.demand import Demand
from kvgate.admission.engine.interval import Interval
from kvgate.admission.engine.pace import AIM, DEFAULT_GAP_SECONDS, DEFAULT_GAP_STEPS, MIN_GAP_STEPS
from kvgate.admission.engine.price import Size
from kvgate.admission.engine.reuse import Reuse
from kvgate.admission.engine.state import EngineState
from kvgate.admission.messages import Priority, TenantPolicy
from kvgate.admission.queue.wait_estimate import WaitEstimate
from kvgate.admission.ranking import Ranking
from kvgate.admission.selection import Choice, Selection
from kvgate.admission.ticket import Ticket
from kvgate.outcome import Refusal

IDLE_SECONDS = 600.0  # a trial is over this long after its last shadow request
# A full engine's answers have this share of their steps to go, on average.
UNFINISHED_SHARE = 0.6
_WORK_PER_SECOND = 1_000_000  # a wait estimate counts work in whole numbers


@dataclass(frozen=True, slots=True)
class _Entry:
    seconds: float  # of one engine
    deadline: float

    @property
    def work(self) -> int:
        return max(1, round(self.seconds * _WORK_PER_SECOND))


@dataclass(eq=False, slots=True)
class _Line:
    """One tenant's part of the imagined queue."""

    policy: TenantPolicy
    entries: deque[_Entry] = field(default_factory=deque)
    estimate: WaitEstimate = field(default_factory=WaitEstimate)
    service: float = 0.0  # seconds for each unit of its weight


@dataclass(slots=True)
class _Class:
    lines: Ranking[_Line] = field(default_factory=Ranking)  # those that wait, least served first
    seconds: float = 0.0
    weight: float = 0.0
    service: float = 0.0  # of the line that was served last


class Trial:
    def __init__(self, demand: Demand) -> None:
        self.reuse = Reuse()
        self._demand = demand
        self._lines: dict[str, _Line] = {}
        self._classes = [_Class() for _ in Priority]
        self._ready_at = -math.inf  # when the engines would take the next request
        self._lead_seconds = 0.0  # the work that idle engines take at once
        self._now = -math.inf
        self._shadowed_at = -math.inf
        self._is_on = False
        demand.on_begun = self._begun

    def judge(self, ticket: Ticket, selection: Selection) -> tuple[Choice, float, Refusal | None]:
        """Where it starts, how long it would have waited, and how it would have been refused."""
        policy, engine = ticket.profile.policy, selection.preferred(ticket)[0][0]
        self._is_on, self._shadowed_at = True, selection.now
        least_wait = 0.0
        if not selection.within_tenant_limits(ticket):  # one of its tenant's answers must end
            num_running = selection.waiting.queues[policy.name].num_running
            least_wait = self._demand.price(Size.of(ticket)).num_steps * engine.seconds_per_token
            least_wait /= 1 + num_running
        wait, allowed = self._enter(ticket, least_wait)
        refusal = refusals.wait_too_long(policy, wait, allowed) if wait > allowed else None
        return Choice(ticket, engine, selection.look_up(ticket).matches[engine]), wait, refusal

    def arrived(self, ticket: Ticket) -> None:
        """An enforced tenant's requests would share the queue with those on trial."""
        if self._is_on and not ticket.request.shadow and self._demand.engines.available:
            self._enter(ticket, 0.0)

    def observe(self, engine: EngineState, interval: Interval, now: float) -> None:
        if not self._is_on:
            return
        self.reuse.found_tokens += (interval.hit_tokens or 0) * self._demand.our_share(engine)
        if now - self._shadowed_at > IDLE_SECONDS:
            self._is_on, self._lines, self._classes = False, {}, [_Class() for _ in Priority]
            self.reuse.forget()

    def _begun(self, ticket: Ticket) -> None:
        engines = self._demand.engines.available
        if not (self._is_on and engines and ticket.request.reads_cache):
            return
        spec, cache = engines[0].spec, engines[0].cache
        if spec.prefix_caching and engines[0].reading.prefix_hits_total is not None:
            self.reuse.computed(ticket.request, spec.block_size, len(engines) * cache.usable_tokens)

    def _enter(self, ticket: Ticket, least_wait: float) -> tuple[float, float]:
        """Its wait, and the longest that it may have. It joins the queue unless that is less."""
        policy, now = ticket.profile.policy, ticket.arrived_at
        num_engines = self._demand.free_engines(now)
        self._serve_until(now, num_engines)
        line = self._lines.get(policy.name) or self._lines.setdefault(policy.name, _Line(policy))
        if not line.entries:
            line.policy = policy
        entry = _Entry(self._seconds(ticket), ticket.deadline)
        wait = max(0.0, self._ready_at - now)
        wait = max(least_wait, wait + self._seconds_ahead(line) / num_engines)
        allowed = ticket.deadline - now
        if line.entries:
            shed_at = line.estimate.allowed_seconds(policy, allowed, now)
            if shed_at is not None:
                wait = max(wait, line.estimate.wait_seconds(now))
                allowed = min(allowed, shed_at)
        if wait <= allowed:
            self._add(line, entry, now)
            self._serve_until(now, num_engines)
        return wait, allowed

    def _seconds(self, ticket: Ticket) -> float:
        """The engine time that it would take. Also learns how far ahead the engines take work."""
        price, scale = self._demand.price(Size.of(ticket)), self._demand.scale
        policy, cost = ticket.profile.policy, self._demand.engines.available[0].compute.cost
        step, own, weights = cost.idle_step_seconds, price.prefill + price.decode, price.weights
        if policy.is_protected and ticket.request.stream and price.num_steps:
            gap = policy.max_token_gap_seconds or max(DEFAULT_GAP_SECONDS, DEFAULT_GAP_STEPS * step)
            weights = max(weights, own / (AIM * max(gap / step, MIN_GAP_STEPS) - 1))
        turnover = price.num_steps * step * (1 + price.decode / weights) if weights else 0.0
        lead = UNFINISHED_SHARE * turnover / scale
        self._lead_seconds += (lead - self._lead_seconds) / 8 if self._lead_seconds else lead
        return (own + weights) / scale

    def _seconds_ahead(self, line: _Line) -> float:
        """All of the higher classes, its own line, and what its class is served meanwhile."""
        rank, weight = line.policy.priority.rank, line.policy.weight
        peers, own = self._classes[rank], line.estimate.backlog_work / _WORK_PER_SECOND
        higher = sum(each.seconds for each in self._classes[:rank])
        return higher + min(peers.seconds, own * peers.weight / weight)

    def _add(self, line: _Line, entry: _Entry, now: float) -> None:
        peers = self._classes[line.policy.priority.rank]
        if not any(each.lines for each in self._classes):
            self._ready_at = max(self._ready_at, now - self._lead_seconds)
        if not line.entries:
            line.service = max(line.service, peers.service)
            peers.lines.put(line, line.service)
            peers.weight += line.policy.weight
        line.entries.append(entry)
        line.estimate.entered(entry.work, now)
        peers.seconds += entry.seconds

    def _serve_until(self, now: float, num_engines: float) -> None:
        for peers in self._classes:
            while peers.lines and self._ready_at <= now:
                at, line = max(self._ready_at, self._now), peers.lines.first
                entry = line.entries.popleft()
                is_served = entry.deadline >= at
                line.estimate.left(entry.work, at, served=is_served)
                peers.seconds -= entry.seconds
                if is_served:
                    self._ready_at += entry.seconds / num_engines
                    peers.service = line.service
                    line.service += entry.seconds / line.policy.weight
                peers.lines.put(line, line.service)
                if not line.entries:
                    peers.lines.discard(line)
                    peers.weight -= line.policy.weight
                if not peers.lines:
                    peers.seconds = peers.weight = 0.0  # rounding errors end here
        self._now = now
