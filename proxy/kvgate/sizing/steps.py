"""Whether vLLM's measured steps call for a smaller batch, or for a limit on long prompts.

A step of a few hundred tokens already keeps a GPU's arithmetic busy. A larger one adds no
throughput and delays every stream, and the steps without prefill between two of them are wasted.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import mean

from kvgate.admission.engine.pace import DEFAULT_GAP_SECONDS
from kvgate.admission.messages import Reading
from kvgate.sizing.findings import Code, Finding
from kvgate.sizing.history import History

# Computing this many tokens takes about as long as reading the weights, as measured on an H100.
_BUSY_STEP_TOKENS = 320
_MIN_STEPS = 8
_MIN_PROMPT_TOKENS_PER_STEP = 128  # below this, the engine has time to spare anyway
_UNEVEN_SHARE = 0.9  # steps are uneven if the gaps above this share are far over the median
_UNEVEN_RATIO = 1.5
_LONG_PROMPT_TOKENS = 20_000  # the upper bound of its bucket
_LONG_PROMPT_RATIO = 10
_STALL_SHARE = 0.999
_STALL_RATIO = 4
_MIN_STALL_SECONDS = 0.2
_CHUNK_SECONDS = 0.06


def batch_size(readings: Sequence[Reading], watched: History) -> Iterator[Finding]:
    """`readings` are one engine's, and `watched` is what the server did meanwhile."""
    first, last = readings[0], readings[-1]

    def rise(counter: str) -> float:
        before, after = getattr(first, counter), getattr(last, counter)
        return 0.0 if before is None or after is None else float(after - before)

    running = mean(reading.num_running or 0 for reading in readings)
    num_gaps = rise("generation_tokens_total") - rise("first_tokens_total")
    if not (running and rise("gap_seconds_total") > 0) or num_gaps < _MIN_STEPS * running:
        return
    gap_seconds = rise("gap_seconds_total") / num_gaps
    prompt_tokens = rise("prompt_tokens_total") * (1 - watched.hit_rate) * running / num_gaps
    step_tokens = running + prompt_tokens
    wanted = step_tokens * min(1, DEFAULT_GAP_SECONDS / gap_seconds)
    size = 32 * math.ceil(max(wanted, _BUSY_STEP_TOKENS + running) / 32)
    usual, long = watched.gap_bucket(0.5)[1], watched.gap_bucket(_UNEVEN_SHARE)[0]
    is_uneven = long >= _UNEVEN_RATIO * usual - 1e-9
    if prompt_tokens >= _MIN_PROMPT_TOKENS_PER_STEP and (is_uneven or step_tokens > 1.5 * size):
        spread = f", and one in ten over {1000 * long:.0f} ms" if is_uneven else ""
        yield Finding(
            Code.LARGE_STEPS,
            f"A step held {step_tokens:,.0f} tokens on average. Streams got a token every "
            f"{1000 * gap_seconds:.0f} ms{spread}.",
            f"Try --max-num-batched-tokens {size}, with --max-num-seqs no higher. It spreads "
            "prompts evenly over the steps. A long prompt on an idle server will start later.",
        )


def long_prompts(history: History) -> Iterator[Finding]:
    """Long prompts are rare, so all that the server has seen is judged."""
    prompts = history.prompts
    if not (prompts and history.prefill_seconds and history.gaps):
        return
    if prompts.longest < max(_LONG_PROMPT_TOKENS, _LONG_PROMPT_RATIO * prompts.p50):
        return
    usual, stall = history.gap_bucket(0.5)[1], history.gap_bucket(_STALL_SHARE)[0]
    if stall >= max(_MIN_STALL_SECONDS, _STALL_RATIO * usual):
        rate = (history.num_queried_tokens - history.num_hit_tokens) / history.prefill_seconds
        threshold = 2 ** round(math.log2(max(rate * _CHUNK_SECONDS, _BUSY_STEP_TOKENS)))
        yield Finding(
            Code.LONG_PROMPT_STALLS,
            f"Half the prompts had at most {prompts.p50:,} tokens, and some up to "
            f"{prompts.longest:,}. Some steps took over {1000 * stall:.0f} ms, and half at most "
            f"{1000 * usual:.0f} ms.",
            f"Try --long-prefill-token-threshold {threshold}, so that short requests start and "
            "stream beside a long prompt.",
        )
