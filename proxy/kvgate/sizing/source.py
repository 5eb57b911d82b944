"""Finds a model's config, and the size of the weights that vLLM would load."""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from kvgate.sizing.config import Config, PlanError
from kvgate.sizing.files import Files, Folder, Hub, read_json

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_CONFIG, _QUANT_CONFIG = "config.json", "hf_quant_config.json"
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
# A repository may hold the same weights in several formats. The first that is present counts.
_FORMATS = ("model*.safetensors", "consolidated*.safetensors", "*.safetensors", "*model*.bin")
_SHARD = re.compile(r"-\d+-of-(\d+)\.")
_LAYER = re.compile(r"(?:language_model\.)?model\.(?:language_model\.)?layers\.(\d{1,9})\.")
_GGUF = (
    "kvgate does not read GGUF files. Plan the original model's hub id or config.json, and give "
    "the GGUF file's size as --weights GIB."
)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    config: Config
    name: str | None = None  # what `vllm serve` takes; a config on its own cannot be served
    label: str = ""  # the name of its repository, folder or file
    weight_bytes: float | None = None  # once loaded, where 32-bit weights become 16-bit ones


def open_checkpoint(model: str, *, measures: bool = True) -> Checkpoint:
    path = Path(os.path.abspath(model))
    if model.endswith(".gguf"):
        raise PlanError(_GGUF)
    if model and os.path.isdir(path):
        return _open(Folder(path), str(path), measures)
    if model and os.path.exists(path):
        if path.name != _CONFIG:
            return _lone_config(path, path.name)
        folder = Folder(path.parent)
        if any(name in _INDEXES or _format_of([name]) for name in folder.sizes()):
            return _open(folder, str(path.parent), measures)
        return _lone_config(path, path.parent.name)
    if model.endswith(".json") or not _HUB_ID.fullmatch(model):
        raise PlanError(f"{model!r} is not a file, a folder or a hub id")
    return _open(Hub(model), model, measures)


def _lone_config(path: Path, label: str) -> Checkpoint:
    config = read_json(path)
    beside = path.with_name(path.name.removesuffix(_CONFIG) + _QUANT_CONFIG)
    if not config.flag("quantization_config") and os.path.isfile(beside):
        config = _with_quantization(config, read_json(beside))
    return Checkpoint(config, label=label)


def _open(files: Files, name: str, measures: bool) -> Checkpoint:
    sizes = files.sizes()
    has_gguf = any(file.endswith(".gguf") for file in sizes)
    if has_gguf and _CONFIG not in sizes:
        raise PlanError(_GGUF)
    config = files.read(_CONFIG)
    if not config.flag("quantization_config") and _QUANT_CONFIG in sizes:
        config = _with_quantization(config, files.read(_QUANT_CONFIG))
    label = os.path.basename(name)
    if not measures:
        return Checkpoint(config, name, label)
    if weight_bytes := _weight_bytes(files, sizes, config):
        return Checkpoint(config, name, label, weight_bytes)
    if has_gguf:
        raise PlanError(_GGUF)
    return Checkpoint(config, name, label)


def _with_quantization(config: Config, quantization: Config) -> Config:
    return Config({**config.values, "quantization_config": quantization.values})


def _weight_bytes(files: Files, sizes: dict[str, int], config: Config) -> float | None:
    shards = _format_of(list(sizes))
    # A single safetensors file comes before the index of an older format.
    has_safetensors = any(name.endswith(".safetensors") for name in shards)
    if index_name := next((n for n in _INDEXES[: 1 if has_safetensors else 2] if n in sizes), None):
        index = files.read(index_name)
        listed = _loaded_shards(index, config)
        if listed and all(name in sizes for name in listed):
            shards = listed
        elif not _is_whole(shards):  # the index may outlive its shards, as when they are merged
            total = index.section("metadata").values.get("total_size")
            is_size = isinstance(total, int | float) and 0 < total < 1 << 60
            return _as_loaded(total, None, config) if total and is_size else None
    elif not _is_whole(shards):
        return None
    largest = max(shards, key=sizes.__getitem__)
    dtype = files.main_dtype(largest) if largest.endswith(".safetensors") else None
    return _as_loaded(sum(sizes[name] for name in shards), dtype, config)


def _as_loaded(num_bytes: float, stored_dtype: str | None, config: Config) -> float:
    if config.flag("quantization_config"):
        return num_bytes
    dtype = stored_dtype or config.text("dtype") or config.text("torch_dtype")
    return num_bytes / 2 if dtype in ("F32", "float32") else num_bytes


def _format_of(names: list[str]) -> list[str]:
    weights = [name for name in names if not name.startswith(("adapter_", "."))]
    found = ([name for name in weights if fnmatchcase(name, pattern)] for pattern in _FORMATS)
    return next(filter(None, found), [])


def _is_whole(shards: list[str]) -> bool:
    """False in the middle of a download."""
    counts = (int(match[1]) for name in shards if (match := _SHARD.search(name)))
    return len(shards) >= max(counts, default=1)


def _loaded_shards(index: Config, config: Config) -> list[str]:
    """Layers past the model's last are for speculative decoding, and are not loaded by default."""
    text = config.section("text_config").with_defaults(config.values)
    num_layers = text.count("num_hidden_layers", 0)

    def is_draft(tensor: str) -> bool:
        layer = _LAYER.match(tensor)
        return tensor.startswith("mtp.") or bool(layer and 0 < num_layers <= int(layer[1]))

    tensors = index.section("weight_map").values
    return sorted({str(shard) for tensor, shard in tensors.items() if not is_draft(tensor)})
