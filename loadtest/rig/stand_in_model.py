"""What the rig's model says.

As with a real model, an answer depends on the prompt's tokens alone, so a prompt that ends in half
of an answer gets the other half. A prompt that holds §TEXT§ is answered with TEXT, and any other
with a sentence that repeats.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvgate_loadtest.sim.cost import answer_tokens

MARK = "§"
# The opening is said only once, so that the start of an unfinished answer can be found in a prompt.
OPENING = "Once"
REFRAIN = " the time of day and night was long in one small town by the sea"


@dataclass(frozen=True)
class Answer:
    opening: Sequence[int]
    refrain: Sequence[int]
    end_id: int
    num_tokens: int | None = None  # the end token included; None for an answer without an end
    start: int = 0  # where it begins, counted from the prompt's first token

    def token_at(self, position: int) -> int:
        """The token at this position, counted from the prompt's first token."""
        index = position - self.start
        if self.num_tokens is not None and index + 1 >= self.num_tokens:
            return self.end_id
        if index < len(self.opening):
            return self.opening[index]
        return self.refrain[(index - len(self.opening)) % len(self.refrain)]

    def after(self, prompt: Sequence[int]) -> "Answer":
        """The same answer, placed where the prompt has begun it, or else at the prompt's end."""
        first = self.token_at(self.start)
        for start in (position for position, token in enumerate(prompt) if token == first):
            placed = replace(self, start=start)
            if all(prompt[each] == placed.token_at(each) for each in range(start, len(prompt))):
                return placed
        return replace(self, start=len(prompt))


class StandInModel:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._usual = Answer(self._encode(OPENING), self._encode(REFRAIN), tokenizer.eos_token_id)
        self._mark_ids = {*self._encode(MARK), *self._encode(f" {MARK}")}

    def answer(self, prompt: Sequence[int], params: Any) -> Answer:
        """`params` are vLLM's sampling parameters."""
        if script := self._script(prompt):
            return replace(self._usual, opening=script, num_tokens=len(script) + 1).after(prompt)
        answer = self._usual.after(prompt)
        if params.ignore_eos:
            return answer
        question = prompt[: answer.start]
        num_tokens = answer_tokens(question, seed=params.seed, min_tokens=params.min_tokens)
        return replace(answer, num_tokens=num_tokens)

    def _script(self, prompt: Sequence[int]) -> list[int]:
        if self._mark_ids.isdisjoint(prompt):
            return []  # Decoding every prompt would take time from the clocked steps.
        scripts = re.findall(f"{MARK}(.*?){MARK}", self._tokenizer.decode(prompt), re.DOTALL)
        return self._encode(scripts[-1]) if scripts else []

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
