"""Runs the engine against the real clock."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kvgate_loadtest.sim.cost import OVERLAP_SECONDS
from kvgate_loadtest.sim.engine import TOKEN_BYTES, Engine, Output
from kvgate_loadtest.sim.metrics import Metrics


@dataclass(eq=False, slots=True)
class Choice:
    """One sequence of a request."""

    index: int
    prompt: bytes
    num_answer_tokens: int
    max_tokens: int
    finish_reason: str  # known in advance, and told at the end
    num_earlier_tokens: int = 0  # of its answer, with which its prompt ends
    num_output_tokens: int = 0
    num_cached_tokens: int = 0

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.prompt) // TOKEN_BYTES

    @property
    def finished(self) -> bool:
        return self.num_output_tokens == self.num_answer_tokens


class Job:
    """The choices of one request while they are in the engine."""

    def __init__(self, choices: list[Choice]) -> None:
        self.choices = choices
        self.arrived_at = time.monotonic()
        self._reported: dict[int, int] = {}  # tokens already reported, for each choice with news
        self._news = asyncio.Event()

    def advance(self, index: int, output: Output) -> Choice:
        choice = self.choices[index]
        self._reported.setdefault(index, choice.num_output_tokens)
        choice.num_output_tokens = output.num_output_tokens
        choice.num_cached_tokens = output.num_cached_tokens
        self._news.set()
        return choice

    async def progress(self) -> AsyncIterator[tuple[Choice, int]]:
        """Each choice that grew, with its length before. A slow reader gets merged steps."""
        num_unfinished = len(self.choices)
        while num_unfinished:
            if not self._reported:
                self._news.clear()
                await self._news.wait()
            choice = self.choices[next(iter(self._reported))]
            num_unfinished -= choice.finished
            yield choice, self._reported.pop(choice.index)

    async def wait(self) -> None:
        async for _ in self.progress():
            pass


class LiveEngine:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine = engine
        self._metrics = metrics
        self._sequences: dict[object, tuple[Job, int]] = {}
        self._arrival = asyncio.Event()

    @contextmanager
    def submit(self, choices: list[Choice], cache_salt: str | None) -> Iterator[Job]:
        """Leaving the block aborts whatever is unfinished, as a disconnect does in vLLM."""
        job = Job(choices)
        try:
            for choice in choices:
                self._sequences[choice] = job, choice.index
                self._engine.add(
                    choice, choice.prompt, choice.num_answer_tokens, cache_salt=cache_salt or ""
                )
            self._arrival.set()
            yield job
        finally:
            for choice in choices:
                self._engine.abort(choice)
                self._sequences.pop(choice, None)

    async def run(self) -> None:
        step_end = 0.0
        while True:
            while not self._engine.has_work:
                self._arrival.clear()
                await self._arrival.wait()
            now = time.monotonic()
            step_start = step_end if now - step_end < OVERLAP_SECONDS else now
            step_end = step_start + self._engine.schedule()
            await asyncio.sleep(step_end - time.monotonic())
            for output in self._engine.complete():
                self._deliver(output)

    def _deliver(self, output: Output) -> None:
        job, index = self._sequences[output.request_id]
        choice = job.advance(index, output)
        if output.num_output_tokens == 1:
            self._metrics.first_token(time.monotonic() - job.arrived_at)
        else:
            self._metrics.next_token(output.gap_seconds)
        if output.finished:
            self._metrics.finished(
                choice.finish_reason,
                seconds=time.monotonic() - job.arrived_at,
                num_prompt_tokens=choice.num_prompt_tokens,
                num_output_tokens=choice.num_output_tokens,
                max_tokens=choice.max_tokens,
            )
