"""Studies of kvgate with no settings, beside the engine alone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import mean, median

from kvgate_loadtest.harness.engines import GEMMA3, GPTOSS, H100, H100_70B, QWEN3NEXT
from kvgate_loadtest.harness.simulation import NO_SETTINGS, Report, Setup, simulate
from kvgate_loadtest.harness.studies import Options, Rows
from kvgate_loadtest.results import summarise
from kvgate_loadtest.workloads import Conversation, Sizes, build, closed_loop, from_recording

Traffic = Callable[[int], list[Conversation]]  # from a seed


def loop(num_workers: int, num_jobs: int, ramp_seconds: float, seed: int) -> list[Conversation]:
    jobs = [each.turns[0] for each in build("gather", seed=seed, sizes=Sizes(num_jobs / 400))]
    return closed_loop(jobs, num_workers, ramp_seconds)


def _recorded(options: Options, count: int, seed: int) -> list[Conversation]:
    assert options.recording is not None
    return from_recording(options.recording, count=count, seed=seed)


def _row(traffic: Traffic, setup: Setup, seeds: range) -> tuple[str, ...]:
    """Lost calls are summed over the seeds. The rest are medians."""
    pairs: list[tuple[Report, Report]] = []
    for conversations in map(traffic, seeds):
        alone = simulate(conversations, replace(setup, tenants=None))
        pairs.append((alone, simulate(conversations, replace(setup, tenants=NO_SETTINGS))))
    whole = [(summarise(alone.results), summarise(gated.results)) for alone, gated in pairs]
    sooner = median(mean(a.conversation_seconds) / mean(g.conversation_seconds) for a, g in pairs)
    return (
        f"{sum(a.lost or 0 for a, _ in whole)}; {sum(g.lost or 0 for _, g in whole)}",
        f"{median(a.stalled for a, _ in whole):g}; {median(g.stalled for _, g in whole):g}",
        f"{median(a.seconds for a, _ in whole):.0f} s",
        f"{median(g.seconds / a.seconds for a, g in whole):.2f}x",
        f"{sooner:.2f}x",
    )


_FIGURES = "Lost, alone; with", "Stalled, alone; with", "Time alone", "Time with kvgate"
_SOONER = "Each ends sooner, on average"


def clients(options: Options) -> Rows:
    """Scripts and recorded agents on two large engines, with no settings."""
    habits: dict[str, Traffic] = {}
    for workers in (64, 256, 1024):
        habits[f"{workers:,} workers"] = partial(loop, workers, max(400, 2 * workers), 0)
        habits[f"{workers:,} workers, ramped"] = partial(loop, workers, max(400, 2 * workers), 15)
    habits["2,000 calls at once"] = partial(loop, 2000, 2000, 0)
    if options.recording:
        habits |= {f"{n} recorded agents": partial(_recorded, options, n) for n in (16, 32)}
    yield "Engine", "Clients", *_FIGURES, _SOONER
    for engine_name, engine in {"H100": H100, "70B": H100_70B}.items():
        for name, traffic in habits.items():
            yield engine_name, name, *_row(traffic, Setup(engine), options.seeds)


def layouts(options: Options) -> Rows:
    """Sliding windows and recurrent state, with today's labels and with those of vLLM 0.20."""
    yield "Layout", "Workload", "Labels", *_FIGURES, _SOONER
    for name, engine in {"gemma3": GEMMA3, "gptoss": GPTOSS, "qwen3next": QWEN3NEXT}.items():
        for workload in ("reasoning", "summaries"):
            for old in (False, True):
                traffic = partial(_built, workload)
                figures = _row(traffic, Setup(engine, old_labels=old), options.seeds)
                yield name, workload, "0.20" if old else "0.35", *figures


def _built(workload: str, seed: int) -> list[Conversation]:
    return build(workload, seed=seed)
