"""How long one tenant's answers are, learned while they run.

Short answers finish first, so finished ones alone would understate the lengths. Instead each range
of lengths counts the answers that reached it and those that ended in it, as a life table does. A
running, aborted or cut-off answer counts for the part of a range that it has covered.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_EDGES: Floats = np.concatenate(([0.0], np.geomspace(4, 2**21, 58)))
_STARTS, _WIDTHS = _EDGES[:-1], np.diff(_EDGES)

# The prior is log-normal and worth one answer. It errs long: short answers correct it within
# seconds, while long ones show themselves only when the cache is already overcommitted.
PRIOR_MEDIAN_TOKENS = 1250
PRIOR_SIGMA = 0.8
# Evidence fades by 1/e over this many starts and ends, so that a change of workload shows.
MEMORY_EVENTS = 200
# When far fewer answers end than expected, the workload has changed, and most evidence is dropped.
CHANGED_RATE = 0.25
SURPRISE_LOG_ODDS = 7.0
KEPT_AFTER_SURPRISE = 0.05


def _prior_ends() -> Floats:
    spread = PRIOR_SIGMA * math.sqrt(2)
    alive = [math.erfc(math.log(edge / PRIOR_MEDIAN_TOKENS) / spread) / 2 for edge in _EDGES[1:]]
    return np.array([1 - after / before for before, after in pairwise([1.0, *alive])])


_PRIOR_ENDS = _prior_ends()


class AnswerLengths:
    def __init__(self) -> None:
        self._reached = np.zeros_like(_WIDTHS)
        self._ends = np.zeros_like(_WIDTHS)
        self._end_chances = _PRIOR_ENDS
        self._log_odds = 0.0
        self.hazard = np.zeros_like(_EDGES)  # cumulative, at each edge
        self._median_tokens = 0.0
        self._num_events = 0.0
        # Reports are folded in together, which keeps array work off the request path.
        self._spans: list[tuple[float, float]] = []
        self._lengths: list[float] = []
        self._num_starts = 0
        self.update()

    def started(self) -> None:
        self._num_starts += 1

    def advanced(self, from_tokens: float, to_tokens: float) -> None:
        """An answer grew. It may also shrink, when the truth replaces an estimate."""
        self._spans.append((from_tokens, to_tokens))

    def ended(self, num_tokens: float) -> None:
        """An answer came to its own end at this length."""
        self._lengths.append(num_tokens)
        # While evidence is thin, each answer matters at once.
        if len(self._lengths) > self._num_events / 8:
            self.update()

    def update(self) -> None:
        num_events = self._num_starts + len(self._lengths)
        reached, ends = self._take_reports()
        kept = math.exp(-num_events / MEMORY_EVENTS)
        if self._is_surprised(float(reached @ self._end_chances), ends.sum()):
            kept *= KEPT_AFTER_SURPRISE
        self._num_events = self._num_events * kept + num_events
        self._ends = self._ends * kept + ends
        self._reached = np.maximum(self._reached * kept + reached, self._ends)
        self._end_chances = (self._ends + _PRIOR_ENDS) / (self._reached + 1)
        self.hazard[1:] = -np.cumsum(np.log1p(-self._end_chances))
        self._median_tokens = float(np.interp(math.log(2), self.hazard, _EDGES))

    def typical_tokens(self, max_tokens: int, generated_tokens: int = 0) -> int:
        """How many more an answer has that is this far along."""
        median = self._median_tokens
        if generated_tokens:
            hazard = np.interp(generated_tokens, _EDGES, self.hazard) + math.log(2)
            median = float(np.interp(hazard, self.hazard, _EDGES)) - generated_tokens
        return min(max_tokens, math.ceil(median))

    def _take_reports(self) -> tuple[Floats, Floats]:
        """For each range: the answers that have reached it, and ended in it, since last time."""
        tokens, ends = np.zeros_like(_WIDTHS), np.zeros_like(_WIDTHS)
        if self._spans:
            inside = np.clip(np.array(self._spans)[:, :, None] - _STARTS, 0, _WIDTHS).sum(axis=0)
            tokens += inside[1] - inside[0]
        if self._lengths:
            ranges = np.searchsorted(_EDGES[1:-1], self._lengths)
            np.add.at(ends, ranges, 1)
            np.add.at(tokens, ranges, _EDGES[ranges + 1] - self._lengths)
        self._spans, self._lengths, self._num_starts = [], [], 0
        return tokens / _WIDTHS, ends

    def _is_surprised(self, expected_ends: float, num_ends: float) -> bool:
        """A CUSUM test: the log odds that answers now end at a fraction of the learned rate."""
        evidence = (1 - CHANGED_RATE) * expected_ends + math.log(CHANGED_RATE) * num_ends
        self._log_odds = max(0.0, self._log_odds + evidence)
        if self._log_odds < SURPRISE_LOG_ODDS:
            return False
        self._log_odds = 0.0
        return True


def survival(tables: Sequence[AnswerLengths], generated: Floats, horizons: Floats) -> Floats:
    """The chance that answers this far along (a column) outlast each horizon (a row, from 0).

    Each answer has its own tenant's table. They are laid end to end and read in one call, so that
    many tenants cost no more than one.
    """
    numbers = {table: number for number, table in enumerate(dict.fromkeys(tables))}
    stride = 2 * _EDGES[-1]
    edges = (stride * np.arange(len(numbers))[:, None] + _EDGES).ravel()
    offsets = stride * np.array([numbers[table] for table in tables])[:, None]
    lengths = offsets + np.minimum(generated + horizons, _EDGES[-1])
    hazard = np.interp(lengths, edges, np.concatenate([table.hazard for table in numbers]))
    return np.asarray(np.exp(hazard[:, :1] - hazard))
