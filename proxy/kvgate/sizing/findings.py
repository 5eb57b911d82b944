"""Names what a few seconds of one engine's metrics point to.

Latency is never evidence: a slow first token looks the same whether the cache is full, the
sequence cap is reached or prefill is behind. The gauges and counters tell these apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import mean

from kvgate.admission.messages import Reading
from kvgate.sizing.history import History

_FULL = 0.9
_MOSTLY = 0.5  # of the readings
# Sequences end and start between steps, so the gauge dips a little below a large cap.
_NEAR_CAP = 0.95
# A quarter of vLLM's smallest default --max-num-batched-tokens.
_BUSY_PREFILL_TOKENS_PER_STEP = 512
_POOR_HIT_RATE = 0.1
_MIN_PROMPT_TOKENS = 50_000  # a handful of first prompts always miss
_LOW_ACCEPTANCE = 0.5
_MIN_DRAFT_TOKENS = 100


class Code(StrEnum):
    CACHE_PRESSURE = "cache_pressure"
    PREEMPTION = "preemption"
    PREFILL_BACKLOG = "prefill_backlog"
    SEQUENCE_CAP = "sequence_cap"
    LARGE_STEPS = "large_steps"
    LONG_PROMPT_STALLS = "long_prompt_stalls"
    POOR_PREFIX_REUSE = "poor_prefix_reuse"
    LOW_DRAFT_ACCEPTANCE = "low_draft_acceptance"
    NO_PROGRESS = "no_progress"
    MISSING_METRICS = "missing_metrics"
    MISSING_ROUTES = "missing_routes"
    CANNOT_RESUME = "cannot_resume"
    UNCERTAIN_CAPACITY = "uncertain_capacity"
    COUNT_MISMATCH = "count_mismatch"
    REMOTE_COUNTING = "remote_counting"
    UNKNOWN_MODEL = "unknown_model"
    CANNOT_SERVE = "cannot_serve"
    KEY_EXPIRING = "key_expiring"
    KEY_EXPIRED = "key_expired"
    NOT_CHECKED = "not_checked"


@dataclass(frozen=True, slots=True)
class Finding:
    code: Code
    evidence: str
    advice: str


def diagnose(
    readings: Sequence[Reading], *, hit_rate: float = 0.0, max_num_seqs: int | None = None
) -> list[Finding]:
    """`readings` are one engine's, evenly spaced, with no restart among them."""
    gauges = [
        _Gauges(r.kv_usage, r.num_running, max(0, r.num_waiting - (r.num_deferred or 0)))
        for r in readings
        if r.kv_usage is not None and r.num_running is not None and r.num_waiting is not None
    ]
    work = _Work.between(readings[0], readings[-1], hit_rate)
    if _is_frozen(readings):
        return [_no_progress(readings[-1])]
    return [
        *_cache_pressure(gauges),
        *_preemption(work),
        *_queueing(gauges, work, max_num_seqs),
    ]


def diagnose_traffic(first: History, last: History) -> list[Finding]:
    """A ratio is judged on the watched traffic if there was enough, and else on all there was."""
    recent = last.since(first)

    def sample(is_enough: bool) -> tuple[History, str]:
        return (recent, "while watched") if is_enough else (last, "since start-up")

    return [
        *_prefix_reuse(*sample(recent.num_queried_tokens >= _MIN_PROMPT_TOKENS)),
        *_draft_acceptance(*sample(recent.num_draft_tokens >= _MIN_DRAFT_TOKENS)),
    ]


@dataclass(frozen=True, slots=True)
class _Gauges:
    usage: float
    running: int
    waiting: int

    @property
    def is_full(self) -> bool:
        """A cache is also full for a waiter if one more request of the running size cannot fit."""
        blocks_waiter = self.waiting and self.running and 1 - self.usage < self.usage / self.running
        return self.usage >= _FULL or bool(blocks_waiter)


@dataclass(frozen=True, slots=True)
class _Work:
    """How far the counters moved."""

    preemptions: float
    generated: float
    computed: float  # prompt tokens that were not cached

    @classmethod
    def between(cls, first: Reading, last: Reading, hit_rate: float) -> "_Work":
        def rise(before: float | None, after: float | None) -> float:
            return 0.0 if before is None or after is None else max(after - before, 0.0)

        return cls(
            rise(first.preemptions_total, last.preemptions_total),
            rise(first.generation_tokens_total, last.generation_tokens_total),
            rise(first.prompt_tokens_total, last.prompt_tokens_total) * (1 - hit_rate),
        )


def _is_frozen(readings: Sequence[Reading]) -> bool:
    first = readings[0]
    return bool(first.num_running and first.generation_tokens_total is not None) and all(
        reading == first for reading in readings
    )


def _no_progress(reading: Reading) -> Finding:
    return Finding(
        Code.NO_PROGRESS,
        f"{reading.num_running} requests are running, but no gauge or counter moved.",
        "Watch for longer with --seconds. If nothing moves, the engine hangs: restart vLLM.",
    )


def _cache_pressure(gauges: list[_Gauges]) -> Iterator[Finding]:
    full = [g for g in gauges if g.is_full]
    if full and len(full) >= _MOSTLY * len(gauges):
        yield Finding(
            Code.CACHE_PRESSURE,
            f"The KV cache had no room in {len(full)} of {len(gauges)} readings: up to "
            f"{max(g.usage for g in full):.0%} used, with {max(g.running for g in full)} requests "
            f"running and {max(g.waiting for g in full)} waiting.",
            "Enlarge the cache with --kv-cache-dtype fp8 or quantised weights; `kvgate plan` shows "
            "what each gives. If --gpu-memory-utilization is set and the card is not shared, drop "
            "it: vLLM then takes all that is free. A higher --max-num-seqs will not help.",
        )


def _preemption(work: _Work) -> Iterator[Finding]:
    if work.preemptions:
        yield Finding(
            Code.PREEMPTION,
            f"Running requests outgrew the cache: {work.preemptions:,.0f} preempted while watched.",
            "Send all traffic through kvgate, which reserves room for answers. Without it, lower "
            "--max-num-seqs or set --watermark.",
        )


def _queueing(gauges: list[_Gauges], work: _Work, max_num_seqs: int | None) -> Iterator[Finding]:
    """Why requests wait although the cache has room."""
    roomy = [g for g in gauges if not g.is_full and g.running]
    # kvgate keeps the queue when it knows the cap, and vLLM then shows no waiters.
    held = [g for g in roomy if g.waiting or (max_num_seqs and g.running >= max_num_seqs)]
    if len(held) <= _MOSTLY * len(gauges) or work.preemptions:
        return
    peak = max(g.running for g in held)
    is_pinned = sum(g.running >= _NEAR_CAP * peak for g in held) > _MOSTLY * len(held)
    # Each step gives every running sequence about one token.
    num_steps = max(work.generated / mean(g.running for g in held), 1)
    is_prefilling = work.computed / num_steps >= _BUSY_PREFILL_TOKENS_PER_STEP
    waiting = max(g.waiting for g in held)
    state = f"up to {waiting} waited in vLLM, with the cache {max(g.usage for g in held):.0%} used"
    if is_pinned and not (is_prefilling and waiting):
        yield Finding(
            Code.SEQUENCE_CAP,
            f"Running requests stayed at {peak} while {state}.",
            f"Raise --max-num-seqs above {peak}, and this upstream's max_num_seqs with it.",
        )
    elif waiting and (work.computed > 0 or not work.generated):
        yield Finding(
            Code.PREFILL_BACKLOG,
            f"vLLM computed {work.computed:,.0f} prompt tokens and generated {work.generated:,.0f} "
            f"while {state}.",
            "Add a replica. A higher --max-num-batched-tokens helps only while a step holds under "
            "a few hundred tokens, and a larger cache will not help.",
        )


def _prefix_reuse(traffic: History, period: str) -> Iterator[Finding]:
    # Where answers outweigh prompts, there is little for the prefix cache to save.
    matters = traffic.num_queried_tokens >= max(
        _MIN_PROMPT_TOKENS, 2 * traffic.num_generated_tokens
    )
    if matters and traffic.hit_rate < _POOR_HIT_RATE:
        yield Finding(
            Code.POOR_PREFIX_REUSE,
            f"{traffic.hit_rate:.0%} of {traffic.num_queried_tokens:,.0f} prompt tokens came from "
            f"the prefix cache {period}.",
            "If prompts share text, put it first and whatever varies last. If it is evicted "
            "between uses, send the traffic through kvgate or enlarge the cache "
            "(--kv-cache-dtype fp8). Unrelated prompts have nothing to gain.",
        )


def _draft_acceptance(traffic: History, period: str) -> Iterator[Finding]:
    drafted, accepted = traffic.num_draft_tokens, traffic.num_accepted_tokens
    if drafted >= _MIN_DRAFT_TOKENS and accepted < _LOW_ACCEPTANCE * drafted:
        yield Finding(
            Code.LOW_DRAFT_ACCEPTANCE,
            f"{accepted / drafted:.0%} of {drafted:,.0f} draft tokens were accepted {period}.",
            "Lower num_speculative_tokens in --speculative-config, use a draft that suits this "
            "traffic, or turn speculation off.",
        )
