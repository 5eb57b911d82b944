"""The runs that a change of policy is judged by, each with the figures that matter for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean, median

from kvgate.admission import QueueLimits
from kvgate_loadtest.harness.defaults import loop
from kvgate_loadtest.harness.engines import GEMMA3, GPTOSS, H100, H100_70B, LONG_WINDOW, QWEN3NEXT
from kvgate_loadtest.harness.pace import with_gap
from kvgate_loadtest.harness.simulation import NO_SETTINGS, Report, Setup
from kvgate_loadtest.harness.teams import with_names
from kvgate_loadtest.results import (
    SMOOTH_GAP_SECONDS,
    Result,
    Status,
    quantile,
    summarise,
    summarise_by_tenant,
)
from kvgate_loadtest.sim.config import EngineConfig
from kvgate_loadtest.sim.layout import parse_layout
from kvgate_loadtest.workloads import WORKLOADS, Conversation, Sizes, Span, Turn, build
from kvgate_loadtest.workloads.draws import Draws

Figures = dict[str, float]
Traffic = Callable[[int], list[Conversation]]  # from a seed

# Of the figures, these are better when they are higher. All others are times or losses.
GAINS = ("goodput", "good", "prompt")
PROMPT_SECONDS = 3.0
SDK_TIMEOUT_SECONDS = 600.0
# Ordinary chats that each engine serves in a second when it is full.
RIG_PER_SECOND, H100_PER_SECOND = 6.0, 27.0


@dataclass(frozen=True, slots=True)
class Entry:
    traffic: Traffic
    setup: Setup
    figures: Callable[[Report], Figures]
    is_long: bool = False  # it takes minutes to simulate


def by_tenant(report: Report) -> Figures:
    """People are judged by how many were served well, and scripts by when they were done."""
    figures = {"stalls": float(summarise(report.results).stalled)}
    for name, each in summarise_by_tenant(report.results).items():
        if name in ("chat", "rag"):
            figures |= {f"{name} good": each.good, f"{name} p95": each.ttft_p95 or 0}
        else:
            figures |= {f"{name} time": each.seconds, f"{name} lost": each.lost or 0}
    return figures


def goodput(report: Report) -> Figures:
    whole = summarise(report.results)
    return {"goodput": whole.good_tokens, "p50": whole.ttft_p50 or 0, "stalls": whole.stalled}


def first_tokens(report: Report) -> Figures:
    whole = summarise(report.results)
    return {"good": whole.good, "p95": whole.ttft_p95 or 0, "gave up": whole.gave_up}


def token_gaps(report: Report) -> Figures:
    """What pace is for, and what it costs."""
    chat = summarise_by_tenant(report.results)["chat"]
    gaps = {"gap ms": 1000 * (chat.token_gap_p95 or 0), "smooth goodput": chat.smooth_tokens or 0}
    return by_tenant(report) | gaps


def later_turns(report: Report) -> Figures:
    """For conversations of two turns, whose first ones all come before the second ones."""
    turns = [result for result in report.results if result.tenant == "returning"]
    waits = [result.ttft or 0 for result in turns[len(turns) // 2 :]]
    return by_tenant(report) | {"second turn p50": median(waits)}


def endings(report: Report) -> Figures:
    """For replicas of unequal speed, whose first tokens say little."""
    seconds = [r.ended - r.sent for r in report.results if r.status is Status.OK]
    return {"whole p95": quantile(seconds, 0.95) or 0, "lost": summarise(report.results).lost or 0}


def people_and_script(report: Report) -> Figures:
    each = summarise_by_tenant(report.results)
    return {"people p95": each["agents"].ttft_p95 or 0, "script time": each["script"].seconds}


def losses(report: Report) -> Figures:
    script = summarise([result for result in report.results if result.tenant == "agents"])
    return {
        "lost": script.lost or 0,
        "failed tries": script.sent - script.ok,
        "time": script.seconds,
    }


def _prompt_share(results: Sequence[Result], begin: float, end: float) -> float:
    """Of the requests that had their first token in this time."""
    waits = [r.ttft for r in results if r.ttft is not None and begin <= r.sent + r.ttft < end]
    return mean(wait <= PROMPT_SECONDS for wait in waits) if waits else 0.0


def lasting(seconds: float, report: Report) -> Figures:
    """The overload ends after `seconds`, and half the capacity follows."""
    results = report.results
    minutes = [_prompt_share(results, at, at + 60) for at in range(120, int(seconds), 60)]
    later = [r for r in results if r.sent > seconds + 15]
    return {
        "worst minute prompt": min(minutes),
        "afterwards prompt": mean((r.ttft or 1e9) <= PROMPT_SECONDS for r in later),
        "goodput": summarise(results).good_tokens,
        "lost": summarise(results).lost or 0,
    }


def last_seconds(report: Report) -> Figures:
    return {"late good": summarise([r for r in report.results if r.sent >= 70]).good}


def _waiting_callers(phases: Sequence[tuple[float, float]], seed: int) -> list[Conversation]:
    """Each phase is a rate and a duration."""
    draws, chats, begin = Draws(seed, Sizes()), list[Conversation](), 0.0
    for per_second, seconds in phases:
        chats += draws.chats(per_second, (begin, begin + seconds), prompt=900, answer=130)
        begin += seconds
    return [replace(c, tenant="agents", patience_seconds=SDK_TIMEOUT_SECONDS) for c in chats]


def _loop_and_leavers(
    num_workers: int, per_second: float, seconds: float, patience_seconds: float, seed: int
) -> list[Conversation]:
    """One call in fifty is from somebody who hangs up."""
    few = Draws(seed + 1000, Sizes()).chats(per_second / 50, (3, seconds), prompt=700, answer=100)
    few = [replace(chat, patience_seconds=patience_seconds) for chat in few]
    return loop(num_workers, round(per_second * seconds), 0, seed) + few


def _returning(count: int, num_tokens: int, pause_seconds: float, seed: int) -> list[Conversation]:
    """Conversations that pause for long, among chats."""
    draws = Draws(seed, Sizes())
    first_turns = [Turn((draws.span(num_tokens),), 20, 100, pause_seconds) for _ in range(count)]
    return draws.chats(1, (0, 2 * pause_seconds), prompt=300, answer=100) + [
        Conversation("agents", at, (turn, Turn((draws.span(50),), 20, 100)), label="returning")
        for at, turn in zip(range(1, 999, num_tokens // 3000), first_turns, strict=False)
    ]


def _long_prompt_in_pause(seed: int) -> list[Conversation]:
    long = Conversation("agents", 20, (Turn((Span(-1, 60_000),), 20, 100),))
    return [*_returning(8, 8000, 50, seed), long]


def _built(name: str, sizes: Sizes, seed: int) -> list[Conversation]:
    return build(name, seed=seed, sizes=sizes)


def _usual(name: str, setup: Setup, **sizes: float) -> Entry:
    kind = name.removeprefix("h100_")
    special = {"overload": goodput, "shifting": goodput, "colleagues": people_and_script}
    return Entry(partial(_built, name, Sizes(**sizes)), setup, special.get(kind, by_tenant))


def _overload(setup: Setup, per_second: float, load: float, seconds: float) -> Entry:
    phases = (load * per_second, seconds), (per_second / 2, 240.0)
    return Entry(partial(_waiting_callers, phases), setup, partial(lasting, seconds), seconds > 600)


def _entries() -> dict[str, Entry]:
    entries = {}
    for name in WORKLOADS:
        engine = LONG_WINDOW if name == "long_prompts" else EngineConfig()
        entries[name] = _usual(name, Setup(H100 if name.startswith("h100") else engine))
    bare = Setup(tenants=NO_SETTINGS)
    for name in "overload", "shifting", "agents", "documents", "platform", "closed", "colleagues":
        entries[f"bare {name}"] = _usual(name, bare)
    for name in "documents", "agents", "closed":
        entries[f"plain {name}"] = _usual(name, replace(bare, stream=False))
    for name in "documents", "agents", "overload":
        entries[f"two replicas {name}"] = _usual(name, Setup(num_replicas=2), load=2)
    entries["named documents"] = Entry(
        lambda seed: with_names(build("documents", seed=seed), 10), bare, by_tenant
    )
    for layout, engine in {"gemma3": GEMMA3, "gptoss": GPTOSS, "qwen3next": QWEN3NEXT}.items():
        for name in "summaries" if layout == "gptoss" else "reasoning", "agents":
            entries[f"{layout} {name}"] = _usual(name, replace(bare, engine=engine))

    # Engines from 100 to 50,000 prompt tokens a second.
    slow = EngineConfig(prompt_cost=40)
    entries["slow prompts light"] = Entry(
        partial(_built, "light", Sizes(duration=3)), Setup(slow), first_tokens
    )
    crawling = replace(bare, engine=EngineConfig(speed=0.1, prompt_cost=12))
    entries["crawling closed"] = _usual("closed", crawling, load=0.1)
    entries["70b agents"] = _usual("h100_agents", replace(bare, engine=H100_70B), load=0.4)
    fast = replace(H100, speed=1.2 * H100.speed)
    entries["fast overload"] = _usual("h100_overload", replace(bare, engine=fast), load=1.2)

    entries["slow prompts, no metrics"] = replace(
        entries["slow prompts light"], setup=Setup(slow, metrics=False)
    )
    for name, setup in {
        "far": replace(bare, network_seconds=0.1, frontend_seconds=0.1),
        "no metrics": replace(bare, metrics=False),
        "no metrics plain": replace(bare, metrics=False, stream=False),
    }.items():
        entries[f"{name} closed"] = _usual("closed", setup)

    # The gap between protected streams' tokens.
    threshold = replace(LONG_WINDOW, long_prefill_token_threshold=512)
    for label, name, engine, load in (
        ("paced overload", "overload", EngineConfig(), 1.0),
        ("paced neighbour", "neighbour", EngineConfig(), 1.0),
        ("paced 70b overload", "h100_overload", H100_70B, 0.3),
        ("paced long prompts, threshold", "long_prompts", threshold, 1.0),
    ):
        setup = Setup(engine, tenants=with_gap(SMOOTH_GAP_SECONDS))
        entries[label] = Entry(partial(_built, name, Sizes(load=load)), setup, token_gaps)

    # Caches that hold more than kvgate sees, or less.
    tiered = Setup(replace(LONG_WINDOW, has_second_tier=True), reports_hits=False)
    entries["second tier"] = Entry(partial(_returning, 3, 40_000, 40), tiered, later_turns)
    entries["gemma3 slices"] = Entry(_long_prompt_in_pause, Setup(GEMMA3), later_turns)
    states = EngineConfig(1201, 272, layout=parse_layout("40,8,0"))
    entries["large states reasoning"] = _usual("reasoning", replace(bare, engine=states))

    # Other replicas, and prompts that are not as they seem.
    half = partial(_waiting_callers, [(0.6 * RIG_PER_SECOND, 120.0)])
    entries["one fast replica"] = Entry(half, bare, endings)
    for name, num_blocks in {"a slow second": 4097, "a slow large second": 16_385}.items():
        second = EngineConfig(num_blocks, speed=0.2)
        entries[name] = Entry(half, replace(bare, other_replicas=[second]), endings)
    entries["a slow second, overloaded"] = _usual(
        "closed", replace(bare, other_replicas=[EngineConfig(speed=0.4)]), load=2
    )
    for error in -0.15, 0.15:
        entries[f"media {error:+.0%} documents"] = _usual("documents", Setup(count_error=error))
    entries["media -15% reasoning"] = _usual("reasoning", Setup(count_error=-0.15), prompt=3)
    entries["dropped thinking agents"] = _usual("agents", Setup(drops_thinking_every=3), answer=3)

    # Overload that lasts and then ends, and loops beside callers who hang up.
    sdk = replace(bare, retries=2, timeout_seconds=SDK_TIMEOUT_SECONDS)
    large = replace(sdk, engine=H100)
    entries["lasting, short queue"] = Entry(
        partial(_waiting_callers, [(16.0, 100.0)]),
        replace(bare, limits=QueueLimits(200)),
        last_seconds,
    )
    entries["lasting 2.5x"] = _overload(
        replace(bare, limits=QueueLimits(2000)), RIG_PER_SECOND, 2.5, 420
    )
    entries["bare mild overload"] = _usual("overload", bare, load=0.55, duration=3)
    # Conversations under way must not keep the others waiting past their time-outs.
    entries["hurried agents"] = _usual("agents", replace(bare, timeout_seconds=60), load=2.5)
    leavers = partial(_loop_and_leavers, 160, 4 * RIG_PER_SECOND, 33, 4)
    entries["leavers"] = Entry(leavers, replace(bare, timeout_seconds=50), losses)
    entries["30 minutes at 2.5x"] = _overload(
        replace(bare, engine=H100), H100_PER_SECOND, 2.5, 1800
    )
    entries["30 minutes at 1.3x"] = Entry(
        partial(_waiting_callers, [(1.3 * RIG_PER_SECOND, 1800.0)]), sdk, losses, is_long=True
    )
    leavers = partial(_loop_and_leavers, 700, H100_PER_SECOND, 1800, 20)
    entries["30 minutes of 700 workers"] = Entry(leavers, large, losses, is_long=True)
    leavers = partial(_loop_and_leavers, 700, RIG_PER_SECOND, 1800, 20)
    entries["30 minutes of 700 workers, small engine"] = Entry(leavers, sdk, losses, is_long=True)
    return entries


ENTRIES = _entries()
