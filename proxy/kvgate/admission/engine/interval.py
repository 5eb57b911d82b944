"""What an engine did between two scrapes of its metrics."""

from dataclasses import dataclass, field
from typing import Self

from kvgate.admission.messages import Reading

STALE_SECONDS = 5.0  # a reading that is older says nothing of the present


@dataclass(frozen=True, slots=True)
class Interval:
    """Each count is how much one of vLLM's counters has grown.

    It is None if a series was missing, vLLM has restarted, or the earlier reading was stale.
    """

    seconds: float = 0.0
    reading: Reading = field(default_factory=Reading)  # at its end
    preemptions: float | None = None
    generated_tokens: float | None = None
    prompt_tokens: float | None = None  # cached or not, of the prompts that had their first token
    cached_tokens: float | None = None  # of those, from any cache
    hit_tokens: float | None = None  # of the prompts that vLLM has begun
    first_tokens: float | None = None
    gap_seconds: float | None = None  # between each sequence's outputs, summed over all

    @classmethod
    def between(cls, before: Reading, after: Reading, seconds: float) -> Self:
        def grown(old: float | None, new: float | None) -> float | None:
            if old is None or new is None or new < old or seconds > STALE_SECONDS:
                return None
            return new - old

        return cls(
            seconds,
            after,
            preemptions=grown(before.preemptions_total, after.preemptions_total),
            generated_tokens=grown(before.generation_tokens_total, after.generation_tokens_total),
            prompt_tokens=grown(before.prompt_tokens_total, after.prompt_tokens_total),
            cached_tokens=grown(before.cached_tokens_total, after.cached_tokens_total),
            hit_tokens=grown(before.prefix_hits_total, after.prefix_hits_total),
            first_tokens=grown(before.first_tokens_total, after.first_tokens_total),
            gap_seconds=grown(before.gap_seconds_total, after.gap_seconds_total),
        )
