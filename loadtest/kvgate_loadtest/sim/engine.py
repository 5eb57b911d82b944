"""vLLM's first-come-first-served scheduler, without a model, a clock or any I/O.

A driver alternates `schedule()`, waits for as long as that says, and calls `complete()`. Each step
serves the running sequences, then admits waiting ones while tokens, seats and blocks remain. Output
is never reserved: when a running sequence cannot grow, the newest one is preempted.
"""

from array import array
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from kvgate_loadtest.sim.blocks import Block, BlockPool
from kvgate_loadtest.sim.cost import step_seconds

TOKEN_BYTES = 4
ANSWER_IDS = range(1000, 1016)  # every answer cycles through these
_ANSWER_CYCLE = array("I", ANSWER_IDS).tobytes()


def output_tokens(count: int) -> bytes:
    """The first `count` ids of any answer, packed as by array("I")."""
    return (_ANSWER_CYCLE * (count // len(ANSWER_IDS) + 1))[: count * TOKEN_BYTES]


@dataclass(frozen=True, slots=True)
class EngineConfig:
    num_blocks: int = 4097  # vLLM's count, which includes a null block that holds nothing
    block_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    max_model_len: int = 16384
    speed: float = 1.0
    prefix_caching: bool = True

    def __post_init__(self) -> None:
        for name in ("block_size", "max_num_seqs", "max_num_batched_tokens", "speed"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)}")
        if not 1 < self.max_model_len <= self.capacity_tokens:
            raise ValueError(
                f"max_model_len must be from 2 to the cache's {self.capacity_tokens} tokens,"
                f" not {self.max_model_len}"
            )

    @property
    def capacity_tokens(self) -> int:
        return (self.num_blocks - 1) * self.block_size


class Output(NamedTuple):
    request_id: Hashable
    num_output_tokens: int  # so far
    finished: bool
    num_cached_tokens: int  # of the prompt, at first admission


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


@dataclass(eq=False, slots=True)
class _Sequence:
    request_id: Hashable
    num_prompt_tokens: int
    num_final_tokens: int  # prompt and whole answer
    num_tokens: int  # prompt and answer so far
    keys: list[int]  # of every block that it will fill
    blocks: list[Block] = field(default_factory=list)
    num_keyed_blocks: int = 0
    num_computed_tokens: int = 0  # the step in flight included
    num_cached_tokens: int = 0
    preempted: bool = False


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._pool = BlockPool(config.num_blocks - 1)
        self._waiting: OrderedDict[Hashable, _Sequence] = OrderedDict()
        self._running: dict[Hashable, _Sequence] = {}  # in order of admission
        self._step: list[_Sequence] = []
        self._chunks: list[tuple[int, int]] = []
        self._preemptions = self._generated = self._prompt = self._cached = 0
        self._queries = self._hits = 0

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
        self._waiting[request_id] = _Sequence(
            request_id,
            num_prompt_tokens=num_prompt_tokens,
            num_final_tokens=num_prompt_tokens + num_output_tokens,
            num_tokens=num_prompt_tokens,
            keys=self._block_keys(prompt + output_tokens(num_output_tokens), cache_salt),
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
        return step_seconds(self._chunks) / self.config.speed if self._chunks else 0.0

    def complete(self) -> list[Output]:
        """End the planned step: each sequence that is past its prefill gains a token."""
        outputs = []
        for sequence in self._step:
            if sequence.num_computed_tokens < sequence.num_tokens:
                continue  # still in prefill, or aborted during the step
            sequence.num_tokens += 1
            count = sequence.num_tokens - sequence.num_prompt_tokens
            if count == 1:
                self._prompt += sequence.num_prompt_tokens
                self._cached += sequence.num_cached_tokens
            if finished := sequence.num_tokens == sequence.num_final_tokens:
                self.abort(sequence.request_id)
            outputs.append(Output(sequence.request_id, count, finished, sequence.num_cached_tokens))
        self._generated += len(outputs)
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
        block_size = self.config.block_size
        for sequence in list(self._running.values()):
            if not budget or not sequence.blocks:  # no blocks: preempted for an older one just now
                break
            computed = sequence.num_computed_tokens
            num_new_tokens = min(sequence.num_tokens - computed, budget)
            # Most decode steps neither open a block nor fill one, and skip the pool.
            if num_new_tokens > 1 or (computed + 1) % block_size <= 1:
                if not self._make_room(sequence, computed + num_new_tokens):
                    break
                self._allocate(sequence, computed + num_new_tokens)
            self._run(sequence, num_new_tokens)
            budget -= num_new_tokens
        return budget

    def _make_room(self, sequence: _Sequence, num_tokens: int) -> bool:
        """Preempt the newest sequences until this one can grow. False if it was preempted too."""
        while self._num_blocks_for(num_tokens) - len(sequence.blocks) > self._pool.num_free_blocks:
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
        while self._waiting and budget and len(self._running) < self.config.max_num_seqs:
            sequence = next(iter(self._waiting.values()))
            # The last token is always computed, since its logits are needed.
            max_hit_blocks = (sequence.num_tokens - 1) // self.config.block_size
            hit = self._pool.longest_hit(sequence.keys[:max_hit_blocks])
            num_held_blocks = len([block for block in hit if block.num_holders])
            num_needed_blocks = self._num_blocks_for(sequence.num_tokens) - num_held_blocks
            if num_needed_blocks > self._pool.num_free_blocks:
                return  # the head of the queue blocks all behind it
            self._start(sequence, hit)
            num_new_tokens = min(sequence.num_tokens - sequence.num_computed_tokens, budget)
            self._allocate(sequence, sequence.num_computed_tokens + num_new_tokens)
            self._run(sequence, num_new_tokens)
            budget -= num_new_tokens

    def _start(self, sequence: _Sequence, hit: list[Block]) -> None:
        self._running[sequence.request_id] = self._waiting.pop(sequence.request_id)
        self._pool.hold(hit)
        sequence.blocks, sequence.num_keyed_blocks = hit, len(hit)
        sequence.num_computed_tokens = len(hit) * self.config.block_size
        if not sequence.preempted:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            self._queries += sequence.num_prompt_tokens
            self._hits += sequence.num_cached_tokens

    def _allocate(self, sequence: _Sequence, num_tokens: int) -> None:
        """Full blocks can be shared from now, before they are computed, as in vLLM."""
        blocks = sequence.blocks
        blocks += self._pool.allocate(self._num_blocks_for(num_tokens) - len(blocks))
        num_full_blocks = min(num_tokens // self.config.block_size, len(sequence.keys))
        for index in range(sequence.num_keyed_blocks, num_full_blocks):
            self._pool.cache(blocks[index], sequence.keys[index])
        sequence.num_keyed_blocks = num_full_blocks

    def _run(self, sequence: _Sequence, num_new_tokens: int) -> None:
        self._step.append(sequence)
        self._chunks.append((sequence.num_computed_tokens, num_new_tokens))
        sequence.num_computed_tokens += num_new_tokens

    def _release(self, sequence: _Sequence) -> None:
        self._pool.release(sequence.blocks)
        sequence.blocks, sequence.num_computed_tokens = [], 0

    def _num_blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.config.block_size)
