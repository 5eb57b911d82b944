"""One engine: its ledger, its speed, and whether it can take a request now."""

import math
from dataclasses import dataclass, field

from kvgate.admission.conversations import Seat
from kvgate.admission.engine.correction import Correction
from kvgate.admission.engine.ledger import Ledger
from kvgate.admission.engine.pacing import PrefillWindow
from kvgate.admission.engine.prefix_tree import Match
from kvgate.admission.engine.run import Run
from kvgate.admission.engine.seats import Seats
from kvgate.admission.engine.speed import PrefillClock, StepClock
from kvgate.admission.messages import Limit, PoolSpec, PoolStatus, Reading, Usage
from kvgate.admission.ticket import Ticket

PROGRESS_SECONDS = 0.1  # how old the answers' progress may be when a decision uses it
BUSY_REST_SECONDS = 0.25


@dataclass(slots=True)
class KeptRoom:
    """Room that a request must leave to others."""

    interactive_share: float = 0.0
    keeps_slots: bool = False  # the share applies to the sequence cap too
    seated_tokens: int = 0
    return_chances: dict[str, float] = field(default_factory=dict)  # of tenants that get seats


class EngineState:
    def __init__(self, name: str, spec: PoolSpec) -> None:
        self.name = name
        self.spec = spec
        self.available = True
        self.share = 1.0
        self.ledger = Ledger(spec)
        self.seats = Seats()
        self.prefill = PrefillClock()
        self.last_started_at = -math.inf
        self._steps = StepClock()
        self._window = PrefillWindow(self._steps)
        self._correction = Correction()
        self._advanced_at = -math.inf
        self._rests_until = -math.inf
        # The gauges lag by a step, so they are compared with the most we had since the last scrape.
        self._most_reserved_tokens = 0
        self._most_pending_sequences = 0

    @property
    def capacity_tokens(self) -> int:
        return self.spec.capacity_tokens or 0

    @property
    def refill_seconds(self) -> float:
        """The time to prefill the whole cache: this engine's natural unit of time."""
        return self.capacity_tokens / self.prefill.tokens_per_second

    @property
    def seconds_per_token(self) -> float:
        return self._steps.seconds_per_token

    def is_half_full(self, now: float) -> bool:
        return 2 * self._taken_tokens(now) > self.capacity_tokens > 0

    def load(self, ticket: Ticket, match: Match, now: float) -> float:
        """How full it would be with this request, as a share."""
        if not self.capacity_tokens:
            return self.ledger.num_sequences / (self.spec.max_num_seqs or 1)
        wanted = self._taken_tokens(now) + self.ledger.new_tokens(ticket, match)
        return wanted / self.capacity_tokens

    def limit(self, ticket: Ticket, match: Match, kept_room: KeptRoom, now: float) -> Limit:
        """What keeps this request from starting here now."""
        limit = self._limit(ticket, match, kept_room, now)
        self._window.decided(limit)
        return limit

    def prefill_room_at(self, now: float) -> float:
        """When the prefill backlog will have room."""
        return (
            now
            + self.prefill.backlog_seconds(now)
            - self._window.seconds(half_full=self.is_half_full(now))
        )

    def start(self, ticket: Ticket, now: float) -> None:
        run = self.ledger.open(ticket, now)
        run.first_step = self._steps.steps(now)
        self.prefill.sent(run, now, self._steps.decode_seconds)
        if not ticket.request.forced_output and ticket.request.max_tokens:
            ticket.profile.lengths.started()
        self.last_started_at = now
        self._note_levels()
        self._evict(now)

    def stop(self, run: Run, now: float, usage: Usage | None) -> int:
        """Release a run, whose answer is complete if there is `usage`. Gives its output tokens."""
        request = run.ticket.request
        self.prefill.forget(run)
        if usage is None:
            self.ledger.advance(run, self._generated_tokens(run, now))
            self.ledger.close(run)
            return round(run.generated_tokens * request.num_sequences)
        self.ledger.advance(run, usage.output_tokens / request.num_sequences)
        self._note_levels()
        idle_tokens = self.ledger.close(run)
        self._learn_from(run, usage, now)
        if len(run.leaves) == 1:
            self._keep_seat(run, idle_tokens, now)
        self._rests_until = -math.inf
        return usage.output_tokens

    def rest(self, now: float) -> None:
        self._rests_until = now + BUSY_REST_SECONDS

    def forget_cache(self) -> None:
        self.ledger.tree.evict(0)
        self.seats = Seats()
        self._correction = Correction()

    def observe(self, reading: Reading, now: float) -> None:
        correction, seconds = self._correction, now - self._correction.read_at
        steps = None
        generated = correction.increase("generation_tokens_total", reading, now)
        if generated is not None:
            if running := (reading.num_running or 0) + (correction.reading.num_running or 0):
                steps = generated / (running / 2)
            self._steps.measured(now, steps, seconds)
        if (prompts := correction.increase("prompt_tokens_total", reading, now)) is not None:
            for run in self.prefill.counted(prompts, now, seconds):
                run.first_step = self._steps.steps(now) - (steps or 0) / 2
        self.prefill.queued(reading.num_waiting or 0, now - self.seconds_per_token)
        self._window.observe(reading, steps, seconds)
        self._advance(now)
        observed_tokens = round((reading.kv_usage or 0) * self.capacity_tokens)
        foreign_tokens = observed_tokens - self._most_reserved_tokens
        correction.observe(reading, now, foreign_tokens, self._most_pending_sequences, steps or 0)
        self._most_reserved_tokens = self._most_pending_sequences = 0
        self._note_levels()

    def status(self, now: float) -> PoolStatus:
        usage = self._correction.reading.kv_usage
        known = usage is not None and self.capacity_tokens
        return PoolStatus(
            name=self.name,
            available=self.available,
            capacity_tokens=self.spec.capacity_tokens,
            reserved_tokens=self.ledger.reserved_tokens,
            observed_tokens=round((usage or 0) * self.capacity_tokens) if known else None,
            foreign_tokens=self._correction.foreign_tokens(now),
            num_running=self.ledger.num_sequences,
            max_num_seqs=self.spec.max_num_seqs or self._correction.max_num_seqs,
            prefill_tokens_per_second=self.prefill.tokens_per_second,
            seconds_per_output_token=self.seconds_per_token,
        )

    def _limit(self, ticket: Ticket, match: Match, kept_room: KeptRoom, now: float) -> Limit:
        if now < self._rests_until:
            return Limit.SEQUENCES
        foreign_tokens = self._correction.foreign_tokens(now)
        if not self.ledger.runs and not foreign_tokens:
            return Limit.NOTHING
        if self.ledger.runs and not self._has_slots(ticket, kept_room):
            return Limit.SEQUENCES
        if self._has_enough_prefill(ticket, now):
            return Limit.PREFILL
        if not self.capacity_tokens:
            return Limit.NOTHING
        own_tokens = min(self.capacity_tokens - foreign_tokens, self.capacity_tokens * self.share)
        if not self.ledger.runs:  # its own answer has nobody of ours to preempt
            fits = self.ledger.new_tokens(ticket, match) <= self.capacity_tokens - foreign_tokens
            return Limit.NOTHING if fits else Limit.KV_CACHE
        room = own_tokens * (1 - self._correction.headroom - kept_room.interactive_share)
        if self.ledger.worst_case_tokens(ticket, match) + kept_room.seated_tokens <= room:
            return Limit.NOTHING
        if now - self._advanced_at >= PROGRESS_SECONDS:
            self._advance(now)
        peak = self.ledger.peak_tokens(ticket, match, kept_room.return_chances)
        if peak.running_tokens > room:
            return Limit.KV_CACHE
        fits = peak.with_seats_tokens + kept_room.seated_tokens <= room
        return Limit.NOTHING if fits else Limit.CONVERSATIONS

    def _has_slots(self, ticket: Ticket, kept_room: KeptRoom) -> bool:
        cap = self.spec.max_num_seqs or self._correction.max_num_seqs
        if cap is None:
            return True
        if kept_room.keeps_slots:
            cap -= math.ceil(cap * kept_room.interactive_share)
        elif self.spec.max_num_seqs is None:
            cap += 1 + cap // 16  # a few over, or a cap learned wrongly would stay
        wanted = self.ledger.num_sequences + ticket.request.num_sequences
        return wanted <= math.ceil(cap * self.share)

    def _has_enough_prefill(self, ticket: Ticket, now: float) -> bool:
        if self._correction.foreign_waiting(now) and self.prefill.num_pending_sequences:
            return True  # vLLM has a queue already: keep one place in it, no more
        if not (backlog_seconds := self.prefill.backlog_seconds(now)):
            return False
        window = self._window.seconds(half_full=self.is_half_full(now))
        if backlog_seconds < window:
            return False
        return ticket.rank > 0 or self.prefill.pending_seconds(ticket.rank) >= window

    def _generated_tokens(self, run: Run, now: float) -> float:
        request = run.ticket.request
        if request.stream:
            return request.num_events * run.ticket.profile.tokens_per_event / request.num_sequences
        return max(0.0, self._steps.steps(now) - run.first_step)

    def _advance(self, now: float) -> None:
        for run in self.ledger.runs.values():
            self.ledger.advance(run, self._generated_tokens(run, now))
        self.ledger.redraw()
        self._advanced_at = now
        self._note_levels()
        self._evict(now)

    def _note_levels(self) -> None:
        pending = self.prefill.num_pending_sequences
        self._most_reserved_tokens = max(self._most_reserved_tokens, self.ledger.reserved_tokens)
        self._most_pending_sequences = max(self._most_pending_sequences, pending)

    def _evict(self, now: float) -> None:
        self.ledger.tree.evict(self.capacity_tokens - self._taken_tokens(now))

    def _taken_tokens(self, now: float) -> int:
        return self.ledger.reserved_tokens + self._correction.foreign_tokens(now)

    def _learn_from(self, run: Run, usage: Usage, now: float) -> None:
        request, profile = run.ticket.request, run.ticket.profile
        if not request.forced_output and run.generated_tokens < request.max_tokens:
            profile.lengths.ended(run.generated_tokens)
        if request.num_events:
            # Opening and closing events carry no tokens, so long answers say the most.
            weight = request.num_events / (request.num_events + 500)
            ratio = usage.output_tokens / request.num_events
            profile.tokens_per_event += weight * (ratio - profile.tokens_per_event)
        counted = self._correction.reading.generation_tokens_total is not None
        if run.generated_tokens and not (counted and self._correction.fresh(now)):
            self._steps.timed(now, run.generated_tokens, now - run.started_at)

    def _keep_seat(self, run: Run, idle_tokens: int, now: float) -> None:
        ticket, returns = run.ticket, run.ticket.profile.returns
        returns.ended()
        seat = Seat(ticket.request.tenant, returns, now, ticket.num_prompt_tokens, idle_tokens)
        self.seats.leave(run.leaves[0], seat, returns.hold_seconds(self.refill_seconds))
