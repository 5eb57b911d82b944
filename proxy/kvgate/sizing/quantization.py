"""How many bits each tensor takes, by a checkpoint's quantization_config."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from kvgate.sizing.config import Config, PlanError
from kvgate.sizing.tensors import Kind, Tensor

_SCALE_BITS = 16
_MXFP4_BITS = 4 + 8 / 32
_NVFP4_BITS = 4 + 8 / 16
_LAYERS = frozenset({Kind.LINEAR, Kind.EXPERT})
_EXCEPTION_KEYS = (
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
)


@dataclass(frozen=True, slots=True)
class _Rule:
    bits: float  # for each parameter, with its share of the scales and zero points
    kinds: frozenset[Kind] = _LAYERS
    targets: tuple[str, ...] = ("Linear",)


@dataclass(frozen=True, slots=True)
class Quantization:
    method: str
    rules: tuple[_Rule, ...]  # none if we do not know how the method stores weights
    exceptions: tuple[str, ...] = ()
    cache_bits: int | None = None

    def bits(self, tensor: Tensor) -> float | None:
        """None if the tensor keeps the model's dtype."""
        for rule in self.rules:
            if tensor.kind in rule.kinds and _matches(tensor.name, rule.targets):
                return None if _matches(tensor.name, self.exceptions) else rule.bits
        return None


def read_quantization(config: Config) -> Quantization | None:
    if not config.values:
        return None
    # ModelOpt's own file, hf_quant_config.json, nests its keys and names no method.
    is_declared = config.flag("quant_method") or config.flag("quantization")
    config = config.section("quantization").with_defaults(config.values)
    method = config.text("quant_method").lower().replace("compressed_", "compressed-")
    if method.startswith("modelopt") or (not method and config.flag("quant_algo")):
        method = "modelopt"
    return Quantization(
        method,
        tuple(_rules(method, config)),
        tuple(pattern for key in _EXCEPTION_KEYS for pattern in config.items(key)),
        _cache_bits(config) if is_declared else None,  # else vLLM does not look for it
    )


def _cache_bits(config: Config) -> int | None:
    if isinstance(config.values.get("kv_cache_scheme"), dict):
        return config.section("kv_cache_scheme").count("num_bits", 0) or None
    name = config.text("kv_cache_scheme") or config.text("kv_cache_quant_algo")
    return {"FP8": 8, "NVFP4": 4}.get(name.upper())


def _rules(method: str, config: Config) -> list[_Rule]:
    match method, config.text("quant_algo").upper():
        case ("fp8" | "fbgemm_fp8", "" | "FP8") | ("modelopt", "FP8"):
            return [_Rule(8)]
        case "modelopt", "NVFP4":
            return [_Rule(_NVFP4_BITS)]
        case "mxfp4", _:
            return [_Rule(_MXFP4_BITS, frozenset({Kind.EXPERT}))]
        case "awq" | "gptq", _ if not config.flag("dynamic"):
            bits = config.count("bits", config.count("w_bit", 4), most=16)
            kinds = _LAYERS | {Kind.HEAD} if config.flag("lm_head") else _LAYERS
            return [_Rule(bits + _per_group(config, _SCALE_BITS + bits, 128), kinds)]
        case "bitsandbytes", _:
            # A 32-bit scale for each 64 weights, or about 8 bits when that is quantised too.
            scale_bits = 8 if config.flag("bnb_4bit_use_double_quant") else 32
            return [_Rule(4 + scale_bits / 64 if config.flag("load_in_4bit") else 8)]
        case "compressed-tensors", _:
            groups = config.section("config_groups")
            sections = map(groups.section, groups.values)
            rules = [_compressed(group) for group in sections if group.flag("weights")]
            return sorted(rules, key=lambda rule: "Linear" in rule.targets)  # names win over it
    return []


def _compressed(group: Config) -> _Rule:
    weights = group.section("weights")
    bits = weights.count("num_bits", most=16)
    scale_bits = 8 if weights.text("type") == "float" and bits == 4 else _SCALE_BITS
    zero_bits = bits if weights.values.get("symmetric") is False else 0
    return _Rule(
        bits + _per_group(weights, scale_bits + zero_bits, 0),
        _LAYERS | {Kind.HEAD},  # such a checkpoint names its head if it leaves that alone
        tuple(group.items("targets")) or ("Linear",),
    )


def _per_group(config: Config, bits: int, default_size: int) -> float:
    """A scale for a whole channel or tensor, which -1 stands for, is too small to count."""
    size = 0 if config.values.get("group_size") == -1 else config.count("group_size", default_size)
    return bits / size if size else 0


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    dotted = f".{name}."  # whole parts only: "mlp.gate" is the router, and not "mlp.gate_proj"
    for pattern in patterns:
        if pattern.startswith("re:"):
            try:
                found = bool(re.match(pattern.removeprefix("re:"), name))
            except re.error as error:
                raise PlanError(f"config.json: {pattern!r} is not a pattern: {error}") from None
        elif "*" in pattern:
            found = fnmatchcase(dotted, f"*.{pattern}.*")
        else:
            found = pattern == "Linear" or f".{pattern}." in dotted
        if found:
            return True
    return False
