import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from kvgate.cli import process
from kvgate.sizing.config import PlanError
from kvgate.sizing.deployment import Deployment, find_card, parse_length


def plan(
    model: Annotated[str, Argument(help="A hub id, a folder or a config.json.")],
    gpu_memory: Annotated[float | None, Option(metavar="GIB", help="One card's memory.")] = None,
    gpu: Annotated[str | None, Option(metavar="NAME", help="Or its name, such as H100.")] = None,
    weights: Annotated[
        float | None,
        Option(metavar="GIB", help="The size of the weights.", show_default="the checkpoint's"),
    ] = None,
    tensor_parallel_size: Annotated[int, Option(help="GPUs that share each layer.")] = 1,
    pipeline_parallel_size: Annotated[int, Option(help="Stages that share the layers out.")] = 1,
    gpu_memory_utilization: Annotated[
        float | None,
        Option(help="The fraction of each card that vLLM may use.", show_default="all"),
    ] = None,
    max_model_len: Annotated[
        str | None, Option(metavar="N", help="The window.", show_default="the model's")
    ] = None,
    max_num_seqs: Annotated[int | None, Option(help="The most sequences that run at once.")] = None,
    max_num_batched_tokens: Annotated[int | None, Option(help="The most tokens a step.")] = None,
    dtype: Annotated[str, Option(help="auto, float16, bfloat16 or float32.")] = "auto",
    quantization: Annotated[str | None, Option(help="fp8, awq or gptq.")] = None,
    kv_cache_dtype: Annotated[str, Option(help="auto, float16, bfloat16 or fp8.")] = "auto",
    overhead: Annotated[
        float | None,
        Option(metavar="GIB", help="What else vLLM needs on each card.", show_default="estimated"),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Work out whether a model will start on given GPUs, and how much KV cache it will have."""
    from kvgate.sizing.model import read_model
    from kvgate.sizing.plan import make_plan, render
    from kvgate.sizing.source import open_checkpoint
    from kvgate.sizing.text import printable

    try:
        card, card_gib = find_card(gpu, gpu_memory)
        deployment = Deployment(
            gpu=card,
            gpu_memory_gib=card_gib,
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
        checkpoint = open_checkpoint(model, measures=weights is None)
        result = make_plan(
            checkpoint.name or model,
            read_model(checkpoint, weights, has_format_flag=quantization is not None),
            deployment,
            can_serve=checkpoint.name is not None,
        )
    except PlanError as error:
        if as_json:
            typer.echo(json.dumps({"model": model, "error": str(error)}, indent=2))
        process.fail(printable(str(error)), process.EXIT_BAD_INPUT)
    typer.echo(json.dumps(asdict(result), indent=2) if as_json else printable(render(result)))
    if not result.fits:
        raise typer.Exit(process.EXIT_FAILED)
