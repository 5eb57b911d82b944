"""Where a plan gets the size and the format of the weights."""

import json
import shlex
from pathlib import Path

import huggingface_hub
import pytest
from typer.testing import CliRunner

from kvgate.cli import app
from tests.sizing.models import LLAMA_8B, LLAMA_70B, QWEN3_NEXT

MIB = 1 << 20
INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
SHARDS = {"weight_map": {"model.layers.0.mlp": FIRST, "model.layers.47.mlp": SECOND}}


def plan(model, flags=""):
    words = ["plan", str(model), "--gpu", "H200", "--max-model-len", "8K", "--json"]
    return json.loads(CliRunner().invoke(app, [*words, *flags.split()]).stdout)


def save(folder, files):
    """A dict is JSON, and a pair is a safetensors file of so many MiB, which takes no disk."""
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        if isinstance(content, dict):
            (folder / name).write_text(json.dumps(content))
            continue
        mib, dtype = content
        header = json.dumps({"w": {"dtype": dtype, "data_offsets": [0, mib * MIB]}}).encode()
        with (folder / name).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(max(mib * MIB, file.tell()))
    return folder


def modelopt(algorithm, cache=None):
    keys = {"quant_algo": algorithm, "kv_cache_quant_algo": cache, "exclude_modules": ["lm_head"]}
    return {"producer": {"name": "modelopt"}, "quantization": keys}


HALF, WHOLE = (512, "BF16"), (1024, "BF16")
DRAFT = {"weight_map": {"model.layers.0.mlp": FIRST, "model.layers.48.mlp": SECOND}}
TOTAL = SHARDS | {"metadata": {"total_size": 1024 * MIB}}
CHECKPOINTS = {
    "one file": {"model.safetensors": WHOLE},
    "shards": {INDEX: SHARDS, FIRST: HALF, SECOND: HALF},
    "two formats": {"model.safetensors": WHOLE, "consolidated.safetensors": WHOLE},
    "an adapter": {"weights.safetensors": WHOLE, "adapter_model.safetensors": HALF},
    "32 bits": {"model.safetensors": (2048, "F32")},
    "a draft layer": {INDEX: DRAFT, FIRST: WHOLE, SECOND: HALF},
    "half downloaded": {INDEX: TOTAL, FIRST: HALF},
    "Git LFS pointers": {INDEX: TOTAL, FIRST: (0, "BF16"), SECOND: (0, "BF16")},
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_weights_are_those_that_vllm_would_load(tmp_path, name):
    result = plan(save(tmp_path, {"config.json": QWEN3_NEXT, **CHECKPOINTS[name]}))
    assert (result["weights_gib"], result["weights_source"]) == (1, "checkpoint")


def test_the_flag_beats_the_files_and_the_config_comes_last(tmp_path):
    save(tmp_path, {"config.json": LLAMA_8B, FIRST: HALF})  # one shard of two, and no index
    result = plan(tmp_path)
    assert (result["weights_source"], round(result["weights_gib"])) == ("config", 15)
    result = plan(save(tmp_path, {SECOND: HALF}), "--weights 20")
    assert (result["weights_source"], result["weights_gib"]) == ("--weights", 20)


def test_the_hub_is_asked_for_sizes_and_not_for_weights(tmp_path, monkeypatch):
    save(tmp_path, {"config.json": QWEN3_NEXT, INDEX: SHARDS})
    sizes = {"config.json": 1, INDEX: 1, FIRST: 40 << 30, SECOND: 30 << 30}
    fetched = []

    def download(model, name):
        fetched.append(name)
        return tmp_path / name

    def unreachable(model, name):
        raise OSError

    tree = [huggingface_hub.RepoFile(path=name, size=sizes[name], oid="") for name in sizes]
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", lambda model: tree)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", unreachable)
    result = plan("team/model")
    assert (result["weights_gib"], shlex.split(result["command"])[2]) == (70, "team/model")
    assert set(fetched) == {"config.json", INDEX}


@pytest.mark.parametrize("target", [".", "config.json"])
@pytest.mark.parametrize(("algorithm", "gigabytes"), [("FP8", 72.7), ("NVFP4", 42.7)])
def test_a_format_declared_beside_the_config_counts(tmp_path, target, algorithm, gigabytes):
    files = {"config.json": LLAMA_70B, "hf_quant_config.json": modelopt(algorithm, "FP8")}
    result = plan(save(tmp_path, files) / target)
    assert (result["fits"], result["quantization"]) == (True, "modelopt")
    assert result["weights_gib"] * 2**30 / 1e9 == pytest.approx(gigabytes, rel=0.005)
    assert result["kv_bytes_per_token"] == 327680 // 2


def test_a_format_in_the_name_alone_is_not_sized_as_16_bits(tmp_path):
    path = save(tmp_path / "Large-NVFP4", {"config.json": LLAMA_70B}) / "config.json"
    assert "The name says NVFP4" in plan(path)["error"]
    assert plan(path, "--weights 40")["weights_gib"] == 40
    assert round(plan(path, "--quantization awq")["weights_gib"]) == 37


def test_a_config_is_served_by_its_folder_only_if_the_weights_are_there(tmp_path):
    path = save(tmp_path, {"config.json": LLAMA_8B}) / "config.json"
    lone = plan(path)
    assert (lone["model"], shlex.split(lone["command"])[2]) == (str(path), "MODEL")
    assert "replace MODEL" in lone["notes"][0]
    save(tmp_path, {"model.safetensors": WHOLE})
    assert Path(shlex.split(plan(path)["command"])[2]) == tmp_path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_gives_the_same_plan(tmp_path, encoding):
    path = save(tmp_path, {"config.json": LLAMA_8B}) / "config.json"
    clean = plan(path)
    path.write_text(json.dumps(LLAMA_8B, indent=2), encoding=encoding, newline="\r\n")
    assert plan(path) == clean


def test_gguf_is_refused_with_a_way_round(tmp_path):
    assert "--weights" in plan(save(tmp_path, {"model.gguf": HALF}))["error"]
