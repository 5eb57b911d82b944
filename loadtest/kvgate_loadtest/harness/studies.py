"""Experiments on the policy. Each yields the rows of a table, the headings first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from kvgate.admission import Priority, TenantPolicy
from kvgate_loadtest.harness.engines import HUGE_CACHE, LONG_WINDOW
from kvgate_loadtest.harness.simulation import Report, Setup, simulate
from kvgate_loadtest.results import Result, Status, summarise, summarise_by_tenant
from kvgate_loadtest.sim.engine import EngineConfig
from kvgate_loadtest.workloads import RIG_WORKLOADS, Conversation, Sizes, Span, Turn, build

Rows = Iterator[tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class Options:
    seeds: range
    cases: range  # the seeds of the search's cases
    recording: Path | None  # of agent conversations
    only: str | None = None  # a pattern for the names of the yardstick's runs
    is_alone: bool = False  # the yardstick runs with no proxy
    save: Path | None = None
    against: Path | None = None
    num_processes: int | None = None  # None for one on each core


def _latency(name: str, seconds: list[float | None]) -> str:
    """A run that served nothing has no latency, rather than one of zero."""
    known = [each for each in seconds if each is not None]
    return f"{name} {median(known):.2f} s" if known else "none served"


def describe(workload: str, reports: list[Report]) -> str:
    """The figures that a workload is judged by, as medians."""
    whole = [summarise(report.results) for report in reports]
    if workload in ("light", "overload", "shifting"):
        goodput = median(each.good_tokens for each in whole) / 1000
        share = median(each.good / max(1, each.ok) for each in whole)
        latency = _latency("p50", [each.ttft_p50 for each in whole])
        return f"goodput {goodput:.0f}k, {share:.0%} of served good, {latency}"
    by_tenant = [summarise_by_tenant(report.results) for report in reports]
    parts = []
    for tenant in by_tenant[0]:
        runs = [each[tenant] for each in by_tenant]
        if tenant in ("chat", "rag"):
            share = median(r.good / r.sent for r in runs)
            latency = _latency("p95", [r.ttft_p95 for r in runs])
            parts.append(f"{tenant} {share:.0%} good, {latency}")
        else:
            lost = max(r.sent - r.ok for r in runs)
            seconds = median(r.seconds for r in runs)
            parts.append(f"{tenant} {seconds:.0f} s" + (f" ({lost} unserved)" if lost else ""))
    return "; ".join([*parts, f"{median(each.stalled for each in whole):g} stalled"])


def _measure(workload: str, setup: Setup, seeds: range) -> str:
    return describe(workload, [simulate(build(workload, seed=seed), setup) for seed in seeds])


def workloads(options: Options) -> Rows:
    """Each workload on an engine like the rig's."""
    seeds = options.seeds
    yield "Workload", "Engine alone", "With kvgate"
    for name in RIG_WORKLOADS:
        setup = Setup(LONG_WINDOW) if name == "long_prompts" else Setup()
        yield name, *(_measure(name, each, seeds) for each in (replace(setup, tenants=None), setup))


def sizes(options: Options) -> Rows:
    """Other caches, speeds and block sizes, with the load scaled to keep the engine overloaded."""
    seeds = options.seeds
    engines = {
        "16k cache": (EngineConfig(num_blocks=1025), 0.5),
        "256k cache": (EngineConfig(num_blocks=16_385), 3),
        "2M cache": (HUGE_CACHE, 3),
        "0.25x speed": (EngineConfig(speed=0.25), 1),
        "4x speed": (EngineConfig(speed=4), 1),
        "Blocks of 128": (EngineConfig(num_blocks=513, block_size=128), 1),
    }
    yield "Engine", "Workload", "Engine alone", "With kvgate"
    for name, (engine, load) in engines.items():
        for workload in ("overload", "reasoning", "documents", "agents"):
            scale = Sizes(load=load * (engine.speed if workload == "overload" else 1))
            figures = []
            for setup in (Setup(engine, tenants=None), Setup(engine)):
                reports = [simulate(build(workload, seed=s, sizes=scale), setup) for s in seeds]
                figures.append(describe(workload, reports))
            yield name, workload, *figures


def throughput(results: list[Result]) -> float:
    summary = summarise(results)
    return (summary.prompt_tokens + 2 * summary.output_tokens) / summary.seconds


def harm(options: Options) -> Rows:
    """A large engine that needs no help: 2M tokens, 1,024 sequences, 8,192 batched tokens."""
    seeds = options.seeds
    cases = {
        "light": ("light", Sizes(load=2)),
        "1,200 long answers": ("reasoning", Sizes(load=8)),
        "1,280 questions": ("documents", Sizes(load=4)),
        "180 agents": ("agents", Sizes(load=5)),
        "180 agents, pauses of 10 to 60 s": ("agents", Sizes(load=5, pause=100)),
        "540 agents, pauses of 10 to 60 s": ("agents", Sizes(load=15, pause=100)),
    }
    yield "Throughput, kvgate / alone", "Streamed", "Plain"
    for name, (workload, scale) in cases.items():
        ratios: dict[bool, list[float]] = {True: [], False: []}
        for seed in seeds:
            traffic = build(workload, seed=seed, sizes=scale)
            alone = throughput(simulate(traffic, Setup(HUGE_CACHE, tenants=None)).results)
            for stream, values in ratios.items():
                values.append(
                    throughput(simulate(traffic, Setup(HUGE_CACHE, stream=stream)).results)
                )
                values[-1] /= alone
        yield name, *(f"{median(values):.2f}" for values in ratios.values())


# A request's prompt, from its number.
PROMPTS: dict[str, Callable[[int], tuple[Span, ...]]] = {
    "ordinary": lambda number: (Span(number, 900),),
    "cached": lambda number: (Span(0, 3000), Span(number, 40)),
    "huge": lambda number: (Span(number, 12_000),),
}


def service_ratio(heavy_prompts: str, light_prompts: str, seconds: float) -> float:
    """Service (uncached prompt + 2 x output) to a backlogged tenant of weight 3, over one of 1."""
    heavy = TenantPolicy("heavy", Priority.BATCH, 3, seconds, seconds)
    traffic = []
    for side, (tenant, kind) in enumerate([("heavy", heavy_prompts), ("light", light_prompts)]):
        count = round(seconds * {"ordinary": 10, "cached": 30, "huge": 1}[kind])
        for number in range(1 + side, 2 * count, 2):
            turn = Turn(PROMPTS[kind](number), 60 + number % 140, 4096)
            traffic.append(Conversation(tenant, 0.0, (turn,)))
    setup = Setup(tenants=[heavy, replace(heavy, name="light", weight=1)])
    service = {"heavy": 0, "light": 0}
    for result in simulate(traffic, setup).results:
        if result.status is Status.OK:
            uncached_tokens = result.prompt_tokens - result.cached_tokens
            service[result.tenant] += uncached_tokens + 2 * result.output_tokens
    return service["heavy"] / service["light"]


def fairness(_: Options) -> Rows:
    """Two backlogged tenants of weights 3 and 1, for two minutes."""
    yield "Weight 3 sends", "Weight 1 sends", "Service ratio"
    pairs = [(kind, "ordinary") for kind in PROMPTS] + [
        ("ordinary", "cached"),
        ("ordinary", "huge"),
    ]
    for heavy, light in pairs:
        yield heavy, light, f"{service_ratio(heavy, light, 120):.2f}"
