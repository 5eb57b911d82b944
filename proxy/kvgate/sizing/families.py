"""The model types whose cache is known, and their configs as vLLM sees them.

Some of a model's layout is in its code alone, so a config with familiar keys proves nothing. A
type is listed here only with a case in `tests/sizing/vllm_plans.jsonl` on which vLLM agrees.
"""

import copy
import os
from typing import Any

from kvgate.sizing.config import Config, PlanError

MAX_LAYERS = 1024
# Plain transformers, dense or with experts, whose weights `tensors` can count.
_PLAIN_TYPES = """
    cohere cohere2 deepseek_v2 deepseek_v3 deepseek_v32 ernie4_5 exaone4 gemma gemma2
    gemma3 glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_oss granite granitemoe kimi_k2 llama
    mimo minimax_m2 ministral ministral3 mistral mixtral olmo olmo2 olmo3 olmoe phi phi3 phimoe
    qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe seed_oss smollm3
    stablelm
"""
_OTHER_TYPES = """
    arcee ernie4_5_moe exaone_moe falcon_h1 gemma4 gpt_neox granitemoehybrid hunyuan_v1_dense
    hunyuan_v1_moe kimi_linear lfm2 lfm2_moe llama4 mimo_v2_flash nemotron nemotron-nas nemotron_h
    qwen3_5 qwen3_5_moe qwen3_next starcoder2 step3p5
"""
PLAIN_TYPES = frozenset(_PLAIN_TYPES.split())
KNOWN_TYPES = PLAIN_TYPES | frozenset(_OTHER_TYPES.split())
ASK_VLLM = "Start vLLM, and `kvgate check` will show the real capacity."
_SHARED_KEYS = ("tie_word_embeddings", "quantization_config", "dtype", "torch_dtype")


def text_config(outer: Config) -> tuple[str, Config]:
    """The language model's type and its config, filled in. Refuses an unknown layout."""
    nested = outer.section("text_config")
    shared = {key: outer.values[key] for key in _SHARED_KEYS if key in outer.values}
    text = nested.with_defaults(shared) if nested.values else outer
    name = text.text("model_type") or outer.text("model_type") or _type_from_class(outer)
    family = name.removesuffix("_text")
    if family not in KNOWN_TYPES:
        subject = f"the layout of model type {name!r}" if name else "a config with no model_type"
        raise PlanError(
            f"kvgate does not know {subject}, and will not guess its size. {ASK_VLLM}\n"
            f"Known types: {', '.join(sorted(KNOWN_TYPES))}."
        )
    if nested.values:  # the head belongs to the whole model, whose class may tie it
        is_tied = getattr(_config_class(outer.text("model_type")), "tie_word_embeddings", None)
        text = text.with_defaults({} if is_tied is None else {"tie_word_embeddings": is_tied})
    return family, _filled_in(family, text, is_nested=bool(nested.values))


def _type_from_class(config: Config) -> str:
    classes = [name.lower().removesuffix("forcausallm") for name in config.items("architectures")]
    known = (family for family in sorted(KNOWN_TYPES) if family.replace("_", "") in classes)
    return next(known, classes[0] if classes else "")


def _config_class(name: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns that torch is missing
    from transformers import CONFIG_MAPPING

    # The mapping loads its classes on demand, which its `get` does not.
    return CONFIG_MAPPING[name] if name in CONFIG_MAPPING else None  # noqa: SIM401


def _filled_in(family: str, config: Config, *, is_nested: bool) -> Config:
    """vLLM reads the file through its transformers class, which has defaults and derives keys."""
    config_class = _config_class(f"{family}_text") or _config_class(family)
    if config_class is None:
        return config
    if "text_config" in config_class.sub_configs:
        return config  # the class is for the whole of a multimodal model
    aliases = config_class.attribute_map

    def with_aliases(values: dict[str, Any]) -> Config:
        return Config({new: values[old] for new, old in aliases.items() if old in values} | values)

    given = with_aliases(dict(config.values))
    # Only a nested config is saved as a difference from its class, and may leave out its sizes.
    for key in ("hidden_size", "num_attention_heads"):
        given.count(key, 1 if is_nested else None)
    may_omit_depth = is_nested or given.flag("layer_types")
    given.count("num_hidden_layers", 1 if may_omit_depth else None, most=MAX_LAYERS)
    given.count("num_labels", 1, most=MAX_LAYERS)  # the class makes a list of this length too
    try:
        filled = config_class(**copy.deepcopy(config.values)).to_dict()
    except Exception as error:  # the classes raise many kinds
        cause = " ".join(str(error).split())[:300]
        raise PlanError(f"config.json is not valid for model type {family!r}: {cause}") from None
    return with_aliases({**config.values, **filled})
