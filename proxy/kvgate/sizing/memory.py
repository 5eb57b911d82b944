"""Divides the GPUs' memory: cache = fraction x card memory - weights - overhead.

Each pipeline stage has its own budget. Every stage must hold its layers' part of every block, so
the tightest one sets the capacity.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

from kvgate.sizing.config import Config, PlanError
from kvgate.sizing.deployment import DTYPE_BYTES, GIB, KV_DTYPE_BYTES, Deployment
from kvgate.sizing.groups import CacheFormat, Group, make_groups, token_bytes
from kvgate.sizing.layers import Attention
from kvgate.sizing.model import Model, Source
from kvgate.sizing.quantization import Quantization, read_quantization

# An allowance for the driver, the CUDA context, CUDA graphs and the kernels' workspaces.
_RESIDENT_GIB = 2.0
_LOGIT_BYTES = 2 + 4  # as computed, and as sampled
# Beyond the peak of a step, vLLM keeps free this share of it again, and at least 1 GiB (3 on AMD).
_MARGIN_SHARE = 0.75
# A checkpoint may list tens of thousands of exceptions, and remedies try many layouts.
_bits = lru_cache(maxsize=1 << 14)(Quantization.bits)


@dataclass(frozen=True, slots=True)
class Memory:
    """Sizes are totals over all GPUs."""

    weight_bytes: float
    overhead_bytes: float
    cache_bytes: float  # 0 if even the weights and the overhead do not fit
    groups: list[Group]
    num_blocks: int
    block_bytes: int
    bytes_per_token: int
    max_model_len: int
    model_limit: int
    min_blocks: int  # with recurrent layers, vLLM wants a block for each of --max-num-seqs
    quantization: Quantization | None
    kv_element_bytes: int

    @property
    def weights_fit(self) -> bool:
        return self.cache_bytes > 0

    @property
    def sequence_bytes(self) -> int:
        return self._sequence_blocks(self.max_model_len) * self.block_bytes

    @property
    def concurrency(self) -> float:
        return self.num_blocks / self._sequence_blocks(self.max_model_len)

    @property
    def fits(self) -> bool:
        return self._holds(self.max_model_len) and self.num_blocks >= self.min_blocks

    @property
    def cache_tokens(self) -> int:
        """As vLLM reports it. Unless all layers keep every token, it depends on the length."""
        return int(self.concurrency * self.max_model_len)

    @property
    def longest_context(self) -> int:
        lengths = range(1, self.model_limit + 1)
        return bisect_left(lengths, True, key=lambda length: not self._holds(length))

    def _holds(self, length: int) -> bool:
        """vLLM starts only if one such sequence fits beside the block that it keeps empty."""
        return self._sequence_blocks(length) < self.num_blocks

    def _sequence_blocks(self, length: int) -> int:
        return sum(group.num_blocks(length) for group in self.groups)


def divide_memory(model: Model, deployment: Deployment) -> Memory:
    """Raises `PlanError` for what vLLM refuses whatever the memory."""
    if problem := layout_problem(model, deployment):
        raise PlanError(problem)
    length = deployment.max_model_len or model.default_length
    if length > model.max_length:
        raise PlanError(
            f"--max-model-len {length:,} is more than the model's {model.max_length:,} tokens, "
            "and vLLM would refuse it"
        )
    quantization = model.quantization
    if quantization is None and deployment.quantization:
        quantization = read_quantization(Config({"quant_method": deployment.quantization}))
    form = cache_format(model, deployment)
    groups = make_groups(model.caches, form)
    stages = partition(model.num_layers, deployment.pipeline_parallel_size)
    size = deployment.tensor_parallel_size
    overhead_bytes = size * _overhead_gib(model, deployment) * GIB
    budget_bytes = size * deployment.gpu_memory_gib * deployment.memory_fraction * GIB
    weights = _weight_bytes(model, deployment, quantization, stages)
    rooms = [budget_bytes - overhead_bytes - num_bytes for num_bytes in weights]
    blocks = [size * block_bytes(groups, layers) for layers in stages]
    cache_bytes = sum(rooms) if min(rooms) > 0 else 0.0
    counts = (int(room // block) for room, block in zip(rooms, blocks, strict=True) if block)
    attention = [cache for cache in model.caches if isinstance(cache, Attention)]
    return Memory(
        weight_bytes=sum(weights),
        overhead_bytes=overhead_bytes * len(stages),
        cache_bytes=cache_bytes,
        groups=groups,
        num_blocks=min(counts) if cache_bytes else 0,
        block_bytes=sum(blocks),
        bytes_per_token=size * sum(token_bytes(cache, form) for cache in attention),
        max_model_len=length,
        model_limit=model.max_length,
        min_blocks=deployment.batch_sequences if len(attention) < len(model.caches) else 0,
        quantization=quantization,
        kv_element_bytes=form.kv_element_bytes,
    )


def layout_problem(model: Model, deployment: Deployment) -> str | None:
    size = deployment.tensor_parallel_size
    if heads := _undivided_heads(model, size):
        valid = ", ".join(str(n) for n in range(1, 65) if not _undivided_heads(model, n))
        return (
            f"--tensor-parallel-size {size} does not divide the model's {heads}. "
            f"Use one of {valid}, or --pipeline-parallel-size {size}."
        )
    if deployment.pipeline_parallel_size > model.num_layers:
        return f"--pipeline-parallel-size is more than the model's {model.num_layers} layers"
    return None


def _undivided_heads(model: Model, size: int) -> str | None:
    if model.num_heads % size:
        return f"{model.num_heads} attention heads"
    for cache in model.caches:
        if isinstance(cache, Attention):
            if cache.num_kv_heads % size and size % cache.num_kv_heads:
                return f"{cache.num_kv_heads} KV heads evenly"
        elif cache.num_heads % size:
            return f"{cache.num_heads} recurrent heads"
        elif cache.num_groups > 1 and cache.num_groups % size:
            return f"{cache.num_groups} Mamba groups"
    return None


def cache_format(model: Model, deployment: Deployment) -> CacheFormat:
    model_bytes = DTYPE_BYTES[deployment.dtype]
    is_blackwell = deployment.gpu == "B200"
    bits = model.quantization.cache_bits if model.quantization else None
    if deployment.kv_cache_dtype != "auto":
        bits = 8 * KV_DTYPE_BYTES[deployment.kv_cache_dtype]
    elif not bits:
        bits = 8 if is_blackwell and model.family == "glm_moe_dsa" else 8 * model_bytes
    elif bits != 8:
        raise PlanError(
            f"kvgate does not know the layout of this checkpoint's {bits}-bit KV cache. "
            "Plan it with --kv-cache-dtype fp8."
        )
    return CacheFormat(
        tensor_parallel_size=deployment.tensor_parallel_size,
        kv_element_bytes=bits // 8,
        model_element_bytes=model_bytes,
        # An 8-bit cache under any other name goes to a kernel that stores it plainly.
        packs_sparse_latent=deployment.kv_cache_dtype == "fp8" and not is_blackwell,
        in_flight_tokens=deployment.in_flight_tokens,
    )


def block_bytes(groups: list[Group], layers: range) -> int:
    """On one GPU of the pipeline stage that has these layers."""
    return max(sum(group.page_bytes.get(layer, 0) for layer in layers) for group in groups)


def partition(num_layers: int, num_stages: int) -> list[range]:
    """As vLLM does, give spare layers to the stages just before the last, which has the head."""
    each, num_spare = divmod(num_layers, num_stages)
    parts, start = [], 0
    for index in range(num_stages):
        end = start + each + (0 < num_stages - 1 - index <= num_spare)
        parts.append(range(start, end))
        start = end
    return parts


def _overhead_gib(model: Model, deployment: Deployment) -> float:
    """On one GPU. vLLM measures this after warming up, and here it is estimated."""
    if deployment.overhead_gib is not None:
        return deployment.overhead_gib
    whole, shared = model.activation_elements
    elements = deployment.batch_tokens * (whole + shared / deployment.tensor_parallel_size)
    logits = deployment.batch_sequences * model.vocab_size
    peak = (elements * DTYPE_BYTES[deployment.dtype] + logits * _LOGIT_BYTES) / GIB
    margin = max(_MARGIN_SHARE * peak, 3 if deployment.gpu == "MI300X" else 1)
    # Memory that the fraction already leaves free serves as the margin.
    left_free = (1 - deployment.memory_fraction) * deployment.gpu_memory_gib
    return _RESIDENT_GIB + peak + max(margin - left_free, 0)


def _weight_bytes(
    model: Model, deployment: Deployment, quantization: Quantization | None, stages: list[range]
) -> list[float]:
    def count(layers: range, size: int, scheme: Quantization | None, plain_bits: int) -> float:
        return sum(
            tensor.num_parameters
            * max(size / (tensor.max_shards or size), 1)
            * ((scheme and _bits(scheme, tensor)) or plain_bits)
            / 8
            for tensor in model.tensors.of_stage(layers)
        )

    bits, scale = 8 * DTYPE_BYTES[deployment.dtype], 1.0
    if model.weight_bytes:
        # The total is known, so counting only shares it out and shows what the flags change.
        stored_bits = bits if model.weights_source is Source.FLAG else 16
        stored = count(range(model.num_layers), 1, model.quantization, stored_bits)
        scale = model.weight_bytes / stored
    size = deployment.tensor_parallel_size
    return [scale * count(layers, size, quantization, bits) for layers in stages]
