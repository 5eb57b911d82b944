"""Random combinations of an engine, a client's habit and lengths, for the search for harm."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from kvgate_loadtest.harness.simulation import NO_SETTINGS, Setup
from kvgate_loadtest.sim.config import EngineConfig
from kvgate_loadtest.sim.cost import H100_SPEED, step_seconds
from kvgate_loadtest.sim.layout import parse_layout
from kvgate_loadtest.workloads import Conversation, Span, Turn, closed_loop
from kvgate_loadtest.workloads.model import CHAT_PATIENCE_SECONDS

# The medians of prompts and answers, and the spread of their logarithms.
LENGTHS = {
    "short": (150, 30, 0.5),
    "chat": (900, 130, 0.5),
    "long prompts": (5000, 100, 0.4),
    "long answers": (400, 900, 0.5),
    "heavy tails": (600, 100, 1.2),
    "one token": (600, 1, 0.6),
}
_LAYOUTS = ["dense"] * 4 + ["gemma3", "gptoss", "qwen3next", "mixed", "42,2,4096", "32,8,0"]
# Of further replicas, as shares of the speed of the first.
_OTHER_SPEEDS: list[list[float]] = [[], [], [], [], [1.0], [0.3]]
# These bound what one case costs to simulate.
MAX_REQUESTS = 1200
MAX_TOKENS = 2_500_000
MAX_OUTPUT_TOKENS = 300_000


@dataclass(frozen=True, slots=True)
class Case:
    description: str
    setup: Setup
    traffic: list[Conversation]


class _Clients:
    """Traffic in proportion to what the engine holds and serves."""

    def __init__(self, rng: random.Random, engine: EngineConfig, lengths: str) -> None:
        self._rng, self._engine, self._ids = rng, engine, itertools.count()
        self._prompt, self._answer, self._sigma = LENGTHS[lengths]
        self._limit = rng.choice([None, 4096]) if self._answer > 1 else 1
        mean = math.exp(self._sigma**2 / 2)
        prompt, answer = round(mean * self._prompt), round(mean * self._answer)
        self._most = min(MAX_REQUESTS, MAX_TOKENS // prompt, MAX_OUTPUT_TOKENS // answer)
        self._batch = min(engine.max_num_seqs, self._num_fitting(prompt + answer // 2))
        chunks = [(prompt, 1)] * self._batch + [(0, prompt)] * math.ceil(self._batch / answer)
        decode = answer / self._batch * step_seconds(chunks[: self._batch])
        self._per_second = engine.speed / (
            step_seconds([(0, 8 * prompt)], engine.prompt_cost) / 8 + decode
        )

    def gather(self) -> list[Conversation]:
        jobs = self._jobs(self._rng.choice([0.8, 2, 5]))
        return closed_loop(jobs, len(jobs))

    def closed_loop(self, ramp_seconds: float = 0) -> list[Conversation]:
        jobs = self._jobs(3 * self._rng.choice([0.7, 1.5, 3]))
        return closed_loop(jobs, len(jobs) // 3, ramp_seconds)

    def ramped_loop(self) -> list[Conversation]:
        return self.closed_loop(ramp_seconds=15)

    def steady_arrivals(
        self, loads: tuple[float, ...] = (0.5, 0.9, 1.3, 2.5)
    ) -> list[Conversation]:
        rate = self._rng.choice(loads) * self._per_second
        gaps = [self._rng.expovariate(rate) for _ in range(min(self._most, 20 + int(60 * rate)))]
        return [Conversation("chat", at, (self._job(),)) for at in itertools.accumulate(gaps)]

    def callers_who_leave(self) -> list[Conversation]:
        return [replace(c, patience_seconds=CHAT_PATIENCE_SECONDS) for c in self.steady_arrivals()]

    def falling_load(self) -> list[Conversation]:
        first = self.steady_arrivals(loads=(2.5,))[: self._most * 2 // 3]
        begin, later = first[-1].start_seconds or 0, self.steady_arrivals(loads=(0.5,))
        later = later[: self._most // 3]
        return first + [replace(c, start_seconds=begin + (c.start_seconds or 0)) for c in later]

    def loop_beside_leavers(self) -> list[Conversation]:
        jobs = self.closed_loop()
        seconds, count = len(jobs) / self._per_second, max(2, len(jobs) // 20)
        patience_seconds = self._rng.choice([0.1, 0.3]) * seconds
        return jobs + [
            Conversation("chat", seconds * i / count, (self._job(),), None, patience_seconds)
            for i in range(count)
        ]

    def agents(self) -> list[Conversation]:
        context, system = self._engine.max_model_len // 4, self._span(500)
        count = round(self._rng.choice([0.7, 1.5, 3]) * self._num_fitting(context))
        pause = self._rng.choice([0.3, 3, 20])

        def turn(num_tokens: int) -> Turn:
            answer = min(self._length(self._answer), context // 4)
            return Turn((self._span(num_tokens),), answer, self._limit, self._rng.uniform(0, pause))

        return [
            Conversation("agents", i / 10, tuple(map(turn, [context, *[200] * 4])), system)
            for i in range(max(2, min(count, self._most // 5, MAX_TOKENS // context // 2)))
        ]

    def shared_documents(self) -> list[Conversation]:
        size = self._engine.max_model_len // 4
        count = round(self._rng.choice([0.5, 3]) * self._num_fitting(size))
        documents = [self._span(size) for _ in range(max(2, min(count, MAX_TOKENS // size // 4)))]
        jobs = [replace(self._job(), spans=(each, self._span(40))) for each in documents * 4]
        self._rng.shuffle(jobs)
        return closed_loop(jobs[: self._most], len(jobs))

    def agents_beside_chats(self) -> list[Conversation]:
        return self.agents() + self.steady_arrivals(loads=(0.2,))

    def huge_prompts_beside_chats(self) -> list[Conversation]:
        size = self._engine.max_model_len * 3 // 4
        huge = [
            Conversation("agents", at, (Turn((self._span(size),), 50, None),)) for at in (2, 20)
        ]
        return huge + self.steady_arrivals(loads=(0.3,))

    def _num_fitting(self, num_tokens: int) -> int:
        engine = self._engine
        full, window, state = engine.layout.num_groups
        each = full * num_tokens + window * min(num_tokens, engine.layout.window)
        each += (full + window + state) * engine.block_size
        return max(1, engine.capacity_tokens // each)

    def _length(self, median: int) -> int:
        draw = round(self._rng.lognormvariate(math.log(median), self._sigma))
        return max(1, min(draw, self._engine.max_model_len // 2 - 100))

    def _span(self, num_tokens: int) -> Span:
        return Span(next(self._ids), num_tokens)

    def _job(self) -> Turn:
        prompt = self._span(self._length(self._prompt))
        return Turn((prompt,), self._length(self._answer), self._limit)

    def _jobs(self, batches: float) -> list[Turn]:
        return [self._job() for _ in range(min(self._most, max(24, round(batches * self._batch))))]


HABITS: list[Callable[[_Clients], list[Conversation]]] = [
    _Clients.gather,
    _Clients.closed_loop,
    _Clients.ramped_loop,
    _Clients.steady_arrivals,
    _Clients.callers_who_leave,
    _Clients.falling_load,
    _Clients.loop_beside_leavers,
    _Clients.agents,
    _Clients.shared_documents,
    _Clients.agents_beside_chats,
    _Clients.huge_prompts_beside_chats,
]


def draw_case(seed: int) -> Case:
    rng = random.Random(seed)
    layout_name, lengths, habit = rng.choice(_LAYOUTS), rng.choice([*LENGTHS]), rng.choice(HABITS)
    layout = parse_layout(layout_name)
    tokens, window = rng.choice(
        [(32_768, 16_384), (65_536, 16_384), (150_000, 131_072), (490_000, 65_536)]
    )
    full, windows, _ = layout.num_groups
    block_size = 544 if layout.num_state_layers else rng.choice([16, 64])
    engine = EngineConfig(
        # Window layers get room of their own, or the smaller caches would not start.
        num_blocks=(full * tokens + windows * min(tokens, 24_000)) // block_size + 32,
        block_size=block_size,
        max_num_seqs=rng.choice([16, 64, 256, 1024]),
        max_num_batched_tokens=rng.choice([2048, 8192]),
        max_model_len=window,
        speed=rng.choice([0.5, 1, H100_SPEED, 2 * H100_SPEED]),
        prompt_cost=rng.choice([1, 1, 1, 1, 5, 40]),
        prefix_caching=rng.random() < 0.75,
        layout=layout,
        num_speculative_tokens=rng.choice([0, 0, 0, 3]),
    )
    setup = Setup(
        engine,
        tenants=NO_SETTINGS,
        stream=rng.random() < 0.6,
        retries=rng.choice([0, 2]),
        old_labels=rng.random() < 0.2,
        drops_thinking_every=rng.choice([0, 0, 2]),
        count_error=rng.choice([0, 0, 0, 0, -0.15, 0.15]),
    )
    traffic = habit(_Clients(rng, engine, lengths))
    threshold = rng.choice([0, 0, 0, 1024])
    engine = replace(engine, long_prefill_token_threshold=threshold)
    others = [replace(engine, speed=engine.speed * share) for share in rng.choice(_OTHER_SPEEDS)]
    setup = replace(setup, engine=engine, other_replicas=others)
    traits = {
        f"{habit.__name__.replace('_', ' ')} ({len(traffic)})": True,
        lengths: True,
        "plain": not setup.stream,
        f"{layout_name} layout": not layout.is_dense,
        f"{tokens // 1000}k cache": True,
        f"{engine.speed / H100_SPEED:.2g}x H100": True,
        f"{engine.max_num_seqs} sequences": True,
        f"prompts {engine.prompt_cost:g}x dearer": engine.prompt_cost > 1,
        **{f"a second replica at {each.speed / engine.speed:.2g}x": True for each in others},
        f"counts off by {setup.count_error:+.0%}": bool(setup.count_error),
        "no prefix cache": not engine.prefix_caching,
        "speculative": engine.num_speculative_tokens > 0,
        "prefill threshold": threshold > 0,
        "old labels": setup.old_labels,
    }
    return Case("; ".join(trait for trait, holds in traits.items() if holds), setup, traffic)
