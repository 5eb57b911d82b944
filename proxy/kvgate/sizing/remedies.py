"""For a model that does not fit: each change that would make it fit."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvgate.sizing.deployment import Deployment
from kvgate.sizing.memory import Memory, divide_memory, layout_problem
from kvgate.sizing.model import Model

_NODE_GPUS = 8
_MAX_GPUS = 128


@dataclass(frozen=True, slots=True)
class Remedy:
    term: str
    flags: str
    note: str


def find_remedies(model: Model, deployment: Deployment, memory: Memory) -> list[Remedy]:
    remedies = [
        *_higher_fraction(model, deployment),
        *_quantised(model, deployment, memory),
        *_more_gpus(model, deployment),
    ]
    if not (longest := memory.longest_context):
        return remedies
    # Too long a context and too many sequences each stop vLLM, so both may have to change.
    changes = []
    if longest < memory.max_model_len:
        note = "the longest context, with room for one such sequence"
        changes.append(Remedy("context", f"--max-model-len {longest}", note))
    if memory.num_blocks < memory.min_blocks:
        # Not all that there are blocks for: more than this could never run, and it leaves slack.
        cap = max(memory.num_blocks // len(memory.groups), 1)
        note = "as many short sequences as the cache has states for"
        changes.append(Remedy("sequences", f"--max-num-seqs {cap}", note))
    flags, note = " ".join(c.flags for c in changes), "; ".join(c.note for c in changes)
    return [*remedies, Remedy(changes[0].term, flags, note)]


def _higher_fraction(model: Model, deployment: Deployment) -> Iterator[Remedy]:
    def fits(percent: int) -> bool:
        return divide_memory(model, replace(deployment, gpu_memory_utilization=percent / 100)).fits

    percent = 1 + bisect_left(range(1, 101), True, key=fits)
    if percent <= 100:
        note = "the lowest that fits; without the flag, vLLM takes the whole card"
        yield Remedy("fraction", f"--gpu-memory-utilization {percent / 100:g}", note)


def _quantised(model: Model, deployment: Deployment, memory: Memory) -> Iterator[Remedy]:
    if memory.kv_element_bytes > 1:
        trial = replace(deployment, kv_cache_dtype="fp8")
        yield from _if_fits(model, trial, "cache", "--kv-cache-dtype fp8", "an 8-bit cache")
    if not model.quantization:
        for method, what in (("fp8", "8-bit weights"), ("awq", "a 4-bit AWQ or GPTQ checkpoint")):
            trial = replace(deployment, quantization=method)
            flags = f"--quantization {method}"
            longest = divide_memory(model, trial).longest_context
            if not memory.weights_fit and 0 < longest < memory.max_model_len:
                trial = replace(trial, max_model_len=longest)
                flags += f" --max-model-len {longest}"
            yield from _if_fits(model, trial, "weights", flags, what)


def _more_gpus(model: Model, deployment: Deployment) -> Iterator[Remedy]:
    """The fewest GPUs, with tensor parallelism inside a node and a pipeline across nodes."""
    counts = (2, 4, *range(_NODE_GPUS, _MAX_GPUS + 1, _NODE_GPUS))
    for num_gpus in (count for count in counts if count > deployment.num_gpus):
        for size in (size for size in (8, 4, 2, 1) if size <= num_gpus):
            stages = num_gpus // size
            trial = replace(deployment, tensor_parallel_size=size, pipeline_parallel_size=stages)
            if layout_problem(model, trial):
                continue
            flags = f"--tensor-parallel-size {size}"
            if stages > 1 or deployment.pipeline_parallel_size > 1:
                flags += f" --pipeline-parallel-size {stages}"
            if found := _if_fits(model, trial, "gpus", flags, f"{num_gpus} GPUs"):
                yield from found
                return


def _if_fits(model: Model, trial: Deployment, term: str, flags: str, what: str) -> list[Remedy]:
    memory = divide_memory(model, trial)
    note = f"{what}: room for {memory.cache_tokens:,} tokens"
    return [Remedy(term, flags, note)] if memory.fits else []
