"""The figures and findings that both the terminal and the page show, in words."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from kvgate_loadtest.load.plan import Lengths, Questions
from kvgate_loadtest.load.record import Entry, Record
from kvgate_loadtest.load.sweep import KNEE_SHARE
from kvgate_loadtest.results import Status, Summary

UNKNOWN = "\N{EN DASH}"
TIE = 0.02  # figures this close are equal: one run is no more exact than that
_MAX_LAG_SECONDS = 0.25
_NUM_ERRORS_SHOWN = 3
_GOOD_SHARE = 0.95
_MAX_REASON_CHARACTERS = 60


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    value: Callable[[Summary], float | None]
    style: str = ",.0f"
    better: Literal["higher", "lower"] | None = None
    # A short time proves nothing if it was bought by serving less.
    needs_all_served: bool = False

    def text(self, summary: Summary) -> str:
        value = self.value(summary)
        return UNKNOWN if value is None else format(value, self.style)


FIGURES = (
    Figure("Requests", lambda s: s.sent),
    Figure("Served", lambda s: s.ok),
    Figure("Good", lambda s: s.good, better="higher"),
    Figure("Lost, after any retries", lambda s: s.lost, better="lower"),
    Figure("Refused", lambda s: s.refused),
    Figure("Gave up", lambda s: s.gave_up),
    Figure("Failed or cut short", lambda s: s.failed + s.cut_short, better="lower"),
    Figure("Goodput, tokens", lambda s: s.good_tokens, better="higher"),
    Figure("Smooth goodput, tokens", lambda s: s.smooth_tokens, better="higher"),
    Figure("First token p50, s", lambda s: s.ttft_p50, ".3f", "lower"),
    Figure("First token p95, s", lambda s: s.ttft_p95, ".3f", "lower"),
    Figure("Token gap p50, s", lambda s: s.token_gap_p50, ".3f", "lower"),
    Figure("Token gap p95, s", lambda s: s.token_gap_p95, ".3f", "lower"),
    Figure("Stalled streams", lambda s: s.stalled if s.ok else None, better="lower"),
    Figure("Longest stall, s", lambda s: s.stall_max, ".2f"),
    Figure("Time to refuse p50, s", lambda s: s.refusal_p50, ".3f"),
    Figure("Cached share of prompts", lambda s: s.cached_share if s.ok else None, ".0%"),
    Figure("Last request ended, s", lambda s: s.seconds, ".1f", "lower", needs_all_served=True),
)
_STEP_FIGURE_NAMES = (
    "Requests",
    "Good",
    "First token p50, s",
    "First token p95, s",
    "Token gap p95, s",
)
STEP_FIGURES = tuple(figure for figure in FIGURES if figure.name in _STEP_FIGURE_NAMES)


def findings(record: Record) -> list[str]:
    """What a reader should know beside the figures."""
    found = [*record.notes, *_sweep_findings(record)]
    found += [*_answer_findings(record), *_refusal_findings(record), *_fault_findings(record)]
    if record.interrupted:
        found.append("The run was interrupted. Requests that were in flight count as given up.")
    if record.max_lag_seconds > _MAX_LAG_SECONDS:
        found.append(
            f"The load tester itself fell up to {record.max_lag_seconds:.2f} s behind, so "
            "latencies may read high. Give it a core of its own."
        )
    if record.plan.lengths is Lengths.SEED:  # the warm-up proved it, and no real model stops there
        found.append("These figures come from the rig or the simulator, not from a GPU.")
    return found


def _sweep_findings(record: Record) -> list[str]:
    if not any(step.summary.ok for step in record.steps):
        return []
    if record.knee is None:
        last = record.steps[-1].concurrency
        found = [f"No knee yet: throughput was still rising at a concurrency of {last}."]
    else:
        found = [
            f"The knee is at a concurrency of {record.knee}: the lowest that gives "
            f"{KNEE_SHARE:.0%} of the best throughput."
        ]
    good = [s.concurrency for s in record.steps if s.summary.good >= _GOOD_SHARE * s.summary.sent]
    if good:
        found.append(f"The highest step with {_GOOD_SHARE:.0%} of requests good is {max(good)}.")
    return found


def _answer_findings(record: Record) -> list[str]:
    checked = [entry.correct for entry in record.requests if entry.correct is not None]
    if checked:
        return [f"{sum(checked):,} of {len(checked):,} checked answers hold the expected text."]
    asked_for = record.plan.expect or isinstance(record.plan.workload, Questions)
    return ["No answer was checked."] if asked_for else []


def refusals(entries: Iterable[Entry]) -> Counter[str]:
    """By reason: kvgate's outcome, which may be any text, or else the HTTP status."""
    return Counter(_reason(entry) for entry in entries if entry.status is Status.REFUSED)


def _reason(entry: Entry) -> str:
    if entry.http_status == 200:  # the headers had gone before the refusal came
        return "error in the stream"
    return (entry.outcome or f"HTTP {entry.http_status}")[:_MAX_REASON_CHARACTERS]


def _refusal_findings(record: Record) -> list[str]:
    examples = {_reason(e): e.error for e in record.requests if e.status is Status.REFUSED}
    return [
        f"{count:,} refused ({reason}), the last with: {examples[reason]}"
        for reason, count in refusals(record.requests).most_common(_NUM_ERRORS_SHOWN)
    ]


def _fault_findings(record: Record) -> list[str]:
    errors = Counter(entry.error for entry in record.requests if entry.is_fault)
    found = [f"{count:,} x {error}" for error, count in errors.most_common(_NUM_ERRORS_SHOWN)]
    if num_others := sum(count for _, count in errors.most_common()[_NUM_ERRORS_SHOWN:]):
        found.append(f"{num_others:,} more went wrong in other ways: see the record's ledger.")
    return found
