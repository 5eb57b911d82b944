"""The prompts that one engine has been sent, and has not answered with a first token."""

from collections import OrderedDict
from collections.abc import Iterator, KeysView
from dataclasses import dataclass
from itertools import islice, takewhile

from kvgate.admission.engine.run import Run
from kvgate.admission.engine.step_cost import StepCost, num_pairs

USUAL_DEPTH_TOKENS = 1000  # until a prompt has been computed
DEPTH_MEMORY_TOKENS = 100_000


@dataclass(slots=True)
class _Sent:
    num_tokens: float  # uncached
    pairs: float
    is_long: bool
    overtaken: bool = False


class Prefill:
    """vLLM works in order, except that --long-prefill-token-threshold lets short prompts pass."""

    def __init__(self, cost: StepCost) -> None:
        self.num_sliced = 0  # requests that hold room, and are not in vLLM yet
        self.num_pending_sequences = 0
        self.num_pending_tokens = 0  # that no running request held before
        self.num_uncached_tokens = self.pairs = 0.0  # the work in what is pending
        # Totals of the work that has been done.
        self.prompts_total = self.tokens_total = self.pairs_total = 0.0
        self.depth_tokens: float = USUAL_DEPTH_TOKENS  # what lies before a computed token, lately
        self._cost = cost
        self._pending: OrderedDict[Run, _Sent] = OrderedDict()
        self._moved_at = 0.0
        self._unassigned_tokens = 0.0  # of vLLM's prompt counter

    @property
    def tokens_per_second(self) -> float:
        """For prompts as long as the recent ones."""
        return 1 / self._cost.tokens_seconds(1, self.depth_tokens)

    @property
    def pending(self) -> KeysView[Run]:
        """Oldest first."""
        return self._pending.keys()

    @property
    def pending_seconds(self) -> float:
        return self._cost.tokens_seconds(self.num_uncached_tokens, self.pairs)

    @property
    def has_long(self) -> bool:
        return any(sent.is_long for sent in self._pending.values())

    def short_seconds(self, rank: int) -> float:
        """The prefill time of the short prompts of this class and higher ones."""
        ahead = (s for run, s in self._pending.items() if run.ticket.rank <= rank and not s.is_long)
        return sum(self._cost.tokens_seconds(sent.num_tokens, sent.pairs) for sent in ahead)

    def age_seconds(self, now: float) -> float:
        """For how long vLLM may have been computing a prompt that it has not finished."""
        return now - self._moved_at if self._pending else 0.0

    def num_overtaken(self) -> int:
        """Pending sequences that one sent after them has passed: vLLM has put them aside."""
        passed = takewhile(lambda run: self._pending[run].overtaken, self._pending)
        return sum(run.ticket.request.num_sequences for run in passed)

    def newest(self, count: int) -> Iterator[tuple[int, float]]:
        """The class and the prefill time of each."""
        for run, sent in islice(reversed(self._pending.items()), max(0, count)):
            yield run.ticket.rank, self._cost.tokens_seconds(sent.num_tokens, sent.pairs)

    def count_sliced(self, run: Run, sign: int) -> None:
        self.num_sliced += sign
        self.num_pending_tokens += sign * _own_tokens(run)

    def sliced(self, begin: int, end: int) -> None:
        """This part of a prompt has been computed. vLLM counts it all, which dates no request."""
        self._unassigned_tokens -= end + 1
        self._computed(1, end - begin, num_pairs(begin, end))

    def sent(self, run: Run, now: float, *, is_long: bool) -> None:
        if not self._pending:
            self._moved_at = now
        begin, end = run.known_tokens, run.ticket.num_prompt_tokens
        pairs = num_pairs(begin, end) / len(run.ticket.request.prompts)
        self._pending[run] = _Sent(end - begin, pairs, is_long)
        self._count(run, self._pending[run], 1)

    def done(self, run: Run, now: float) -> None:
        """It has had its first token."""
        if run not in self._pending:
            return
        passed_long = False
        for earlier, its in takewhile(lambda item: item[0] is not run, self._pending.items()):
            its.overtaken |= earlier.ticket.rank <= run.ticket.rank
            passed_long |= its.is_long
        if not passed_long:  # which would say nothing of how far that one has come
            self._moved_at = now
        sent = self._pending[run]
        self.forget(run)
        self._unassigned_tokens -= _counted_tokens(run)
        self._computed(run.ticket.request.num_sequences, sent.num_tokens, sent.pairs)

    def counted(self, num_prompt_tokens: float, num_cached_tokens: float, now: float) -> list[Run]:
        """vLLM adds a prompt to its counter at the first token, which dates a plain request's.

        A cached prompt may have overtaken others. Those then wait until enough has been computed.
        """
        self._unassigned_tokens = max(0.0, self._unassigned_tokens + num_prompt_tokens)
        computed_tokens = num_prompt_tokens - num_cached_tokens
        plain = takewhile(lambda run: not run.ticket.request.stream, self._pending)
        done: list[Run] = []
        for run in sorted(
            plain, key=lambda run: self._pending[run].num_tokens > 2 * computed_tokens
        ):
            if _counted_tokens(run) > self._unassigned_tokens:
                break
            self.done(run, now)
            done.append(run)
        if not self._pending:
            self._unassigned_tokens = 0.0  # the rest was not ours
        return done

    def forget(self, run: Run) -> bool:
        """Gives whether it was pending."""
        if sent := self._pending.pop(run, None):
            self._count(run, sent, -1)
        return sent is not None

    def _computed(self, num_prompts: int, num_tokens: float, pairs: float) -> None:
        self.prompts_total += num_prompts
        self.tokens_total += num_tokens
        self.pairs_total += pairs
        remembered = self.depth_tokens * DEPTH_MEMORY_TOKENS
        self.depth_tokens = (remembered + pairs) / (DEPTH_MEMORY_TOKENS + num_tokens)

    def _count(self, run: Run, sent: _Sent, sign: int) -> None:
        self.num_pending_sequences += sign * run.ticket.request.num_sequences
        self.num_pending_tokens += sign * _own_tokens(run)
        self.num_uncached_tokens += sign * sent.num_tokens
        self.pairs = self.pairs + sign * sent.pairs if self._pending else 0.0


def _own_tokens(run: Run) -> int:
    return round(run.own_prompt_tokens * run.ticket.request.num_sequences)


def _counted_tokens(run: Run) -> int:
    return run.ticket.num_prompt_tokens * run.ticket.request.n
