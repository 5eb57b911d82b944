"""How fast one engine works, and how far it has come with what we sent."""

from collections import OrderedDict
from collections.abc import KeysView
from dataclasses import dataclass
from itertools import islice, takewhile

from kvgate.admission.engine.run import Run
from kvgate.admission.engine.step_cost import StepCost

# Starting points only: the first replies replace them.
PRIOR_PREFILL_TOKENS_PER_SECOND = 20_000.0
PRIOR_SECONDS_PER_TOKEN = 0.025
# Only a backlog of several steps keeps the engine busy enough to show that it is slower.
SATURATING_STEPS = 4
# A queue in vLLM that moves by less than this waits for slots or room, and not for prefill.
MIN_TOKENS_PER_STEP = 256


class StepClock:
    """Counts the tokens that each running sequence has had. Plain requests show no progress."""

    def __init__(self) -> None:
        self.seconds_per_token = PRIOR_SECONDS_PER_TOKEN
        self.decode_seconds = PRIOR_SECONDS_PER_TOKEN  # the recent least: a step with no prefill
        self._steps = 0.0
        self._at = 0.0
        self._seconds, self._tokens = PRIOR_SECONDS_PER_TOKEN, 1.0

    def steps(self, now: float) -> float:
        return self._steps + (now - self._at) / self.seconds_per_token

    def measured(self, now: float, tokens: float | None, seconds: float) -> None:
        """Each sequence had `tokens` more in the last `seconds`; None if nothing was running."""
        self._steps, self._at = self.steps(now - seconds) + (tokens or 0), now
        if tokens is not None:
            self._learn(tokens, seconds)

    def timed(self, now: float, tokens: float, seconds: float) -> None:
        """Without metrics: one answer of this length took this long."""
        self._steps, self._at = self.steps(now), now
        self._learn(tokens, seconds)

    def _learn(self, tokens: float, seconds: float) -> None:
        self._seconds = 0.8 * self._seconds + seconds
        self._tokens = 0.8 * self._tokens + tokens
        self.seconds_per_token = max(self._seconds / max(self._tokens, 1.0), 1e-5)
        self.decode_seconds = min(self.seconds_per_token, 1.02 * self.decode_seconds)


@dataclass(slots=True)
class _Sent:
    num_uncached_tokens: int
    position: int  # uncached tokens sent to the engine, up to and with this request
    done_position: int  # how far the engine was known to be when it was sent
    done_at: float  # and since when
    saturating: bool
    is_long: bool
    overtaken: bool = False


class PrefillClock:
    """Tracks the uncached prompt tokens inside vLLM.

    The backlog drains at the learned rate, and each first token resets it to the truth. vLLM works
    in order, except that --long-prefill-token-threshold lets short prompts pass long ones.
    """

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self.num_sliced = 0  # requests that hold room, and are not in vLLM yet
        self.tokens_per_second = PRIOR_PREFILL_TOKENS_PER_SECOND
        self.num_pending_sequences = 0
        self.num_pending_tokens = 0  # that no running request held before
        self.num_begun = 0  # sequences that have had their first token since the last scrape
        self._pending: OrderedDict[Run, _Sent] = OrderedDict()
        self._position = 0
        self._done_position = 0
        self._done_at = 0.0
        self._busy_until = 0.0
        self._least_credible_rate = 0.0
        self._unassigned_tokens = 0.0  # of vLLM's prompt counter

    def backlog_seconds(self, now: float) -> float:
        return max(0.0, self._busy_until - now)

    @property
    def pending(self) -> KeysView[Run]:
        """Those that have had no first token, oldest first."""
        return self._pending.keys()

    def age_seconds(self, now: float) -> float:
        """For how long vLLM may have been computing a prompt that it has not finished."""
        return now - self._done_at if self._pending else 0.0

    def num_overtaken(self) -> int:
        """Pending sequences that one sent after them has passed: vLLM has put them aside."""
        passed = takewhile(lambda run: self._pending[run].overtaken, self._pending)
        return sum(run.ticket.request.num_sequences for run in passed)

    @property
    def has_long(self) -> bool:
        return any(sent.is_long for sent in self._pending.values())

    def pending_seconds(self, rank: int, *, long_too: bool) -> float:
        """The prefill time of the pending requests of this class and higher ones."""
        ahead = (sent for run, sent in self._pending.items() if run.ticket.rank <= rank)
        tokens = sum(sent.num_uncached_tokens for sent in ahead if long_too or not sent.is_long)
        return tokens / self.tokens_per_second

    def count_sliced(self, run: Run, sign: int) -> None:
        self.num_sliced += sign
        self.num_pending_tokens += sign * _own_tokens(run)

    def discount(self, num_prompt_tokens: int) -> None:
        """vLLM's prompt counter has grown by a slice, which dates no request."""
        self._unassigned_tokens -= num_prompt_tokens

    def sent(self, run: Run, now: float, step_seconds: float, *, is_long: bool) -> None:
        num_uncached_tokens = run.ticket.num_prompt_tokens - run.known_tokens
        if not self._pending:
            self._done_position, self._done_at = self._position, now
            self._least_credible_rate = 0.0
        seconds = self.backlog_seconds(now) + num_uncached_tokens / self.tokens_per_second
        self._busy_until = now + seconds
        self._position += num_uncached_tokens
        self._count(run, 1)
        self._pending[run] = _Sent(
            num_uncached_tokens,
            self._position,
            self._done_position,
            self._done_at,
            saturating=seconds >= SATURATING_STEPS * step_seconds,
            is_long=is_long,
        )

    def done(self, run: Run, now: float, delay_seconds: float = 0.0) -> None:
        """The request has had its first token, at most `delay_seconds` ago."""
        sent = self.forget(run)
        if sent is None:
            return
        self._unassigned_tokens -= _counted_tokens(run)
        self.num_begun += run.ticket.request.num_sequences
        count, passed_long = len(run.ticket.request.prompts), False
        self._cost.computed(run.known_tokens / count, run.ticket.num_prompt_tokens / count, count)
        for earlier, its in self._pending.items():
            if its.position >= sent.position:
                break
            its.overtaken |= earlier.ticket.rank <= run.ticket.rank
            passed_long |= its.is_long
        if passed_long:  # which says nothing of how far that one has come
            return
        if now > sent.done_at:
            self._learn((sent.position - sent.done_position) / (now - sent.done_at), sent)
        self._done_position, self._done_at = max(self._done_position, sent.position), now
        remaining = self._position - self._done_position
        self._busy_until = now - delay_seconds + remaining / self.tokens_per_second

    def completed(self, run: Run, now: float) -> None:
        """A whole answer came before any word of its first token, as an embedding's does."""
        if (sent := self._pending.get(run)) is not None:
            sent.saturating &= run.generated_tokens <= 1  # else its time was not all prefill
            busy_until = self._busy_until
            self.done(run, now)
            self._busy_until = min(self._busy_until, busy_until)

    def counted(self, num_prompt_tokens: float, now: float, seconds: float) -> list[Run]:
        """vLLM adds a prompt to its counter at the first token, which dates a plain request's."""
        self._unassigned_tokens = max(0.0, self._unassigned_tokens + num_prompt_tokens)
        done: list[Run] = []
        while self._pending:
            run = next(iter(self._pending))
            if run.ticket.request.stream or _counted_tokens(run) > self._unassigned_tokens:
                return done
            self.done(run, now, seconds)
            done.append(run)
        self._unassigned_tokens = 0.0  # the rest was not ours
        return done

    def queued(self, num_waiting: int, now: float, step_seconds: float) -> None:
        """The engine had not begun this many requests, whatever the learned rate says."""
        newest = islice(reversed(self._pending.values()), num_waiting)
        if tokens := sum(sent.num_uncached_tokens for sent in newest):
            seconds = tokens / self.tokens_per_second
            self._busy_until = max(self._busy_until, now - step_seconds + seconds)
            self._least_credible_rate = MIN_TOKENS_PER_STEP / step_seconds

    def forget(self, run: Run) -> _Sent | None:
        sent = self._pending.pop(run, None)
        if sent is not None:
            self._count(run, -1)
            if not self._pending:
                self._busy_until = 0.0
        return sent

    def _count(self, run: Run, sign: int) -> None:
        self.num_pending_sequences += sign * run.ticket.request.num_sequences
        self.num_pending_tokens += sign * _own_tokens(run)

    def _learn(self, sample: float, sent: _Sent) -> None:
        # An engine with little to do only shows a lower bound on its speed.
        if sample > self.tokens_per_second:
            self.tokens_per_second += 0.3 * (sample - self.tokens_per_second)
        elif sent.saturating and sample > self._least_credible_rate:
            self.tokens_per_second += 0.1 * (sample - self.tokens_per_second)


def _own_tokens(run: Run) -> int:
    return round(run.own_prompt_tokens * run.ticket.request.num_sequences)


def _counted_tokens(run: Run) -> int:
    return run.ticket.num_prompt_tokens * run.ticket.request.n
