"""The tables of a comparison, with a column for each run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kvgate_loadtest.load.plan import Plan, Questions, Trace
from kvgate_loadtest.load.record import Record, Replica
from kvgate_loadtest.report.figures import FIGURES, TIE, UNKNOWN, Figure, refusals
from kvgate_loadtest.results import Summary
from kvgate_loadtest.workloads.shape import Spread

_NUM_REASONS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    best: bool = False


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    cells: list[Cell]

    @property
    def differs(self) -> bool:
        return len({cell.text for cell in self.cells}) > 1


def figure_rows(summaries: Sequence[Summary | None], *, ranked: bool = True) -> list[Row]:
    """None stands for a run without this tenant. Only if `ranked` is any cell the best."""
    figures = FIGURES if ranked else [replace(figure, better=None) for figure in FIGURES]
    return [Row(figure.name, _cells(figure, summaries)) for figure in figures]


def result_rows(columns: Sequence[tuple[Record, str | None]], *, ranked: bool) -> list[Row]:
    """The figures, and refusals by reason. A column is a run's tenant, or with None all of it."""
    summaries = [r.summary if tenant is None else r.tenants.get(tenant) for r, tenant in columns]
    counts = [
        refusals(entry for entry in record.requests if tenant in (None, entry.tenant))
        for record, tenant in columns
    ]
    reasons = [reason for reason, _ in sum(counts, Counter[str]()).most_common()]
    groups = {reason: [reason] for reason in reasons[:_NUM_REASONS_SHOWN]}
    if others := reasons[_NUM_REASONS_SHOWN:]:
        groups["other reasons"] = others
    by_reason = [
        Row(
            f"Refused: {name}",
            [
                Cell(_text(summary and sum(count[reason] for reason in group)))
                for summary, count in zip(summaries, counts, strict=True)
            ],
        )
        for name, group in groups.items()
    ]
    rows = figure_rows(summaries, ranked=ranked)
    place = 1 + [row.name for row in rows].index("Refused")
    return [*rows[:place], *by_reason, *rows[place:]]


def overall_rows(records: Sequence[Record], *, ranked: bool) -> list[Row]:
    rows = result_rows([(record, None) for record in records], ranked=ranked)
    return [*rows, Row("Preemptions in vLLM", [Cell(_text(r.preemptions)) for r in records])]


def _cells(figure: Figure, summaries: Sequence[Summary | None]) -> list[Cell]:
    contenders = {
        index: value
        for index, summary in enumerate(summaries)
        if summary and (summary.ok == summary.sent or not figure.needs_all_served)
        if figure.better and (value := figure.value(summary)) is not None
    }
    top = (max if figure.better == "higher" else min)(contenders.values(), default=0)
    best = {index for index, value in contenders.items() if abs(value - top) <= TIE * top}
    return [
        Cell(figure.text(summary) if summary else UNKNOWN, index in best and best != {*contenders})
        for index, summary in enumerate(summaries)
    ]


def setup_rows(records: Sequence[Record]) -> list[Row]:
    facts = [dict(_facts(record)) for record in records]
    rows = [Row(name, [Cell(_text(one[name])) for one in facts]) for name in facts[0]]
    return [row for row in rows if any(cell.text != UNKNOWN for cell in row.cells)]


def _facts(record: Record) -> Iterator[tuple[str, object]]:
    def of_replicas(read: Callable[[Replica], object]) -> str | None:
        texts = [_text(read(replica)) for replica in record.endpoint.replicas]
        return "; ".join(texts if len(set(texts)) > 1 else texts[:1]) or None

    plan, endpoint, shape = record.plan, record.endpoint, record.shape
    yield "Workload", _workload(plan)
    yield "Streamed", not plan.plain
    yield "Retries", plan.retries
    yield "Sends vLLM's priority", plan.priority
    yield "Answer lengths", plan.lengths.value
    yield "Good: first token; stall, s", f"{plan.ttft_seconds:g}; {plan.stall_seconds:g}"
    yield "Expected text", plan.expect
    yield "Prompt tokens: p50; p95; max", shape and _spread(shape.prompt_tokens)
    yield "Answer tokens: p50; p95; max", shape and _spread(shape.answer_tokens)
    yield "Prompt tokens that repeat", shape and f"{shape.shared_share:.0%}"
    yield "Endpoint", endpoint.url
    yield "Model", endpoint.model
    yield "Weights", endpoint.root
    yield "Revision", record.given.revision
    yield "Precision", record.given.precision
    yield "GPUs", record.given.gpus
    yield "Window, tokens", endpoint.window
    yield "vLLM engines", sum(replica.num_engines for replica in endpoint.replicas) or None
    yield "KV cache of each, tokens", of_replicas(lambda replica: replica.kv_cache_tokens)
    yield "Full windows that fit in it", of_replicas(lambda replica: replica.max_concurrency)
    yield "Block size, tokens", of_replicas(lambda replica: replica.block_size)
    yield "KV cache type", of_replicas(lambda replica: replica.cache_dtype)
    yield "Prefix caching", of_replicas(lambda replica: replica.prefix_caching)
    yield "vLLM version", of_replicas(lambda replica: replica.version)
    yield "Load tester", f"kvgate {record.kvgate_version}, Python {record.python_version}"


def _workload(plan: Plan) -> str:
    workload = plan.workload
    options = workload.model_dump(
        exclude={"name", "source"}, exclude_defaults=True, exclude_none=True
    )
    words = [workload.name]
    if isinstance(workload, Trace | Questions):
        words.append(f"{workload.source.name} ({workload.source.sha256[:8]})")
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        words.append(flag if value is True else f"{flag} {value}")
    return " ".join(words)


def _spread(spread: Spread) -> str:
    return f"{spread.median:,}; {spread.p95:,}; {spread.longest:,}"


def _text(value: object) -> str:
    match value:
        case None:
            return UNKNOWN
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.2f}"
    return str(value)
