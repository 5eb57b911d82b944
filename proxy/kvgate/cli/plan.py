import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from kvgate.cli import process
from kvgate.sizing.config import PlanError
from kvgate.sizing.deployment import (
    DEFAULT_OVERHEAD_GIB,
    DEFAULT_UTILIZATION,
    Deployment,
    card_memory_gib,
    parse_length,
)


def plan(
    model: Annotated[str, Argument(help="A hub id, a folder or a config.json.")],
    gpu_memory: Annotated[float | None, Option(metavar="GIB", help="One card's memory.")] = None,
    gpu: Annotated[str | None, Option(metavar="NAME", help="Or its name, such as H100.")] = None,
    tensor_parallel_size: Annotated[int, Option(help="GPUs that share each layer.")] = 1,
    pipeline_parallel_size: Annotated[int, Option(help="Stages that share the layers out.")] = 1,
    gpu_memory_utilization: Annotated[
        float, Option(help="The fraction of each card that vLLM may use.")
    ] = DEFAULT_UTILIZATION,
    max_model_len: Annotated[
        str | None, Option(metavar="N", help="The window.", show_default="the model's")
    ] = None,
    max_num_seqs: Annotated[int | None, Option(help="The most sequences that run at once.")] = None,
    max_num_batched_tokens: Annotated[int | None, Option(help="The most tokens a step.")] = None,
    dtype: Annotated[str, Option(help="auto, float16, bfloat16 or float32.")] = "auto",
    quantization: Annotated[str | None, Option(help="fp8, awq or gptq.")] = None,
    kv_cache_dtype: Annotated[str, Option(help="auto, float16, bfloat16 or fp8.")] = "auto",
    overhead: Annotated[
        float, Option(metavar="GIB", help="Activations and non-Torch memory on each card.")
    ] = DEFAULT_OVERHEAD_GIB,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Work out whether a model will start on given GPUs, and how much KV cache it will have."""
    from kvgate.sizing.architecture import read_architecture
    from kvgate.sizing.plan import make_plan, render
    from kvgate.sizing.source import load_config
    from kvgate.sizing.text import printable

    try:
        deployment = Deployment(
            gpu_memory_gib=card_memory_gib(gpu, gpu_memory),
            tensor_parallel_size=tensor_parallel_size,
            pipeline_parallel_size=pipeline_parallel_size,
            gpu_memory_utilization=gpu_memory_utilization,
            overhead_gib=overhead,
            max_model_len=parse_length(max_model_len),
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            dtype=dtype,
            kv_cache_dtype=kv_cache_dtype,
            quantization=quantization,
        )
        name, config = load_config(model)
        result = make_plan(name, read_architecture(config), deployment)
    except PlanError as error:
        process.fail(printable(str(error)), process.EXIT_BAD_INPUT)
    typer.echo(json.dumps(asdict(result), indent=2) if as_json else printable(render(result)))
    if not result.fits:
        raise typer.Exit(process.EXIT_FAILED)
