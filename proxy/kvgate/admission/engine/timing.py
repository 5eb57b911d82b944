"""Times one engine: turns what can be seen of it into samples of work for its `StepCost`.

With metrics, a sample is what vLLM's counters say was done while the engine was busy. That takes
in other people's requests, and leaves out what came from a cache. Without metrics, it is what we
saw end while one of our own requests waited for its first token, or for its last.

The same evidence gives a count of steps, which stands in for the progress of plain requests.
"""

from typing import NamedTuple

from kvgate.admission.engine.interval import Interval
from kvgate.admission.engine.pace import Pace
from kvgate.admission.engine.prefill import Prefill
from kvgate.admission.engine.run import Run
from kvgate.admission.engine.step_cost import StepCost, Work

MIN_SAMPLE_SECONDS = 0.35  # if it has prefill
# A prompt is counted when its prefill ends, so one that is under way blurs a sample's edge. A
# sample must be this many times as long as the blur; fewer while little is known.
SAMPLE_BLURS = 10
# An engine may stand idle for this long while a request travels to it and is tokenized.
TRANSIT_SECONDS = 0.25
# Learning from a request costs as much as all the rest of it, and those of one step say the same.
TIMING_GAP_SECONDS = 0.02


class _Mark(NamedTuple):
    """A moment, with the totals of our prefill until then."""

    at: float
    num_prompts: float
    num_tokens: float
    pairs: float


class _Decoding(NamedTuple):
    num_sequences: int = 0
    context_tokens: float = 0.0  # of each


class Timing:
    def __init__(self, cost: StepCost, prefill: Prefill, pace: Pace) -> None:
        self._cost, self._prefill, self._pace = cost, prefill, pace
        self._at = 0.0
        self._step_seconds = 0.0  # with what runs now; 0 if nothing does
        self._counted_steps = 0.0  # until the last scrape
        self._guessed_steps = 0.0  # since
        self._work = Work()  # the sample that is being gathered
        self._began = self._mark(0.0)
        self._first_blur = 0.0  # in seconds, where it began
        self._busy_seconds = 0.0  # since the last scrape
        self._silent_seconds = 0.0  # busy, in the scrapes since the counters last moved
        self._scraped_prompts_total = 0.0  # ours, at the last scrape
        self._prompts_total = 0.0  # these two are as of the last scrape that they moved in
        self._decoding = _Decoding()
        self._has_preempted = False  # sequences that may not have come back yet
        self._marks: dict[Run, _Mark] = {}
        self._next_timing_at = 0.0

    @property
    def has_stale_counters(self) -> bool:
        """Whether first tokens have come that the last scrape did not show."""
        return self._scraped_prompts_total != self._prompts_total

    def steps(self, now: float) -> float:
        more = (now - self._at) / self._step_seconds if self._step_seconds else 0.0
        return self._counted_steps + self._guessed_steps + more

    def tick(self, now: float) -> None:
        """Call when what runs has changed."""
        self._guessed_steps = self.steps(now) - self._counted_steps
        if self._step_seconds:
            self._busy_seconds += now - self._at
        elif self._pace.num_sequences:
            self._work.unsure_seconds += TRANSIT_SECONDS
        self._at = now
        self._step_seconds = self._pace.step_seconds if self._pace.num_sequences else 0.0

    def sent(self, run: Run, prefill_seconds: float, now: float) -> None:
        self.tick(now)
        run.first_step, self._marks[run] = self.steps(now), self._mark(now)
        added = self._cost.added_seconds(prefill_seconds, self._pace.num_sequences)
        self._guessed_steps -= added / self._step_seconds

    def stopped(self, run: Run, now: float, *, is_computed: bool) -> None:
        self.tick(now)
        if not is_computed:  # any part of its prompt may have been, and is in no counter
            self._work.unsure_seconds += self._cost.prompt_seconds(run.ticket, run.known_tokens)
        self._marks.pop(run, None)

    def time_request(self, run: Run, steps: float, now: float) -> None:
        """Without metrics: it has seen this many steps since it was sent, or was last timed."""
        if mark := self._marks.get(run):
            work, pace = self._prefill_since(mark), self._pace
            work.seconds, work.unsure_seconds = now - mark.at, TRANSIT_SECONDS
            work.steps, work.sequence_steps = steps, steps * pace.num_sequences
            work.context_steps = steps * pace.context_tokens
            if now >= self._next_timing_at:
                self._cost.learn(work, now)
                self._next_timing_at = now + TIMING_GAP_SECONDS
            self._marks[run] = self._mark(now)

    def observe(self, interval: Interval, prefill_age_seconds: float, now: float) -> float:
        """Gives the steps of decoding since the last scrape."""
        self.tick(now)
        reading, busy, self._busy_seconds = interval.reading, self._busy_seconds, 0.0
        running, self._scraped_prompts_total = reading.num_running or 0, self._prefill.prompts_total
        if interval.generated_tokens is None:
            self._counted_steps, self._guessed_steps = self.steps(now), 0.0
            self._silent_seconds, self._decoding = 0.0, self._count_decoding(running)
            self._prompts_total = self._scraped_prompts_total
            self._begin_sample(now)
            return 0.0
        self._guessed_steps = 0.0
        has_others = running > self._pace.num_sequences and self._decoding.num_sequences > 0
        self._silent_seconds += interval.seconds if has_others else busy
        if not (interval.generated_tokens or interval.prompt_tokens):
            if not (has_others or self.has_stale_counters):
                self._learn_from_silence()
            return 0.0
        seconds, self._silent_seconds = self._silent_seconds, 0.0
        steps = self._add_steps(interval, interval.generated_tokens, seconds)
        self._counted_steps += steps
        # What a preempted sequence computes again is in no counter, and it ends one huge gap.
        self._has_preempted |= bool(interval.preemptions)
        is_spoiled = self._has_preempted
        self._has_preempted &= (reading.num_waiting or 0) > self._prefill.num_pending_sequences
        work, blur = self._work, 0.0
        if not (running or reading.num_waiting):  # it has run dry, and nothing says when
            work.unsure_seconds += seconds
        self._add_prefill(interval)
        if prefill_age_seconds or self._prefill.pending:
            # That prompt may have begun in the step that ended the one before it.
            blur = prefill_age_seconds + seconds / max(1.0, steps)
        least = max(blur, self._first_blur) * min(SAMPLE_BLURS, 1 + self._cost.num_samples)
        # Steps with no prefill are the best evidence of the idle step, so they are not mixed in.
        is_enough = work.seconds >= max(least, MIN_SAMPLE_SECONDS if work.prefill_tokens else 0.0)
        if is_enough and not is_spoiled:
            self._cost.learn(work, now)
        if is_enough or is_spoiled or (self._first_blur and not blur):
            self._begin_sample(now, blur)
        return steps

    def _add_steps(self, interval: Interval, generated_tokens: float, seconds: float) -> float:
        prefill, before = self._prefill, self._decoding
        firsts = interval.first_tokens
        firsts = prefill.prompts_total - self._prompts_total if firsts is None else firsts
        tokens = max(0.0, generated_tokens - firsts)
        after = self._decoding = self._count_decoding(interval.reading.num_running or 0)
        self._prompts_total = prefill.prompts_total
        # A sequence that starts in a step has its first gap in the next.
        first, last = before.num_sequences, after.num_sequences
        late = (1 - min(1, (first + last) / 2 / max(1, tokens))) / 2
        count = max(1.0, first + late * (last - first))
        if first and last and interval.gap_seconds:
            # The gaps end with a step, as the counters do, so they time it better than our clock.
            seconds = interval.gap_seconds / count
        elif interval.gap_seconds and seconds:
            count = max(first, last, interval.gap_seconds / seconds, 1.0)
        self._work.seconds += seconds
        self._work.steps += tokens / count
        self._work.sequence_steps += tokens
        self._work.context_steps += tokens * (before.context_tokens + after.context_tokens) / 2
        return tokens / count

    def _count_decoding(self, num_running: int) -> _Decoding:
        """Other people's contexts are taken to be as long as ours."""
        prefill, pace = self._prefill, self._pace
        unstarted = prefill.num_pending_sequences + prefill.num_sliced
        ours = pace.num_sequences - unstarted
        unread = sum(run.ticket.num_prompt_tokens * run.ticket.request.n for run in prefill.pending)
        each = (pace.context_tokens - unread) / ours if ours > 0 else self._decoding.context_tokens
        return _Decoding(max(0, min(ours, num_running), num_running - unstarted), max(0.0, each))

    def _add_prefill(self, interval: Interval) -> None:
        work, ours = self._work, self._prefill_since(self._began)
        if interval.prompt_tokens is None or interval.cached_tokens is None:  # an older vLLM
            work.num_prompts, work.prefill_tokens = ours.num_prompts, ours.prefill_tokens
        else:
            work.num_prompts += interval.first_tokens or 0
            work.prefill_tokens += max(0.0, interval.prompt_tokens - interval.cached_tokens)
        # vLLM does not say how deep in their prompts those tokens were.
        depth = ours.prefill_pairs / ours.prefill_tokens if ours.prefill_tokens else None
        work.prefill_pairs = work.prefill_tokens * (depth or self._prefill.depth_tokens)

    def _learn_from_silence(self) -> None:
        """A slow engine shows itself before its first step has ended, in time to spare it a flood.

        A request with media may be held up by a download, and a slice is not among the pending.
        """
        prefill = self._prefill
        if prefill.num_sliced or any(run.ticket.request.is_estimate for run in prefill.pending):
            return
        work = Work(self._silent_seconds, max(TRANSIT_SECONDS, self._work.unsure_seconds))
        work.prefill_tokens, work.prefill_pairs = prefill.num_uncached_tokens, prefill.pairs
        self._cost.learn_unfinished(work)

    def _begin_sample(self, now: float, blur_seconds: float = 0.0) -> None:
        self._work, self._began, self._first_blur = Work(), self._mark(now), blur_seconds

    def _mark(self, now: float) -> _Mark:
        prefill = self._prefill
        return _Mark(now, prefill.prompts_total, prefill.tokens_total, prefill.pairs_total)

    def _prefill_since(self, mark: _Mark) -> Work:
        return Work(
            num_prompts=self._prefill.prompts_total - mark.num_prompts,
            prefill_tokens=self._prefill.tokens_total - mark.num_tokens,
            prefill_pairs=self._prefill.pairs_total - mark.pairs,
        )
