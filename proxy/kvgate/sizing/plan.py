"""The result of `kvgate plan`, as data and for people."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvgate.sizing.deployment import GIB, Deployment
from kvgate.sizing.layers import Attention
from kvgate.sizing.memory import Memory, divide_memory
from kvgate.sizing.model import Model, Source
from kvgate.sizing.remedies import Remedy, find_remedies
from kvgate.sizing.text import paragraph, table

_PLACEHOLDER = "MODEL"
_SOURCES = {
    Source.FLAG: "by --weights",
    Source.CHECKPOINT: "by the checkpoint's files",
    Source.CONFIG: "counted from the config",
}


@dataclass(frozen=True, slots=True)
class Plan:
    """Its fields are the keys of the JSON. Sizes are totals over all GPUs."""

    model: str
    fits: bool
    num_parameters: int | None
    quantization: str | None
    num_gpus: int
    gpu_memory_gib: float
    gpu_memory_utilization: float
    weights_gib: float
    weights_source: Source
    overhead_gib: float
    kv_cache_gib: float
    kv_bytes_per_token: int
    kv_cache_tokens: int
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    sequence_gib: float  # the cache that one sequence of that length takes
    max_concurrency: int  # such sequences
    longest_context: int
    command: str
    kvgate_command: str
    remedies: list[Remedy]
    warnings: list[str]
    notes: list[str]


def make_plan(name: str, model: Model, deployment: Deployment, *, can_serve: bool = True) -> Plan:
    """`can_serve` is false if `name` is only a config, which `vllm serve` would not take."""
    memory = divide_memory(model, deployment)
    flags = replace(
        deployment,
        max_model_len=memory.max_model_len,
        # vLLM reads a checkpoint's own method, and fails if the flag names another.
        quantization=None if model.quantization else deployment.quantization,
    )
    return Plan(
        model=name,
        fits=memory.fits,
        num_parameters=model.num_parameters,
        quantization=memory.quantization.method if memory.quantization else None,
        num_gpus=deployment.num_gpus,
        gpu_memory_gib=round(deployment.num_gpus * deployment.gpu_memory_gib, 3),
        gpu_memory_utilization=deployment.memory_fraction,
        weights_gib=round(memory.weight_bytes / GIB, 3),
        weights_source=model.weights_source,
        overhead_gib=round(memory.overhead_bytes / GIB, 3),
        kv_cache_gib=round(memory.cache_bytes / GIB, 3),
        kv_bytes_per_token=memory.bytes_per_token,
        kv_cache_tokens=memory.cache_tokens,
        max_model_len=memory.max_model_len,
        max_num_batched_tokens=deployment.batch_tokens,
        max_num_seqs=deployment.batch_sequences,
        sequence_gib=round(memory.sequence_bytes / GIB, 3),
        max_concurrency=int(memory.concurrency),
        longest_context=memory.longest_context,
        command=flags.vllm_command(name if can_serve else _PLACEHOLDER),
        kvgate_command=flags.kvgate_command(),
        remedies=[] if memory.fits else find_remedies(model, deployment, memory),
        warnings=[*_warnings(model, deployment, memory), *model.warnings],
        notes=list(_notes(model, deployment, memory, can_serve)),
    )


def render(plan: Plan) -> str:
    weights = [
        f"{plan.weights_gib:,.2f} GiB {_SOURCES[plan.weights_source]}",
        f"{plan.num_parameters / 1e9:,.2f} B parameters" if plan.num_parameters else None,
        plan.quantization,
    ]
    batch = f"{plan.max_num_batched_tokens:,} tokens and {plan.max_num_seqs:,} sequences"
    each = f"{plan.num_gpus} x {plan.gpu_memory_gib / plan.num_gpus:g} GiB"
    budget_gib = plan.gpu_memory_gib * plan.gpu_memory_utilization
    rows = [
        ("budget", f"{budget_gib:,.2f} GiB, {plan.gpu_memory_utilization:g} of {each}"),
        ("weights", ", ".join(filter(None, weights))),
        ("overhead", f"{plan.overhead_gib:,.2f} GiB, with steps of up to {batch}"),
        ("KV cache", f"{plan.kv_cache_gib:,.2f} GiB at {plan.kv_bytes_per_token:,} bytes a token"),
        ("KV tokens", f"{plan.kv_cache_tokens:,}"),
        (
            "sequences",
            f"{plan.max_concurrency:,} of {plan.max_model_len:,} tokens, "
            f"at {plan.sequence_gib:,.2f} GiB each",
        ),
        ("longest context", f"{plan.longest_context:,} tokens"),
    ]
    verdict = "fits: vLLM should start" if plan.fits else "does not fit: vLLM would not start"
    lines = [f"{plan.model} {verdict}.", "", *table(rows), ""]
    if plan.fits:
        lines += [f"  {plan.command}", f"  {plan.kvgate_command}"]
    elif plan.remedies:
        lines += ["Any one of these would do:", *table([(r.flags, r.note) for r in plan.remedies])]
    else:
        lines.append("No single change is enough: combine several, or use larger cards.")
    lines.append("")
    lines += [paragraph(warning, "Warning: ", "  ") for warning in plan.warnings]
    lines += [paragraph(note, "Note: ", "  ") for note in plan.notes]
    return "\n".join(lines)


def _warnings(model: Model, deployment: Deployment, memory: Memory) -> Iterator[str]:
    if not memory.weights_fit:
        yield "The weights and the overhead alone do not fit, so a shorter context cannot help."
    elif memory.num_blocks < memory.min_blocks:
        yield (
            f"With recurrent layers, vLLM needs a cache block for each of --max-num-seqs "
            f"({memory.min_blocks:,}), and there is room for {memory.num_blocks:,}."
        )
    size = deployment.tensor_parallel_size
    attention = (cache for cache in model.caches if isinstance(cache, Attention))
    narrowest = min(attention, key=lambda cache: cache.num_kv_heads)
    if size > narrowest.num_kv_heads:
        cause = (
            "Latent attention (MLA) has one cache for all heads, which is replicated on each GPU"
            if narrowest.is_latent
            else f"--tensor-parallel-size {size} exceeds the {narrowest.num_kv_heads} KV heads, "
            "so they are replicated"
        )
        yield (
            f"{cause}: a token takes {size // narrowest.num_kv_heads} times the memory. Pipeline "
            "parallelism (--pipeline-parallel-size) adds GPUs without making copies."
        )
    if deployment.quantization and model.quantization:
        yield "--quantization is ignored: the checkpoint is already quantised."
    elif deployment.quantization in ("awq", "gptq"):
        yield (
            f"vLLM cannot make {deployment.quantization} weights at start-up. This is the size of "
            "a 4-bit checkpoint of the model: serve that one instead."
        )


def _notes(model: Model, deployment: Deployment, memory: Memory, can_serve: bool) -> Iterator[str]:
    if memory.fits and not can_serve:
        yield f"A config alone cannot be served: replace {_PLACEHOLDER} with the hub id or folder."
    if deployment.memory_fraction < 1:
        whole = divide_memory(model, replace(deployment, gpu_memory_utilization=None))
        if (gain := (whole.cache_bytes - memory.cache_bytes) / GIB) >= 1:
            yield (
                f"Without --gpu-memory-utilization the cache would be {gain:,.1f} GiB larger: vLLM "
                "0.35 keeps its own headroom. Set it only to leave room for other processes."
            )
    num_bounded = sum(not isinstance(c, Attention) or bool(c.window) for c in model.caches)
    if num_bounded:
        yield (
            f"{num_bounded} of {model.num_layers} layers keep only a window or a fixed state. The "
            "KV tokens hold for sequences of this length; shorter ones take more for each token."
        )
    if memory.fits:
        cap, note = deployment.max_num_seqs, ""
        if cap:
            note = f": {cap:,} sequences fit only if they average about "
            note += f"{min(memory.cache_tokens // cap, memory.max_model_len):,} tokens or fewer"
        yield f"--max-num-seqs is a ceiling, and the cache is the real limit{note}."
        yield "On vLLM 0.36 or later, add --enable-prompt-token-ids, so that answers can be paused."
    yield (
        "This is arithmetic. The KV cache size that vLLM logs at start-up is the real figure, and "
        "`kvgate check` shows it."
    )
