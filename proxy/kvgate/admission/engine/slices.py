"""Feeds a long prompt to vLLM in slices, so that other requests start and stream beside it.

vLLM gives a long prompt its whole batch, step after step. A slice is a one-token completion for a
prefix of the prompt, which leaves that prefix in the cache. The real request comes last, and finds
nearly all of its prompt cached. Its room is reserved from the first slice on.
"""

import math
from dataclasses import dataclass

from kvgate.admission.engine.budget import Budget
from kvgate.admission.engine.footprint import Footprint
from kvgate.admission.engine.pace import Pace
from kvgate.admission.engine.run import Run
from kvgate.admission.engine.step_cost import StepCost
from kvgate.admission.messages import PoolSpec, Priority, Usage
from kvgate.admission.ticket import Ticket

# A slice is about this long, or this many idle steps. The engine decodes between two slices, so
# shorter ones would cost the prompt more.
SLICE_SECONDS = 0.14
SLICE_STEPS = 5
# Each slice repeats all before it, so their number is bounded whatever the prompt's length.
MAX_SLICES = 100
# A slice that comes back in this share of its time was not computed, but found in some cache.
FOUND_TIME_SHARE = 0.7
# With speculative decoding, vLLM computes the end of a hit again.
MISSED_BLOCKS = 2
PAUSE_SECONDS = 60.0  # after slices have failed
ARRIVAL_MEMORY_SECONDS = 10.0
# Slices pay if this many short requests are expected during the prefill.
MIN_SUFFERERS = 0.5
LONGER_FOR_EQUALS = 2.0


@dataclass(eq=False, slots=True)
class Feed:
    run: Run
    slice_seconds: float
    due_at: float  # when its next slice goes, even if shorter prompts have taken all the pace
    first_hits_total: float  # vLLM's counter, when it began
    sent_tokens: int = 0  # the prefix that vLLM is computing, if any
    sent_at: float = 0.0
    promised_hit_tokens: int = 0  # over its slices so far
    has_failed: bool = False
    was_found: bool = False  # its last slice, in a cache that we cannot see, such as LMCache


class Slicer:
    """The prompts that one engine is being fed."""

    def __init__(self, cost: StepCost, pace: Pace, budget: Budget, spec: PoolSpec) -> None:
        self.feeds: dict[Run, Feed] = {}
        self.hits_total: float | None = None
        self._cost, self._pace, self._budget = cost, pace, budget
        self._block_size, self._prefix_caching = spec.block_size, spec.prefix_caching
        self._paused_until = -math.inf
        self._short_rates = [0.0] * len(Priority)  # starts a second
        self._rates_at = -math.inf

    def started_short(self, rank: int, now: float) -> None:
        kept = self._kept(now)
        self._short_rates = [rate * kept for rate in self._short_rates]
        self._short_rates[rank] += 1 / ARRIVAL_MEMORY_SECONDS
        self._rates_at = now

    def pays(self, ticket: Ticket, seconds: float, now: float, *, is_backlogged: bool) -> bool:
        """Whether anyone would suffer from a prefill of this length in one piece.

        Slices cost throughput, and the prompt holds its room for longer. So for equals they take a
        longer prompt than for a higher class, and under a backlog they take a protected stream.
        """
        can_verify = self._prefix_caching and self.hits_total is not None
        if not (ticket.request.is_sliceable and can_verify) or now < self._paused_until:
            return False
        expected = [rate * self._kept(now) * seconds for rate in self._short_rates]
        if self._pace.protects_above(ticket.rank) or sum(expected[: ticket.rank]) >= MIN_SUFFERERS:
            return True
        has_equals = self._pace.num_streams or (
            sum(expected) >= MIN_SUFFERERS and not is_backlogged
        )
        return bool(has_equals) and seconds >= LONGER_FOR_EQUALS * self._cost.long_seconds

    def age_seconds(self, now: float) -> float:
        """Of the slice that is in the engine."""
        return max(
            (now - feed.sent_at for feed in self.feeds.values() if feed.sent_tokens), default=0
        )

    def is_feeding(self, rank: int) -> bool:
        """Whether a prompt of this class or a higher one is being fed."""
        return any(run.ticket.rank <= rank for run in self.feeds)

    def open(self, run: Run, footprint: Footprint, now: float) -> None:
        """vLLM keeps a sliding window or a recurrent state for the end of each slice.

        Those push idle conversations out, so together they may take as much as the prompt does.
        """
        ticket, cost = run.ticket, self._cost
        whole_seconds = cost.prefill_seconds(0, ticket.num_prompt_tokens)
        usual = max(SLICE_SECONDS, SLICE_STEPS * cost.idle_step_seconds)
        kept = footprint.room(ticket.num_prompt_tokens)
        checkpoint = kept - footprint.per_token * ticket.num_prompt_tokens
        seconds = max(usual, whole_seconds * max(1 / MAX_SLICES, checkpoint / kept))
        self.feeds[run] = Feed(run, seconds, now, self.hits_total or 0.0)

    def is_over(self, feed: Feed, now: float, *, is_backlogged: bool) -> bool:
        """Whether it is time for the real request."""
        if feed.sent_tokens:
            return False
        ticket = feed.run.ticket
        seconds = self._cost.prompt_seconds(ticket, ticket.num_cached_tokens)
        if feed.has_failed or not self.pays(ticket, seconds, now, is_backlogged=is_backlogged):
            return True
        return not self._next_end(feed) and now >= self.ready_at(feed)

    def ready_at(self, feed: Feed) -> float:
        """A slice has the least lead, so that short prompts of its class go first."""
        until = self._budget.booked_until(feed.run.ticket.rank)
        return min(feed.due_at, until - self._budget.lead_seconds(half_full=True))

    @property
    def next_due_at(self) -> float:
        first = self.next_in_turn()
        return self.ready_at(first) if first else math.inf

    def next_in_turn(self) -> Feed | None:
        """One slice is in the engine at a time, and the highest class has it."""
        if any(feed.sent_tokens for feed in self.feeds.values()):
            return None
        return min(self.feeds.values(), key=lambda feed: feed.run.ticket.rank, default=None)

    def cut(self, feed: Feed, now: float) -> int:
        """Gives the length of its next slice.

        vLLM never takes a prompt's last token from the cache, and keeps a window or a state only
        for the block before that token. So a slice ends one token after a block.
        """
        rank, feed.sent_tokens = feed.run.ticket.rank, self._next_end(feed)
        seconds = self._cost.prefill_seconds(feed.run.known_tokens, feed.sent_tokens)
        seconds *= not feed.was_found
        self._budget.book(rank, seconds, now)
        feed.sent_at = now
        feed.due_at = now + 2 * seconds / self._pace.share(rank)
        return feed.sent_tokens + 1

    def sliced(self, feed: Feed, usage: Usage | None, now: float) -> None:
        """A slice has come back. Without `usage` it has failed."""
        begin, end, feed.sent_tokens = feed.run.known_tokens, feed.sent_tokens, 0
        if usage is None:
            feed.has_failed, self._paused_until = True, now + PAUSE_SECONDS
            return
        hit = begin if usage.cached_tokens is None else min(usage.cached_tokens, end)
        is_quick = now - feed.sent_at < FOUND_TIME_SHARE * self._cost.prefill_seconds(begin, end)
        feed.was_found = is_quick if usage.cached_tokens is None else hit == end
        # vLLM reports a request's hit only if it is set to. Its counter lags by a reading or two.
        counted = (self.hits_total or 0.0) - feed.first_hits_total
        missed = counted < (feed.promised_hit_tokens - 4 * begin) / 2
        if feed.run.max_cached_tokens is not None:
            feed.promised_hit_tokens += begin
            if usage.cached_tokens is not None:
                missed = hit < begin - MISSED_BLOCKS * self._block_size
            if missed:
                feed.has_failed, self._paused_until = True, now + PAUSE_SECONDS
        elif hit < end:
            feed.run.max_cached_tokens = hit
        feed.run.known_tokens = end

    def check_hit(self, run: Run, usage: Usage, now: float) -> None:
        """If the real request did not find its slices, our token ids were not vLLM's."""
        if usage.cached_tokens is not None and 2 * usage.cached_tokens < run.known_tokens:
            self._paused_until = now + PAUSE_SECONDS

    def _next_end(self, feed: Feed) -> int:
        """0 if what is left is no more than a slice.

        After one that was found, the next is likely to be found too. So it is as large as a prompt
        that would go whole, which is then the most that a wrong guess can cost.
        """
        size, least = self._block_size, self._cost.long_seconds if feed.was_found else 0.0
        reach = self._cost.reach(feed.run.known_tokens, max(feed.slice_seconds, least))
        end = math.ceil(reach / size) * size
        return end if end + 1 < feed.run.ticket.num_prompt_tokens else 0

    def _kept(self, now: float) -> float:
        return math.exp((self._rates_at - now) / ARRIVAL_MEMORY_SECONDS)
