"""One model's requests, from arrival to release. It alone changes the queue and the pools."""

import math
from collections import Counter
from dataclasses import replace
from itertools import count

from kvgate.admission import refusals
from kvgate.admission.engine.state import PROGRESS_SECONDS, EngineState
from kvgate.admission.messages import (
    Decision,
    Limit,
    ModelStatus,
    Priority,
    QueueLimits,
    Refuse,
    Request,
    Start,
    TenantPolicy,
    TenantStatus,
    Usage,
)
from kvgate.admission.queue.interactive_room import InteractiveRoom
from kvgate.admission.queue.tenant_queue import TenantQueue
from kvgate.admission.queue.waiting import Waiting
from kvgate.admission.selection import Choice, Selection
from kvgate.admission.shadow import judge
from kvgate.admission.ticket import OUTPUT_TOKEN_COST, Profile, Ticket
from kvgate.outcome import Refusal


class Scheduler:
    def __init__(self, name: str, running_sequences: Counter[str]) -> None:
        self.name = name
        self.pools: dict[str, EngineState] = {}
        self.queues: dict[str, TenantQueue] = {}
        self.waiting = Waiting()
        self.running: dict[
            Request, EngineState
        ] = {}  # a removed pool lives on here until it is empty
        self.started: dict[Request, Start] = {}  # without queueing, and not yet reported
        self.keeps_interactive_room = False
        self.next_poll_at = math.inf
        self._running_sequences = running_sequences
        self._reserve = InteractiveRoom()
        self._numbers = count()
        self._limit = Limit.NOTHING

    @property
    def capacity_tokens(self) -> int:
        return sum(pool.capacity_tokens for pool in self.pools.values())

    def queue(self, policy: TenantPolicy) -> TenantQueue:
        if policy.name not in self.queues:
            self.queues[policy.name] = TenantQueue(Profile(policy))
        return self.queues[policy.name]

    def configure(self, policies: dict[str, TenantPolicy]) -> None:
        for name, queue in self.queues.items():
            rank, queue.profile.policy = queue.rank, policies[name]
            if queue.rank != rank:
                self.waiting.shares.change_class(queue.profile)

    def submit(self, request: Request, policy: TenantPolicy, now: float) -> None:
        queue = self.queue(policy)
        asked = math.inf if request.max_wait_seconds is None else request.max_wait_seconds
        deadline = now + min(policy.max_wait_seconds, asked)
        sizes = request.num_prompt_tokens, queue.profile.forecast_output_tokens(request)
        ticket = Ticket(request, queue.profile, next(self._numbers), now, deadline, *sizes)
        if not request.shadow:
            self._check_size(ticket)
        selection = self._selection(now)
        for pool, match in selection.look_up(ticket).items():
            ticket.seat = pool.seats.resume(match.nodes, policy.name, ticket.num_prompt_tokens, now)
            if ticket.seat:
                break
        if queue and not request.shadow:
            self._check_wait(ticket, queue, now)
        if policy.priority is Priority.INTERACTIVE:
            self._reserve.arrived(ticket.num_prompt_tokens + ticket.num_output_tokens, now)
        # With nobody to overtake, the queue's bookkeeping would be most of the cost.
        if not self.waiting and not request.shadow and (choice := selection.place(ticket)):
            self.waiting.join(queue)
            self.started[request] = self._start(choice, now)
        else:
            self.waiting.add(ticket, queue, now)

    def poll(self, limits: QueueLimits, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        while self.waiting and (start := self._start_next(now)):
            decisions.append(start)
        while self.waiting and (ticket := self.waiting.most_urgent).deadline <= now:
            decisions.append(self._refuse(ticket, self._timeout(ticket, now), now))
        while queue := self.waiting.overflow(limits, None):
            refusal = refusals.queue_full(queue.profile.policy, queue.estimate.wait_seconds(now))
            decisions.append(self._refuse(queue.newest, refusal, now))
        self._plan_poll(now, blocker_left=any(isinstance(d, Refuse) for d in decisions))
        return decisions

    def refuse_all(self, refusal: Refusal, now: float) -> list[Decision]:
        self.next_poll_at = math.inf
        tickets = [ticket for ticket, _ in self.waiting.tickets.values()]
        return [self._refuse(ticket, refusal, now) for ticket in tickets]

    def first_output(self, request: Request, now: float) -> None:
        if pool := self.running.get(request):
            pool.prefill.done(pool.ledger.runs[request], now)

    def requeue(self, request: Request, now: float, *, busy: bool) -> None:
        if (pool := self.running.get(request)) is None:
            return
        run = pool.ledger.runs[request]
        ticket = run.ticket
        self._stop(request, now, None)
        self.waiting.shares.charge(ticket.profile, -ticket.num_uncached_tokens)
        if busy:
            pool.rest(now)
        else:  # the time lost on a failed replica was not spent in our queue
            ticket.deadline += now - run.started_at
        request.num_events = 0
        self.waiting.add(ticket, self.queues[request.tenant], now, front=True)

    def finish(self, request: Request, now: float, usage: Usage | None) -> Usage:
        if request in self.running:
            return self._stop(request, now, usage)
        if entry := self.waiting.tickets.get(request):
            self._dequeue(entry[0], now, served=False)
        return Usage(0, 0, 0)

    def status(self, now: float) -> ModelStatus:
        waits = [(queue.rank, queue.estimate.wait_seconds(now)) for queue in self.waiting.queues]
        num_running = Counter(request.tenant for request in self.running)
        return ModelStatus(
            name=self.name,
            limit=self._limit if self.waiting else Limit.NOTHING,
            waiting_tokens=sum(queue.num_prompt_tokens for queue in self.waiting.queues),
            predicted_wait_seconds={
                priority: max((wait for rank, wait in waits if rank <= priority.rank), default=0.0)
                for priority in Priority
            },
            pools=[pool.status(now) for pool in self.pools.values()],
            tenants=[
                TenantStatus(t, len(queue), num_running[t]) for t, queue in self.queues.items()
            ],
        )

    def _check_size(self, ticket: Ticket) -> None:
        request, policy = ticket.request, ticket.profile.policy
        if policy.max_concurrent and request.num_sequences > policy.max_concurrent:
            raise refusals.too_many_sequences(request.num_sequences, policy.max_concurrent)
        if policy.max_kv_share and self.capacity_tokens:
            share_tokens = int(policy.max_kv_share * self.capacity_tokens)
            needed = ticket.num_prompt_tokens + ticket.num_output_tokens * request.forced_output
            if needed > share_tokens:
                raise refusals.over_kv_share(needed, share_tokens)

    def _check_wait(self, ticket: Ticket, queue: TenantQueue, now: float) -> None:
        allowed = queue.estimate.allowed_seconds(ticket.profile.policy, now)
        if allowed is None:
            return
        allowed, wait = min(allowed, ticket.deadline - now), queue.wait_seconds(ticket, now)
        if wait > allowed:
            self._drop_seat(ticket)
            raise refusals.wait_too_long(ticket.profile.policy, wait, allowed)

    def _drop_seat(self, ticket: Ticket) -> None:
        for pool in self.pools.values():
            pool.seats.drop(ticket.seat)
        ticket.seat = None

    def _selection(self, now: float) -> Selection:
        pools = [pool for pool in self.pools.values() if pool.available]
        capacity = self.capacity_tokens
        share = self._reserve.share(capacity, now) if self.keeps_interactive_room else 0.0
        running = self._running_sequences
        return Selection(self.waiting, self.queues, pools, capacity, running, share, now)

    def _start_next(self, now: float) -> Start | None:
        selection = self._selection(now)
        if not selection.pools:
            self._limit = Limit.NO_REPLICA
            return None
        for queue in self.waiting.queues:
            if queue.newest.request.shadow and selection.look_up(queue.newest):
                choice, wait, refusal = judge(queue.newest, selection)
                start = self._start(choice, now)
                return replace(start, would_wait_seconds=wait, would_refuse=refusal)
        chosen = selection.choose()
        self._limit = selection.limit
        return None if chosen is None else self._start(chosen, now)

    def _start(self, choice: Choice, now: float) -> Start:
        ticket, request = choice.ticket, choice.ticket.request
        ticket.num_cached_tokens = choice.match.cached_tokens
        if now > ticket.arrived_at:  # answers may have ended meanwhile
            ticket.num_output_tokens = ticket.profile.forecast_output_tokens(request)
        choice.pool.start(ticket, now)
        self.running[request] = choice.pool
        self._running_sequences[request.tenant] += request.num_sequences
        self.waiting.shares.started(ticket, (queue.profile for queue in self.waiting.queues))
        self._dequeue(ticket, now, served=True)
        return Start(request, choice.pool.name, choice.match.cached_tokens)

    def _stop(self, request: Request, now: float, usage: Usage | None) -> Usage:
        pool = self.running.pop(request)
        self.started.pop(request, None)
        run = pool.ledger.runs[request]
        ticket, output_tokens = run.ticket, pool.stop(run, now, usage)
        self._running_sequences[request.tenant] -= request.num_sequences
        self.waiting.shares.charge(
            ticket.profile, OUTPUT_TOKEN_COST * (output_tokens - ticket.num_output_tokens)
        )
        if usage is None:
            return Usage(ticket.num_prompt_tokens, output_tokens, ticket.num_cached_tokens)
        if usage.cached_tokens is None:
            cached_tokens = min(ticket.num_cached_tokens, usage.prompt_tokens)
            return Usage(usage.prompt_tokens, output_tokens, cached_tokens)
        return usage

    def _dequeue(self, ticket: Ticket, now: float, *, served: bool) -> None:
        self._drop_seat(ticket)
        if ticket.request not in self.waiting.tickets:
            return
        if neighbours := self.waiting.remove(ticket, now, served=served):
            selection = self._selection(now)
            for neighbour in neighbours:
                selection.look_up(neighbour)

    def _refuse(self, ticket: Ticket, refusal: Refusal, now: float) -> Refuse:
        self._dequeue(ticket, now, served=False)
        return Refuse(ticket.request, refusal)

    def _timeout(self, ticket: Ticket, now: float) -> Refusal:
        selection = self._selection(now)
        if not selection.look_up(ticket):
            return refusals.no_replica()
        waited = now - ticket.arrived_at
        wait = self.queues[ticket.request.tenant].estimate.wait_seconds(now)
        if not selection.within_tenant_limits(ticket):
            return refusals.tenant_timeout(waited, wait)
        return refusals.queue_timeout(ticket.profile.policy, waited, wait)

    def _plan_poll(self, now: float, *, blocker_left: bool) -> None:
        """Answers grow, seats lapse and requests age with no event, so a queue is polled."""
        self.next_poll_at = math.inf
        if self.waiting:
            hungry = [at for pool in self.pools.values() if (at := pool.prefill_room_at(now)) > now]
            soonest = min(now + PROGRESS_SECONDS, self.waiting.most_urgent.deadline, *hungry)
            self.next_poll_at = now + 0.001 if blocker_left else max(soonest, now + 0.001)
