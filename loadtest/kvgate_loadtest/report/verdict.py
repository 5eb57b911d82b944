"""Which of several runs was better, in one sentence, or why they cannot be ranked."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from kvgate_loadtest.load.plan import Questions, Source, Sweep, Trace
from kvgate_loadtest.load.record import Record
from kvgate_loadtest.load.sweep import is_past_the_knee
from kvgate_loadtest.report.figures import TIE

Runs = dict[str, Record]  # by name


@dataclass(frozen=True, slots=True)
class Verdict:
    sentence: str  # empty for a single run
    obstacles: tuple[str, ...] = ()  # what makes the runs not comparable
    hint: str = ""
    has_like_totals: bool = True  # sweeps that end at different steps have not

    @property
    def comparable(self) -> bool:
        return not self.obstacles

    @property
    def ranks_totals(self) -> bool:
        return self.comparable and self.has_like_totals


@dataclass(frozen=True, slots=True)
class _Measure:
    value: Callable[[Record], float | None]
    phrase: str
    style: str = ",.0f"
    sign: int = 1  # -1 if lower is better
    margin: float = TIE  # a lead must pass this share of the leader's figure,
    floor: float = 0  # and this amount, so that noise decides nothing

    def leads(self, one: Record, other: Record) -> bool:
        mine, theirs = self.value(one), self.value(other)
        if mine is None or theirs is None:
            return False
        return self.sign * (mine - theirs) > max(self.margin * mine, self.floor)

    def text(self, one: Record, other: Record) -> str:
        mine, theirs = (format(self.value(record), self.style) for record in (one, other))
        return f"{self.phrase} ({mine} against {theirs})"


def _wrong_share(record: Record) -> float | None:
    checked = [entry.correct for entry in record.requests if entry.correct is not None]
    return checked.count(False) / len(checked) if checked else None


def _best_throughput(record: Record) -> float | None:
    return max((step.output_tokens_per_second for step in record.steps), default=None)


def _lost(record: Record) -> int:
    summary = record.summary
    if summary.lost is not None:
        return summary.lost
    num_retries = sum(entry.attempt > 0 for entry in record.requests)  # in an older record
    return summary.sent - summary.ok - num_retries


def _finish_seconds(record: Record) -> float | None:
    """Finishing early by serving less is no merit."""
    return None if _lost(record) or record.steps else record.summary.seconds


# In order: the first on which runs differ decides.
_STEP_MEASURES = (
    _Measure(_wrong_share, "a smaller share of wrong answers", ".1%", -1),
    _Measure(_best_throughput, "more output tokens a second at its best step"),
)
_MEASURES = (
    *_STEP_MEASURES,
    _Measure(lambda record: record.summary.good_tokens, "more tokens of goodput"),
    _Measure(_lost, "fewer lost requests", sign=-1),
    _Measure(_finish_seconds, "fewer seconds to finish", ".1f", -1, 0.05, 0.5),
    _Measure(
        lambda r: r.summary.ttft_p95, "fewer seconds to a first token at p95", ".2f", -1, 0.1, 0.05
    ),
    _Measure(
        lambda r: r.summary.token_gap_p95,
        "fewer seconds between tokens at p95",
        ".3f",
        -1,
        0.1,
        0.005,
    ),
)


def judge(runs: Runs) -> Verdict:
    if len(runs) < 2:
        return Verdict("")
    if obstacles := tuple(_obstacles(runs)):
        hint = _last_shared_step(runs) if len(obstacles) == 1 else ""
        return Verdict("These runs are not comparable, so none is marked as best.", obstacles, hint)
    if not any(record.summary.ok for record in runs.values()):
        return Verdict("No run was better: none served a request.")
    if hint := _last_shared_step(runs):
        sentence = _ranking(runs, _STEP_MEASURES)
        tie = "No run was clearly better: their best steps are close."
        return Verdict(sentence or tie, hint=hint, has_like_totals=False)
    tie = "No run was clearly better: goodput, lost requests and latencies are all close."
    return Verdict(_ranking(runs, _MEASURES) or tie)


def _ranking(runs: Runs, measures: Sequence[_Measure]) -> str:
    """Empty if none leads."""
    leaders, lead = list(runs), None
    for measure in measures:
        beaten = [n for n in leaders if any(measure.leads(runs[m], runs[n]) for m in leaders)]
        if beaten:
            leaders = [name for name in leaders if name not in beaten]
            lead = measure, beaten
    if lead is None:
        return ""
    measure, beaten = lead

    def score(name: str) -> float:
        value = measure.value(runs[name])
        return -math.inf if value is None else measure.sign * value

    winner, rival = max(leaders, key=score), max(beaten, key=score)
    reason = measure.text(runs[winner], runs[rival])
    if len(runs) == 2:
        sentence = f"{_quoted(winner)} was better than {_quoted(rival)}, with {reason}"
    else:
        verb = "was best" if len(leaders) == 1 else "were best, and close"
        names = " and ".join(map(_quoted, leaders))
        sentence = f"{names} {verb}, ahead of {_quoted(rival)} with {reason}"
    for measure in measures:  # a win must not hide its price
        if measure.leads(runs[rival], runs[winner]):
            price = measure.text(runs[rival], runs[winner])
            return f"{sentence}, though {_quoted(rival)} had {price}."
    return f"{sentence}."


def _obstacles(runs: Runs) -> Iterator[str]:
    def differing(what: str, read: Callable[[Record], str]) -> Iterator[str]:
        texts = {name: read(record) for name, record in runs.items()}
        if len(set(texts.values())) > 1:
            yield f"{what}: {_listed(texts)}."

    def flag(name: str, value: Callable[[Record], object]) -> Iterator[str]:
        return differing(f"--{name.replace('_', '-')} differs", lambda r: _setting(value(r)))

    records = list(runs.values())
    if kinds := list(differing("The workloads differ", lambda r: r.plan.workload.name)):
        yield from kinds
    elif not _replay_the_same(records):
        # A sweep's --concurrency is only a cap: the steps that it ran are what counts.
        is_sweep = isinstance(records[0].plan.workload, Sweep)
        skipped = {"name", "source", *["concurrency"] * is_sweep}
        options = [
            obstacle
            for name in type(records[0].plan.workload).model_fields
            if name not in skipped
            for obstacle in flag(name, attrgetter(f"plan.workload.{name}"))
        ]
        yield from options or _file_obstacles(runs)
        if not all(record.steps and _was_free(record, records) for record in records):
            yield from differing("The sweeps end at different steps", _last_step)
    yield from differing(
        "Plain replies have no early first token and no stalls, as streams do",
        lambda record: "plain" if record.plan.plain else "streamed",
    )
    for name in ("retries", "lengths", "ttft_seconds", "stall_seconds", "expect"):
        yield from flag(name, attrgetter(f"plan.{name}"))
    for name, record in runs.items():
        if record.interrupted:
            yield f"{_quoted(name)} was interrupted."


def _was_free(sweep: Record, sweeps: Sequence[Record]) -> bool:
    """Whether it found its plateau, or could have gone as far as any of the others did."""
    workload, furthest = sweep.plan.workload, max(s.concurrency for r in sweeps for s in r.steps)
    has_room = isinstance(workload, Sweep) and workload.concurrency >= furthest
    return has_room or is_past_the_knee(sweep.steps)


def _replay_the_same(records: Sequence[Record]) -> bool:
    """Whether all are traces that gave the same requests, whatever their files and options."""
    digests = {getattr(_source(record), "traffic_sha256", None) for record in records}
    return len(digests) == 1 and None not in digests


def _file_obstacles(runs: Runs) -> Iterator[str]:
    sources = {name: source for name, record in runs.items() if (source := _source(record))}
    digests = {source.traffic_sha256 for source in sources.values()} - {None}
    if len(digests) > 1 or len({source.sha256 for source in sources.values()}) > 1:
        names = {name: source.name for name, source in sources.items()}
        yield f"The files' contents differ: {_listed(names)}."


def _source(record: Record) -> Source | None:
    workload = record.plan.workload
    return workload.source if isinstance(workload, Trace | Questions) else None


def _last_step(record: Record) -> str:
    return f"a concurrency of {record.steps[-1].concurrency}" if record.steps else "no step"


def _last_shared_step(runs: Runs) -> str:
    """What sweeps that differ only in their last steps can still be compared on."""
    if len({_last_step(record) for record in runs.values()}) == 1:
        return ""
    rates = {
        name: {step.concurrency: step.output_tokens_per_second for step in record.steps}
        for name, record in runs.items()
    }
    if not (shared := set.intersection(*map(set, rates.values()))):
        return ""
    texts = {name: f"{rate[max(shared)]:,.0f}" for name, rate in rates.items()}
    return (
        "They end at different steps, so compare their steps and not their totals. At a "
        f"concurrency of {max(shared)}, the highest that they share, output tokens a second were "
        f"{_listed(texts)}."
    )


def _setting(value: object) -> str:
    if value is None or isinstance(value, bool):
        return "set" if value else "not set"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _listed(texts: dict[str, str]) -> str:
    return ", ".join(f"{text} in {_quoted(name)}" for name, text in texts.items())


def _quoted(name: str) -> str:
    return f'"{name}"'
