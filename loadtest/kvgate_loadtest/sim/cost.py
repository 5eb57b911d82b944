"""How long an engine step takes, for both the simulator and the rig.

The constants were fitted to an 8B model on one H100. Speed 1 is a card 0.3 times as fast, with
which two CPU cores can keep up. The rig imports this file from vLLM's own environment, so it uses
the standard library only.
"""

import math
import random
from collections.abc import Iterable

WEIGHTS_READ_SECONDS = 7.2e-3
COMPUTE_SECONDS_PER_TOKEN = 23.9e-6
KV_READ_SECONDS_PER_TOKEN = 52e-9
ATTENTION_SECONDS_PER_PAIR = 0.85e-9
H100_SPEED = 1 / 0.3

MEDIAN_ANSWER_TOKENS = 120
ANSWER_SIGMA = 0.8

# A step's scheduling overlaps the step before, as on a GPU, unless the engine was idle this long.
OVERLAP_SECONDS = 0.02


def step_seconds(chunks: Iterable[tuple[int, int]], prompt_cost: float = 1) -> float:
    """The time of one step, given (tokens already computed, new tokens) for each sequence.

    `prompt_cost` makes a prompt's tokens that many times dearer, as on a CPU or an old card.
    """
    num_context_tokens = num_decode_tokens = num_prompt_tokens = twice_num_pairs = 0
    for computed, new in chunks:
        if new == 1:
            num_decode_tokens += 1
            num_context_tokens += computed
        else:
            num_prompt_tokens += new
            twice_num_pairs += new * (2 * computed + new)
    num_new_tokens = num_decode_tokens + prompt_cost * num_prompt_tokens
    products = max(WEIGHTS_READ_SECONDS, COMPUTE_SECONDS_PER_TOKEN * num_new_tokens)
    # Attention runs after the matrix products, not under them.
    attention = KV_READ_SECONDS_PER_TOKEN * num_context_tokens
    attention += ATTENTION_SECONDS_PER_PAIR * twice_num_pairs / 2
    return (products + attention) * H100_SPEED


def answer_tokens(prompt: Iterable[int], *, seed: int | None, min_tokens: int) -> int:
    """Where the model stops: after `seed` tokens, else at a log-normal draw set by the prompt."""
    if seed is not None:
        return max(seed, min_tokens, 1)
    draw = random.Random(hash(tuple(prompt))).gauss(math.log(MEDIAN_ANSWER_TOKENS), ANSWER_SIGMA)
    return max(round(math.exp(draw)), min_tokens, 2)
