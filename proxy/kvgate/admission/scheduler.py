"""One model's requests, from arrival to release. It alone changes the queue and the engines."""

import math
from collections import Counter
from itertools import count

from kvgate.admission import pausing, refusals
from kvgate.admission.engine.group import Engines
from kvgate.admission.engine.prefix_tree import Match
from kvgate.admission.engine.run import Run
from kvgate.admission.engine.state import PROGRESS_SECONDS, EngineState
from kvgate.admission.lanes import tenant_of
from kvgate.admission.messages import (
    Decision,
    Limit,
    ModelStatus,
    Pause,
    Priority,
    QueueLimits,
    Reading,
    Refuse,
    Request,
    Start,
    TenantPolicy,
    TenantStatus,
    Usage,
)
from kvgate.admission.observer import Observer
from kvgate.admission.queue.interactive_room import InteractiveRoom
from kvgate.admission.queue.patience import Exit
from kvgate.admission.queue.tenant_queue import TenantQueue
from kvgate.admission.queue.waiting import Waiting
from kvgate.admission.selection import Choice, Selection
from kvgate.admission.shadow import would_wait_for
from kvgate.admission.ticket import Ticket
from kvgate.outcome import Refusal

# Patience is for a queue that moves. With no replica at all, its callers are told this soon.
OUTAGE_SECONDS = 20.0
# A paused answer is given up once it has had no replica at two checks, this far apart. That leaves
# time for vLLM to restart.
STRANDED_CHECK_SECONDS = 45.0
SOON_SECONDS = 0.001
BACKLOG_SECONDS = 1.0  # a queue that has lasted this long shows that throughput is short


class Scheduler:
    def __init__(self, name: str, running_sequences: Counter[str]) -> None:
        self.name = name
        self.engines = Engines()
        self.waiting = Waiting()
        self.observer = Observer()
        self.running: dict[Request, EngineState] = {}  # a removed engine lives on here until empty
        self.decided: dict[Request, Start | Pause] = {}  # and not yet reported
        self.feeding: dict[EngineState, None] = {}  # those with a prompt that goes in slices
        self.keeps_interactive_room = False
        self.next_poll_at = math.inf
        self._running_sequences = running_sequences
        self._interactive_room = InteractiveRoom()
        self._numbers = count()
        self._limit = Limit.NOTHING
        self._outage_ends_waits_at = math.inf
        self._has_untried_engines = False
        self._queued_since = math.inf

    def engines_changed(self, now: float) -> None:
        self.engines.refresh()
        self.waiting.release_all(now)  # a share of the cache has changed with them
        if self.engines.available:
            self._outage_ends_waits_at = math.inf

    def cached_tokens(self, request: Request) -> int:
        engines = self.engines.available
        return max((engine.ledger.match(request).cached_tokens for engine in engines), default=0)

    def submit(self, request: Request, policy: TenantPolicy, now: float) -> None:
        queue, ticket = self._new_ticket(request, policy, now)
        if ticket.is_paused:  # by another core
            ticket.deadline = now + STRANDED_CHECK_SECONDS
            self.waiting.add(ticket, now, front=True)
            return
        self._check_size(ticket)
        selection = self._selection(now)
        found = selection.look_up(ticket)
        ticket.num_cached_tokens = found.cached_tokens
        for engine, match in found.matches.items():
            if seat := engine.seats.resume(match.nodes, policy.name, ticket.num_prompt_tokens, now):
                ticket.seat = found.seat = seat
                break
        ticket.is_over_cap = len(queue) + queue.num_running >= (policy.max_concurrent or math.inf)
        self.observer.arrived(ticket)
        if queue and not request.shadow:
            self._check_wait(ticket, queue, now)
        if policy.priority is Priority.INTERACTIVE:
            num_tokens = ticket.num_prompt_tokens + ticket.num_output_tokens
            self._interactive_room.arrived(self._room(num_tokens, request), now)
        if not self.waiting.needs_engines:
            self._queued_since = now
        if request.shadow:
            request.would_wait_for = would_wait_for(ticket, self._selection(now))
        if request.shadow and found.matches:
            engine = selection.preferred(ticket)[0][0]
            self._start_unqueued(Choice(ticket, engine, found.matches[engine]), selection)
        # With nobody to overtake, the queue's bookkeeping would be most of the cost.
        elif not (queue or self.waiting.needs_engines) and (placed := selection.place(ticket)):
            self._start_unqueued(placed, selection)
        else:
            self.waiting.add(ticket, now)

    def adopt(self, start: Start, policy: TenantPolicy, now: float) -> None:
        request = start.request
        if engine := self.engines.by_name.get(start.pool):
            _, ticket = self._new_ticket(request, policy, now)
            request.exact_ids = False  # whatever slices it needs have been sent
            self._start(
                Choice(ticket, engine, Match(start.num_cached_tokens)), self._selection(now)
            )
            engine.ledger.runs[request].max_cached_tokens = start.max_cached_tokens
            del self.decided[request]

    def poll(self, limits: QueueLimits, now: float) -> list[Decision]:
        while self.waiting and self._start_next(now):
            pass
        refused = self._end_waits_in_outage(now)
        while self.waiting and (ticket := self.waiting.most_urgent).deadline <= now:
            if not (ticket.is_paused and self._keeps_waiting(ticket, now)):
                refused.append(self._refuse(ticket, self._timeout(ticket, now), now))
        while shed := self.waiting.overflow(limits, now):
            wait = self.waiting.queues[shed.request.tenant].estimate.wait_seconds(now)
            refused.append(self._refuse(shed, refusals.queue_full(shed.profile.policy, wait), now))
        self._plan_poll(now, at_once=bool(refused) or self._has_untried_engines)
        return [*self.take_decided(), *refused]

    def take_decided(self) -> list[Decision]:
        decisions: list[Decision] = list(self.decided.values())
        self.decided.clear()
        return decisions

    def observe(self, engine: EngineState, reading: Reading, now: float) -> None:
        self.observer.scraped(engine, engine.observe(reading, now), now)
        self._ask_to_pause(engine, pausing.before_preemption(engine, now), now)

    def feed(self, now: float) -> list[Decision]:
        """Call after `poll`, so that short prompts have had their turn."""
        due: list[Decision] = []
        for engine in list(self.feeding):
            due += engine.feed(now, is_backlogged=self._is_backlogged(now))
            if not engine.compute.slicer.feeds:
                del self.feeding[engine]
        return due

    def next_feed_at(self, now: float) -> float:
        soonest = min(engine.compute.slicer.next_due_at for engine in self.feeding)
        return min(max(soonest, now + SOON_SECONDS), now + PROGRESS_SECONDS)

    def sliced(self, request: Request, now: float, usage: Usage | None) -> None:
        if engine := self.running.get(request):
            engine.compute.sliced(engine.ledger.runs[request], usage, now)

    def first_output(self, request: Request, now: float) -> None:
        if engine := self.running.get(request):
            engine.first_output(engine.ledger.runs[request], now)

    def requeue(self, request: Request, now: float, *, busy: bool) -> None:
        if (engine := self.running.get(request)) is None:
            return
        run = engine.ledger.runs[request]
        self._stop(request, now, None, refund_prompt=True)
        if busy:
            engine.rest(now)
        else:  # the time lost on a failed replica was not spent in our queue
            run.ticket.deadline += now - run.started_at
        request.num_output_tokens = 0
        self.waiting.add(run.ticket, now, front=True)

    def paused(self, request: Request, now: float, answer: bytes) -> None:
        if (engine := self.running.get(request)) is None:
            return
        ticket = engine.ledger.runs[request].ticket
        self._stop(request, now, None)
        request.pause(answer)
        ticket.num_prompt_tokens, ticket.prefix_hashes = request.num_prompt_tokens, None
        ticket.arrived_at, ticket.deadline = now, now + STRANDED_CHECK_SECONDS
        ticket.awaits_home_since, ticket.is_stranded = None, False
        self.waiting.add(ticket, now, front=True)

    def finish(self, request: Request, now: float, usage: Usage | None) -> Usage:
        if request in self.running:
            return self._stop(request, now, usage)
        if ticket := self.waiting.tickets.get(request):
            self._left_queue(ticket, self.waiting.drop(ticket, now, Exit.GONE), now)
        return Usage(0, 0, 0)

    def status(self, now: float) -> ModelStatus:
        queues = self.waiting.backlogged
        waits = [(queue.rank, queue.estimate.wait_seconds(now)) for queue in queues]
        num_running = Counter(tenant_of(request.tenant) for request in self.running)
        num_waiting: Counter[str] = Counter()
        num_paused: Counter[str] = Counter()
        for queue in queues:
            num_waiting[name := tenant_of(queue.profile.policy.name)] += len(queue)
            num_paused[name] += queue.num_paused
        names = num_waiting | num_running
        return ModelStatus(
            name=self.name,
            limit=self._limit if self.waiting else Limit.NOTHING,
            waiting_tokens=sum(queue.num_prompt_tokens for queue in queues),
            predicted_wait_seconds={
                priority: max((wait for rank, wait in waits if rank <= priority.rank), default=0.0)
                for priority in Priority
            },
            engines=[engine.status(now) for engine in self.engines.by_name.values()],
            tenants=[TenantStatus(n, num_waiting[n], num_running[n], num_paused[n]) for n in names],
        )

    def _new_ticket(
        self, request: Request, policy: TenantPolicy, now: float
    ) -> tuple[TenantQueue, Ticket]:
        queue = self.waiting.queue_for(policy, now)
        asked = math.inf if request.max_wait_seconds is None else request.max_wait_seconds
        deadline = now + min(policy.max_wait_seconds, asked)
        sizes = request.num_prompt_tokens, queue.profile.forecast_output_tokens(request)
        return queue, Ticket(request, queue.profile, next(self._numbers), now, deadline, *sizes)

    def _room(self, num_tokens: int, request: Request) -> float:
        """Replicas of one model have one layout, so any of them can say."""
        engine = next(iter(self.engines.by_name.values()), None)
        return engine.ledger.footprint.room(num_tokens, len(request.prompts)) if engine else 0.0

    def _check_size(self, ticket: Ticket) -> None:
        """A list of prompts or an estimate is not refused: it runs once its tenant has no other."""
        request, policy = ticket.request, ticket.profile.policy
        if policy.max_concurrent and request.n > policy.max_concurrent:
            raise refusals.too_many_sequences(request.n, policy.max_concurrent)
        is_certain = len(request.prompts) == 1 and not request.is_estimate
        if policy.max_kv_share and self.engines.capacity and is_certain:
            share = int(policy.max_kv_share * self.engines.capacity)
            needed = ticket.num_prompt_tokens + ticket.num_output_tokens * request.forced_output
            # This refusal is final, so a fitted footprint may only speak in the request's favour.
            if min(needed, self._room(needed, request)) > share:
                raise refusals.over_kv_share(needed, share)

    def _check_wait(self, ticket: Ticket, queue: TenantQueue, now: float) -> None:
        policy = ticket.profile.policy
        allowed = queue.estimate.allowed_seconds(policy, ticket.deadline - now, now)
        wait = ticket.request.predicted_wait_seconds = queue.wait_seconds(ticket, now)
        if allowed is not None and wait > allowed:
            self._drop_seat(ticket)
            raise refusals.wait_too_long(policy, wait, min(allowed, ticket.deadline - now))

    def _drop_seat(self, ticket: Ticket) -> None:
        if ticket.seat:
            for engine in self.engines.by_name.values():
                engine.seats.drop(ticket.seat)
            ticket.seat = None

    def _selection(self, now: float) -> Selection:
        share = 0.0
        if self.keeps_interactive_room:
            share = self._interactive_room.share(self.engines.capacity, now)
        return Selection(self.waiting, self.engines, self._running_sequences, share, now)

    def _apply(self, selection: Selection) -> None:
        """Keep what a pass has found."""
        for ticket, found in selection.lookups.items():
            ticket.num_cached_tokens = found.cached_tokens
            if found.seat is None:
                self._drop_seat(ticket)
            if ticket.request in self.waiting.tickets:
                self.waiting.queues[ticket.request.tenant].file(ticket)
        for ticket in selection.awaiting_home:
            if ticket.awaits_home_since is None:
                ticket.awaits_home_since = selection.now
        for engine, limit, until in selection.verdicts:
            engine.decided(limit, until, selection.now)
        for queue in selection.at_own_limit:
            self.waiting.hold(queue, selection.now)

    def _start_next(self, now: float) -> bool:
        self._has_untried_engines = False
        self.waiting.holds.outage.set_running(not self.engines.available, now)
        if not self.engines.available:
            self.waiting.holds.decided({}, now)
            self._limit = Limit.NO_REPLICA
            return False
        selection = self._selection(now)
        choice = selection.choose()
        if self.engines.is_large:  # these now give way to others, which the next pass will try
            self._has_untried_engines = any(e.full_until <= now for e, *_ in selection.verdicts)
        self._apply(selection)
        self.waiting.holds.decided(selection.held, now)
        self._limit = selection.limit if self.waiting.needs_engines else Limit.TENANT
        if choice:
            self._start(choice, selection)
        elif selection.shortages and (plan := pausing.to_make_room(selection)):
            self._ask_to_pause(*plan, now)
        return choice is not None

    def _ask_to_pause(self, engine: EngineState, runs: list[Run], now: float) -> None:
        for run in runs:
            engine.pausable.ask(run, now)
            self.decided[run.ticket.request] = Pause(run.ticket.request)

    def _keeps_waiting(self, paused: Ticket, now: float) -> bool:
        was_stranded = paused.is_stranded
        paused.is_stranded = not self._selection(now).look_up(paused).matches
        self.waiting.set_deadline(paused, now + STRANDED_CHECK_SECONDS)
        return not (was_stranded and paused.is_stranded)

    def _start_unqueued(self, choice: Choice, selection: Selection) -> None:
        self._apply(selection)
        self._start(choice, selection)

    def _is_backlogged(self, now: float) -> bool:
        return self.waiting.needs_engines and now - self._queued_since >= BACKLOG_SECONDS

    def _start(self, choice: Choice, selection: Selection) -> None:
        ticket, request, engine = choice.ticket, choice.ticket.request, choice.engine
        now, is_list = selection.now, len(request.prompts) > 1
        match = engine.ledger.match(request, exact=True) if is_list else choice.match
        ticket.num_cached_tokens = match.cached_tokens
        if now > ticket.arrived_at:  # answers may have ended meanwhile
            ticket.num_output_tokens = ticket.profile.forecast_output_tokens(request)
        self.observer.starting(ticket, engine, now)
        if engine.start(ticket, now, is_backlogged=self._is_backlogged(now)).is_sliced:
            self.feeding[engine] = None
        else:
            self.decided[request] = Start(request, engine.name, match.cached_tokens)
        self.engines.started(ticket, engine)
        self.running[request] = engine
        self._running_sequences[request.tenant] += request.num_sequences
        self._left_queue(ticket, self.waiting.start(ticket, now, selection.max_lead), now)

    def _stop(
        self, request: Request, now: float, usage: Usage | None, *, refund_prompt: bool = False
    ) -> Usage:
        engine = self.running.pop(request)
        self.decided.pop(request, None)
        run, earlier = engine.ledger.runs[request], request.num_earlier_tokens
        if usage and earlier:  # as the engine saw it
            usage = Usage(usage.prompt_tokens + earlier, max(0, usage.output_tokens - earlier))
        self.observer.stopping(run, engine, now, served=usage is not None)
        ticket, output_tokens = run.ticket, engine.stop(run, now, usage)
        self._running_sequences[request.tenant] -= request.num_sequences
        if not self._running_sequences[request.tenant]:
            del self._running_sequences[request.tenant]
        self.waiting.stop(ticket, output_tokens or 0, refund_prompt=refund_prompt)
        if output_tokens is None:
            return Usage(0, 0, 0)
        usage = usage or Usage(ticket.num_prompt_tokens, output_tokens, is_estimate=True)
        cached = ticket.num_cached_tokens if usage.cached_tokens is None else usage.cached_tokens
        most = usage.prompt_tokens if run.max_cached_tokens is None else run.max_cached_tokens
        is_estimate = usage.is_estimate or (usage.cached_tokens is None and min(cached, most) > 0)
        return Usage(usage.prompt_tokens, output_tokens, min(cached, most), is_estimate)

    def _left_queue(self, ticket: Ticket, neighbours: list[Ticket], now: float) -> None:
        self._drop_seat(ticket)
        if neighbours:
            selection = self._selection(now)
            for neighbour in neighbours:
                selection.look_up(neighbour)
            self._apply(selection)

    def _refuse(self, ticket: Ticket, refusal: Refusal, now: float) -> Refuse:
        self._left_queue(ticket, self.waiting.drop(ticket, now, Exit.REFUSED), now)
        return Refuse(ticket.request, refusal)

    def _end_waits_in_outage(self, now: float) -> list[Decision]:
        if self.engines.available:
            return []
        self._outage_ends_waits_at = min(self._outage_ends_waits_at, now + OUTAGE_SECONDS)
        if now < self._outage_ends_waits_at:
            return []
        self._outage_ends_waits_at = math.inf
        tickets = self.waiting.tickets.values()
        patient = [t for t in tickets if t.profile.policy.patient and not t.is_paused]
        return [self._refuse(ticket, refusals.no_replica(), now) for ticket in patient]

    def _timeout(self, ticket: Ticket, now: float) -> Refusal:
        selection = self._selection(now)
        if not selection.look_up(ticket).matches:
            return refusals.no_replica()
        waited = now - ticket.arrived_at
        wait = self.waiting.queues[ticket.request.tenant].estimate.wait_seconds(now)
        if not selection.within_tenant_limits(ticket):
            return refusals.tenant_timeout(waited, wait)
        return refusals.queue_timeout(ticket.profile.policy, waited, wait)

    def _plan_poll(self, now: float, *, at_once: bool) -> None:
        """Answers grow, seats lapse and requests age with no event, so a queue is polled."""
        self.next_poll_at = math.inf
        if self.waiting:
            ready = [e.full_until for e in self.engines.available if e.full_until > now]
            soonest = min(now + PROGRESS_SECONDS, self.waiting.most_urgent.deadline, *ready)
            self.next_poll_at = max(now + SOON_SECONDS, now if at_once else soonest)
