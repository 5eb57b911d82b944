"""A model's files, in a folder or on the hub. No weights are ever fetched."""

import json
import logging
import os
import re
from collections import Counter
from pathlib import Path
from typing import Protocol

from kvgate.sizing.config import Config, PlanError

_MAX_JSON_BYTES = 128 << 20  # the index of a model with many experts has tens of megabytes
_LFS_POINTER_BYTES = 200  # a clone without Git LFS has a short text in place of each large file


class Files(Protocol):
    def sizes(self) -> dict[str, int]:
        """In bytes, by name."""

    def read(self, name: str) -> Config: ...

    def main_dtype(self, name: str) -> str | None:
        """Of most of a safetensors file, as its header spells it. None if that cannot be read."""


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def sizes(self) -> dict[str, int]:
        try:
            sizes = {p.name: p.stat().st_size for p in self._path.iterdir() if p.is_file()}
        except OSError as error:
            raise PlanError(f"cannot read {self._path}: {error.strerror}") from None
        return {n: size for n, size in sizes.items() if size > _LFS_POINTER_BYTES or ".json" in n}

    def read(self, name: str) -> Config:
        return read_json(self._path / name)

    def main_dtype(self, name: str) -> str | None:
        num_bytes: Counter[str] = Counter()
        try:
            with (self._path / name).open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length if length < _MAX_JSON_BYTES else 0))
            header.pop("__metadata__", None)
            for tensor in header.values():
                start, end = tensor["data_offsets"]
                num_bytes[tensor["dtype"]] += end - start
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
        return max(num_bytes, key=num_bytes.__getitem__, default=None)


class Hub:
    """Its client and the client's HTTP library each raise their own kinds of error."""

    def __init__(self, model: str) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        import huggingface_hub

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it reports every retry
        self._hub = huggingface_hub
        self._model = model

    def sizes(self) -> dict[str, int]:
        try:
            entries = list(self._hub.list_repo_tree(self._model))
        except Exception:  # offline, the copy in the hub's cache is all that there is
            return Folder(self._download("config.json").parent).sizes()
        return {e.path: e.size for e in entries if isinstance(e, self._hub.RepoFile)}

    def read(self, name: str) -> Config:
        return read_json(self._download(name))

    def main_dtype(self, name: str) -> str | None:
        try:
            counts = self._hub.parse_safetensors_file_metadata(self._model, name).parameter_count
        except Exception:
            return Folder(self._download("config.json").parent).main_dtype(name)
        return max(counts, key=counts.__getitem__, default=None)

    def _download(self, name: str) -> Path:
        try:
            return Path(self._hub.hf_hub_download(self._model, name))
        except Exception as error:
            cause = re.split(r"\n|\. ", str(error).strip())[0][:200] or type(error).__name__
            raise PlanError(
                f"{self._model} is not a file or folder here, and the hub gave no {name}: {cause}\n"
                "Set HF_TOKEN for a gated model, or give the path of its config.json."
            ) from None


def read_json(path: Path) -> Config:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise PlanError(f"{path} is too large to be a config: give the model's folder")
        with path.open("rb") as file:
            values = json.loads(file.read(_MAX_JSON_BYTES))
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise PlanError(f"{path} does not hold a JSON object")
    return Config(values)
