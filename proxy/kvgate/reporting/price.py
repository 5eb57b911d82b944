"""The time that a request takes of a full engine, by the learned cost of its steps.

The classes are not frozen, because one of each is made for every request and frozen ones are slow.
"""

from dataclasses import dataclass
from typing import Self

from kvgate.admission.engine.state import EngineState
from kvgate.admission.lengths import AnswerLengths
from kvgate.admission.ticket import Ticket


@dataclass(slots=True)
class Price:
    """In seconds."""

    prefill: float = 0.0
    decode: float = 0.0  # for reading its context in each step
    weights: float = 0.0  # its share of the rest of each step, by the room or slots that it takes
    num_steps: float = 0.0

    @property
    def seconds(self) -> float:
        return self.prefill + self.decode + self.weights


@dataclass(slots=True)
class Shape:
    """What a price depends on. Unlike a ticket, it can be kept without keeping a prompt."""

    num_prompts: int
    n: int
    prompt_tokens: float  # of each prompt, as is the next
    cached_tokens: float
    max_tokens: int
    lengths: AnswerLengths | None  # None if the answers run to `max_tokens`

    @classmethod
    def of(cls, ticket: Ticket) -> Self:
        request, count = ticket.request, len(ticket.request.prompts)
        lengths = None if request.forced_output else ticket.profile.lengths
        tokens = ticket.num_prompt_tokens / count, ticket.num_cached_tokens / count
        return cls(count, request.n, *tokens, request.max_tokens, lengths)

    def price(self, engine: EngineState, max_num_seqs: float) -> Price:
        cost, num_sequences = engine.compute.cost, self.num_prompts * self.n
        answer = self.lengths.typical_tokens(self.max_tokens) if self.lengths else self.max_tokens
        steps, answers = max(0, answer - 1), num_sequences * answer / 2  # on average as it runs
        share = num_sequences / max_num_seqs
        if engine.capacity:
            tokens = self.num_prompts * self.prompt_tokens + answers
            room = engine.ledger.footprint.room(tokens, num_sequences)
            share = max(share, room / engine.capacity)
        context = num_sequences * self.prompt_tokens + answers
        return Price(
            self.num_prompts * cost.prefill_seconds(self.cached_tokens, self.prompt_tokens),
            steps * (cost.decode_seconds(0, context) - cost.idle_step_seconds),
            steps * cost.idle_step_seconds * min(1.0, share),
            steps,
        )
