"""The random parts that the built-in workloads are made of.

Published figures depend on the order of the draws: keep it when editing.
"""

import itertools
import math
import random
from dataclasses import dataclass, replace

from kvgate_loadtest.workloads.model import CHAT_PATIENCE_SECONDS, Conversation, Sizes, Span, Turn

_LENGTH_SIGMA = 0.5


@dataclass(frozen=True, slots=True)
class AgentShape:
    """Lengths are in tokens. Those of observations and answers are medians."""

    system: int
    task: int
    num_turns: int
    observation: int
    answer: int
    pause_seconds: tuple[float, float]


class Draws:
    """Draws lengths and arrivals, and applies the multipliers to them."""

    def __init__(self, seed: int, sizes: Sizes) -> None:
        self.random = random.Random(seed)
        self.sizes = sizes
        self._span_ids = itertools.count()

    def count(self, usual: int) -> int:
        return max(1, round(usual * self.sizes.load))

    def length(self, median: int, sigma: float = _LENGTH_SIGMA) -> int:
        draw = round(self.random.lognormvariate(math.log(median), sigma))
        return max(2, min(draw, median * 2 + 400))

    def span(self, num_tokens: int) -> Span:
        return Span(next(self._span_ids), max(1, round(num_tokens * self.sizes.prompt)))

    def answer(self, num_tokens: int) -> int:
        return max(2, round(num_tokens * self.sizes.answer))

    def turn(self, *spans: Span, median_answer: int) -> Turn:
        return Turn(spans, self.answer(self.length(median_answer)), self.sizes.max_tokens)

    def question(self, median_prompt: int, median_answer: int) -> Turn:
        return self.turn(self.span(self.length(median_prompt)), median_answer=median_answer)

    def chats(
        self, per_second: float, period: tuple[float, float], prompt: int, answer: int
    ) -> list[Conversation]:
        """Poisson arrivals of one-turn chats with these median lengths."""
        at, end = (seconds * self.sizes.duration for seconds in period)
        chats = []
        while (at := at + self.random.expovariate(per_second * self.sizes.load)) < end:
            chats.append(chat_job("chat", at, self.question(prompt, answer)))
        return chats

    def flood(self, count: int, prompt: int, answer: int) -> list[Conversation]:
        return [batch_job(0, self.question(prompt, answer)) for _ in range(self.count(count))]

    def long_answers(self, count: int) -> list[Conversation]:
        limit = 1500  # one answer in twenty runs to it
        answers = [
            limit if self.random.random() < 0.05 else self.length(400)
            for _ in range(self.count(count))
        ]
        return [
            batch_job(0, Turn((self.span(self.length(500)),), self.answer(n), self.answer(limit)))
            for n in answers
        ]

    def long_prompts(
        self, starts: tuple[float, ...], prompt: int, answer: int, max_tokens: int | None
    ) -> list[Conversation]:
        turns = [Turn((self.span(prompt),), self.answer(answer), max_tokens) for _ in starts]
        return [
            Conversation("agents", at * self.sizes.duration, (turn,))
            for at, turn in zip(starts, turns, strict=True)
        ]

    def documents(self, count: int, num_tokens: int, num_questions: int) -> list[Conversation]:
        """Questions on each document, shuffled."""
        documents = [self.span(num_tokens) for _ in range(self.count(count))]
        questions = [(each, self.span(40)) for each in documents for _ in range(num_questions)]
        self.random.shuffle(questions)
        return [
            batch_job(index / 100, self.turn(*question, median_answer=30))
            for index, question in enumerate(questions)
        ]

    def rag(
        self, count: int, period: tuple[float, float], num_manuals: int, num_tokens: int
    ) -> list[Conversation]:
        manuals = [self.span(num_tokens) for _ in range(num_manuals)]
        arrivals = sorted(self.random.uniform(*period) for _ in range(self.count(count)))
        return [
            chat_job(
                "rag",
                at * self.sizes.duration,
                self.turn(self.random.choice(manuals), self.span(60), median_answer=60),
            )
            for at in arrivals
        ]

    def agents(
        self, tenant: str, count: int, begin: float, shape: AgentShape
    ) -> list[Conversation]:
        system, begin = self.span(shape.system), begin * self.sizes.duration
        return [
            Conversation(tenant, begin + index / 20, self._agent_turns(shape), system)
            for index in range(self.count(count))
        ]

    def loop(self, num_workers: int, ramp_seconds: float = 0) -> list[Conversation]:
        """400 jobs for workers that each take the next when their last one ends."""
        jobs = [self.question(900, 130) for _ in range(self.count(400))]
        return closed_loop(jobs, self.count(num_workers), ramp_seconds * self.sizes.duration)

    def _agent_turns(self, shape: AgentShape) -> tuple[Turn, ...]:
        later = [self.length(shape.observation) for _ in range(shape.num_turns - 1)]
        return tuple(
            replace(
                self.turn(self.span(num_tokens), median_answer=shape.answer),
                pause_seconds=self.random.uniform(*shape.pause_seconds) * self.sizes.pause,
            )
            for num_tokens in (shape.task, *later)
        )


def closed_loop(jobs: list[Turn], num_workers: int, ramp_seconds: float = 0) -> list[Conversation]:
    starts = [ramp_seconds * index / num_workers for index in range(num_workers)]
    return [
        Conversation("agents", at, (job,), closed_loop=True)
        for job, at in zip(jobs, itertools.chain(starts, itertools.repeat(None)), strict=False)
    ]


def chat_job(tenant: str, at: float, turn: Turn) -> Conversation:
    return Conversation(tenant, at, (turn,), patience_seconds=CHAT_PATIENCE_SECONDS)


def batch_job(at: float, turn: Turn) -> Conversation:
    return Conversation("batch", at, (turn,))
