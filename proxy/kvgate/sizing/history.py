"""What vLLM's /metrics page says about past requests: lengths, gaps, cache hits and drafts."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

_PROMPTS = "vllm:request_prompt_tokens_bucket"
_ANSWERS = "vllm:request_generation_tokens_bucket"
_DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
_GENERATED = "vllm:generation_tokens_total"
_QUERIED = "vllm:prefix_cache_queries_total"
_HITS = "vllm:prefix_cache_hits_total"
_GAPS = "vllm:inter_token_latency_seconds_bucket"
_PREFILL_SECONDS = "vllm:request_prefill_time_seconds_sum"
_COUNTERS = (_DRAFTED, _ACCEPTED, _GENERATED, _QUERIED, _HITS, _PREFILL_SECONDS)
_WANTED = (_PROMPTS, _ANSWERS, _GAPS, *_COUNTERS)


@dataclass(frozen=True, slots=True)
class Lengths:
    """Upper bounds in tokens, since a histogram only tells the bucket."""

    num_requests: int
    p50: int
    p99: int
    longest: int


@dataclass(frozen=True, slots=True)
class History:
    """Since the server started, over all its engines."""

    prompts: Lengths | None = None
    answers: Lengths | None = None
    gaps: dict[float, float] = field(default_factory=dict)  # how many took at most these seconds
    num_draft_tokens: float = 0.0
    num_accepted_tokens: float = 0.0
    num_generated_tokens: float = 0.0
    num_queried_tokens: float = 0.0  # prompt tokens that were looked up in the prefix cache
    num_hit_tokens: float = 0.0
    prefill_seconds: float = 0.0  # over all requests that have ended

    def since(self, earlier: "History") -> "History":
        """How far the counters rose."""
        return History(
            num_draft_tokens=self.num_draft_tokens - earlier.num_draft_tokens,
            num_accepted_tokens=self.num_accepted_tokens - earlier.num_accepted_tokens,
            num_generated_tokens=self.num_generated_tokens - earlier.num_generated_tokens,
            num_queried_tokens=self.num_queried_tokens - earlier.num_queried_tokens,
            num_hit_tokens=self.num_hit_tokens - earlier.num_hit_tokens,
            gaps={bound: count - earlier.gaps.get(bound, 0) for bound, count in self.gaps.items()},
        )

    def gap_bucket(self, share: float) -> tuple[float, float]:
        """The bounds of the gap that this share of all gaps do not exceed."""
        total = max(self.gaps.values(), default=0)
        enough = (bound for bound, count in self.gaps.items() if count >= share * total)
        upper = min(enough, default=math.inf)
        return max((bound for bound in self.gaps if bound < upper), default=0.0), upper

    @property
    def hit_rate(self) -> float:
        return self.num_hit_tokens / self.num_queried_tokens if self.num_queried_tokens else 0.0


def read_history(page: bytes, window: int) -> History:
    # By series, then by bucket. A counter has the one bucket +Inf.
    sums: defaultdict[str, defaultdict[float, float]] = defaultdict(lambda: defaultdict(float))
    for line in page.decode(errors="replace").splitlines():
        if not line.startswith(_WANTED):
            continue
        try:
            (family,) = text_string_to_metric_families(line + "\n")
            sample = family.samples[0]
            bound = float(sample.labels.get("le", "inf"))
        except (ValueError, IndexError):
            continue
        if 0 <= sample.value < math.inf and bound >= 0:
            sums[sample.name][bound] += sample.value
    return History(
        _lengths(sums[_PROMPTS], window),
        _lengths(sums[_ANSWERS], window),
        dict(sums[_GAPS]),
        *(sums[name][math.inf] for name in _COUNTERS),
    )


def _lengths(buckets: dict[float, float], window: int) -> Lengths | None:
    total = max(buckets.values(), default=0)
    if not total:
        return None

    def quantile(share: float) -> int:
        return int(min(window, *(le for le, count in buckets.items() if count >= share * total)))

    return Lengths(int(total), quantile(0.5), quantile(0.99), quantile(1))
