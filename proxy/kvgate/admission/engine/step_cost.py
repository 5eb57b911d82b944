"""The one model of an engine's time: what a step costs.

    max(weights, s x sequences) + a x prompt tokens + b x context + c x attention pairs

Part of a prompt is free, since a step that decodes has arithmetic to spare while it reads the
weights. Every speed and wait that kvgate uses is worked out from these factors.

They start at those of an 8B model on an H100. A Kalman filter follows their logarithms, so they
stay positive, and an engine that is a hundred times slower is only a few samples away.
"""

import math
from dataclasses import dataclass

import numpy as np

from kvgate.admission.lengths import Floats
from kvgate.admission.ticket import Ticket

# Seconds for the weights, a sequence, a prompt token, a context token and an attention pair. Then
# the share of a step's spare arithmetic that each prompt gets: less if small batches pack them.
_PRIOR = np.log([7.2e-3, 23.9e-6, 23.9e-6, 52e-9, 0.85e-9, 0.9])
# Engines differ by one common speed, by the speed of their arithmetic, which is far lower on a CPU,
# and a little in each factor.
_SPEED, _ARITHMETIC = np.array([1.2, 1.2, 1.2, 1.2, 1.2, 0]), np.array([0, 0, 1.0, 0, 1.0, 0])
_PRIOR_COVARIANCE = np.outer(_SPEED, _SPEED) + np.outer(_ARITHMETIC, _ARITHMETIC)
_PRIOR_COVARIANCE += np.diag(np.square([0.4, 0.4, 0.4, 0.8, 0.6, 1.0]))
MEMORY_SECONDS = 300.0  # after which the factors are nearly as open to change as at the start
# The error of a sample, and of the part of it that is prefill.
SAMPLE_ERROR = 0.02
PREFILL_ERROR = 0.15
# A surprise adds this share of itself to the error. Work that goes unseen, such as a vision
# encoder's, can only make an engine look slow, so good news is believed sooner.
SLOWER_ERROR = 0.3
FASTER_ERROR = 0.12
# A correction assumes that the factors are nearly right. If they are not, it is made again.
NEAR_ENOUGH = 0.2
MAX_ROUNDS = 5
# A prompt is long if it takes this much time, and this many idle steps.
LONG_SECONDS = 0.5
LONG_STEPS = 24


@dataclass(slots=True)
class Work:
    """What an engine did in some stretch of time. Steps are those that one sequence saw."""

    seconds: float = 0.0
    unsure_seconds: float = 0.0  # of those, how many it may have spent idle or on other work
    steps: float = 0.0
    sequence_steps: float = 0.0
    context_steps: float = 0.0
    num_prompts: float = 0.0
    prefill_tokens: float = 0.0
    prefill_pairs: float = 0.0


def num_pairs(begin: float, end: float) -> float:
    """Each token in this part of a prompt attends to all before it."""
    return (end - begin) * (begin + end) / 2


class StepCost:
    def __init__(self) -> None:
        self.num_samples = 0
        self._covariance = _PRIOR_COVARIANCE.copy()
        self._learned_at = -math.inf
        self._set(_PRIOR)

    @property
    def long_seconds(self) -> float:
        return max(LONG_SECONDS, LONG_STEPS * self.idle_step_seconds)

    def decode_seconds(self, num_sequences: float, context_tokens: float) -> float:
        """A step with no prefill."""
        products = max(self.idle_step_seconds, self._per_sequence * num_sequences)
        return products + self._per_context_token * context_tokens

    def added_seconds(self, prefill_seconds: float, num_sequences: float) -> float:
        """What one prompt's prefill adds to the steps."""
        return prefill_seconds - self._free_seconds(prefill_seconds, num_sequences, 1)

    def tokens_seconds(self, num_tokens: float, pairs: float) -> float:
        return self._per_token * num_tokens + self._per_pair * pairs

    def prefill_seconds(self, begin: float, end: float) -> float:
        """To compute this part of a prompt."""
        return self.tokens_seconds(end - begin, num_pairs(begin, end))

    def prompt_seconds(self, ticket: Ticket, num_cached_tokens: int) -> float:
        count = len(ticket.request.prompts)
        return count * self.prefill_seconds(
            num_cached_tokens / count, ticket.num_prompt_tokens / count
        )

    def reach(self, begin: int, seconds: float) -> float:
        """How far a prefill from `begin` comes in this time."""
        slope = self._per_token + self._per_pair * begin
        return begin + 2 * seconds / (slope + math.sqrt(slope**2 + 2 * self._per_pair * seconds))

    def learn(self, work: Work, now: float) -> None:
        predicted = self._parts(work)[0]
        least = work.seconds - work.unsure_seconds
        if not predicted or work.seconds <= 0 or least < predicted < work.seconds:
            return
        faded = -math.expm1((self._learned_at - now) / MEMORY_SECONDS)
        self._covariance += faded * (_PRIOR_COVARIANCE - self._covariance)
        self._covariance -= self._correct(work, least if predicted <= least else work.seconds)
        self._learned_at = now
        self.num_samples += 1

    def learn_unfinished(self, work: Work) -> None:
        """It is still at this work. That is only a bound, so the factors stay as open as before."""
        if 0 < self._parts(work)[0] < (least := work.seconds - work.unsure_seconds):
            self._correct(work, least)

    def doubt_speed(self) -> None:
        """It has been left out for long, and one request must show whether it is still as slow."""
        self._covariance += np.outer(_SPEED, _SPEED)

    def _correct(self, work: Work, seconds: float) -> Floats:
        """An iterated Kalman update. Gives what it would take from the covariance."""
        before = self._logs
        for _ in range(MAX_ROUNDS):
            predicted, shares = self._parts(work)
            surprise = math.log(seconds / predicted)
            error = SAMPLE_ERROR + PREFILL_ERROR * (shares[2] + shares[4])
            error += min(work.unsure_seconds / work.seconds, 1.0) / 2
            spread = self._covariance @ shares
            doubt = surprise * (SLOWER_ERROR if surprise > 0 else FASTER_ERROR)
            gain = spread / (shares @ spread + error**2 + doubt**2)
            self._set(before + gain * (surprise + shares @ (self._logs - before)))
            if abs(surprise) < NEAR_ENOUGH:
                break
        return np.outer(gain, spread)

    def _parts(self, work: Work) -> tuple[float, Floats]:
        """The time that the work should take, and each factor's share of it."""
        num_sequences = work.sequence_steps / work.steps if work.steps else 0.0
        decode = self.decode_seconds(num_sequences, 0) * work.steps
        prefill = self._per_token * work.prefill_tokens
        attention = self._per_pair * work.prefill_pairs
        context = self._per_context_token * work.context_steps
        free = self._free_seconds(prefill, num_sequences, min(work.steps, work.num_prompts))
        seconds = decode + prefill + context + attention - free
        weights = decode if decode <= self.idle_step_seconds * work.steps else 0.0
        parts = [weights - free, decode - weights, prefill, context, attention, -free]
        return seconds, np.array(parts) / (seconds or 1.0)

    def _free_seconds(self, prefill_seconds: float, num_sequences: float, steps: float) -> float:
        """The part of a prefill that is computed while these steps read the weights anyway."""
        spare = max(0.0, self.idle_step_seconds - self._per_sequence * num_sequences)
        return min(self._spare_share * spare * steps, prefill_seconds / 2)

    def _set(self, logs: Floats) -> None:
        self._logs = np.append(logs[:-1], min(0.0, logs[-1]))  # the last is a share
        factors: list[float] = np.exp(self._logs).tolist()
        self.idle_step_seconds, self._per_sequence, self._per_token = factors[:3]
        self._per_context_token, self._per_pair, self._spare_share = factors[3:]
