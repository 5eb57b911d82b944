"""Experiments on members and on guaranteed shares."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median

from kvgate.admission import Priority, TenantPolicy
from kvgate_loadtest.harness.simulation import NO_SETTINGS, Setup, simulate
from kvgate_loadtest.harness.studies import PROMPTS, Options, Rows, describe
from kvgate_loadtest.results import Status, summarise_by_tenant
from kvgate_loadtest.workloads import Conversation, Turn, build

_FLOOD = TenantPolicy("flood", Priority.INTERACTIVE, max_wait_seconds=4)
_PER_SECOND = {"ordinary": 16, "cached": 60, "huge": 1.5}  # each is about twice the capacity


def _arrivals(
    tenant: str, prompts: str, seconds: float, seed: int, name: Callable[[int], str | None]
) -> list[Conversation]:
    rng, at = random.Random(f"{tenant} {seed}"), 0.0
    traffic: list[Conversation] = []
    while (at := at + rng.expovariate(_PER_SECOND[prompts])) < seconds:
        turn = Turn(PROMPTS[prompts](rng.getrandbits(48)), rng.randint(60, 200), 4096)
        traffic.append(Conversation(tenant, at, (turn,), user=name(len(traffic))))
    return traffic


def _shares(
    traffic: list[Conversation], tenants: Sequence[TenantPolicy], seconds: float
) -> dict[str, float]:
    """Of the service (uncached prompt + 2 x output) that was completed while all were sending."""
    service: Counter[str] = Counter()
    for result in simulate(traffic, Setup(tenants=tenants)).results:
        if result.status is Status.OK and result.ended <= seconds:
            uncached_tokens = result.prompt_tokens - result.cached_tokens
            service[result.tenant] += uncached_tokens + 2 * result.output_tokens
    return {name: each / service.total() for name, each in service.items()}


def share_under_flood(policy: TenantPolicy, prompts: str, seconds: float, seed: int) -> float:
    """What a backlogged tenant gets beside an interactive one that asks for more than all."""
    traffic = _arrivals("flood", "ordinary", seconds, seed, lambda _: None)
    traffic += _arrivals(policy.name, prompts, seconds, seed, lambda _: None)
    return _shares(traffic, [_FLOOD, policy], seconds).get(policy.name, 0.0)


def share_of_team(num_members: int, seconds: float, seed: int) -> float:
    """What a tenant with so many busy members gets, beside an equal one with a single caller."""
    traffic = _arrivals("team", "ordinary", seconds, seed, lambda n: f"m{n % num_members}")
    traffic += _arrivals("solo", "ordinary", seconds, seed, lambda _: None)
    return _shares(traffic, [TenantPolicy("team"), TenantPolicy("solo")], seconds)["team"]


def shares(options: Options) -> Rows:
    """Shares of the service over two minutes, with `min_share` and with many members."""
    yield "Tenant", "Beside", "Its share"
    standard = TenantPolicy("t")
    floor = replace(standard, min_share=0.2)
    cases = {
        "standard": (standard, "ordinary"),
        "standard, `min_share: 0.2`": (floor, "ordinary"),
        "the same, with cached prompts": (floor, "cached"),
        "the same, with 12,000-token prompts": (floor, "huge"),
        "the same, patient": (replace(floor, patient=True, max_wait_seconds=540), "ordinary"),
        "batch, `min_share: 0.5`": (
            TenantPolicy("t", Priority.BATCH, 1, 540, 540, min_share=0.5),
            "ordinary",
        ),
    }
    for name, (policy, prompts) in cases.items():
        share = median(share_under_flood(policy, prompts, 120, seed) for seed in options.seeds)
        yield name, "an interactive flood", f"{share:.1%}"
    for count in (30, 10_000):
        share = median(share_of_team(count, 120, seed) for seed in options.seeds)
        yield f"{count:,} busy members", "an equal tenant of one", f"{share:.1%}"


def with_names(traffic: list[Conversation], num_names: int) -> list[Conversation]:
    """The same traffic from so many callers. With none, it is all from one."""
    return [
        replace(each, user=f"m{index % num_names}" if num_names else None)
        for index, each in enumerate(traffic)
    ]


def members(options: Options) -> Rows:
    """With no settings: what naming the callers gains on `colleagues`, and costs elsewhere."""
    setup = Setup(tenants=NO_SETTINGS)
    yield "Workload", "No names", "10 names", "A name for each conversation"
    for name in ("overload", "shifting", "documents", "agents", "closed"):
        figures = []
        for count in (0, 10, 10**9):
            runs = [with_names(build(name, seed=seed), count) for seed in options.seeds]
            figures.append(describe(name, [simulate(traffic, setup) for traffic in runs]))
        yield name, *figures
    figures = []
    for is_named in (False, True):
        runs = [build("colleagues", seed=seed) for seed in options.seeds]
        reports = [simulate(each if is_named else with_names(each, 0), setup) for each in runs]
        groups = [summarise_by_tenant(report.results) for report in reports]
        p95 = median(each["agents"].ttft_p95 or 0 for each in groups)
        seconds = median(each["script"].seconds for each in groups)
        figures.append(f"people p95 {p95:.2f} s; script {seconds:.0f} s")
    yield "colleagues", *figures, ""
