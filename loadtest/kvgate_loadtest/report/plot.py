"""Lays a plot out in pixels. The page's template draws it as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

Point = tuple[float, float]

WIDTH, HEIGHT = 520, 280
LEFT, RIGHT, TOP, BOTTOM = 68, 504, 12, 236  # the edges of the area that holds the data
_NUM_TICKS = 5
_LOG_FLOOR = 1e-3  # a log axis cannot show 0


class Scale(Enum):
    LINEAR = auto()  # from 0
    SHARE = auto()  # from 0% to 100%
    LOG = auto()
    DOUBLING = auto()


@dataclass(frozen=True, slots=True)
class Axis:
    title: str
    scale: Scale = Scale.LINEAR
    include: Sequence[float] = ()  # values to leave room for, so that several plots match


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    style: str  # a CSS class
    points: Sequence[Point]
    line: bool = True
    dots: bool = False
    ring: Point | None = None  # a point to single out


@dataclass(frozen=True, slots=True)
class Plot:
    """Every position is in pixels."""

    title: str
    note: str
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]


def lay_out(title: str, note: str, x: Axis, y: Axis, series: Iterable[Series]) -> Plot | None:
    """None if there is nothing to draw."""
    drawn = [one for one in series if one.points]
    if not drawn:
        return None
    across = _Ruler(x, [point[0] for one in drawn for point in one.points], LEFT, RIGHT)
    up = _Ruler(y, [point[1] for one in drawn for point in one.points], BOTTOM, TOP)

    def place(point: Point) -> Point:
        return across.place(point[0]), up.place(point[1])

    placed = [
        Series(
            one.name,
            one.style,
            list(dict.fromkeys(map(place, one.points))),  # a long run repeats many pixels
            one.line,
            one.dots,
            one.ring and place(one.ring),
        )
        for one in drawn
    ]
    return Plot(title, note, x.title, y.title, across.ticks(), up.ticks(), placed)


class _Ruler:
    def __init__(self, axis: Axis, values: list[float], start: int, end: int) -> None:
        self._scale, self._start, self._end = axis.scale, start, end
        self._marks = _marks(axis.scale, [*values, *axis.include])

    def place(self, value: float) -> float:
        low, high = self._marks[0], self._marks[-1]
        value = min(max(value, low), high)
        if self._scale in (Scale.LOG, Scale.DOUBLING):
            value, low, high = math.log(value), math.log(low), math.log(high)
        return (
            round(2 * (self._start + (value - low) / (high - low) * (self._end - self._start))) / 2
        )

    def ticks(self) -> list[tuple[float, str]]:
        return [(self.place(mark), _label(mark, self._scale)) for mark in self._marks]


def _marks(scale: Scale, values: list[float]) -> list[float]:
    """At least two round values that span all of `values`."""
    if scale is Scale.SHARE:
        return [0, 0.25, 0.5, 0.75, 1]
    if scale is Scale.LINEAR:
        highest = max(values) if max(values) > 0 else _NUM_TICKS
        unit = 10 ** math.floor(math.log10(highest / _NUM_TICKS))
        step = next(unit * m for m in (1, 2, 5, 10) if unit * m * (_NUM_TICKS + 1) >= highest)
        return [step * index for index in range(math.ceil(highest / step) + 1)]
    base, log = (10.0, math.log10) if scale is Scale.LOG else (2.0, math.log2)
    low = math.floor(log(max(min(values), _LOG_FLOOR)))
    high = max(math.ceil(log(max(*values, _LOG_FLOOR))), low + 1)
    return [base**power for power in range(low, high + 1)]


def _label(mark: float, scale: Scale) -> str:
    if scale is Scale.SHARE:
        return f"{mark:.0%}"
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if mark >= size and scale is not Scale.DOUBLING:
            return f"{mark / size:g}{suffix}"
    return f"{mark:g}"
