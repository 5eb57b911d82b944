"""Will the running requests, and one more, fit the cache at their peak?

Sequences decode in step, so the future is counted in tokens generated. At each horizon a request
is either gone, or holds what it holds now and that many more. The sum's mean and variance give a
level that is unlikely to be passed. This is Past-Future (arXiv 2507.10150) with expected values
in place of random draws.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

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


class Peak(NamedTuple):
    running_tokens: float
    with_seats_tokens: float  # with the seats that running conversations will leave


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
        self._gone: dict[str, Floats] = {}  # by tenant: what it holds now, and will have released

    def add(self, tenant: str, curves: list[Curve], sign: int = 1) -> None:
        freed = np.array([sign * curve.freed_tokens for curve in curves])
        self._mean += sign * np.array([curve.mean for curve in curves]).sum(axis=0)
        self._variance += sign * np.array([curve.variance for curve in curves]).sum(axis=0)
        self._freed_tokens += freed.sum()
        gone = freed @ (1 - np.array([curve.survival for curve in curves]))
        self._gone[tenant] = self._gone.get(tenant, 0) + gone

    def remove(self, tenant: str, curve: Curve) -> None:
        self.add(tenant, [curve], -1)

    def peak_tokens(self, held_tokens: int, newcomer: Curve, kept: Mapping[str, float]) -> Peak:
        """The peak while the newcomer runs. Shared blocks are in no curve, so they stay.

        `kept` is the share of each tenant's released blocks that will stay as seats.
        """
        deviation = np.sqrt(np.abs(self._variance + newcomer.variance))
        level = held_tokens - self._freed_tokens + self._mean + newcomer.mean
        level += SAFETY_SIGMAS * deviation
        seated = level + sum(share * self._gone.get(tenant, 0) for tenant, share in kept.items())
        alive = newcomer.survival >= MIN_SURVIVAL
        return Peak(float(level[alive].max()), float(seated[alive].max()))
