"""The result of `kvgate plan`, as data and for people."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvgate.sizing.architecture import Architecture
from kvgate.sizing.deployment import GIB, Deployment
from kvgate.sizing.memory import Memory, divide_memory
from kvgate.sizing.remedies import RISKY_UTILIZATION, Remedy, find_remedies
from kvgate.sizing.text import paragraph, table


@dataclass(frozen=True, slots=True)
class Plan:
    """Its fields are the keys of the JSON. Sizes are totals over all GPUs."""

    model: str
    fits: bool
    num_parameters: int
    quantization: str | None
    num_gpus: int
    gpu_memory_gib: float
    gpu_memory_utilization: float
    weights_gib: float
    overhead_gib: float
    kv_cache_gib: float
    kv_bytes_per_token: int
    kv_cache_tokens: int
    max_model_len: int
    sequence_gib: float  # the cache that one sequence of that length takes
    max_concurrency: int  # such sequences
    longest_context: int
    command: str
    kvgate_command: str
    remedies: list[Remedy]
    warnings: list[str]
    notes: list[str]


def make_plan(name: str, model: Architecture, deployment: Deployment) -> Plan:
    memory = divide_memory(model, deployment)
    flags = replace(
        deployment,
        max_model_len=memory.max_model_len,
        # vLLM reads a checkpoint's own method, and fails if the flag names another.
        quantization=None if model.quantization_config.values else deployment.quantization,
    )
    return Plan(
        model=name,
        fits=memory.fits,
        num_parameters=model.num_parameters,
        quantization=memory.quantization.method if memory.quantization else None,
        num_gpus=deployment.num_gpus,
        gpu_memory_gib=round(deployment.num_gpus * deployment.gpu_memory_gib, 3),
        gpu_memory_utilization=deployment.gpu_memory_utilization,
        weights_gib=round(memory.weight_bytes / GIB, 3),
        overhead_gib=round(deployment.num_gpus * deployment.overhead_gib, 3),
        kv_cache_gib=round(memory.cache_bytes / GIB, 3),
        kv_bytes_per_token=memory.bytes_per_token,
        kv_cache_tokens=memory.cache_tokens,
        max_model_len=memory.max_model_len,
        sequence_gib=round(memory.sequence_bytes / GIB, 3),
        max_concurrency=int(memory.concurrency),
        longest_context=memory.longest_context,
        command=flags.vllm_command(name),
        kvgate_command=flags.kvgate_command(),
        remedies=[] if memory.fits else find_remedies(model, deployment, memory),
        warnings=[*_warnings(model, deployment, memory), *model.warnings],
        notes=list(_notes(model, deployment, memory)),
    )


def render(plan: Plan) -> str:
    weights = f"{plan.weights_gib:,.2f} GiB, {plan.num_parameters / 1e9:,.2f} B parameters"
    each = f"{plan.num_gpus} x {plan.gpu_memory_gib / plan.num_gpus:g} GiB"
    budget_gib = plan.gpu_memory_gib * plan.gpu_memory_utilization
    rows = [
        ("budget", f"{budget_gib:,.2f} GiB, {plan.gpu_memory_utilization:g} of {each}"),
        ("weights", f"{weights}, {plan.quantization}" if plan.quantization else weights),
        ("overhead", f"{plan.overhead_gib:,.2f} GiB for activations and non-Torch memory"),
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


def _warnings(model: Architecture, deployment: Deployment, memory: Memory) -> Iterator[str]:
    if not memory.weights_fit:
        yield "The weights and the overhead alone do not fit, so a shorter context cannot help."
    size = deployment.tensor_parallel_size
    if size > model.num_kv_heads:
        cause = (
            "Latent attention (MLA) has one cache for all heads, which is replicated on each GPU"
            if model.is_latent
            else f"--tensor-parallel-size {size} exceeds the {model.num_kv_heads} KV heads, so "
            "they are replicated"
        )
        yield (
            f"{cause}: a token takes {size // model.num_kv_heads} times the memory. Pipeline "
            "parallelism (--pipeline-parallel-size) adds GPUs without making copies."
        )
    if deployment.gpu_memory_utilization >= RISKY_UTILIZATION:
        yield (
            f"--gpu-memory-utilization {deployment.gpu_memory_utilization:g} leaves little "
            "headroom: vLLM may run out of memory at start-up or under load."
        )
    if deployment.quantization and model.quantization_config.values:
        yield "--quantization is ignored: the checkpoint is already quantised."
    elif deployment.quantization in ("awq", "gptq"):
        yield (
            f"vLLM cannot make {deployment.quantization} weights at start-up. This is the size of "
            "a 4-bit checkpoint of the model: serve that one instead."
        )


def _notes(model: Architecture, deployment: Deployment, memory: Memory) -> Iterator[str]:
    if num_sliding := sum(layer.sliding_window is not None for layer in model.layers):
        yield (
            f"{num_sliding} of {len(model.layers)} layers keep only a sliding window. The KV "
            "tokens hold for sequences of this length; shorter ones may pay the full bytes a token."
        )
    if memory.fits:
        cap, note = deployment.max_num_seqs, ""
        if cap:
            note = f": {cap:,} sequences fit only if they average about "
            note += f"{min(memory.cache_tokens // cap, memory.max_model_len):,} tokens or fewer"
        yield f"--max-num-seqs is a ceiling, and the cache is the real limit{note}."
    yield (
        "This is arithmetic. The KV cache size that vLLM logs at start-up is the real figure, and "
        "`kvgate check` shows it."
    )
