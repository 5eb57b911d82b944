"""Studies of the gap between tokens, and of how well the harness stands in for an H100."""

from dataclasses import replace
from statistics import median

from kvgate.admission import TenantPolicy
from kvgate_loadtest.harness.engines import H100, H100_70B
from kvgate_loadtest.harness.simulation import TENANTS, Setup, simulate
from kvgate_loadtest.harness.studies import Options, Rows
from kvgate_loadtest.results import Summary, summarise_by_tenant
from kvgate_loadtest.workloads import Sizes, build

# vLLM 0.35 alone on one H100, with seed 1: a workload, a tenant, a figure and its value.
MEASURED = (
    ("h100_overload", "chat", "good_tokens", 617_169),
    ("h100_overload", "chat", "ttft_p50", 8.082),
    ("h100_overload", "chat", "token_gap_p50", 0.110),
    ("h100_closed", "agents", "seconds", 27.5),
    ("h100_reasoning", "batch", "seconds", 72.0),
    ("h100_documents", "batch", "seconds", 66.6),
    ("h100_agents", "batch", "seconds", 126.3),
    ("h100_long_prompts", "agents", "ttft_p50", 7.19),
    ("h100_long_prompts", "chat", "ttft_p95", 6.183),
    ("h100_long_prompts", "chat", "stall_max", 0.85),
)


def with_gap(seconds: float) -> list[TenantPolicy]:
    """The workloads' tenants, with this target for those that have one."""
    return [replace(t, max_token_gap_seconds=seconds) if t.is_protected else t for t in TENANTS]


def agreement(_: Options) -> Rows:
    """The simulated H100 with no proxy, against the figures from a real one."""
    yield "Workload", "Figure", "H100", "Harness", "Ratio"
    runs = {
        name: summarise_by_tenant(simulate(build(name), Setup(H100, tenants=None)).results)
        for name in dict.fromkeys(row[0] for row in MEASURED)
    }
    for name, tenant, figure, measured in MEASURED:
        value = getattr(runs[name][tenant], figure)
        yield name, f"{tenant} {figure}", f"{measured:,}", f"{value:,}", f"{value / measured:.2f}"


def _describe(workload: str, setup: Setup, load: float, seeds: range) -> str:
    traffic = (build(workload, seed=seed, sizes=Sizes(load=load)) for seed in seeds)
    runs = [summarise_by_tenant(simulate(each, setup).results) for each in traffic]

    def middle(tenant: str, figure: str) -> float:
        summaries: list[Summary] = [run[tenant] for run in runs]
        return float(median(getattr(summary, figure) or 0 for summary in summaries))

    parts = [f"gap p95 {1000 * middle('chat', 'token_gap_p95'):.0f} ms"]
    if "overload" in workload:
        good, smooth = (
            middle("chat", figure) / 1000 for figure in ("good_tokens", "smooth_tokens")
        )
        parts.append(f"goodput {good:,.0f}k, smooth {smooth:,.0f}k")
    else:
        parts.append(f"first token p95 {middle('chat', 'ttft_p95'):.2f} s")
    if "long_prompts" in workload:
        parts.append(f"longest gap {middle('chat', 'stall_max'):.2f} s")
        parts.append(f"long prompt starts in {middle('agents', 'ttft_p50'):.1f} s")
    else:
        parts += [f"{t} {middle(t, 'seconds'):.1f} s" for t in ("agents", "batch") if t in runs[0]]
    return "; ".join(parts)


def pace(options: Options) -> Rows:
    """Chats on large engines, without pace and slices and with them."""
    threshold = replace(H100, long_prefill_token_threshold=1024)
    cases = (
        ("H100", "h100_overload", Setup(H100), 1.0),
        ("H100", "h100_neighbour", Setup(H100), 1.0),
        ("H100", "h100_platform", Setup(H100), 1.0),
        ("H100", "h100_long_prompts", Setup(H100), 1.0),
        ("H100, threshold 1,024", "h100_long_prompts", Setup(threshold), 1.0),
        ("Two H100s", "h100_neighbour", Setup(H100, num_replicas=2), 2.0),
        ("70B", "h100_overload", Setup(H100_70B), 0.3),
        ("70B", "h100_neighbour", Setup(H100_70B), 0.3),
    )
    yield "Engine", "Workload", "Without pace and slices", "With them"
    for engine, workload, setup, load in cases:
        setups = replace(setup, tenants=with_gap(0), exact_ids=False), setup
        yield engine, workload, *(_describe(workload, s, load, options.seeds) for s in setups)
