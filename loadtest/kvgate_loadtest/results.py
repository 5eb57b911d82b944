"""How each request ended, and the figures of a run. Pure: shared by the runner and the harness."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

SMOOTH_GAP_SECONDS = 0.05  # 20 tokens a second


class Status(StrEnum):
    OK = "ok"
    REFUSED = "refused"  # 408, 429 or 503, as the status or as a stream's first event
    GAVE_UP = "gave_up"  # the client's patience ran out
    CUT_SHORT = "cut_short"  # the answer is not of the length that was set
    FAILED = "failed"


@dataclass(slots=True)
class Result:
    """One attempt at one request. Times are in seconds; `sent` and `ended` from the run's start."""

    tenant: str
    sent: float
    status: Status = Status.FAILED
    ttft: float | None = None  # to the first token, or to the whole reply if it is not streamed
    stall: float = 0.0  # the longest gap between two tokens
    ended: float = 0.0
    size: int = 0  # the prompt's tokens as planned, known also for a request that was not served
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    retried: bool = False  # another attempt at the same request followed

    @property
    def good_tokens(self) -> int:
        """What it adds to goodput if it is good. Output is the dearer kind."""
        return self.prompt_tokens + 2 * self.output_tokens

    @property
    def token_gap(self) -> float | None:
        """The mean time between its tokens. None if they all came at once."""
        if self.ttft is None or not self.stall or self.output_tokens < 2:
            return None
        return (self.ended - self.sent - self.ttft) / (self.output_tokens - 1)


@dataclass(frozen=True, slots=True)
class Objective:
    """What a served request must meet to count as good."""

    ttft_seconds: float = 5.0
    stall_seconds: float = 1.0

    def is_met(self, result: Result) -> bool:
        return (
            result.status is Status.OK
            and result.ttft is not None
            and result.ttft <= self.ttft_seconds
            and result.stall <= self.stall_seconds
        )


@dataclass(frozen=True, slots=True)
class Summary:
    """Latencies are in seconds and cover served requests only; None if there were none."""

    sent: int
    ok: int
    refused: int
    gave_up: int
    cut_short: int
    failed: int
    good: int
    good_tokens: int  # goodput: prompt + 2 x output, over good requests
    prompt_tokens: int
    output_tokens: int
    seconds: float  # when the last request ended
    served_share: float
    served_share_largest_quarter: float
    cached_share: float
    ttft_p50: float | None
    ttft_p95: float | None
    ttft_max: float | None
    stalled: int
    stall_max: float | None
    refusal_p50: float | None
    # Older records lack the rest.
    lost: int | None = None  # requests whose last attempt was not served
    token_gap_p50: float | None = None  # of each stream's mean gap
    token_gap_p95: float | None = None
    smooth_tokens: int | None = None  # the goodput of streams with a smooth gap; None if plain


def quantile(values: Sequence[float], fraction: float) -> float | None:
    if not values:
        return None
    return round(sorted(values)[min(len(values) - 1, int(fraction * len(values)))], 3)


def summarise(results: Sequence[Result], objective: Objective = Objective()) -> Summary:
    counts = Counter(result.status for result in results)
    served = [result for result in results if result.status is Status.OK]
    good = [result for result in served if objective.is_met(result)]
    ttfts = [result.ttft for result in served if result.ttft is not None]
    refusals = [r.ended - r.sent for r in results if r.status is Status.REFUSED]
    gaps = [result.token_gap for result in served if result.token_gap is not None]
    smooth = [result for result in good if (result.token_gap or 0) <= SMOOTH_GAP_SECONDS]
    largest = sorted(results, key=lambda result: result.size)[len(results) * 3 // 4 :]
    prompt_tokens = sum(result.prompt_tokens for result in served)
    return Summary(
        sent=len(results),
        ok=len(served),
        refused=counts[Status.REFUSED],
        gave_up=counts[Status.GAVE_UP],
        cut_short=counts[Status.CUT_SHORT],
        failed=counts[Status.FAILED],
        good=len(good),
        good_tokens=sum(result.good_tokens for result in good),
        prompt_tokens=prompt_tokens,
        output_tokens=sum(result.output_tokens for result in served),
        seconds=round(max((result.ended for result in results), default=0.0), 3),
        served_share=_share(len(served), len(results)),
        served_share_largest_quarter=_share(
            sum(result.status is Status.OK for result in largest), len(largest)
        ),
        cached_share=_share(sum(result.cached_tokens for result in served), prompt_tokens),
        ttft_p50=quantile(ttfts, 0.5),
        ttft_p95=quantile(ttfts, 0.95),
        ttft_max=quantile(ttfts, 1),
        stalled=sum(result.stall > objective.stall_seconds for result in served),
        stall_max=quantile([result.stall for result in served], 1),
        refusal_p50=quantile(refusals, 0.5),
        lost=sum(result.status is not Status.OK and not result.retried for result in results),
        token_gap_p50=quantile(gaps, 0.5),
        token_gap_p95=quantile(gaps, 0.95),
        smooth_tokens=sum(result.good_tokens for result in smooth) if gaps else None,
    )


def summarise_by_tenant(
    results: Sequence[Result], objective: Objective = Objective()
) -> dict[str, Summary]:
    return {
        tenant: summarise([result for result in results if result.tenant == tenant], objective)
        for tenant in sorted({result.tenant for result in results})
    }


def _share(part: int, whole: int) -> float:
    return round(part / whole, 3) if whole else 0.0
