"""Which plots the page has."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from kvgate_loadtest.load.record import Entry, Record, Sample, Step
from kvgate_loadtest.report.plot import Axis, Plot, Point, Scale, Series, lay_out
from kvgate_loadtest.results import Objective, Status

_TIME = Axis("seconds into the run")
_CONCURRENCY = Axis("concurrency", Scale.DOUBLING)
_FATES = ("good", "slow", "refused", "gave up", "fault")


@dataclass(frozen=True, slots=True)
class Run:
    name: str
    style: str  # the CSS class that gives it its colour
    record: Record


def fate(entry: Entry, objective: Objective) -> str:
    if entry.is_fault:
        return "fault"
    if entry.status is Status.OK:
        return "good" if objective.is_met(entry) else "slow"
    return "refused" if entry.status is Status.REFUSED else "gave up"


def wait_seconds(entry: Entry) -> float:
    """How long the client waited for its first token, or for the end if none came."""
    return entry.ended - entry.sent if entry.ttft is None else entry.ttft


def comparisons(runs: Sequence[Run]) -> list[Plot]:
    """One line for each run."""
    plots = [
        lay_out(
            "Throughput by concurrency",
            "A ring marks the knee.",
            _CONCURRENCY,
            Axis("output tokens a second"),
            (_steps(run, lambda step: step.output_tokens_per_second) for run in runs),
        ),
        lay_out(
            "First token by concurrency",
            "The 95th percentile. Past the knee, more clients mostly add waiting.",
            _CONCURRENCY,
            Axis("seconds", Scale.LOG),
            (_steps(run, lambda step: step.summary.ttft_p95) for run in runs),
        ),
        lay_out(
            "Goodput",
            "Prompt + 2 x output tokens of good requests, added up as they end.",
            _TIME,
            Axis("tokens"),
            map(_goodput, runs),
        ),
        lay_out(
            "Time to first token",
            "A line ends at the share of requests that were served.",
            Axis("seconds", Scale.LOG),
            Axis("share of all requests", Scale.SHARE),
            map(_first_tokens, runs),
        ),
        lay_out(
            "KV cache in use",
            "From vLLM's metrics. Cached blocks that no request holds count as free.",
            _TIME,
            Axis("share of the cache", Scale.SHARE),
            (_samples(run, lambda sample: sample.kv_usage) for run in runs),
        ),
        lay_out(
            "Waiting inside vLLM",
            "Queued and preempted sequences. A proxy's own queue is not in this.",
            _TIME,
            Axis("sequences", include=[5]),
            (_samples(run, lambda sample: sample.num_waiting) for run in runs),
        ),
    ]
    return [plot for plot in plots if plot]


def ledgers(runs: Sequence[Run]) -> list[Plot]:
    """One plot for each run with a dot for each request, all on the same axes."""
    entries = [entry for run in runs for entry in run.record.requests]
    x = Axis("sent, seconds into the run", include=[entry.sent for entry in entries])
    y = Axis("wait, seconds", Scale.LOG, include=[wait_seconds(entry) for entry in entries])
    plots = (lay_out(run.name, "", x, y, _fates(run.record)) for run in runs)
    return [plot for plot in plots if plot]


def _fates(record: Record) -> list[Series]:
    points: dict[str, list[Point]] = defaultdict(list)
    for entry in record.requests:
        points[fate(entry, record.plan.objective)].append((entry.sent, wait_seconds(entry)))
    return [
        Series(f"{len(points[name]):,} {name}", name.replace(" ", "-"), points[name], False, True)
        for name in _FATES
    ]


def _goodput(run: Run) -> Series:
    good = sorted(filter(run.record.plan.objective.is_met, run.record.requests), key=_ended)
    totals = list(accumulate((entry.good_tokens for entry in good), initial=0))
    points = [*zip([0.0, *map(_ended, good)], totals, strict=True)]
    return Series(run.name, run.style, [*points, (run.record.summary.seconds, totals[-1])])


def _ended(entry: Entry) -> float:
    return entry.ended


def _first_tokens(run: Run) -> Series:
    entries = run.record.requests
    waits = sorted(wait_seconds(entry) for entry in entries if entry.status is Status.OK)
    points = [(wait, count / len(entries)) for count, wait in enumerate(waits, start=1)]
    return Series(run.name, run.style, points)


def _samples(run: Run, read: Callable[[Sample], float | None]) -> Series:
    points = [(s.seconds, value) for s in run.record.samples if (value := read(s)) is not None]
    return Series(run.name, run.style, points)


def _steps(run: Run, read: Callable[[Step], float | None]) -> Series:
    points = [(s.concurrency, value) for s in run.record.steps if (value := read(s)) is not None]
    ring = next((point for point in points if point[0] == run.record.knee), None)
    return Series(run.name, run.style, points, dots=True, ring=ring)
