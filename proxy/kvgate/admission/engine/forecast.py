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

from kvgate.admission.engine.footprint import Footprint
from kvgate.admission.lengths import AnswerLengths, Floats, survival

_HORIZONS: Floats = np.concatenate(([0.0], np.geomspace(4, 2**18, 44)))
_PREVIOUS: Floats = np.concatenate(([-1.0], _HORIZONS[:-1]))

SAFETY_SIGMAS = 2.5
# Where a few requests fill the cache, their deviation is most of it. Leaving that much unused
# would cost more than the preemptions that it prevents.
MAX_MARGIN_SHARE = 0.15
# A peak that a request is unlikely to see is no reason to hold it.
MIN_SURVIVAL = 0.05

# The rows of a curve, each with a value for every horizon. They add up over requests.
_MEAN, _VARIANCE, _MOST, _RELEASED = range(4)


@dataclass(frozen=True, slots=True)
class Curve:
    """One request's part of the forecast: how its room will differ from what it holds now."""

    survival: Floats
    rows: Floats


class Peak(NamedTuple):
    running: float
    with_seats: float  # with the seats that running conversations will leave


class Shape(NamedTuple):
    """One request now. Lengths are those of each of its sequences."""

    generated_tokens: float
    max_tokens: int
    forced_output: bool
    num_sequences: int
    freed_room: float  # if it ended now
    own_tokens: float  # those that it shares with no request before it
    tokens_to_block_end: float  # of the prompt's last block


def draw_curves(
    tables: list[AnswerLengths], shapes: list[Shape], footprint: Footprint
) -> list[Curve]:
    columns = np.array(shapes, dtype=float).T[:, :, None]
    generated, limit, forced, num_sequences, freed, own, to_block_end = columns
    remaining = np.maximum(limit - generated, 0)
    # A limit between two horizons counts at the later one, so that no peak falls in a gap.
    alive = np.maximum(survival(tables, generated, _HORIZONS), forced) * (remaining > _PREVIOUS)
    more = np.minimum(_HORIZONS, remaining)
    tails = footprint.tail(own + more, more > to_block_end)
    size = freed + num_sequences * (footprint.per_token * more + tails - tails[:, :1])
    mean = alive * size
    variance = mean * size * (1 - alive) / num_sequences
    rows = (mean - freed, variance, size * (alive > 0) - freed, freed * (1 - alive))
    return list(map(Curve, alive, np.stack(rows, axis=1)))


class Forecast:
    def __init__(self) -> None:
        self._rows = np.zeros((4, len(_HORIZONS)))
        self._released: dict[str, Floats] = {}  # by tenant, for those whose turns keep seats

    def add(self, curves: list[Curve], seated_tenants: list[str | None], sign: int = 1) -> None:
        self._rows += sign * np.add.reduce([curve.rows for curve in curves])
        for curve, tenant in zip(curves, seated_tenants, strict=True):
            if tenant is not None:
                released = sign * curve.rows[_RELEASED]
                self._released[tenant] = self._released.get(tenant, 0) + released

    def peak(self, held: float, newcomer: Curve, kept: Mapping[str, float], capacity: int) -> Peak:
        """The peak while the newcomer runs, which `held` includes. Shared blocks stay.

        `kept` is the share of each tenant's released blocks that will stay as seats.
        """
        rows = self._rows + newcomer.rows
        margin = SAFETY_SIGMAS * np.sqrt(np.abs(rows[_VARIANCE]))
        change = rows[_MEAN] + np.minimum(margin, MAX_MARGIN_SHARE * capacity)
        level = held + np.minimum(change, rows[_MOST])
        seats = (kept[name] * room for name, room in self._released.items() if name in kept)
        alive = newcomer.survival >= MIN_SURVIVAL
        return Peak(float(level[alive].max()), float((level + sum(seats))[alive].max()))
