"""The room that a sequence takes in one engine's cache, as a function of its length.

Layers with full attention keep every token. Layers with a sliding window keep only the last ones.
Recurrent layers keep a state of fixed size, and vLLM keeps a second copy of it once the answer has
crossed the end of a block. A model may have all three, and vLLM's labels do not say which.

So the four amounts are fitted to vLLM's usage gauge, by least squares, once for each likely window.
The window that explains the gauge best is used.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from kvgate.admission.lengths import Floats
from kvgate.admission.messages import PoolSpec

WINDOWS: Floats = np.outer(2.0 ** np.arange(6, 18), (1, 1.5)).ravel()
# Until some sequence has outgrown the window, all longer ones explain the gauge equally well.
LIKELY_WINDOW_TOKENS = 2048
_WINDOW_PENALTY = 0.1 * np.log2(WINDOWS / LIKELY_WINDOW_TOKENS) ** 2
# The four amounts: for a token, for a token in the window, for a state, and for a state that gets a
# second copy. This is how far each may be from the first guess, in units of the guess for a token.
PRIOR_SPREADS = np.array([0.2, 10.0, 3000.0, 3000.0])
# Few models have every kind of layer, so a kind that the labels do not hint at must earn its place.
UNHINTED_PENALTY = np.array([0.0, 3.0, 3.0, 6.0])
MEMORY_SAMPLES = 200
# A fit takes a fraction of a millisecond, so it is skipped while the last one still holds.
TOLERANCE = 0.01
_SUBSETS = np.array(list(product((0.0, 1.0), repeat=4))[1:])


@dataclass(frozen=True, slots=True)
class Footprint:
    per_token: float = 1.0
    per_window_token: float = 0.0
    state: float = 0.0
    saved_state: float = 0.0
    window_tokens: float = LIKELY_WINDOW_TOKENS

    @property
    def per_prefill_token(self) -> float:
        """A window keeps all of the chunk that is being computed."""
        return self.per_token + self.per_window_token

    def tail(self, num_tokens: ArrayLike, has_crossed_block: ArrayLike) -> Floats:
        """What one sequence takes beside its full-attention blocks."""
        window = self.per_window_token * np.minimum(num_tokens, self.window_tokens)
        return np.asarray(window + self.state + np.multiply(self.saved_state, has_crossed_block))

    def room(self, num_tokens: float, num_sequences: int = 1) -> float:
        """For this many tokens, spread over new sequences."""
        in_windows = min(num_tokens, num_sequences * self.window_tokens)
        tails = self.per_window_token * in_windows + self.state * num_sequences
        return self.per_token * num_tokens + tails


@dataclass(frozen=True, slots=True)
class Sample:
    """What our requests held at one scrape, beside what the gauge showed."""

    room: float
    uncertainty: float
    num_tokens: int  # in whole blocks, a shared prefix once
    # One row for each request: its sequences, their own tokens, whether they have crossed a block.
    requests: list[tuple[int, float, bool]]


class FootprintFit:
    def __init__(self, spec: PoolSpec) -> None:
        saved = spec.state_room * spec.prefix_caching
        self.footprint = Footprint(spec.room_per_token, state=spec.state_room, saved_state=saved)
        self.num_samples = 0
        # The amounts are solved for in units of their spreads, which keeps the sums well scaled.
        self._spreads = PRIOR_SPREADS * spec.room_per_token
        self._guess = np.array([spec.room_per_token, 0, spec.state_room - saved, saved])
        self._spreads[2:] = np.maximum(self._spreads[2:], self._guess[2:])
        self._guess /= self._spreads
        self._penalty = _WINDOW_PENALTY[:, None] + _SUBSETS @ (
            UNHINTED_PENALTY * (self._guess == 0)
        )
        self._squares = np.zeros((len(WINDOWS), 4, 4))
        self._products = np.zeros((len(WINDOWS), 4))

    def add(self, sample: Sample) -> None:
        counts, lengths, crossed = np.array(sample.requests, dtype=float).T
        known = self.footprint
        expected = known.per_token * sample.num_tokens + counts @ known.tail(lengths, crossed)
        error = abs(sample.room - expected)
        rows = np.empty((len(WINDOWS), 4))
        rows[:] = sample.num_tokens, 0, counts.sum(), counts @ (1 + crossed)
        rows[:, 1] = np.minimum(WINDOWS[:, None], lengths) @ counts
        # A surprising reading counts for less: it may have caught the engine between two states.
        scale = sample.uncertainty + TOLERANCE * sample.room + error / 10
        rows *= self._spreads / scale
        kept = 1 - 1 / MEMORY_SAMPLES
        self._squares = kept * self._squares + rows[:, :, None] * rows[:, None, :]
        self._products = kept * self._products + rows * sample.room / scale
        self.num_samples += 1
        if error > TOLERANCE * sample.room:
            self.footprint = self._solve()

    def _solve(self) -> Footprint:
        """No amount is negative, so each subset of them is tried with the others at zero."""
        squares = (self._squares + np.eye(4))[:, None] * _SUBSETS[:, :, None] * _SUBSETS[:, None]
        squares += np.eye(4) * (1 - _SUBSETS[:, None])
        products = (self._products + self._guess)[:, None] * _SUBSETS
        amounts = np.linalg.solve(squares, products[..., None])[..., 0]
        misfit = self._penalty - (amounts * products).sum(axis=-1)
        misfit[(amounts < 0).any(axis=-1)] = np.inf
        window, subset = np.unravel_index(misfit.argmin(), misfit.shape)
        per_token, in_window, state, saved = (amounts[window, subset] * self._spreads).tolist()
        # A model with no full attention still gets a little, since the ledger divides by it.
        per_token = max(per_token, self._spreads[0] / 1000)
        return Footprint(float(per_token), in_window, state + saved, saved, float(WINDOWS[window]))
