"""The search for harm: each random case runs with no settings, and with no proxy."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from statistics import quantiles

from kvgate_loadtest.harness.cases import draw_case
from kvgate_loadtest.harness.simulation import NO_SETTINGS, simulate
from kvgate_loadtest.harness.studies import Options, Rows, throughput
from kvgate_loadtest.results import Status, summarise

MAX_TIME_RATIO = 1.1
NUM_WORST = 8


@dataclass(frozen=True, slots=True)
class Comparison:
    seed: int
    description: str
    num_lost: int  # beyond those that the engine alone does not answer within the default deadline
    time_ratio: float  # for each token served, so that serving less is no gain
    seconds_alone: float
    stalled: int
    stalled_alone: int


def compare(seed: int) -> Comparison:
    case = draw_case(seed)
    alone = simulate(case.traffic, replace(case.setup, tenants=None)).results
    gated = simulate(case.traffic, case.setup).results
    deadline = NO_SETTINGS[0].max_wait_seconds
    in_time = sum(r.status is Status.OK and (r.ttft or 0) <= deadline for r in alone)
    before, after = summarise(alone), summarise(gated)
    ratio = throughput(alone) / throughput(gated) if after.ok else 1.0
    lost = max(0, in_time - after.ok)
    return Comparison(
        seed, case.description, lost, ratio, before.seconds, after.stalled, before.stalled
    )


def search(options: Options) -> Rows:
    """Random engines, habits and lengths, with no settings against no proxy. Shows the worst."""
    with ProcessPoolExecutor(options.num_processes) as pool:
        found = list(pool.map(compare, options.cases))
    yield (
        "Seed",
        "Case",
        "More calls lost",
        "Time alone",
        "Time with kvgate",
        "Stalled, alone; with",
    )
    losing = [each for each in found if each.num_lost]
    slowest = sorted(found, key=lambda each: -each.time_ratio)[:NUM_WORST]
    for each in dict.fromkeys(slowest + losing):
        times = f"{each.seconds_alone:.1f} s", f"{each.time_ratio:.2f}x"
        stalls = f"{each.stalled_alone}; {each.stalled}"
        yield str(each.seed), each.description, str(each.num_lost), *times, stalls
    ratios = [each.time_ratio for each in found]
    cuts = quantiles(ratios, n=20, method="inclusive")
    yield (
        "All",
        f"{len(found)} cases",
        f"in {len(losing)} cases",
        "",
        f"p5 {cuts[0]:.2f}x, median {cuts[9]:.2f}x, p95 {cuts[18]:.2f}x; "
        f"{sum(ratio > MAX_TIME_RATIO for ratio in ratios)} over {MAX_TIME_RATIO}x",
        f"{sum(each.stalled_alone for each in found)}; {sum(each.stalled for each in found)}",
    )
