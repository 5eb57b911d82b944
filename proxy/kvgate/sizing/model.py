"""What a plan needs to know about a model: its cache, its length and its weights."""

import re
from dataclasses import dataclass
from enum import StrEnum

from kvgate.sizing.config import Config, PlanError
from kvgate.sizing.deployment import GIB
from kvgate.sizing.families import PLAIN_TYPES, text_config
from kvgate.sizing.layers import LayerCache, read_layers
from kvgate.sizing.quantization import Quantization, read_quantization
from kvgate.sizing.source import Checkpoint
from kvgate.sizing.tensors import Tensors, count_tensors, even_tensors

# For these, max_position_embeddings already is the scaled length.
_PRESCALED_ROPE = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
# ModelOpt's checkpoints often declare their format beside config.json, but their names show it.
_FORMAT_IN_NAME = re.compile(r"(?<=[-_])(NV)?FP[48](?![A-Za-z0-9])")
_QUANTISED_BYTES = 1.5  # for each parameter: anything smaller is not a 16-bit checkpoint
_MAX_GIB = 1_000_000
_GIVE_WEIGHTS = "Give their size as --weights GIB, or plan the model's folder or hub id."


class Source(StrEnum):
    FLAG = "--weights"
    CHECKPOINT = "checkpoint"
    CONFIG = "config"


@dataclass(frozen=True, slots=True)
class Model:
    family: str
    caches: tuple[LayerCache, ...]
    num_layers: int
    num_heads: int
    vocab_size: int
    activation_elements: tuple[int, int]  # of a token in a step: on each GPU, and shared out
    default_length: int
    max_length: int
    tensors: Tensors
    num_parameters: int | None
    weight_bytes: float | None  # as stored, if that is known
    weights_source: Source
    quantization: Quantization | None  # the checkpoint's own
    warnings: tuple[str, ...]


def read_model(
    checkpoint: Checkpoint, weights_gib: float | None = None, *, has_format_flag: bool = False
) -> Model:
    """`has_format_flag` says that --quantization names the weights' format."""
    if weights_gib is not None and not 0 < weights_gib <= _MAX_GIB:
        raise PlanError(f"--weights must be GiB, over 0 and up to {_MAX_GIB:,}")
    outer = checkpoint.config
    family, config = text_config(outer)
    num_layers, caches = read_layers(family, config)
    weight_bytes, source = checkpoint.weight_bytes, Source.CHECKPOINT
    if weights_gib is not None:
        weight_bytes, source = weights_gib * GIB, Source.FLAG
    elif weight_bytes is None:
        source = Source.CONFIG

    quantization = read_quantization(
        (outer if outer.flag("quantization_config") else config).section("quantization_config")
    )
    warnings = []
    named = _FORMAT_IN_NAME.search(checkpoint.label)
    if named and not quantization and (weight_bytes or not has_format_flag):
        doubt = f"The name says {named[0]}, but no quantization_config or hf_quant_config.json does"
        if weight_bytes is None:
            raise PlanError(f"{doubt}, so the weights cannot be counted. {_GIVE_WEIGHTS}")
        quantization = Quantization(named[0].lower(), ())
        warnings.append(f"{doubt}. If the checkpoint has an FP8 cache, add --kv-cache-dtype fp8.")

    num_parameters = None
    if family in PLAIN_TYPES:
        tensors = count_tensors(family, config, outer.section("vision_config"), num_layers)
        num_parameters = tensors.num_parameters
        if weight_bytes and weight_bytes < _QUANTISED_BYTES * num_parameters:
            quantization = quantization or Quantization("quantised", ())
    elif weight_bytes:
        tensors = even_tensors(config, num_layers, int(weight_bytes / 2))
    else:
        raise PlanError(
            f"kvgate cannot count the weights of model type {family!r}. {_GIVE_WEIGHTS}"
        )
    if not weight_bytes and quantization and not quantization.rules:
        raise PlanError(
            f"kvgate does not know how this checkpoint's quantization_config (method "
            f"{quantization.method!r:.60}) stores weights, and will not guess. {_GIVE_WEIGHTS}"
        )
    if outer.flag("vision_config") or outer.flag("audio_config"):
        warnings.append(_encoder_warning(source))
    default_length, max_length = _lengths(family, config)
    return Model(
        family=family,
        caches=caches,
        num_layers=num_layers,
        num_heads=config.count("num_attention_heads"),
        vocab_size=config.count("vocab_size"),
        activation_elements=_activation_elements(config),
        default_length=default_length,
        max_length=max_length,
        tensors=tensors,
        num_parameters=num_parameters,
        weight_bytes=weight_bytes,
        weights_source=source,
        quantization=quantization,
        warnings=tuple(warnings),
    )


def _encoder_warning(source: Source) -> str:
    warning = "Images and audio need more memory than text, so allow a larger --overhead."
    if source is Source.CONFIG:
        warning += " The weights have only a rough count of a vision encoder, and no audio encoder."
    return warning


def _activation_elements(config: Config) -> tuple[int, int]:
    """A feed-forward layer holds a few copies of its input, and three vectors of its own width."""
    hidden = config.count("hidden_size")
    in_experts = config.count("num_experts_per_tok", 0) * config.count("moe_intermediate_size", 0)
    return 4 * hidden, 3 * (max(config.count("intermediate_size", 0), in_experts) or 4 * hidden)


def _lengths(family: str, config: Config) -> tuple[int, int]:
    """vLLM's default --max-model-len, and the most that it accepts."""
    length = config.count("model_max_length", 0) or config.count("max_position_embeddings")
    rope = config.section("rope_parameters" if config.flag("rope_parameters") else "rope_scaling")
    rope_type = rope.text("rope_type") or rope.text("type")
    if family != "gemma3" and rope_type not in _PRESCALED_ROPE:
        length = max(int(length * rope.factor("factor")), 1)
    if rope_type == "longrope":
        return config.count("original_max_position_embeddings", length, most=length), length
    return length, length
