"""The model layouts whose size is known.

A config.json may omit whatever equals the default of its transformers class, and some traits, such
as a bias, are in the model's code alone. Both stand here as defaults; `has_` keys are our own.
"""

from collections.abc import Mapping
from typing import Any

from kvgate.sizing.config import Config, PlanError

_QWEN2 = {"has_qkv_bias": True, "has_window_switch": True, "sliding_window": 4096}
_QWEN3 = {"has_qk_norm": True, "has_window_switch": True, "sliding_window": 4096}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "vocab_size": 256_000}
_GEMMA2 = _GEMMA | {"has_post_norms": True, "sliding_window": 4096, "sliding_window_pattern": 2}
_GEMMA3 = _GEMMA2 | {
    "has_qk_norm": True,
    "has_scaled_length": True,
    "sliding_window_pattern": 6,
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
_DEEPSEEK = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_BIASED = {"attention_bias": True, "mlp_bias": True, "has_plain_mlp": True}

_FAMILIES: dict[str, Mapping[str, Any]] = {
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "glm4_moe": {"has_qkv_bias": True},
    "gpt2": _BIASED | {"tie_word_embeddings": True, "has_position_table": True},
    "gpt_oss": {
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 64,
        "sliding_window": 128,
        "sliding_window_pattern": 2,
    },
    "granite": {},
    "kimi_k2": _DEEPSEEK,
    "llama": {},
    "ministral": {},
    "ministral3": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8, "num_local_experts": 8},
    "olmo2": {},
    "phi": _BIASED,
    "phi3": {},
    "qwen2": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen2_moe": _QWEN2,
    "qwen2_vl": _QWEN2,
    "qwen3": _QWEN3 | {"head_dim": 128},
    "qwen3_moe": _QWEN3,
    "qwen3_vl": _QWEN3 | {"head_dim": 128},
    "qwen3_vl_moe": _QWEN3,
    "smollm3": {"tie_word_embeddings": True, "has_window_switch": True},
}
# A nested text_config is saved as a difference from its class, so even its sizes may be absent.
_SEVEN_B = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32_000,
}
_NESTED: dict[str, Mapping[str, Any]] = {
    "llama": _SEVEN_B | {"intermediate_size": 11_008, "max_position_embeddings": 2048},
    "mistral": _SEVEN_B | {"intermediate_size": 14_336, "max_position_embeddings": 131_072},
    "gemma3_text": {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
}
_GPT2_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
}
_SHARED_KEYS = ("tie_word_embeddings", "quantization_config", "dtype", "torch_dtype")
_STATE_KEYS = ("mamba", "ssm_", "linear_attn", "linear_key", "hybrid_override", "conv_kernel")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def text_config(config: Config) -> Config:
    """The language model's config, with its family's defaults. Refuses an unknown layout."""
    nested = config.section("text_config")
    shared = {key: config.values[key] for key in _SHARED_KEYS if key in config.values}
    text = nested.with_defaults(shared) if nested.values else config
    name = text.text("model_type") or config.text("model_type") or _type_from_class(config)
    _refuse_other_layers(name, text)
    family = next(
        (n for n in (name, name.removesuffix("_text"), f"{name}_text") if n in _FAMILIES), ""
    )
    if not family:
        subject = f"the layout of model type {name!r}" if name else "a config with no model_type"
        raise PlanError(
            f"kvgate does not know {subject}, and will not guess its size. {_ASK_VLLM}\n"
            f"Known types: {', '.join(_FAMILIES)}."
        )
    if family == "gpt2":
        text = text.with_defaults({new: text.values.get(old) for old, new in _GPT2_KEYS.items()})
    if nested.values:
        text = text.with_defaults(_NESTED.get(family, {}))
    return text.with_defaults(_FAMILIES[family])


_ASK_VLLM = "Start vLLM, and `kvgate check` will show the real capacity."


def _type_from_class(config: Config) -> str:
    classes = [name.lower().removesuffix("forcausallm") for name in config.items("architectures")]
    known = (family for family in _FAMILIES if family.replace("_", "") in classes)
    return next(known, classes[0] if classes else "")


def _refuse_other_layers(name: str, config: Config) -> None:
    signs = sorted(set(config.items("layer_types")) - _ATTENTION_LAYERS)
    signs += [key for key in config.values if key.startswith(_STATE_KEYS) and config.flag(key)]
    if signs:
        raise PlanError(
            f"kvgate does not know the layout of {name!r}: it has layers other than full or "
            f"sliding-window attention ({signs[0]}), as hybrid Mamba and linear-attention models "
            f"do. Their cache is not a fixed size for each token. {_ASK_VLLM}"
        )
