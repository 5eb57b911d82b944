"""What an engine's steps cost, learned from the gaps between tokens that vLLM reports.

A step takes max(weights, a x new tokens) + b x context + c x attention pairs. The factors
start at those of an 8B model on an H100. A Kalman filter follows their logarithms, so they stay
positive, and the first sample scales them all together to this engine's speed.
"""

import math
from dataclasses import dataclass

import numpy as np

from kvgate.admission.ticket import Ticket

# Seconds to read the weights, and for each new token, context token and attention pair. Then the
# share of a decode step's spare arithmetic that each prompt gets: less if small batches pack them.
_PRIOR = np.log([7.2e-3, 23.9e-6, 52e-9, 0.85e-9, 0.9])
_SPEED = np.array([1.2, 1.2, 1.2, 1.2, 0])
_PRIOR_COVARIANCE = np.outer(_SPEED, _SPEED) + np.diag(np.square([0.4, 0.4, 0.8, 0.6, 1.0]))
MEMORY_SECONDS = 300.0
# A prompt is counted when its prefill ends. So a sample runs on until it is this many times as
# long as the prefill that is under way.
MIN_SAMPLE_SECONDS = 0.35
SAMPLE_PREFILLS = 3.0
# The error of a sample, and of the part of it that is prefill.
SAMPLE_ERROR = 0.02
PREFILL_ERROR = 0.15
# A prompt is long if it takes this much time, and this many idle steps.
LONG_SECONDS = 0.5
LONG_STEPS = 24


@dataclass(slots=True)
class _Sample:
    """The sum of some intervals, and the prefill that ended in them."""

    seconds: float = 0.0
    steps: float = 0.0
    sequence_steps: float = 0.0
    context_steps: float = 0.0
    num_prompts: int = 0
    prefill_tokens: float = 0.0
    prefill_pairs: float = 0.0


@dataclass(frozen=True, slots=True)
class Decoding:
    """The decoding between two scrapes. Time and steps are those of one sequence."""

    seconds: float
    steps: float
    num_sequences: float
    context_tokens: float


class StepCost:
    def __init__(self) -> None:
        self.num_samples = 0
        self._logs, self._covariance = _PRIOR.copy(), _PRIOR_COVARIANCE.copy()
        self._sample = _Sample()
        self._publish()

    @property
    def long_seconds(self) -> float:
        return max(LONG_SECONDS, LONG_STEPS * self.idle_step_seconds)

    def decode_seconds(self, num_sequences: float, context_tokens: float) -> float:
        """A step with no prefill."""
        products = max(self.idle_step_seconds, self._per_token * num_sequences)
        return products + self._per_context_token * context_tokens

    def added_seconds(self, prefill_seconds: float, num_sequences: float) -> float:
        """What one prompt's prefill adds to the steps."""
        return prefill_seconds - self._free_seconds(prefill_seconds, num_sequences, 1)

    def prefill_seconds(self, begin: float, end: float) -> float:
        """To compute this part of a prompt."""
        return (end - begin) * (self._per_token + self._per_pair * (begin + end) / 2)

    def prompt_seconds(self, ticket: Ticket, num_cached_tokens: int) -> float:
        count = len(ticket.request.prompts)
        return count * self.prefill_seconds(
            num_cached_tokens / count, ticket.num_prompt_tokens / count
        )

    def reach(self, begin: int, seconds: float) -> float:
        """How far a prefill from `begin` comes in this time."""
        slope = self._per_token + self._per_pair * begin
        return begin + 2 * seconds / (slope + math.sqrt(slope**2 + 2 * self._per_pair * seconds))

    def computed(self, begin: float, end: float, count: int = 1) -> None:
        """This part of `count` prompts has been computed."""
        self._sample.num_prompts += count
        self._sample.prefill_tokens += count * (end - begin)
        self._sample.prefill_pairs += count * (end - begin) * (begin + end) / 2

    def observe(self, interval: Decoding | None, prefill_age_seconds: float) -> None:
        """`interval` is None if nothing decoded throughout, so that no prefill was timed."""
        sample = self._sample
        if interval is None:
            self._sample = _Sample()
            return
        sample.seconds += interval.seconds
        sample.steps += interval.steps
        sample.sequence_steps += interval.steps * interval.num_sequences
        sample.context_steps += interval.steps * interval.context_tokens
        # Steps with no prefill are the best evidence of the idle step, so they are not mixed in.
        has_prefill = sample.prefill_tokens or prefill_age_seconds
        if sample.steps and sample.seconds > max(
            MIN_SAMPLE_SECONDS if has_prefill else 0, SAMPLE_PREFILLS * prefill_age_seconds
        ):
            self._learn(sample)
            self._sample = _Sample()

    def _free_seconds(self, prefill_seconds: float, num_sequences: float, steps: float) -> float:
        """The part of a prefill that is computed while these steps read the weights anyway."""
        spare = max(0.0, self.idle_step_seconds - self._per_token * num_sequences)
        return min(self._spare_share * spare * steps, prefill_seconds / 2)

    def _learn(self, sample: _Sample) -> None:
        num_sequences = sample.sequence_steps / sample.steps
        decode = self.decode_seconds(num_sequences, 0) * sample.steps
        prefill = self._per_token * sample.prefill_tokens
        attention = self._per_pair * sample.prefill_pairs
        context = self._per_context_token * sample.context_steps
        free = self._free_seconds(prefill, num_sequences, min(sample.steps, sample.num_prompts))
        predicted = decode + prefill + context + attention - free
        weights = decode if decode <= self.idle_step_seconds * sample.steps else 0.0
        parts = [weights - free, decode - weights + prefill, context, attention, -free]
        shares = np.array(parts) / predicted
        faded = -math.expm1(-sample.seconds / MEMORY_SECONDS)
        self._covariance += faded * (_PRIOR_COVARIANCE - self._covariance)
        error = SAMPLE_ERROR + PREFILL_ERROR * (prefill + attention) / predicted
        surprise = math.log(sample.seconds / predicted)
        # Some work goes unseen, such as other people's prompts, so a surprise counts for less.
        spread = self._covariance @ shares
        gain = spread / (shares @ spread + error**2 + (surprise / 2) ** 2)
        self._logs += gain * surprise
        self._logs[-1] = min(0.0, self._logs[-1])  # a share
        self._covariance -= np.outer(gain, spread)
        self.num_samples += 1
        self._publish()

    def _publish(self) -> None:
        factors: list[float] = np.exp(self._logs).tolist()
        self.idle_step_seconds, self._per_token, self._per_context_token = factors[:3]
        self._per_pair, self._spare_share = factors[3:]
