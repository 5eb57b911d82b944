"""Will the running requests, and one more, fit the cache at their peak?

Sequences decode in step, so the future is counted in tokens generated. At each horizon a request
is either gone, or holds what it holds now and that many more. The sum's mean and variance give a
level that is unlikely to be passed. This is Past-Future (arXiv 2507.10150) with expected values
in place of random draws.
"""

from dataclasses import dataclass

import numpy as np

from kvgate.admission.lengths import AnswerLengths, Floats

_HORIZONS: Floats = np.concatenate(([0.0], np.geomspace(4, 2**18, 44)))
_PREVIOUS: Floats = np.concatenate(([-1.0], _HORIZONS[:-1]))

# An overflow among short answers clears in a few steps; one among long answers stalls a stream for
# seconds. So the margin, in standard deviations, grows with the horizon.
SAFETY_SIGMAS: Floats = np.interp(_HORIZONS, (16, 256), (1.0, 2.5))
# A peak that a request is unlikely to see is no reason to hold it.
MIN_SURVIVAL = 0.05


@dataclass(frozen=True, slots=True)
class Curve:
    """One request's part of the forecast."""

    survival: Floats
    mean: Floats
    variance: Floats
    freed_tokens: float  # what it held, and would free, when the curve was drawn


# tokens generated per sequence, output limit, sequences, tokens freed at its end, forced output
Shape = tuple[float, int, int, float, bool]


def draw_curves(lengths: AnswerLengths, shapes: list[Shape]) -> list[Curve]:
    generated, limit, num_sequences, freed, forced = np.array(shapes, dtype=float).T[:, :, None]
    remaining = np.maximum(limit - generated, 0)
    # A limit between two horizons counts at the later one, so that no peak falls in a gap.
    survival = np.maximum(lengths.survival(generated, _HORIZONS), forced) * (remaining > _PREVIOUS)
    size = freed + num_sequences * np.minimum(_HORIZONS, remaining)
    mean = survival * size
    variance = mean * size * (1 - survival) / num_sequences
    return list(map(Curve, survival, mean, variance, freed[:, 0].tolist()))


class Forecast:
    def __init__(self) -> None:
        self._mean = np.zeros_like(_HORIZONS)
        self._variance = np.zeros_like(_HORIZONS)
        self._freed_tokens = 0.0

    def add(self, curves: list[Curve]) -> None:
        self._mean += np.array([curve.mean for curve in curves]).sum(axis=0)
        self._variance += np.array([curve.variance for curve in curves]).sum(axis=0)
        self._freed_tokens += sum(curve.freed_tokens for curve in curves)

    def remove(self, curve: Curve) -> None:
        self._mean -= curve.mean
        self._variance -= curve.variance
        self._freed_tokens -= curve.freed_tokens

    def peak_tokens(self, held_tokens: int, newcomer: Curve) -> float:
        """The peak while the newcomer runs. Shared blocks are in no curve, so they stay."""
        deviation = np.sqrt(np.abs(self._variance + newcomer.variance))
        level = self._mean + newcomer.mean + SAFETY_SIGMAS * deviation
        peak = float(level[newcomer.survival >= MIN_SURVIVAL].max())
        return held_tokens - self._freed_tokens + peak
