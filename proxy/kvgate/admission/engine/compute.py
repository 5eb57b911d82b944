"""One engine's time: how fast it works, and how much prefill it may be sent now."""

import math

from kvgate.admission.engine.interval import Interval
from kvgate.admission.engine.pace import Pace
from kvgate.admission.engine.prefill_window import PrefillWindow
from kvgate.admission.engine.run import Run
from kvgate.admission.engine.slices import Slicer
from kvgate.admission.engine.speed import PrefillClock, StepClock
from kvgate.admission.engine.step_cost import Decoding, StepCost
from kvgate.admission.messages import TOKEN_BYTES, Limit, PoolSpec, Priority, Usage
from kvgate.admission.ticket import Ticket

FIRST_SAMPLES = 10  # of the step cost, which are wanted soon
CLASH_STEPS = 4
SHARED_STEPS = 4  # a prefix that takes this many idle steps to compute is worth waiting for


class Compute:
    def __init__(self, spec: PoolSpec) -> None:
        self.steps = StepClock()
        self.cost = StepCost()
        self.prefill = PrefillClock(self.cost)
        self.window = PrefillWindow(self.steps)
        self.pace = Pace(self.cost)
        self.slicer = Slicer(self.cost, self.pace, spec)
        self.num_deferred = 0  # in vLLM's queue, for a LoRA slot or the like
        self._leaders: dict[Run, None] = {}  # large prompts that are not computed yet
        self._num_running = 0
        self._decoding = 0, 0.0  # sequences and their context, at the last scrape

    def wants_readings(self, now: float) -> bool:
        is_new = self.pace.num_streams > 0 and self.cost.num_samples < FIRST_SAMPLES
        return is_new or self.pace.is_busy(now) or bool(self.slicer.feeds)

    def is_long(self, ticket: Ticket, num_cached_tokens: int) -> bool:
        return self.cost.prompt_seconds(ticket, num_cached_tokens) >= self.cost.long_seconds

    def limit(
        self, ticket: Ticket, cached: int, rank: int, now: float, *, half_full: bool
    ) -> tuple[Limit, float]:
        """What holds a request that counts as of class `rank`, and until when if that is known."""
        is_long = self.is_long(ticket, cached)
        if is_long and self.slicer.is_feeding(ticket.rank):
            return Limit.PREFILL, math.inf
        excess = self._excess_prefill(ticket, now, is_long=is_long, half_full=half_full)
        # Others have filled the window while this one waited for its prefix, and it adds little.
        is_tiny = self.cost.prompt_seconds(ticket, cached) < self.cost.idle_step_seconds
        if excess and not (ticket.has_awaited_prefix and is_tiny):
            return Limit.PREFILL, now + excess
        ready_at = self.pace.ready_at(ticket, rank, is_long=is_long)
        return (Limit.PACE, ready_at) if ready_at > now else (Limit.NOTHING, now)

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

    def start(self, run: Run, now: float, *, is_backlogged: bool) -> None:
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
            slicer.open(run, now)
            self.prefill.count_sliced(run, 1)
            self.pace.started(run)
        else:
            self._send(run, seconds, now)

    def end_feed(self, run: Run, now: float) -> None:
        """The request itself goes to vLLM."""
        self._close_feed(run)
        self.pace.stopped(run)
        run.is_sliced = False
        self._send(run, self.cost.prompt_seconds(run.ticket, run.known_tokens), now)

    def sliced(self, run: Run, usage: Usage | None, now: float) -> None:
        if (feed := self.slicer.feeds.get(run)) and feed.sent_tokens:
            self.prefill.discount(usage.prompt_tokens if usage else 0)
            self.slicer.sliced(feed, usage, now)

    def first_output(self, run: Run, now: float) -> None:
        self.prefill.done(run, now)
        self.pace.first_output(run)
        self._leaders.pop(run, None)

    def stopping(self, run: Run, usage: Usage | None, now: float) -> None:
        self.pace.stopped(run)
        self._leaders.pop(run, None)
        if run.is_sliced:
            self._close_feed(run)
        elif usage and run.max_cached_tokens is not None:
            self.slicer.check_hit(run, usage, now)

    def generated_tokens(self, run: Run, now: float) -> float:
        request = run.ticket.request
        seen = request.num_output_tokens / request.num_sequences
        if run.is_sliced or (request.stream and not (request.hides_tokens and seen)):
            return seen
        return max(seen, self.steps.steps(now) - run.first_step)

    def observe(self, interval: Interval, now: float) -> float:
        """Gives the steps of decoding since the last scrape."""
        reading, seconds, steps = interval.reading, interval.seconds, None
        generated, before = interval.generated_tokens, self._num_running
        self._num_running = reading.num_running or 0
        if generated is not None:
            if running := self._num_running + before:
                steps = generated / (running / 2)
            self.steps.measured(now, steps, seconds)
        if (prompts := interval.prompt_tokens) is not None:
            for run in self.prefill.counted(prompts, now, seconds):
                run.first_step = self.steps.steps(now) - (steps or 0) / 2
                self._leaders.pop(run, None)
        num_waiting, deferred = reading.num_waiting or 0, reading.num_deferred
        # An older vLLM does not say why requests wait.
        deferred = self.prefill.num_overtaken() if deferred is None else deferred
        self.num_deferred = min(deferred, num_waiting)
        self.prefill.queued(num_waiting - self.num_deferred, now, self.steps.seconds_per_token)
        self.window.observe(num_waiting > self.num_deferred, reading, steps, seconds)
        self.slicer.hits_total = reading.prefix_hits_total
        # An answer of one token never shows as running, so first tokens would pass for many steps.
        num_begun, self.prefill.num_begun = self.prefill.num_begun, 0
        return steps * (1 - num_begun / generated) if steps and generated else 0.0

    def learn_cost(self, interval: Interval, now: float) -> None:
        """Call once the answers' progress is up to date."""
        decoding = self._interval(interval, now)
        self.cost.observe(
            decoding, max(self.prefill.age_seconds(now), self.slicer.age_seconds(now))
        )
        self.pace.observe(decoding)

    def _interval(self, interval: Interval, now: float) -> Decoding | None:
        prefill, running = self.prefill, interval.reading.num_running or 0
        unstarted = prefill.num_pending_sequences + prefill.num_sliced
        count = max(0, min(self.pace.num_sequences - unstarted, running), running - unstarted)
        unread = sum(run.ticket.num_prompt_tokens * run.ticket.request.n for run in prefill.pending)
        context = max(0.0, self.pace.context_tokens - unread)
        (count_before, context_before), self._decoding = self._decoding, (count, context)
        generated = interval.generated_tokens
        firsts = interval.first_tokens
        gap_seconds = interval.gap_seconds
        if (
            not (count and count_before)
            or generated is None
            or firsts is None
            or gap_seconds is None
        ):
            return None
        tokens = max(0.0, generated - firsts)
        # A sequence that starts in a step has its first gap in the next.
        late = (1 - min(1, (count + count_before) / 2 / max(1, tokens))) / 2
        mean = count_before + late * (count - count_before)
        # A preempted sequence comes back with one huge gap, which says nothing of the steps.
        if gap_seconds / mean > 2 * interval.seconds + self.cost.long_seconds:
            return None
        context = context_before + late * (context - context_before)
        return Decoding(gap_seconds / mean, tokens / mean, mean, context)

    def _close_feed(self, run: Run) -> None:
        del self.slicer.feeds[run]
        self.prefill.count_sliced(run, -1)

    def _send(self, run: Run, seconds: float, now: float) -> None:
        run.first_step = self.steps.steps(now)
        is_long = seconds >= self.cost.long_seconds
        self.prefill.sent(run, now, self.steps.decode_seconds, is_long=is_long)
        self.pace.started(run)
        self.pace.book(run.ticket.rank, seconds, now)

    def _excess_prefill(
        self, ticket: Ticket, now: float, *, is_long: bool, half_full: bool
    ) -> float:
        """By how many seconds the prefill ahead of this request is over the window."""
        if not (backlog_seconds := self.prefill.backlog_seconds(now)):
            return 0.0
        window = self.window.seconds(ticket.num_prompt_tokens, half_full=half_full)
        if backlog_seconds < window:
            return 0.0
        # vLLM may let a short prompt pass long ones, and an interactive one those of lower classes.
        long_too = is_long or not self.prefill.has_long
        if not (ticket.rank and long_too):
            rank = len(Priority) if ticket.rank else 0
            if self.prefill.pending_seconds(rank, long_too=long_too) < window:
                return 0.0
        return backlog_seconds - window
