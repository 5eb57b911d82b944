"""From a config.json to the model's tensors and the shape of its KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from kvgate.sizing.config import Config, PlanError
from kvgate.sizing.families import text_config

_MAX_LAYERS = 1024
# For these, max_position_embeddings already is the scaled length.
_PRESCALED_ROPE = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


class Kind(Enum):
    """What decides whether a tensor is quantised."""

    LINEAR = auto()
    EXPERT = auto()
    HEAD = auto()
    OTHER = auto()  # embeddings, norms, biases, routers, the vision tower


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str  # as in a checkpoint, for a quantisation's list of exceptions
    num_parameters: int
    kind: Kind = Kind.LINEAR
    max_shards: int | None = None  # tensor parallelism beyond this makes copies


@dataclass(frozen=True, slots=True)
class Layer:
    tensors: tuple[Tensor, ...]
    sliding_window: int | None


@dataclass(frozen=True, slots=True)
class Architecture:
    inputs: tuple[Tensor, ...]
    layers: tuple[Layer, ...]
    head: Tensor
    is_tied: bool  # the head is the embedding table
    num_heads: int
    num_kv_heads: int  # 1 for latent attention
    kv_elements_per_head: int  # for one token in one layer: a key and a value, or the latent
    is_latent: bool
    max_model_len: int
    quantization_config: Config
    warnings: tuple[str, ...]

    @property
    def num_parameters(self) -> int:
        tensors = [*self.inputs, *(tensor for layer in self.layers for tensor in layer.tensors)]
        untied = 0 if self.is_tied else self.head.num_parameters
        return sum(tensor.num_parameters for tensor in tensors) + untied


def read_architecture(outer: Config) -> Architecture:
    config = text_config(outer)
    hidden, num_heads = config.count("hidden_size"), config.count("num_attention_heads")
    num_embeddings = config.count("vocab_size") * hidden
    inputs = [Tensor("model.embed_tokens", num_embeddings, Kind.OTHER)]
    if config.flag("has_position_table"):
        num_positions = config.count("max_position_embeddings")
        inputs.append(Tensor("model.wpe", num_positions * hidden, Kind.OTHER, max_shards=1))
    towers, warnings = _towers(outer)
    is_latent = config.flag("kv_lora_rank")
    num_kv_heads, head_size = _kv_shape(config)
    latent_size = config.count("kv_lora_rank", 0) + config.count("qk_rope_head_dim", 0)
    windows = _sliding_windows(config)
    return Architecture(
        inputs=(*inputs, *towers),
        layers=tuple(_layer(config, index, window) for index, window in enumerate(windows)),
        head=Tensor("lm_head", num_embeddings, Kind.HEAD),
        is_tied=config.flag("tie_word_embeddings"),
        num_heads=num_heads,
        num_kv_heads=1 if is_latent else num_kv_heads,
        kv_elements_per_head=latent_size if is_latent else 2 * head_size,
        is_latent=is_latent,
        max_model_len=_max_model_len(config),
        quantization_config=config.section("quantization_config"),
        warnings=warnings,
    )


def _kv_shape(config: Config) -> tuple[int, int]:
    num_heads = config.count("num_attention_heads")
    head_size = config.count("head_dim", 0) or config.count("hidden_size") // num_heads
    if not head_size:
        raise PlanError("config.json: hidden_size is smaller than num_attention_heads")
    return config.count("num_key_value_heads", num_heads, most=num_heads), head_size


def _max_model_len(config: Config) -> int:
    length = config.count("max_position_embeddings")
    rope = config.section("rope_scaling" if config.flag("rope_scaling") else "rope_parameters")
    rope_type = rope.text("rope_type") or rope.text("type")
    if config.flag("has_scaled_length") or rope_type in _PRESCALED_ROPE:
        return length
    return max(int(length * rope.factor("factor")), 1)


def _sliding_windows(config: Config) -> list[int | None]:
    indexes = range(config.count("num_hidden_layers", most=_MAX_LAYERS))
    window = config.count("sliding_window", 0) or None
    if types := config.items("layer_types"):
        if len(types) != len(indexes):
            raise PlanError("config.json: layer_types does not have one entry for each layer")
        return [window if kind == "sliding_attention" else None for kind in types]
    if config.flag("has_window_switch"):
        is_on, first = config.flag("use_sliding_window"), config.count("max_window_layers", 0)
        return [window if is_on and index >= first else None for index in indexes]
    period = config.count("sliding_window_pattern", 0)
    return [None if period and (index + 1) % period == 0 else window for index in indexes]


def _layer(config: Config, index: int, window: int | None) -> Layer:
    attention = _latent_attention if config.flag("kv_lora_rank") else _attention
    num_norms = 4 if config.flag("has_post_norms") else 2
    tensors = (
        *attention(config),
        *_feed_forward(config, index),
        Tensor("norms", num_norms * config.count("hidden_size"), Kind.OTHER, max_shards=1),
    )
    return Layer(tuple(replace(t, name=f"model.layers.{index}.{t.name}") for t in tensors), window)


def _attention(config: Config) -> Iterator[Tensor]:
    hidden = config.count("hidden_size")
    num_kv_heads, head_size = _kv_shape(config)
    query, key = config.count("num_attention_heads") * head_size, num_kv_heads * head_size
    for name in ("q_proj", "o_proj"):
        yield Tensor(f"self_attn.{name}", hidden * query)
    for name in ("k_proj", "v_proj"):
        yield Tensor(f"self_attn.{name}", hidden * key, max_shards=num_kv_heads)
    if config.flag("has_qkv_bias"):
        yield Tensor("self_attn.bias", query + 2 * key, Kind.OTHER)
    elif config.flag("attention_bias"):
        yield Tensor("self_attn.bias", query + 2 * key + hidden, Kind.OTHER)
    if config.flag("has_qk_norm"):
        yield Tensor("self_attn.norms", 2 * head_size, Kind.OTHER, max_shards=1)


def _latent_attention(config: Config) -> Iterator[Tensor]:
    hidden, num_heads = config.count("hidden_size"), config.count("num_attention_heads")
    rank, query_rank = config.count("kv_lora_rank"), config.count("q_lora_rank", 0)
    nope, rope = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    value = config.count("v_head_dim")
    if query_rank:
        yield Tensor("self_attn.q_a_proj", hidden * query_rank, max_shards=1)
        yield Tensor("self_attn.q_b_proj", query_rank * num_heads * (nope + rope))
    else:
        yield Tensor("self_attn.q_proj", hidden * num_heads * (nope + rope))
    yield Tensor("self_attn.kv_a_proj_with_mqa", hidden * (rank + rope), max_shards=1)
    yield Tensor("self_attn.kv_b_proj", rank * num_heads * (nope + value))
    yield Tensor("self_attn.o_proj", num_heads * value * hidden)


def _feed_forward(config: Config, index: int) -> Iterator[Tensor]:
    hidden = config.count("hidden_size")
    dense = config.count("intermediate_size", 4 * hidden if config.flag("has_plain_mlp") else None)
    keys = ("num_local_experts", "num_experts", "n_routed_experts")
    num_experts = max(config.count(key, 0) for key in keys)
    if not num_experts or _is_dense(config, index):
        yield from _mlp(config, "mlp", dense)
        return
    width = config.count("moe_intermediate_size", dense)
    yield Tensor("mlp.gate", hidden * num_experts, Kind.OTHER, max_shards=1)
    # Every expert is held in memory, however few a token uses. The first one's name stands for all.
    yield from _mlp(config, "mlp.experts.0", width, num_experts, Kind.EXPERT)
    if shared := config.count("shared_expert_intermediate_size", 0):
        yield from _mlp(config, "mlp.shared_expert", shared)
    if num_shared := config.count("n_shared_experts", 0):
        yield from _mlp(config, "mlp.shared_experts", num_shared * width)


def _is_dense(config: Config, index: int) -> bool:
    return bool(
        index < config.count("first_k_dense_replace", 0)
        or index in config.items("mlp_only_layers", int)
        or index % config.count("moe_layer_freq", 1)
        or (index + 1) % config.count("decoder_sparse_step", 1)
    )


def _mlp(
    config: Config, name: str, width: int, copies: int = 1, kind: Kind = Kind.LINEAR
) -> Iterator[Tensor]:
    hidden = config.count("hidden_size")
    widening = ("up_proj",) if config.flag("has_plain_mlp") else ("gate_proj", "up_proj")
    for part in (*widening, "down_proj"):
        yield Tensor(f"{name}.{part}", copies * hidden * width, kind)
    if config.flag("mlp_bias"):
        yield Tensor(f"{name}.bias", copies * (len(widening) * width + hidden), Kind.OTHER)


def _towers(outer: Config) -> tuple[list[Tensor], tuple[str, ...]]:
    """The transformer blocks of a vision encoder, which are nearly all of its weight."""
    warnings = ["The audio encoder's weights are left out."] if outer.flag("audio_config") else []
    vision = outer.section("vision_config")
    if not vision.values:
        return [], tuple(warnings)
    hidden = vision.count("embed_dim", 0) or vision.count("hidden_size", 0)
    depth = vision.count("depth", 0) or vision.count("num_hidden_layers", 0)
    width = vision.count("intermediate_size", 4 * hidden)
    is_gated = vision.text("hidden_act") == "silu" or vision.text("model_type") == "pixtral"
    size = depth * hidden * (4 * hidden + (3 if is_gated else 2) * width)
    weights = f"is about {size / 1e9:.2f} B parameters" if size else "is left out: it has no sizes"
    warnings.append(
        f"The vision encoder {weights}. Images also need more activation memory than text, so "
        "allow a larger --overhead."
    )
    return [Tensor("vision_tower", size, Kind.OTHER)], tuple(warnings)
