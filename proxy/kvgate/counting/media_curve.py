"""What media of one kind cost by their size, fitted to what vLLM charged for whole requests.

Most models charge a fixed part, and a part that follows one measure of the size
between a floor and a cap. So each measure is tried with each floor and cap, the two parts are found
by least squares, and the candidate that explains the recent requests best is kept.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgate.api.media_headers import Size

Floats = NDArray[np.floating[Any]]

_MAX_SIZES = 64  # in all the requests that are remembered, unless the last alone has more
_TILE_PIXELS = (336, 384, 448, 512, 560)
_GRID_TILE_PIXELS = 448
_GRIDS = np.array(
    [(n // rows, rows) for n in range(1, 13) for rows in range(1, 13) if n % rows == 0]
)
_NUM_KNEES = 12
_FADE = 0.85  # a request weighs this much of the one after it
# A few requests fit many candidates, so each floor, cap or rarer measure must earn its place by
# lowering the mean squared error by this much.
_PENALTY = 0.02**2
_REFIT_ERROR = 0.03
_CLEAR_ERROR = 0.25
_NEAR = 2  # sizes within this factor of each other cannot differ many times in cost


@dataclass(frozen=True, slots=True)
class _Fit:
    measure: int
    floor: float
    cap: float
    fixed: float
    rate: float


@dataclass(frozen=True, slots=True)
class _Charge:
    tokens: float
    is_clear: bool  # it shows what each of its sizes costs, and not only their sum


class Curve:
    def __init__(self) -> None:
        # By how many media of each size a request had. The most recent is last.
        self._charges: dict[frozenset[tuple[Size, int]], _Charge] = {}
        self._fit: _Fit | None = None
        self._volumes: Floats = np.empty(0)

    def tokens(self, size: Size) -> float:
        """Only after `learn`."""
        if charge := self._charges.get(frozenset({(size, 1)})):
            return charge.tokens
        return float(self._fitted([size])[0])

    def has_shown(self, size: Size) -> bool:
        """Whether vLLM has charged for a size near this one, or for a smaller and a larger one."""
        ratios = self._volumes / _volume(size)
        return bool((ratios <= _NEAR).any() and (ratios >= 1 / _NEAR).any())

    def learn(self, sizes: list[Size], tokens: float) -> None:
        counts = Counter(sizes)
        if len(counts) == 1:
            counts, tokens = Counter(sizes[:1]), tokens / len(sizes)
        expected = float(self._fitted(list(counts)) @ list(counts.values())) if self._fit else 0
        error = abs(expected / tokens - 1)
        key = frozenset(counts.items())
        before = self._charges.pop(key, None)
        self._charges[key] = _Charge(tokens, is_clear=len(counts) == 1 or error < _CLEAR_ERROR)
        num_sizes = sum(map(len, self._charges))
        while num_sizes > _MAX_SIZES and len(self._charges) > 1:
            num_sizes -= len(oldest := next(iter(self._charges)))
            del self._charges[oldest]
        clear = [key for key, charge in self._charges.items() if charge.is_clear]
        self._volumes = np.array([_volume(size) for key in clear for size, _ in key])
        if error > _REFIT_ERROR and not (before and before.tokens == tokens):
            self._fit = self._best_fit()

    def _fitted(self, sizes: list[Size]) -> Floats:
        fit = self._fit
        assert fit is not None
        values: Floats = _measures(sizes)[fit.measure].clip(fit.floor, fit.cap)
        return fit.fixed + fit.rate * values

    def _best_fit(self) -> _Fit:
        sizes, counts = zip(*(pair for key in self._charges for pair in key), strict=True)
        starts = np.cumsum([0, *map(len, self._charges)])[:-1]
        tokens = np.array([charge.tokens for charge in self._charges.values()])
        weights = _FADE ** np.arange(len(tokens))[::-1]
        weights /= weights.sum()
        # Each request is divided by its charge, so that errors are relative and the target is 1.
        ones = np.add.reduceat(counts, starts) / tokens
        fixed = (weights @ ones) / (weights @ ones**2)
        best, least = _Fit(0, 0, 0, fixed, 0), weights @ (fixed * ones - 1) ** 2

        lows, highs = np.triu_indices(_NUM_KNEES, 1)
        num_knees = (lows > 0).astype(int) + (highs < _NUM_KNEES - 1)
        for measure, values in enumerate(_measures(list(sizes))):
            knees = np.geomspace(values.min(), values.max(), _NUM_KNEES)
            knees[0], knees[-1] = 0, np.inf
            clipped = values.clip(knees[lows, None], knees[highs, None])
            sums = np.add.reduceat(clipped * counts, starts, axis=1) / tokens
            fixeds, rates = _least_squares(ones, sums, weights)
            errors = (fixeds[:, None] * ones + rates[:, None] * sums - 1) ** 2 @ weights
            errors += _PENALTY * (num_knees + (2 if measure else 0.5))
            if errors[i := errors.argmin()] < least:
                least = errors[i]
                best = _Fit(measure, knees[lows[i]], knees[highs[i]], fixeds[i], rates[i])
        return best


def _least_squares(ones: Floats, sums: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The fixed part and the rate for each row of `sums`. Neither is negative."""
    oo, os, ss = weights @ ones**2, sums @ (weights * ones), sums**2 @ weights
    o, s = weights @ ones, sums @ weights
    determinant = np.maximum(oo * ss - os**2, 1e-9 * oo * ss)
    fixed = ((o * ss - s * os) / determinant).clip(0, o / oo)
    return fixed, ((s - fixed * os) / ss).clip(0)


def _volume(size: Size) -> float:
    return size.length * size.width * size.height


def _measures(sizes: list[Size]) -> Floats:
    """A row for each thing that a model may charge by, the most common first."""
    length, width, height = np.array(sizes, float).T
    area = width * height
    # A model that scales every image to one edge charges by the shape alone.
    shape = np.maximum(width, height) / np.minimum(width, height)
    tiles = [np.ceil(width / edge) * np.ceil(height / edge) for edge in _TILE_PIXELS]
    return np.array([length * area, area, length, shape, 1 / shape, *tiles, _grid(width, height)])


def _grid(width: Floats, height: Floats) -> Floats:
    """The tiles of the grid that is closest in shape, and a thumbnail, as in InternVL.

    Of grids with the same shape, they take the largest that the image half fills.
    """
    num_tiles = _GRIDS.prod(axis=1)
    misfit = np.abs((width / height)[:, None] - _GRIDS[:, 0] / _GRIDS[:, 1])
    is_closest = misfit == misfit.min(axis=1, keepdims=True)
    is_filled = (width * height)[:, None] > num_tiles * _GRID_TILE_PIXELS**2 / 2
    largest = (num_tiles * (is_closest & is_filled)).max(axis=1)
    chosen: Floats = np.maximum(num_tiles[is_closest.argmax(axis=1)], largest)
    return chosen + (chosen > 1)
