"""Progress on stderr, and a run's figures on stdout."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from kvgate_loadtest.load.plan import Lengths, Plan
from kvgate_loadtest.load.record import Endpoint, Entry, Record
from kvgate_loadtest.load.traffic import Traffic
from kvgate_loadtest.report.figures import STEP_FIGURES, findings
from kvgate_loadtest.report.tables import Row, overall_rows, result_rows
from kvgate_loadtest.report.verdict import Runs, Verdict
from kvgate_loadtest.results import Status

_LOG_LINE_SECONDS = 10
_LENGTHS = {
    Lengths.SEED: "set by `seed`",
    Lengths.FORCED: "forced by `ignore_eos`",
    Lengths.NATURAL: "left to the model",
}


class TerminalDisplay:
    """A bar in a terminal. Elsewhere, such as in a CI log, a line now and then."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}"),
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("looking at the endpoint, and warming it up", total=None)
        self._logged_seconds = 0.0
        self._ended: Counter[Status] = Counter()
        self._in_flight: list[Entry] = []

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def starting(self, plan: Plan, endpoint: Endpoint, traffic: Traffic) -> None:
        self._bar.update(self._task, total=traffic.num_requests)
        _say(
            self._console,
            f"Running `{plan.workload.name}` on {endpoint.model} at {endpoint.url}. "
            f"Answer lengths are {_LENGTHS[plan.lengths]}.",
        )
        for note in traffic.notes:
            _say(self._console, note)
        longest = traffic.shape.longest_request_tokens if traffic.shape else 0
        if endpoint.window and longest > endpoint.window:
            _say(
                self._console,
                f"The longest request has {longest:,} tokens and the window {endpoint.window:,}, "
                "so some will fail. Shorten the prompts to avoid that.",
            )

    def progress(self, seconds: float, ledger: list[Entry]) -> None:
        # Only open and new entries are looked at: a trace's ledger grows to millions.
        ended = self._ended
        entries = self._in_flight + ledger[ended.total() + len(self._in_flight) :]
        ended.update(entry.status for entry in entries if entry.ended)
        self._in_flight = [entry for entry in entries if not entry.ended]
        parts = [f"{seconds:.0f} s", f"{len(self._in_flight)} in flight"]
        parts += [f"{count} {status.replace('_', ' ')}" for status, count in sorted(ended.items())]
        if ledger and ledger[-1].concurrency:
            parts.insert(1, f"concurrency {ledger[-1].concurrency}")
        line = ", ".join(parts)
        if self._console.is_terminal:
            self._bar.update(self._task, description=line, completed=ended.total(), refresh=True)
        elif seconds - self._logged_seconds >= _LOG_LINE_SECONDS:
            self._logged_seconds = seconds
            _say(self._console, line)


def print_record(record: Record) -> None:
    console = Console()
    console.print(_steps_table(record) if record.steps else _tenants_table(record))
    if record.preemptions is not None:
        _say(console, f"vLLM preempted {record.preemptions:,} times.")
    for finding in findings(record):
        _say(console, finding)


def print_comparison(runs: Runs, verdict: Verdict) -> None:
    console = Console()
    console.print(_figures_table(runs, overall_rows(list(runs.values()), ranked=False)))
    for line in (verdict.sentence, *(f"- {each}" for each in verdict.obstacles), verdict.hint):
        if line:
            _say(console, line)


def _tenants_table(record: Record) -> Table:
    tenants = [*record.tenants, *[None] * (len(record.tenants) > 1)]
    rows = result_rows([(record, tenant) for tenant in tenants], ranked=False)
    return _figures_table((tenant or "all" for tenant in tenants), rows)


def _figures_table(headings: Iterable[str], rows: Iterable[Row]) -> Table:
    return _table(["", *headings], ([row.name, *(c.text for c in row.cells)] for row in rows))


def _steps_table(record: Record) -> Table:
    rows = (
        [
            f"{step.concurrency} (knee)"
            if step.concurrency == record.knee
            else f"{step.concurrency}",
            f"{step.output_tokens_per_second:,.0f}",
            *(figure.text(step.summary) for figure in STEP_FIGURES),
        ]
        for step in record.steps
    )
    return _table(["Concurrency", "Output tokens/s", *(f.name for f in STEP_FIGURES)], rows)


def _table(headings: list[str], rows: Iterable[list[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for index, heading in enumerate(headings):
        table.add_column(_plain(heading), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    return table


def _say(console: Console, line: str) -> None:
    console.print(_plain(line), soft_wrap=True)


def _plain(text: str) -> Text:
    """Names and errors come from servers and files: neither markup nor control codes may act."""
    return Text("".join(filter(str.isprintable, text)))
