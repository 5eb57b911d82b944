"""Divides the GPUs' memory: cache = fraction x card memory - weights - overhead.

Each pipeline stage has its own budget. Every stage must hold its layers' part of every token, so
the tightest one sets the capacity.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from kvgate.sizing.architecture import Architecture, Layer, Tensor
from kvgate.sizing.config import Config, PlanError
from kvgate.sizing.deployment import (
    DEFAULT_BATCHED_TOKENS,
    DTYPE_BYTES,
    GIB,
    KV_DTYPE_BYTES,
    Deployment,
)
from kvgate.sizing.quantization import Quantization, read_quantization

# A checkpoint may list tens of thousands of exceptions, and remedies try many layouts.
_bits = lru_cache(maxsize=1 << 14)(Quantization.bits)


@dataclass(frozen=True, slots=True)
class _Stage:
    weight_bytes: float
    cache_bytes: float  # negative if even the weights and the overhead do not fit
    kept_tokens: tuple[int | None, ...]  # the most that each layer keeps of one sequence


@dataclass(frozen=True, slots=True)
class Memory:
    """Sizes are totals over all GPUs."""

    stages: tuple[_Stage, ...]
    layer_bytes_per_token: int
    max_model_len: int
    model_limit: int
    quantization: Quantization | None
    kv_element_bytes: int

    @property
    def weight_bytes(self) -> float:
        return sum(stage.weight_bytes for stage in self.stages)

    @property
    def cache_bytes(self) -> float:
        return sum(stage.cache_bytes for stage in self.stages) if self.weights_fit else 0.0

    @property
    def weights_fit(self) -> bool:
        return all(stage.cache_bytes > 0 for stage in self.stages)

    @property
    def bytes_per_token(self) -> int:
        return self.layer_bytes_per_token * sum(len(stage.kept_tokens) for stage in self.stages)

    @property
    def sequence_bytes(self) -> int:
        return sum(self._sequence_bytes(stage, self.max_model_len) for stage in self.stages)

    @property
    def concurrency(self) -> float:
        return self._concurrency(self.max_model_len)

    @property
    def fits(self) -> bool:
        """vLLM starts only if one sequence of the full length fits."""
        return self.concurrency >= 1

    @property
    def cache_tokens(self) -> int:
        """As vLLM reports it. With sliding windows it is more than cache / bytes per token."""
        return int(self.concurrency * self.max_model_len)

    @property
    def longest_context(self) -> int:
        lengths = range(1, self.model_limit + 1)
        return bisect_left(lengths, True, key=lambda length: self._concurrency(length) < 1)

    def _concurrency(self, length: int) -> float:
        return max(min(s.cache_bytes / self._sequence_bytes(s, length) for s in self.stages), 0.0)

    def _sequence_bytes(self, stage: _Stage, length: int) -> int:
        num_tokens = sum(min(length, kept or length) for kept in stage.kept_tokens)
        return num_tokens * self.layer_bytes_per_token


def divide_memory(model: Architecture, deployment: Deployment) -> Memory:
    """Raises `PlanError` for what vLLM refuses whatever the memory."""
    if problem := layout_problem(model, deployment):
        raise PlanError(problem)
    length = deployment.max_model_len or model.max_model_len
    if length > model.max_model_len:
        raise PlanError(
            f"--max-model-len {length:,} is more than the model's {model.max_model_len:,} tokens, "
            "and vLLM would refuse it"
        )
    quantization = read_quantization(model.quantization_config)
    if quantization is None and deployment.quantization:
        quantization = read_quantization(Config({"quant_method": deployment.quantization}))
    auto_bytes = 1 if quantization and quantization.has_fp8_cache else DTYPE_BYTES[deployment.dtype]
    element_bytes = KV_DTYPE_BYTES.get(deployment.kv_cache_dtype, auto_bytes)
    # Every GPU needs at least one KV head, or its own copy of the latent.
    num_heads_held = max(model.num_kv_heads, deployment.tensor_parallel_size)
    return Memory(
        stages=tuple(_stages(model, deployment, quantization)),
        layer_bytes_per_token=num_heads_held * model.kv_elements_per_head * element_bytes,
        max_model_len=length,
        model_limit=model.max_model_len,
        quantization=quantization,
        kv_element_bytes=element_bytes,
    )


def layout_problem(model: Architecture, deployment: Deployment) -> str | None:
    size = deployment.tensor_parallel_size
    if not _splits(model, size):
        heads = f"{model.num_heads} attention heads"
        if model.num_heads % size == 0:
            heads = f"{model.num_kv_heads} KV heads evenly"
        valid = ", ".join(str(n) for n in range(1, 65) if _splits(model, n))
        return (
            f"--tensor-parallel-size {size} does not divide the model's {heads}. "
            f"Use one of {valid}, or --pipeline-parallel-size {size}."
        )
    if deployment.pipeline_parallel_size > len(model.layers):
        return f"--pipeline-parallel-size is more than the model's {len(model.layers)} layers"
    return None


def _splits(model: Architecture, size: int) -> bool:
    shares_kv_heads = model.num_kv_heads % size == 0 or size % model.num_kv_heads == 0
    return model.num_heads % size == 0 and shares_kv_heads


def _stages(
    model: Architecture, deployment: Deployment, quantization: Quantization | None
) -> Iterator[_Stage]:
    size = deployment.tensor_parallel_size
    card_gib = deployment.gpu_memory_gib * deployment.gpu_memory_utilization
    room_bytes = size * (card_gib - deployment.overhead_gib) * GIB
    # A sliding layer also holds the chunk that is being computed.
    chunk = deployment.max_num_batched_tokens or DEFAULT_BATCHED_TOKENS

    def num_bytes(tensor: Tensor) -> float:
        bits = (quantization and _bits(quantization, tensor)) or 8 * DTYPE_BYTES[deployment.dtype]
        copies = max(size / (tensor.max_shards or size), 1)
        return tensor.num_parameters * copies * bits / 8

    parts = _partition(model.layers, deployment.pipeline_parallel_size)
    for index, layers in enumerate(parts):
        tensors = [tensor for layer in layers for tensor in layer.tensors]
        if index == 0:
            tensors += model.inputs
        if index == len(parts) - 1 and (index > 0 or not model.is_tied):
            tensors.append(model.head)
        weight_bytes = sum(map(num_bytes, tensors))
        windows = (layer.sliding_window for layer in layers)
        kept = tuple(window - 1 + chunk if window else None for window in windows)
        yield _Stage(weight_bytes, room_bytes - weight_bytes, kept)


def _partition(layers: tuple[Layer, ...], num_stages: int) -> list[tuple[Layer, ...]]:
    """As vLLM does, give spare layers to the stages just before the last, which has the head."""
    each, num_spare = divmod(len(layers), num_stages)
    parts, start = [], 0
    for index in range(num_stages):
        end = start + each + (0 < num_stages - 1 - index <= num_spare)
        parts.append(layers[start:end])
        start = end
    return parts
