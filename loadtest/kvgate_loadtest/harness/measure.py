"""Runs the yardstick, and sets its figures beside those of another run."""

import json
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import mean

from kvgate_loadtest.harness.simulation import simulate
from kvgate_loadtest.harness.studies import Options, Rows
from kvgate_loadtest.harness.yardstick import ENTRIES, GAINS, Figures

TOLERANCE = 0.03
# Small counts and short waits scatter by more than that, so a figure must also move by this much.
_NOISE = {"stalls": 2.0, "p95": 0.15, "p50": 0.15, "good": 1.0, "time": 0.5}

Change = Callable[[], AbstractContextManager[object]]  # to the core, for the time of a run


def chosen(options: Options) -> list[str]:
    """Those that take minutes run only when they are named."""
    if options.only is None:
        return [name for name, entry in ENTRIES.items() if not entry.is_long]
    return [name for name in ENTRIES if re.search(options.only, name)]


def measure_all(
    names: list[str], options: Options, change: Change = nullcontext
) -> dict[str, Figures]:
    """Each figure is the mean over the seeds."""
    with ProcessPoolExecutor(options.num_processes) as pool:
        return dict(zip(names, pool.map(partial(_measure, options, change), names), strict=True))


def _measure(options: Options, change: Change, name: str) -> Figures:
    entry = ENTRIES[name]
    setup = replace(entry.setup, tenants=None) if options.is_alone else entry.setup
    with change():
        runs = [entry.figures(simulate(entry.traffic(seed), setup)) for seed in options.seeds]
    return {key: mean(run[key] for run in runs) for key in runs[0]}


def verdict(figure: str, before: float, after: float) -> int:
    """1 if it has become measurably better, and -1 if worse."""
    kind = figure.rpartition(" ")[2]
    if abs(after - before) <= max(TOLERANCE * before, _NOISE.get(kind, 0.0)):
        return 0
    return 1 if (after > before) == (kind in GAINS) else -1


def yardstick(options: Options) -> Rows:
    """Every workload, engine and habit. --save keeps the figures, and --against compares."""
    before = json.loads(options.against.read_text())["figures"] if options.against else {}
    found = measure_all(chosen(options), options)
    if options.save:
        options.save.write_text(json.dumps({"version": 1, "figures": found}, indent=1))
    yield "Run", "Figures"
    for name, figures in found.items():
        cells = (_cell(key, before.get(name, {}).get(key), now) for key, now in figures.items())
        yield name, "; ".join(cells)


def _cell(figure: str, before: float | None, after: float) -> str:
    text = f"{figure} {number(after)}"
    if before is None or number(before) == number(after):
        return text
    mark = ("", ", better", ", WORSE")[verdict(figure, before, after)]
    return f"{text} (was {number(before)}{mark})"


def number(value: float) -> str:
    return f"{value / 1000:.0f}k" if value >= 100_000 else f"{value:.{3 if value < 100 else 5}g}"
