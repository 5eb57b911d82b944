"""Counts a plain transformer's parameters from its config, for when no checkpoint is at hand.

Norms and biases are left out: they come to about a thousandth of a model.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from kvgate.sizing.config import Config
from kvgate.sizing.layers import kv_shape

_UNGATED_TYPES = ("gpt2", "phi")  # their feed-forward layers have two matrices, not three


class Kind(Enum):
    """What decides whether a tensor is quantised."""

    LINEAR = auto()
    EXPERT = auto()
    HEAD = auto()
    OTHER = auto()  # embeddings, routers, the vision tower


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str  # as in a checkpoint, for a quantisation's list of exceptions
    num_parameters: int
    kind: Kind = Kind.LINEAR
    max_shards: int | None = None  # tensor parallelism beyond this makes copies


@dataclass(frozen=True, slots=True)
class Tensors:
    inputs: tuple[Tensor, ...]
    layers: tuple[tuple[Tensor, ...], ...]
    head: Tensor
    is_tied: bool  # the head is the embedding table

    @property
    def num_parameters(self) -> int:
        return sum(t.num_parameters for t in self.of_stage(range(len(self.layers))))

    def of_stage(self, layers: range) -> Iterator[Tensor]:
        """The first pipeline stage also has the inputs, and the last has the head."""
        if layers.start == 0:
            yield from self.inputs
        for index in layers:
            yield from self.layers[index]
        if layers.stop == len(self.layers) and (layers.start > 0 or not self.is_tied):
            yield self.head


def count_tensors(family: str, config: Config, vision: Config, num_layers: int) -> Tensors:
    ends = _ends(config)
    inputs = [*ends.inputs, Tensor("vision_tower", _tower_parameters(vision), Kind.OTHER)]
    if family == "gpt2":
        size = config.count("max_position_embeddings") * config.count("hidden_size")
        inputs.append(Tensor("model.wpe", size, Kind.OTHER, max_shards=1))
    layers = tuple(_layer(family, config, index) for index in range(num_layers))
    return replace(ends, inputs=tuple(inputs), layers=layers)


def even_tensors(config: Config, num_layers: int, num_parameters: int) -> Tensors:
    """For any model of a known size: what is not embeddings is spread evenly over the layers."""
    ends = _ends(config)
    tables = ends.head.num_parameters * (1 if ends.is_tied else 2)
    each = max(num_parameters - tables, 0) // num_layers
    layers = tuple((Tensor(f"model.layers.{index}", each),) for index in range(num_layers))
    return replace(ends, layers=layers)


def _ends(config: Config) -> Tensors:
    size = config.count("vocab_size") * config.count("hidden_size")
    embeddings = Tensor("model.embed_tokens", size, Kind.OTHER)
    head = Tensor("lm_head", size, Kind.HEAD)
    return Tensors((embeddings,), (), head, config.flag("tie_word_embeddings"))


def _layer(family: str, config: Config, index: int) -> tuple[Tensor, ...]:
    attention = _latent_attention if config.flag("kv_lora_rank") else _attention
    tensors = (*attention(config), *_feed_forward(family, config, index))
    return tuple(replace(t, name=f"model.layers.{index}.{t.name}") for t in tensors)


def _attention(config: Config) -> Iterator[Tensor]:
    hidden = config.count("hidden_size")
    num_kv_heads, head_size = kv_shape(config)
    query, key = config.count("num_attention_heads") * head_size, num_kv_heads * head_size
    for name in ("q_proj", "o_proj"):
        yield Tensor(f"self_attn.{name}", hidden * query)
    for name in ("k_proj", "v_proj"):
        yield Tensor(f"self_attn.{name}", hidden * key, max_shards=num_kv_heads)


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
    if config.flag("index_topk"):
        size = config.count("index_head_dim")
        size *= query_rank * config.count("index_n_heads") + hidden
        yield Tensor("self_attn.indexer", size, max_shards=1)


def _feed_forward(family: str, config: Config, index: int) -> Iterator[Tensor]:
    hidden = config.count("hidden_size")
    parts = ("gate_proj", "up_proj", "down_proj")[family in _UNGATED_TYPES :]

    def mlp(name: str, width: int, kind: Kind = Kind.LINEAR) -> list[Tensor]:
        return [Tensor(f"{name}.{part}", hidden * width, kind) for part in parts]

    dense = config.count("intermediate_size", config.count("n_inner", 4 * hidden))
    keys = ("num_local_experts", "num_experts", "n_routed_experts")
    num_experts = max(config.count(key, 0) for key in keys)
    if not num_experts or _is_dense(config, index):
        yield from mlp("mlp", dense)
        return
    width = config.count("moe_intermediate_size", dense)
    yield Tensor("mlp.gate", hidden * num_experts, Kind.OTHER, max_shards=1)
    # Every expert is held in memory, however few a token uses. The first one's name stands for all.
    yield from mlp("mlp.experts.0", num_experts * width, Kind.EXPERT)
    if shared := config.count("shared_expert_intermediate_size", 0):
        yield from mlp("mlp.shared_expert", shared)
    if num_shared := config.count("n_shared_experts", 0):
        yield from mlp("mlp.shared_experts", num_shared * width)


def _is_dense(config: Config, index: int) -> bool:
    return bool(
        index < config.count("first_k_dense_replace", 0)
        or index in config.items("mlp_only_layers", int)
        or index % config.count("moe_layer_freq", 1)
        or (index + 1) % config.count("decoder_sparse_step", 1)
    )


def _tower_parameters(vision: Config) -> int:
    """The transformer blocks of a vision encoder, which are nearly all of its weight."""
    hidden = vision.count("embed_dim", 0) or vision.count("hidden_size", 0)
    depth = vision.count("depth", 0) or vision.count("num_hidden_layers", 0)
    width = vision.count("intermediate_size", 4 * hidden)
    is_gated = vision.text("hidden_act") == "silu" or vision.text("model_type") == "pixtral"
    return depth * hidden * (4 * hidden + (3 if is_gated else 2) * width)
