"""One engine: its cache, its compute, and whether it can take a request now."""

import math
from dataclasses import dataclass, field, replace

from kvgate.admission.conversations import Seat
from kvgate.admission.engine.cache import Cache
from kvgate.admission.engine.compute import Compute
from kvgate.admission.engine.correction import Correction
from kvgate.admission.engine.interval import Interval
from kvgate.admission.engine.pausable import Pausable
from kvgate.admission.engine.prefix_tree import Match
from kvgate.admission.engine.run import Run
from kvgate.admission.engine.seats import Seats
from kvgate.admission.engine.sequence_cap import SequenceCap
from kvgate.admission.messages import (
    EngineStatus,
    Limit,
    PoolSpec,
    Priority,
    Reading,
    Slice,
    Start,
    Usage,
)
from kvgate.admission.ticket import Ticket

PROGRESS_SECONDS = 0.1  # how old the answers' progress may be when a decision uses it
BUSY_REST_SECONDS = 0.25
# A slow engine is tried once in this many requests for each engine, so under 1% of them are trials.
TRIAL_REQUESTS = 100


@dataclass(slots=True)
class KeptRoom:
    """What a request must leave to others."""

    interactive_share: float = 0.0
    keeps_slots: bool = False  # that share applies to the sequence cap too
    seated_room: float = 0.0
    return_chances: dict[str, float] = field(default_factory=dict)  # of tenants that get seats
    by_floor: bool = False  # its tenant or class is owed a turn, so it leaves no pace to others


class EngineState:
    def __init__(self, name: str, spec: PoolSpec) -> None:
        self.name = name
        self.spec = spec
        self.available = True
        self.seats = Seats()
        self.pausable = Pausable()
        self.compute = Compute(spec)
        self.prefill = self.compute.prefill
        self.cache = Cache(spec, self.prefill)
        self.ledger = self.cache.ledger
        self.last_started_at = -math.inf
        self.last_ticket_number = 0
        self.fullness = 0.0  # a share, as of its last event
        self.full_until = -math.inf  # it has held a request back, and nothing has happened since
        self.reading = Reading()  # the last
        self._read_at = -math.inf
        self._cap = SequenceCap()
        self._advanced_at = -math.inf
        self._rests_until, self._num_awaited = -math.inf, 0

    @property
    def capacity(self) -> int:
        return self.cache.capacity

    @property
    def seconds_per_token(self) -> float:
        return self.compute.pace.step_seconds

    @property
    def wants_readings(self) -> bool:
        is_learning = self.cache.wants_samples or self.compute.wants_readings(self._advanced_at)
        return self._is_half_full or is_learning

    def load(self, ticket: Ticket, match: Match) -> float:
        """How full it would be with this request, as a share."""
        if not self.capacity:
            return self.fullness
        return self.fullness + self.ledger.new_room(ticket, match) / self.capacity

    def limit(
        self, ticket: Ticket, match: Match, kept: KeptRoom, now: float
    ) -> tuple[Limit, float]:
        """What keeps this request from starting here now, and until when if that is known."""
        ledger, correction = self.ledger, self.cache.correction
        if now < self._rests_until:
            return Limit.SEQUENCES, math.inf
        if not ledger.runs and not correction.foreign_room(now):
            return Limit.NOTHING, now
        if ledger.runs and self.missing_slots(ticket, kept) > 0:
            return Limit.SEQUENCES, math.inf
        has_newcomer = self.prefill.num_pending_sequences > self.compute.num_deferred
        if correction.foreign_waiting(now) and has_newcomer:
            return Limit.PREFILL, math.inf  # vLLM has a queue already: keep one place in it
        rank, half_full = 0 if kept.by_floor else ticket.rank, self._is_half_full
        held = self.compute.limit(ticket, match.cached_tokens, rank, now, half_full=half_full)
        if held[0] is not Limit.NOTHING:
            return held
        return self._cache_limit(ticket, match, kept, now)[0], math.inf

    def missing_room(self, ticket: Ticket, match: Match, kept: KeptRoom, now: float) -> float:
        return self._cache_limit(ticket, match, kept, now)[1]

    def missing_slots(self, ticket: Ticket, kept: KeptRoom) -> float:
        cap = self.spec.max_num_seqs or self._cap.max_num_seqs
        if cap is None:
            return 0
        if kept.keeps_slots:
            cap -= math.ceil(cap * kept.interactive_share)
        elif self.spec.max_num_seqs is None:
            cap += self._cap.num_extra + self.compute.num_deferred
        wanted = self.ledger.num_sequences + ticket.request.num_sequences
        return wanted - cap

    def catch_up(self, now: float) -> None:
        """Let time pass: answers grow and seats lapse with no event."""
        self.seats.expire(now)
        if now - self._advanced_at >= PROGRESS_SECONDS:
            self._advance(now)

    def decided(self, limit: Limit, until: float, now: float) -> None:
        self._cap.has_held |= limit is Limit.SEQUENCES
        if limit is not Limit.NOTHING:
            self.full_until = until if until < math.inf else now + 2 * PROGRESS_SECONDS

    def start(self, ticket: Ticket, now: float, *, is_backlogged: bool) -> Run:
        run = self.ledger.open(ticket, now)
        self.compute.start(run, self.ledger.footprint, now, is_backlogged=is_backlogged)
        if ticket.request.max_tokens and not (ticket.request.forced_output or ticket.is_paused):
            ticket.profile.lengths.started()
        if ticket.seat and not ticket.request.is_estimate:
            self.cache.margin.expect(ticket.num_cached_tokens)
        self.last_started_at = now
        if ticket.number - self.last_ticket_number >= TRIAL_REQUESTS:
            self.compute.cost.doubt_speed()
        self.last_ticket_number = max(self.last_ticket_number, ticket.number)
        self._changed(now)
        return run

    def feed(self, now: float, *, is_backlogged: bool) -> list[Start | Slice]:
        """What is due for the prompts that go in slices."""
        slicer, due = self.compute.slicer, list[Start | Slice]()
        for feed in list(slicer.feeds.values()):
            if slicer.is_over(feed, now, is_backlogged=is_backlogged):
                self.compute.end_feed(feed.run, now)
                ticket, most = feed.run.ticket, feed.run.max_cached_tokens
                cached = ticket.num_cached_tokens
                due.append(Start(ticket.request, self.name, cached, max_cached_tokens=most))
        if (first := slicer.next_in_turn()) and now >= slicer.ready_at(first):
            due.append(Slice(first.run.ticket.request, self.name, slicer.cut(first, now)))
        return due

    def first_output(self, run: Run, now: float) -> None:
        self.compute.first_output(run, now)
        self.full_until = -math.inf

    def stop(self, run: Run, now: float, usage: Usage | None) -> int | None:
        """Release a run, whose answer is complete if there is `usage`.

        Gives its output tokens, or None if its prompt had not been computed.
        """
        request = run.ticket.request
        generated_tokens = self.compute.generated_tokens(run, now)
        is_computed = self.compute.stop(run, usage, now)
        self.pausable.forget(run)
        if usage is None:
            self.ledger.advance(run, generated_tokens)
            self.ledger.close(run, computed=is_computed)
        else:
            self.ledger.advance(run, usage.output_tokens / request.num_sequences)
            self.cache.note_extremes()
            idle_room = self.ledger.close(run, computed=True)
            self._learn_from(run)
            if len(run.leaves) == 1:
                self._keep_seat(run, idle_room, now)
        self.full_until = -math.inf
        self._changed(now)
        if usage is not None:
            return usage.output_tokens
        return round(run.generated_tokens * request.num_sequences) if is_computed else None

    def change_spec(self, spec: PoolSpec) -> None:
        if replace(spec, max_num_seqs=self.spec.max_num_seqs) != self.spec:
            self.cache.resize(spec)
        self.spec = spec

    def rest(self, now: float, seconds: float = BUSY_REST_SECONDS, num_readings: int = 0) -> None:
        """With `num_readings`, it ends as soon as so many have come."""
        self._rests_until, self._num_awaited = now + seconds, num_readings

    def forget_cache(self) -> None:
        self.ledger.tree.evict(0)
        self.seats = Seats()
        self.cache.correction, self._cap = Correction(), SequenceCap()
        self.reading, self._read_at = Reading(), -math.inf

    def observe(self, reading: Reading, now: float) -> Interval:
        interval = Interval.between(self.reading, reading, now - self._read_at)
        self.reading, self._read_at = reading, now
        self._num_awaited -= 1
        if not self._num_awaited:
            self._rests_until = now
        decode_steps = self.compute.observe(interval, now)
        self._advance(now)
        self.cache.observe(interval, now)
        num_queued = (reading.num_waiting or 0) - self.compute.num_deferred
        self._cap.observe(reading, now, decode_steps, num_queued, self.cache.next_prompt_share())
        self.full_until = -math.inf
        self._changed(now)
        return interval

    def status(self, now: float) -> EngineStatus:
        is_known = self.capacity and self.available and self.cache.correction.fresh(now)
        usage = self.reading.kv_usage if is_known else None
        pace = self.compute.pace
        return EngineStatus(
            name=self.name,
            available=self.available,
            capacity_tokens=self.spec.capacity_tokens,
            reserved_tokens=round(self.ledger.room + self.cache.error_room(now)),
            observed_tokens=None if usage is None else round(usage * self.capacity),
            foreign_tokens=round(self.cache.correction.foreign_room(now)),
            num_running=self.ledger.num_sequences,
            max_num_seqs=self.spec.max_num_seqs or self._cap.max_num_seqs,
            prefill_tokens_per_second=self.prefill.tokens_per_second,
            seconds_per_output_token=self.seconds_per_token,
            token_gap_seconds=pace.gap_seconds if pace.is_on else None,
            token_gap_unreachable=pace.is_unreachable,
        )

    @property
    def _is_half_full(self) -> bool:
        return self.fullness > 0.5 and self.capacity > 0

    def _cache_limit(
        self, ticket: Ticket, match: Match, kept: KeptRoom, now: float
    ) -> tuple[Limit, float]:
        """With the room that is missing."""
        ledger, foreign = self.ledger, self.cache.correction.foreign_room(now)
        if not self.capacity:
            return Limit.NOTHING, 0.0
        if not ledger.runs:  # its own answer has nobody of ours to preempt
            missing = ledger.new_room(ticket, match) - self.capacity + foreign
            return Limit.KV_CACHE if missing > 0 else Limit.NOTHING, missing
        room = self.capacity - foreign
        # Room that pauses can free for interactive requests need not be kept for them.
        freeable = self.pausable.room_below(Priority.INTERACTIVE.rank) / self.capacity
        room *= 1 - self.cache.margin.share - max(0.0, kept.interactive_share - freeable)
        room -= self.cache.error_room(now)
        seats = kept.seated_room
        if ledger.worst_case_room(ticket, match) + seats <= room:
            return Limit.NOTHING, 0.0
        running, with_seats = ledger.peak(ticket, match, kept.return_chances, self.capacity)
        if with_seats + seats - room <= (lower := self.pausable.room_below(ticket.rank)) and lower:
            # Lower classes will give way before the peak, so it need only fit as it starts.
            running = with_seats = ledger.room + ledger.new_room(ticket, match)
        missing = with_seats + seats - room
        if running > room:
            return Limit.KV_CACHE, missing
        return Limit.CONVERSATIONS if missing > 0 else Limit.NOTHING, missing

    def _advance(self, now: float) -> None:
        for run in self.ledger.runs.values():
            self.ledger.advance(run, self.compute.generated_tokens(run, now))
        self.ledger.redraw()
        self.pausable.recount(self.ledger, now)
        self.compute.pace.recount(self.ledger.runs.values())
        self._advanced_at = now
        self._changed(now)

    def _changed(self, now: float) -> None:
        taken = self.cache.settle(now)
        if self.capacity:
            self.fullness = taken / self.capacity
        else:
            self.fullness = self.ledger.num_sequences / (self.spec.max_num_seqs or 1)

    def _learn_from(self, run: Run) -> None:
        request, profile = run.ticket.request, run.ticket.profile
        if not request.forced_output and run.generated_tokens < request.max_tokens:
            profile.lengths.ended(request.num_earlier_tokens + run.generated_tokens)

    def _keep_seat(self, run: Run, idle_room: float, now: float) -> None:
        ticket, returns = run.ticket, run.ticket.profile.returns
        returns.ended()
        seat = Seat(
            ticket.request.tenant, ticket.rank, returns, now, ticket.num_prompt_tokens, idle_room
        )
        self.seats.expire(now)
        self.seats.leave(run.leaves[0], seat, returns.hold_seconds(self.cache.refill_seconds))
