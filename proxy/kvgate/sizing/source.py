"""Finds a model's config.json: a file, in a folder or on the hub. No weights are fetched."""

import json
import logging
import os
import re
from pathlib import Path

from kvgate.sizing.config import Config, PlanError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_MAX_BYTES = 32 << 20  # someone may name the weights by mistake


def load_config(model: str) -> tuple[str, Config]:
    """The name that `vllm serve` takes, and the config."""
    if os.path.isdir(model):
        return os.path.abspath(model), _read(Path(model, "config.json"))
    if os.path.exists(model):
        return os.path.dirname(os.path.abspath(model)), _read(Path(model))
    if model.endswith(".json") or not _HUB_ID.fullmatch(model):
        raise PlanError(f"{model!r} is not a file, a folder or a hub id")
    return model, _read(_download(model))


def _download(model: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub import hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it reports every retry
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub and its HTTP client each raise their own kinds
        cause = re.split(r"\n|\. ", str(error).strip())[0][:200] or type(error).__name__
        raise PlanError(
            f"{model} is not a file or folder here, and the hub gave no config.json: {cause}\n"
            "Set HF_TOKEN for a gated model, or give the path of its config.json."
        ) from None


def _read(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            values = json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise PlanError(f"{path} does not hold a JSON object")
    return Config(values)
