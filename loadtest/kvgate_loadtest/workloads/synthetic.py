"""The built-in workloads. At their default sizes they are scaled to the rig's 65,536-token cache.

Published figures depend on the order of the random draws: keep it when editing.
"""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import replace

from kvgate_loadtest.workloads.model import (
    CHAT_PATIENCE_SECONDS,
    UNSCALED,
    Conversation,
    Sizes,
    Span,
    Turn,
)

_LENGTH_SIGMA = 0.5


class _Draws:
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
            chats.append(_interactive("chat", at, self.question(prompt, answer)))
        return chats

    def flood(self, count: int, prompt: int, answer: int) -> list[Conversation]:
        return [_batch(0, self.question(prompt, answer)) for _ in range(self.count(count))]

    def agents(self, tenant: str, count: int, begin: float) -> list[Conversation]:
        system, begin = self.span(500), begin * self.sizes.duration
        return [
            Conversation(tenant, begin + index / 20, self._agent_turns(), system)
            for index in range(self.count(count))
        ]

    def loop(self, num_workers: int, ramp_seconds: float = 0) -> list[Conversation]:
        """400 jobs for workers that each take the next when their last one ends."""
        jobs = [self.question(900, 130) for _ in range(self.count(400))]
        return closed_loop(jobs, self.count(num_workers), ramp_seconds * self.sizes.duration)

    def _agent_turns(self) -> tuple[Turn, ...]:
        observations = [4000] + [self.length(200) for _ in range(7)]
        return tuple(
            replace(
                self.turn(self.span(num_tokens), median_answer=30),
                pause_seconds=self.random.uniform(0.1, 0.6) * self.sizes.pause,
            )
            for num_tokens in observations
        )


def closed_loop(jobs: list[Turn], num_workers: int, ramp_seconds: float = 0) -> list[Conversation]:
    starts = [ramp_seconds * index / num_workers for index in range(num_workers)]
    return [
        Conversation("agents", at, (job,), closed_loop=True)
        for job, at in zip(jobs, itertools.chain(starts, itertools.repeat(None)), strict=False)
    ]


def _interactive(tenant: str, at: float, turn: Turn) -> Conversation:
    return Conversation(tenant, at, (turn,), patience_seconds=CHAT_PATIENCE_SECONDS)


def _batch(at: float, turn: Turn) -> Conversation:
    return Conversation("batch", at, (turn,))


def _light(draws: _Draws) -> list[Conversation]:
    """3 chats a second for 30 s, with no output limit."""
    return [
        replace(chat, turns=(replace(chat.turns[0], max_tokens=None),))
        for chat in draws.chats(3, (0, 30), prompt=900, answer=130)
    ]


def _overload(draws: _Draws) -> list[Conversation]:
    """16 chats a second for 60 s."""
    return draws.chats(16, (0, 60), prompt=900, answer=130)


def _shifting(draws: _Draws) -> list[Conversation]:
    """Overload in three phases: ordinary chats, long prompts, long answers."""
    return (
        draws.chats(16, (0, 25), prompt=900, answer=130)
        + draws.chats(4, (25, 50), prompt=4500, answer=60)
        + draws.chats(6, (50, 75), prompt=700, answer=600)
    )


def _neighbour(draws: _Draws) -> list[Conversation]:
    """A batch tenant sends 200 requests at once while a chat tenant keeps working."""
    flood = draws.flood(200, prompt=1500, answer=250)
    return flood + draws.chats(1.5, (2, 45), prompt=700, answer=100)


def _reasoning(draws: _Draws) -> list[Conversation]:
    """150 requests at once, with long answers."""
    return draws.flood(150, prompt=500, answer=900)


def _documents(draws: _Draws) -> list[Conversation]:
    """8 questions on each of 40 long documents, shuffled."""
    documents = [draws.span(5000) for _ in range(draws.count(40))]
    questions = [(document, draws.span(40)) for document in documents for _ in range(8)]
    draws.random.shuffle(questions)
    return [
        _batch(index / 100, draws.turn(*question, median_answer=30))
        for index, question in enumerate(questions)
    ]


def _agents(draws: _Draws) -> list[Conversation]:
    """36 agents with 8 turns each, and pauses for their tools."""
    return draws.agents("batch", 36, begin=0)


def _platform(draws: _Draws) -> list[Conversation]:
    """Four tenants: a batch with long answers starts, then 16 agents, then chat and RAG."""
    limit = 1500  # one batch answer in twenty runs to it
    answers = [
        limit if draws.random.random() < 0.05 else draws.length(400)
        for _ in range(draws.count(140))
    ]
    batch = [
        _batch(0, Turn((draws.span(draws.length(500)),), draws.answer(answer), draws.answer(limit)))
        for answer in answers
    ]
    manuals = [draws.span(3000) for _ in range(5)]
    arrivals = sorted(draws.random.uniform(15, 65) for _ in range(draws.count(35)))
    rag = [
        _interactive(
            "rag",
            at * draws.sizes.duration,
            draws.turn(draws.random.choice(manuals), draws.span(60), median_answer=60),
        )
        for at in arrivals
    ]
    agents = draws.agents("agents", 16, begin=5)
    return batch + rag + agents + draws.chats(1, (15, 65), prompt=700, answer=100)


def _closed(draws: _Draws) -> list[Conversation]:
    """A script with 160 workers."""
    return draws.loop(160)


def _ramped(draws: _Draws) -> list[Conversation]:
    """The same, with its workers starting over 15 s."""
    return draws.loop(160, ramp_seconds=15)


def _gather(draws: _Draws) -> list[Conversation]:
    """The same jobs, all at once."""
    return draws.loop(400)


def _colleagues(draws: _Draws) -> list[Conversation]:
    """One person's script, and ten other people's chats, under one key."""
    arrivals = sorted(draws.random.uniform(3, 40) for _ in range(draws.count(40)))
    script = [replace(job, user="script", label="script") for job in draws.loop(160)]
    return script + [
        Conversation(
            "agents", at * draws.sizes.duration, (draws.question(700, 100),), user=f"u{index % 10}"
        )
        for index, at in enumerate(arrivals)
    ]


def _long_prompts(draws: _Draws) -> list[Conversation]:
    """Three prompts of 40,000 tokens among chats."""
    long = [
        Conversation(
            "agents",
            at * draws.sizes.duration,
            (Turn((draws.span(40_000),), draws.answer(50), None),),
        )
        for at in (3, 18, 33)
    ]
    return long + draws.chats(1.5, (0, 45), prompt=700, answer=100)


def _summaries(draws: _Draws) -> list[Conversation]:
    """60 long prompts at once, which a sliding-window model holds cheaply."""
    return [
        _batch(0, draws.turn(draws.span(draws.length(3000, sigma=0.3)), median_answer=500))
        for _ in range(draws.count(60))
    ]


WORKLOADS: dict[str, Callable[[_Draws], list[Conversation]]] = {
    "light": _light,
    "overload": _overload,
    "shifting": _shifting,
    "neighbour": _neighbour,
    "reasoning": _reasoning,
    "documents": _documents,
    "agents": _agents,
    "platform": _platform,
    "closed": _closed,
    "ramped": _ramped,
    "gather": _gather,
    "colleagues": _colleagues,
    "long_prompts": _long_prompts,
    "summaries": _summaries,
}


def build(name: str, *, seed: int = 1, sizes: Sizes = UNSCALED) -> list[Conversation]:
    """The same arguments always give the same conversations, not sorted by time."""
    if name not in WORKLOADS:
        raise ValueError(f"no workload is named {name!r}; choose from {', '.join(WORKLOADS)}")
    return WORKLOADS[name](_Draws(seed, sizes))
