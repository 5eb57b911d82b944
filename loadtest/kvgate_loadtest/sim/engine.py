"""vLLM's first-come-first-served scheduler, without a model, a clock or any I/O.

A driver alternates `schedule()`, waits for as long as that says, and calls `complete()`. Each step
serves the running sequences, then admits waiting ones while tokens, seats and blocks remain. Output
is never reserved: when a running sequence cannot grow, the newest one is preempted.
"""

import random
from array import array
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import xxhash

from kvgate_loadtest.sim.blocks import BlockPool
from kvgate_loadtest.sim.config import EngineConfig as EngineConfig
from kvgate_loadtest.sim.cost import step_seconds
from kvgate_loadtest.sim.tables import Tables

TOKEN_BYTES = 4
DRAFT_ACCEPTANCE = 0.7  # of each speculative token, given that those before it were right
LOAD_SPEEDUP = 20  # of loading tokens from a second tier, over computing them
ANSWER_IDS = range(1000, 1016)  # every answer cycles through these
_ANSWER_CYCLE = array("I", ANSWER_IDS).tobytes()


def output_tokens(count: int) -> bytes:
    """The first `count` ids of any answer, packed as by array("I")."""
    return (_ANSWER_CYCLE * (count // len(ANSWER_IDS) + 1))[: count * TOKEN_BYTES]


class Output(NamedTuple):
    request_id: Hashable
    num_output_tokens: int  # so far
    finished: bool
    num_cached_tokens: int  # of the prompt, at first admission
    gap_seconds: float  # since its last output; 0 for the first


@dataclass(frozen=True, slots=True)
class EngineStats:
    kv_usage: float
    num_running: int
    num_waiting: int
    preemptions_total: int
    generation_tokens_total: int
    prompt_tokens_total: int  # this and the next are added at a sequence's first output
    cached_tokens_total: int
    prefix_queries_total: int  # this and the next are added at its first admission
    prefix_hits_total: int
    external_hits_total: int
    first_tokens_total: int
    gap_seconds_total: float  # between each sequence's outputs


@dataclass(eq=False, slots=True)
class _Sequence:
    request_id: Hashable
    num_prompt_tokens: int
    num_final_tokens: int  # prompt and whole answer
    num_tokens: int  # prompt and answer so far
    tables: Tables
    prompt_keys: list[int]  # of the blocks that a cache could give it
    num_computed_tokens: int = 0  # the step in flight included
    num_cached_tokens: int = 0
    preempted: bool = False
    ran_chunk: bool = False  # in its last step, which may have left blocks out of reach
    num_drafts: int = 0  # speculative tokens in the step in flight
    output_at: float = 0.0  # on the clock of busy time


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._pool = BlockPool(config.num_blocks - 1)
        self._waiting: OrderedDict[Hashable, _Sequence] = OrderedDict()
        self._running: dict[Hashable, _Sequence] = {}  # in order of admission
        self._step: list[_Sequence] = []
        self._chunks: list[tuple[int, int]] = []
        self._preemptions = self._generated = self._prompt = self._cached = 0
        self._queries = self._hits = self._external_hits = self._first_tokens = 0
        self._second_tier: set[int] = set()
        self._busy_seconds = self._gap_seconds = 0.0
        self._drafts = random.Random(0)
        # Most decode steps neither open a block, fill one nor leave one behind, and skip the pool.
        edges = (-1, 0, 1, config.layout.window - 1) if not config.layout.is_dense else (-1, 0)
        self._block_edges = {edge % config.block_size for edge in edges}

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    def add(
        self, request_id: Hashable, prompt: bytes, num_output_tokens: int, *, cache_salt: str = ""
    ) -> None:
        """Queue a sequence. Its answer is cut short where the window ends."""
        window, num_prompt_tokens = self.config.max_model_len, len(prompt) // TOKEN_BYTES
        if not 0 < num_prompt_tokens < window:
            raise ValueError(f"a prompt needs 1 to {window - 1} tokens, not {num_prompt_tokens}")
        if request_id in self._running or request_id in self._waiting:
            raise ValueError(f"request {request_id!r} is already in the engine")
        num_output_tokens = max(1, min(num_output_tokens, window - num_prompt_tokens))
        keys = self._block_keys(prompt + output_tokens(num_output_tokens), cache_salt)
        self._waiting[request_id] = _Sequence(
            request_id,
            num_prompt_tokens=num_prompt_tokens,
            num_final_tokens=num_prompt_tokens + num_output_tokens,
            num_tokens=num_prompt_tokens,
            tables=Tables(self.config, self._pool, keys, num_prompt_tokens),
            prompt_keys=keys[: (num_prompt_tokens - 1) // self.config.block_size],
        )

    def abort(self, request_id: Hashable) -> None:
        """Does nothing if the sequence has already ended."""
        self._waiting.pop(request_id, None)
        if sequence := self._running.pop(request_id, None):
            self._release(sequence)

    def schedule(self) -> float:
        """Plan one step, and give its duration in seconds."""
        self._step, self._chunks = [], []
        preemptions_before = self._preemptions
        budget = self._serve_running(self.config.max_num_batched_tokens)
        if self._preemptions == preemptions_before:
            self._admit_waiting(budget)
        seconds = step_seconds(self._chunks, self.config.prompt_cost) if self._chunks else 0.0
        seconds /= self.config.speed
        self._busy_seconds += seconds
        return seconds

    def complete(self) -> list[Output]:
        """End the planned step: each sequence that is past its prefill gains output."""
        outputs = []
        for sequence in self._step:
            if sequence.num_computed_tokens < sequence.num_tokens:
                continue  # still in prefill, or aborted during the step
            num_new_tokens = 1 + self._accepted_drafts(sequence) if sequence.num_drafts else 1
            sequence.num_tokens += num_new_tokens
            sequence.num_computed_tokens += num_new_tokens - 1
            self._generated += num_new_tokens
            count = sequence.num_tokens - sequence.num_prompt_tokens
            gap = self._busy_seconds - sequence.output_at if count > 1 else 0.0
            self._gap_seconds += gap
            sequence.output_at = self._busy_seconds
            if count == 1:
                self._first_tokens += 1
                self._prompt += sequence.num_prompt_tokens
                self._cached += sequence.num_cached_tokens
                if self.config.has_second_tier:
                    self._second_tier.update(sequence.prompt_keys)
            if finished := sequence.num_tokens == sequence.num_final_tokens:
                self.abort(sequence.request_id)
            cached = sequence.num_cached_tokens
            outputs.append(Output(sequence.request_id, count, finished, cached, gap))
        self._step = []
        return outputs

    def stats(self) -> EngineStats:
        return EngineStats(
            kv_usage=1 - self._pool.num_free_blocks / self._pool.num_blocks,
            num_running=len(self._running),
            num_waiting=len(self._waiting),
            preemptions_total=self._preemptions,
            generation_tokens_total=self._generated,
            prompt_tokens_total=self._prompt,
            cached_tokens_total=self._cached,
            prefix_queries_total=self._queries,
            prefix_hits_total=self._hits,
            external_hits_total=self._external_hits,
            first_tokens_total=self._first_tokens,
            gap_seconds_total=self._gap_seconds,
        )

    def _block_keys(self, tokens: bytes, cache_salt: str) -> list[int]:
        if not self.config.prefix_caching:
            return []
        stride = self.config.block_size * TOKEN_BYTES
        key = xxhash.xxh3_64_intdigest(cache_salt.encode(errors="surrogatepass"))
        return [
            key := xxhash.xxh3_64_intdigest(tokens[start : start + stride], key)
            for start in range(0, len(tokens) - stride + 1, stride)
        ]

    def _serve_running(self, budget: int) -> int:
        """Gives what is left of the step's token budget."""
        size, max_drafts = self.config.block_size, self.config.num_speculative_tokens
        for sequence in list(self._running.values()):
            if not budget or sequence.request_id not in self._running:  # preempted just now
                break
            computed, num_new_tokens, drafts = sequence.num_computed_tokens, 1, 0
            if sequence.num_tokens - computed > 1:
                num_new_tokens = self._chunk_tokens(sequence, budget)
            elif max_drafts and sequence.num_tokens > sequence.num_prompt_tokens:
                drafts = min(max_drafts, budget - 1)
            total = num_new_tokens + drafts
            needs_pool = total > 1 or sequence.ran_chunk or computed % size in self._block_edges
            if total and needs_pool and not self._make_room(sequence, computed + total):
                break
            self._run(sequence, num_new_tokens, drafts)
            budget -= total
        return budget

    def _make_room(self, sequence: _Sequence, num_tokens: int) -> bool:
        """Preempt the newest sequences until this one has grown. False if it was preempted too."""
        while not sequence.tables.try_grow(sequence.num_computed_tokens, num_tokens):
            request_id, victim = self._running.popitem()
            self._release(victim)
            victim.preempted = True
            self._waiting[request_id] = victim
            self._waiting.move_to_end(request_id, last=False)
            self._preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit_waiting(self, budget: int) -> None:
        """The head of the queue blocks all behind it."""
        while self._waiting and budget and len(self._running) < self.config.max_num_seqs:
            sequence = next(iter(self._waiting.values()))
            if (cached := sequence.tables.try_start(sequence.num_tokens)) is None:
                return
            stored = takewhile(self._second_tier.__contains__, sequence.prompt_keys)
            loaded = max(0, len(list(stored)) * self.config.block_size - cached)
            sequence.num_computed_tokens = cached = cached + loaded
            num_new_tokens = self._chunk_tokens(sequence, budget)
            if not (num_new_tokens and sequence.tables.try_grow(cached, cached + num_new_tokens)):
                self._release(sequence)
                return
            self._running[sequence.request_id] = self._waiting.pop(sequence.request_id)
            if not sequence.preempted:
                sequence.num_cached_tokens = cached
                self._queries += sequence.num_prompt_tokens
                self._hits += cached - loaded
                self._external_hits += loaded
            if loaded:
                self._chunks.append((0, loaded // LOAD_SPEEDUP))
            self._run(sequence, num_new_tokens)
            budget -= num_new_tokens

    def _chunk_tokens(self, sequence: _Sequence, budget: int) -> int:
        computed, num_tokens = sequence.num_computed_tokens, sequence.num_tokens
        wanted = min(num_tokens - computed, budget)
        if len(self._running) + len(self._waiting) > 1:
            wanted = min(wanted, self.config.long_prefill_token_threshold or wanted)
        return sequence.tables.chunk_tokens(computed, wanted, num_tokens)

    def _run(self, sequence: _Sequence, num_new_tokens: int, num_drafts: int = 0) -> None:
        self._step.append(sequence)
        self._chunks.append((sequence.num_computed_tokens, num_new_tokens))
        sequence.num_computed_tokens += num_new_tokens
        sequence.ran_chunk = num_new_tokens + num_drafts > 1
        sequence.num_drafts = num_drafts
        if num_drafts:  # they share the sequence's one read of its context
            self._chunks.append((0, num_drafts))

    def _accepted_drafts(self, sequence: _Sequence) -> int:
        most = min(sequence.num_drafts, sequence.num_final_tokens - sequence.num_tokens - 1)
        return next((n for n in range(most) if self._drafts.random() > DRAFT_ACCEPTANCE), most)

    def _release(self, sequence: _Sequence) -> None:
        sequence.tables.release()
        sequence.num_computed_tokens = 0
