"""What each of a model's layers keeps in the KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvgate.sizing.config import Config, PlanError
from kvgate.sizing.families import ASK_VLLM, MAX_LAYERS

_FULL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_RECURRENT, _BOTH, _NO_CACHE = "linear_attention", "hybrid", "mlp"
# The names that configs give to those kinds, and the letters of Nemotron-H's pattern.
_KINDS = {
    **dict.fromkeys((_FULL, "attention", "indexed_attention", "*"), _FULL),
    "deepseek_sparse_attention": _FULL,
    **dict.fromkeys((_RECURRENT, "mamba", "conv", "M"), _RECURRENT),
    **dict.fromkeys((_NO_CACHE, "moe", "-", "E"), _NO_CACHE),
    **{kind: kind for kind in (_SLIDING, _CHUNKED, _BOTH)},
}
_INDEX_SCALE_BYTES = 4


@dataclass(frozen=True, slots=True)
class Attention:
    """Keys and values for every token, or only for those in a window or the current chunk."""

    layer: int
    num_kv_heads: int  # 1 for latent attention
    head_elements: int  # for one token: a key and a value, or the latent
    window: int | None = None
    is_chunked: bool = False
    is_latent: bool = False
    is_sparse: bool = False
    index_bytes: int = 0  # sparse attention keeps an 8-bit key beside it, to choose tokens by


@dataclass(frozen=True, slots=True)
class State:
    """A recurrent layer's fixed state: the last inputs of a convolution, and a matrix a head."""

    layer: int
    num_heads: int
    matrix_elements: int  # of all heads
    is_float32: bool  # the matrices; else they have the model's dtype
    conv_length: int
    conv_width: int
    # Mamba's convolution is wider by this much for each group, and every GPU needs a whole group.
    group_width: int = 0
    num_groups: int = 1


LayerCache = Attention | State


def read_layers(family: str, config: Config) -> tuple[int, tuple[LayerCache, ...]]:
    """The number of layers, and their caches. A layer may have none, one or two."""
    kinds = _kinds(config)
    # The last layers of some Gemma models read the cache of earlier ones.
    num_own = len(kinds) - config.count("num_kv_shared_layers", 0, most=len(kinds) - 1)
    caches: list[LayerCache] = []
    for index, kind in enumerate(kinds[:num_own]):
        if kind in (_RECURRENT, _BOTH):
            caches.append(_state(family, config, index))
        if kind not in (_RECURRENT, _NO_CACHE):
            caches += _attention(config, index, kind)
    if not any(isinstance(cache, Attention) for cache in caches):
        raise PlanError(f"kvgate does not know the layout of a model with no attention. {ASK_VLLM}")
    return len(kinds), tuple(caches)


def kv_shape(config: Config) -> tuple[int, int]:
    """The number of KV heads, and the size of a head."""
    num_heads = config.count("num_attention_heads")
    head_size = config.count("head_dim", 0) or config.count("hidden_size") // num_heads
    if not head_size:
        raise PlanError("config.json: hidden_size is smaller than num_attention_heads")
    num_groups = config.count("num_attention_groups", num_heads)
    return config.count("num_key_value_heads", num_groups, most=num_heads), head_size


def _kinds(config: Config) -> list[str]:
    names = config.items("layer_types") or list(config.text("hybrid_override_pattern"))
    num_layers = config.count("num_hidden_layers", len(names) or None, most=MAX_LAYERS)
    if pattern := config.items("hybrid_layer_pattern", int):
        names = [_SLIDING if slides else _FULL for slides in pattern]
    elif recurrent := config.section("linear_attn_config").items("kda_layers", int):
        names = [_RECURRENT if i + 1 in recurrent else _FULL for i in range(num_layers)]
    elif not names and config.flag("mamba_n_heads"):  # side by side, as in Falcon-H1
        names = [_BOTH] * num_layers
    elif not names:
        slides = config.flag("sliding_window") and config.values.get("use_sliding_window", True)
        names = [_SLIDING if slides else _FULL] * num_layers
    # Entries past the last layer describe layers for speculative decoding.
    if not num_layers <= len(names) <= MAX_LAYERS:
        raise PlanError("config.json: layer_types does not have one entry for each layer")
    if unknown := [name for name in names if name not in _KINDS]:
        raise PlanError(f"kvgate does not know layers of type {unknown[0]!r:.60}. {ASK_VLLM}")
    return [_KINDS[name] for name in names[:num_layers]]


def _attention(config: Config, index: int, kind: str) -> Iterator[Attention]:
    if rank := config.count("kv_lora_rank", 0):
        if kind != _FULL or config.flag("dsa_config"):
            raise PlanError(f"kvgate does not know this kind of latent attention. {ASK_VLLM}")
        latent, index_bytes = rank + config.count("qk_rope_head_dim"), _index_bytes(config, index)
        is_sparse = config.flag("index_topk")
        yield Attention(index, 1, latent, None, False, True, is_sparse, index_bytes)
        return
    config = Config({**config.values, **_overrides(config, index, kind)})
    if not config.flag("no_op"):
        num_kv_heads, key_size = kv_shape(config)
        window_key = {_SLIDING: "sliding_window", _CHUNKED: "attention_chunk_size"}.get(kind)
        window = config.count(window_key, 0) if window_key else 0
        elements = key_size + config.count("v_head_dim", key_size)
        yield Attention(index, num_kv_heads, elements, window or None, kind == _CHUNKED)


def _overrides(config: Config, index: int, kind: str) -> dict[str, Any]:
    """The keys that differ for one layer, in each of the ways that configs say so."""
    values = config.values
    if blocks := config.items("block_configs", dict):
        block = Config(blocks[index] if index < len(blocks) else {}).section("attention")
        if block.flag("no_op"):
            return {"no_op": True}
        num_kv_heads = config.count("num_attention_heads") // block.count("n_heads_in_group")
        return {"num_key_value_heads": num_kv_heads}
    layers = config.section("per_layer_config")
    if layers.values:
        key = next((key for key in layers.values if key.lstrip("0") == str(index or "")), "")
        return dict(layers.section(key).values)
    if kind == _SLIDING:
        return {k.removeprefix("swa_"): v for k, v in values.items() if k.startswith("swa_")}
    found = {"head_dim": values.get("global_head_dim")}
    if config.flag("attention_k_eq_v"):
        found["num_key_value_heads"] = values.get("num_global_key_value_heads")
    return {key: value for key, value in found.items() if value}


def _index_bytes(config: Config, index: int) -> int:
    """A layer that reuses an earlier layer's choice of tokens has no index of its own."""
    if not config.flag("index_topk"):
        return 0
    if config.items("indexer_types")[index : index + 1] == ["shared"]:
        return 0
    return config.count("index_head_dim") + _INDEX_SCALE_BYTES


def _state(family: str, config: Config, index: int) -> State:
    def count(*keys: str) -> int:
        return config.count(next((key for key in keys if config.flag(key)), keys[0]))

    if config.flag("linear_num_value_heads"):  # a gated delta net
        num_heads, key_size = count("linear_num_value_heads"), count("linear_key_head_dim")
        width = num_heads * count("linear_value_head_dim")
        # vLLM heeds this key for Qwen 3.5 only.
        is_float32 = family != "qwen3_next" and config.text("mamba_ssm_dtype") == "float32"
        conv_width = width + 2 * key_size * count("linear_num_key_heads")
        length = count("linear_conv_kernel_dim") - 1
        return State(index, num_heads, width * key_size, is_float32, length, conv_width)
    if (delta := config.section("linear_attn_config")).values:  # Kimi's delta attention
        num_heads, size = delta.count("num_heads"), delta.count("head_dim")
        length = delta.count("short_conv_kernel_size") - 1
        return State(index, num_heads, num_heads * size * size, True, length, 3 * num_heads * size)
    if config.flag("conv_L_cache"):  # a convolution alone
        width = count("hidden_size")
        return State(index, width, 0, False, count("conv_L_cache") - 1, width)
    if config.flag("mamba_num_heads") or config.flag("mamba_n_heads"):  # Mamba 2
        num_heads = count("mamba_num_heads", "mamba_n_heads")
        width = num_heads * count("mamba_head_dim", "mamba_d_head")
        size = count("ssm_state_size", "mamba_d_state")
        dtype = config.text("mamba_ssm_cache_dtype") or "float32"
        is_float32 = family == "nemotron_h" and dtype == "float32"
        length = count("conv_kernel", "mamba_d_conv") - 1
        groups = 2 * size, count("n_groups", "mamba_n_groups")
        return State(index, num_heads, width * size, is_float32, length, width, *groups)
    raise PlanError(
        f"kvgate does not know the state that this model's {_RECURRENT} layers keep. {ASK_VLLM}"
    )
