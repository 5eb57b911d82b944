"""The steps of a concurrency sweep, and its knee."""

from collections.abc import Sequence

from kvgate_loadtest.load.record import Entry, Step
from kvgate_loadtest.results import Objective, summarise

KNEE_SHARE = 0.9  # of the best throughput


def levels(highest: int) -> list[int]:
    """1, 2, 4 and so on, and then `highest` itself."""
    return [1 << power for power in range((highest - 1).bit_length())] + [highest]


def measure(concurrency: int, entries: Sequence[Entry], objective: Objective) -> Step:
    summary = summarise(entries, objective)
    seconds = max(entry.ended for entry in entries) - min(entry.sent for entry in entries)
    rate = round(summary.output_tokens / seconds, 1) if seconds else 0.0
    return Step(concurrency=concurrency, output_tokens_per_second=rate, summary=summary)


def knee(steps: Sequence[Step]) -> int | None:
    """The lowest concurrency that comes near the best throughput. None while that still rises."""
    best = max((step.output_tokens_per_second for step in steps), default=0)
    for step in steps[:-1]:
        if step.output_tokens_per_second >= KNEE_SHARE * best > 0:
            return step.concurrency
    return None


def is_past_the_knee(steps: Sequence[Step]) -> bool:
    """Two steps beyond it show the plateau. More would only overload the server."""
    found = knee(steps)
    return found is not None and sum(step.concurrency > found for step in steps) >= 2
