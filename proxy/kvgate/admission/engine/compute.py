"""One engine's time: how fast it works, and how much prefill it may be sent now."""

import math

from kvgate.admission.engine.budget import Budget
from kvgate.admission.engine.footprint import Footprint
from kvgate.admission.engine.interval import STALE_SECONDS, Interval
from kvgate.admission.engine.pace import Pace
from kvgate.admission.engine.prefill import Prefill
from kvgate.admission.engine.run import Run
from kvgate.admission.engine.slices import Slicer
from kvgate.admission.engine.step_cost import StepCost
from kvgate.admission.engine.timing import TRANSIT_SECONDS, Timing
from kvgate.admission.messages import TOKEN_BYTES, Limit, PoolSpec, Priority, Usage
from kvgate.admission.ticket import Ticket

FIRST_SAMPLES = 10  # of the step cost, which are wanted soon
CLASH_STEPS = 4
SHARED_STEPS = 4  # a prefix that takes this many idle steps to compute is worth waiting for


class Compute:
    def __init__(self, spec: PoolSpec) -> None:
        self.cost = StepCost()
        self.prefill = Prefill(self.cost)
        self.pace = Pace(self.cost)
        self.budget = Budget(self.cost, self.pace)
        self.slicer = Slicer(self.cost, self.pace, self.budget, spec)
        self._timing = Timing(self.cost, self.prefill, self.pace)
        self._counted_at = -math.inf  # when vLLM's counters were last read
        self.num_deferred = 0  # in vLLM's queue, for a LoRA slot or the like
        self._leaders: dict[Run, None] = {}  # large prompts that are not computed yet

    def wants_readings(self, now: float) -> bool:
        is_new = self.pace.num_sequences > 0 and self.cost.num_samples < FIRST_SAMPLES
        is_paced = self.pace.is_on and self.budget.booked_until(Priority.BATCH.rank) > now
        return is_new or is_paced or bool(self.slicer.feeds)

    def is_long(self, ticket: Ticket, num_cached_tokens: int) -> bool:
        return self.cost.prompt_seconds(ticket, num_cached_tokens) >= self.cost.long_seconds

    def limit(
        self, ticket: Ticket, cached: int, rank: int, now: float, *, half_full: bool
    ) -> tuple[Limit, float]:
        """What holds a request that counts as of class `rank`, and until when if that is known."""
        is_long = self.is_long(ticket, cached)
        if is_long and self.slicer.is_feeding(ticket.rank):
            return Limit.PREFILL, math.inf
        if not self.pace.has_room(ticket, rank):
            return Limit.PACE, math.inf
        lead = self.budget.lead_seconds(half_full=half_full)
        # vLLM may keep short prompts behind a long one, so only a lead's worth may try to pass.
        long_too = is_long or (self.prefill.has_long and self.prefill.short_seconds(rank) > lead)
        ready_at = self.budget.booked_until(rank, long_too=long_too) - lead
        if ready_at <= now:
            return Limit.NOTHING, now
        return Limit.PACE if self.pace.share(rank) < 1 else Limit.PREFILL, ready_at

    def awaits_prefix(self, ticket: Ticket, num_cached_tokens: int) -> bool:
        """Whether much of the hit that it expects is still being computed for another request.

        Sent now, it would compute that again: beside slices always, and beside a whole prompt
        under --long-prefill-token-threshold.
        """
        request, seconds = ticket.request, SHARED_STEPS * self.cost.idle_step_seconds
        for run in self._leaders if num_cached_tokens else ():
            other, end = run.ticket.request, int(self.cost.reach(run.known_tokens, seconds))
            has_visible_end = other.stream or self.slicer.hits_total is not None
            if has_visible_end and end <= min(num_cached_tokens, other.num_prompt_tokens):
                prefix = memoryview(other.prompts[0])[: end * TOKEN_BYTES]
                shares_cache = other.cache_namespace == request.cache_namespace
                if shares_cache and request.prompts[0].startswith(prefix):
                    return True
        return False

    def awaits_long(self, ticket: Ticket, num_cached_tokens: int) -> bool:
        """Whether a request that waits for prefill or pace is a long one behind another."""
        has_long = self.prefill.has_long or bool(self.slicer.feeds)
        return has_long and self.is_long(ticket, num_cached_tokens)

    def clash(self, ticket: Ticket, num_cached_tokens: int) -> int:
        """How badly a request would mix with what runs here, in coarse steps.

        Protected streams avoid bulk work, and bulk work avoids them, so that some replicas are
        left that need no pace.
        """
        if ticket.profile.policy.is_protected and not self.is_long(ticket, num_cached_tokens):
            has_long = self.prefill.has_long or bool(self.slicer.feeds)
            return round(CLASH_STEPS * max(has_long, self.pace.batch_share))
        if ticket.rank == Priority.BATCH.rank or self.is_long(ticket, num_cached_tokens):
            return self.pace.num_streams.bit_length()
        return 0

    def start(self, run: Run, footprint: Footprint, now: float, *, is_backlogged: bool) -> None:
        ticket, slicer = run.ticket, self.slicer
        seconds = self.cost.prompt_seconds(ticket, ticket.num_cached_tokens)
        run.known_tokens = ticket.num_cached_tokens
        if seconds >= self.cost.long_seconds:
            run.is_sliced = slicer.pays(ticket, seconds, now, is_backlogged=is_backlogged)
        else:
            slicer.started_short(ticket.rank, now)
        if seconds >= SHARED_STEPS * self.cost.idle_step_seconds and len(run.leaves) == 1:
            self._leaders[run] = None
        if run.is_sliced:
            slicer.open(run, footprint, now)
            self.prefill.count_sliced(run, 1)
            self.pace.started(run)
            self._timing.tick(now)
        else:
            self._send(run, seconds, now)

    def end_feed(self, run: Run, now: float) -> None:
        """The request itself goes to vLLM."""
        self._close_feed(run)
        self.pace.stopped(run)
        run.is_sliced = False
        self._send(run, self.cost.prompt_seconds(run.ticket, run.known_tokens), now)

    def sliced(self, run: Run, usage: Usage | None, now: float) -> None:
        if (feed := self.slicer.feeds.get(run)) and (end := feed.sent_tokens):
            begin = run.known_tokens
            self.slicer.sliced(feed, usage, now)
            if usage:
                self.prefill.sliced(end if feed.was_found else begin, end)
            self.budget.lower_to(self.prefill.pending_seconds, now)

    def first_output(self, run: Run, now: float) -> None:
        self.prefill.done(run, now)
        self._time_request(run, 1, now)
        self.budget.lower_to(self.prefill.pending_seconds, now)
        self.pace.first_output(run)
        self._leaders.pop(run, None)

    def stop(self, run: Run, usage: Usage | None, now: float) -> bool:
        """Gives whether its prompt had been computed."""
        request = run.ticket.request
        if usage:
            self.prefill.done(run, now)
            self._time_request(run, usage.output_tokens / request.num_sequences, now)
        is_computed = not (self.prefill.forget(run) or run.is_sliced)
        if run.is_sliced:
            self._close_feed(run)
        elif usage and run.max_cached_tokens is not None:
            self.slicer.check_hit(run, usage, now)
        self.pace.stopped(run)
        self._leaders.pop(run, None)
        self._timing.stopped(run, now, is_computed=is_computed)
        self.budget.lower_to(self.prefill.pending_seconds, now)
        return is_computed or usage is not None

    def generated_tokens(self, run: Run, now: float) -> float:
        request = run.ticket.request
        seen = request.num_output_tokens / request.num_sequences
        if run.is_sliced or (request.stream and not (request.hides_tokens and seen)):
            return seen
        return max(seen, self._timing.steps(now) - run.first_step)

    def observe(self, interval: Interval, now: float) -> float:
        """Gives the steps of decoding in the interval."""
        reading, prefill = interval.reading, self.prefill
        if reading.generation_tokens_total is not None:
            self._counted_at = now
        begun = []
        if interval.prompt_tokens is not None:
            begun = prefill.counted(interval.prompt_tokens, interval.cached_tokens or 0, now)
        age_seconds = max(prefill.age_seconds(now), self.slicer.age_seconds(now))
        steps = self._timing.observe(interval, age_seconds, now)
        for run in begun:
            run.first_step = self._timing.steps(now) - steps / 2
            self._leaders.pop(run, None)
        num_waiting, deferred = reading.num_waiting or 0, reading.num_deferred
        # An older vLLM does not say why requests wait.
        deferred = prefill.num_overtaken() if deferred is None else deferred
        self.num_deferred = min(deferred, num_waiting)
        num_unbegun = num_waiting - self.num_deferred
        if interval.generated_tokens == interval.prompt_tokens == 0:
            # No step has ended, so the gauge is old, and misses what has arrived since.
            sure = sum(not run.ticket.request.is_estimate for run in prefill.pending)
            num_unbegun = max(num_unbegun, sure - self.num_deferred - 1)
        self.budget.lower_to(prefill.pending_seconds, now)
        self.budget.raise_to(prefill.newest(num_unbegun), now)
        self.pace.observe(interval, steps)
        self.slicer.hits_total = reading.prefix_hits_total
        return steps

    def _time_request(self, run: Run, steps: float, now: float) -> None:
        """Without metrics, our own requests are all that shows the engine's speed and its queue."""
        if now - self._counted_at > STALE_SECONDS or self._timing.has_stale_counters:
            self._timing.time_request(run, steps, now)
            requests = (each.ticket.request for each in self.prefill.pending)
            num_silent = sum(each.stream or each.max_tokens <= 1 for each in requests)
            self.budget.raise_to(self.prefill.newest(num_silent - 1), now - TRANSIT_SECONDS)

    def _close_feed(self, run: Run) -> None:
        del self.slicer.feeds[run]
        self.prefill.count_sliced(run, -1)

    def _send(self, run: Run, seconds: float, now: float) -> None:
        self.prefill.sent(run, now, is_long=seconds >= self.cost.long_seconds)
        self.pace.started(run)
        self._timing.sent(run, seconds, now)
        self.budget.book(run.ticket.rank, seconds, now)
