import json
import random
import shlex

import pytest
from typer.testing import CliRunner

from kvgate.cli import app
from kvgate.settings import load_settings
from kvgate.sizing.config import Config, PlanError
from kvgate.sizing.deployment import Deployment
from kvgate.sizing.model import read_model
from kvgate.sizing.plan import make_plan, render
from kvgate.sizing.source import Checkpoint
from tests.sizing import models
from tests.sizing.models import LLAMA_8B, LLAMA_70B, PUBLISHED, RECORDED

CARD = "--gpu-memory 80 --gpu-memory-utilization 0.9 --overhead 0"


def plan(config, gib=80, **flags):
    return make_plan("m", read_model(Checkpoint(Config(config))), Deployment(gib, **flags))


@pytest.fixture
def run(tmp_path):
    def run(config, flags):
        path = tmp_path / "config.json"
        path.write_text(config if isinstance(config, str) else json.dumps(config))
        return CliRunner().invoke(app, ["plan", str(path), *shlex.split(flags)])

    return run


@pytest.mark.parametrize("name", PUBLISHED)
def test_sizes_equal_the_published_ones(name):
    config, billions, bytes_per_token = PUBLISHED[name]
    result = plan(config)
    assert result.num_parameters / 1e9 == pytest.approx(billions, rel=0.003)
    assert result.kv_bytes_per_token == bytes_per_token


def test_llama_8b_on_one_card(run):
    done = run(LLAMA_8B, f"{CARD} --max-model-len 8K --json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["fits"], result["warnings"]) == (0, True, [])
    assert (round(result["weights_gib"]), round(result["kv_cache_gib"])) == (15, 57)
    assert (result["kv_cache_tokens"] // 1000, result["max_concurrency"]) == (467, 57)
    assert result["longest_context"] == 131072


def test_a_shorter_context_is_not_offered_when_the_weights_do_not_fit(run):
    done = run(LLAMA_70B, f"{CARD} --max-model-len 8192")
    assert done.exit_code == 1
    assert "131.4" in done.stdout
    assert "a shorter context cannot help" in done.stdout
    assert "--max-model-len" not in done.stdout
    assert "--tensor-parallel-size 2" in done.stdout


def test_quantised_weights_are_offered_with_the_context_that_they_leave_room_for(run):
    remedies = json.loads(run(LLAMA_70B, f"{CARD} --json").stdout)["remedies"]
    assert [remedy["term"] for remedy in remedies] == ["weights", "weights", "gpus"]
    assert all(run(LLAMA_70B, f"{CARD} {remedy['flags']}").exit_code == 0 for remedy in remedies)


def test_each_remedy_fits_and_the_numbers_are_tight(run):
    flags = "--gpu-memory 36"
    result = json.loads(run(LLAMA_8B, f"{flags} --gpu-memory-utilization 0.8 --json").stdout)
    remedies = {remedy["term"]: remedy["flags"] for remedy in result["remedies"]}
    assert set(remedies) == {"fraction", "cache", "weights", "gpus", "context"}

    def fits(change):
        return run(LLAMA_8B, f"{flags} --gpu-memory-utilization 0.8 {change}").exit_code == 0

    assert all(fits(remedy["flags"]) for remedy in result["remedies"])
    assert not fits(f"--max-model-len {result['longest_context'] + 1}")
    assert not fits(f"--gpu-memory-utilization {float(remedies['fraction'].split()[1]) - 0.01}")


def test_more_gpus_than_kv_heads_replicate_the_cache_and_a_pipeline_does_not():
    wide = plan(LLAMA_8B, tensor_parallel_size=16, overhead_gib=2)
    assert wide.kv_bytes_per_token == 2 * 131072
    assert "replicated" in wide.warnings[0]
    assert "--pipeline-parallel-size" in wide.warnings[0]
    deep = plan(LLAMA_8B, tensor_parallel_size=8, pipeline_parallel_size=2, overhead_gib=2)
    assert (deep.kv_bytes_per_token, deep.warnings, deep.overhead_gib) == (131072, [], 32)
    assert deep.kv_cache_tokens == pytest.approx(2 * wide.kv_cache_tokens, rel=0.01)


def test_the_tightest_pipeline_stage_sets_the_capacity():
    result = plan(LLAMA_8B, pipeline_parallel_size=3, overhead_gib=2)  # 11, 11 and 10 layers
    first_gib = 80 - 2 - (11 * 218_112_000 + 128256 * 4096) * 2 / 2**30
    assert result.kv_cache_tokens == pytest.approx(first_gib * 2**30 / (11 * 4096), abs=64)


def test_every_gpu_holds_the_whole_latent_cache():
    result = plan(models.DEEPSEEK_V3, 140, tensor_parallel_size=8)
    assert (result.fits, result.max_model_len) == (True, 163840)
    assert result.kv_bytes_per_token == 8 * 61 * (512 + 64) * 2
    assert "MLA" in result.warnings[0]


def test_llama_8b_has_the_cache_that_an_h100_had(run):
    result = json.loads(run(LLAMA_8B, "--gpu-memory 79.65 --json").stdout)
    assert result["kv_cache_tokens"] == pytest.approx(490_496, rel=0.03)


def test_gemma_3_holds_two_batches_in_every_window(run):
    flags = "--gpu H100 --gpu-memory-utilization 0.92 --overhead 2 --max-model-len 32K --json"
    result = json.loads(run(models.GEMMA3_27B, flags).stdout)
    assert result["kv_cache_tokens"] == pytest.approx(63_000, rel=0.03)
    # One batch of 2,048 in each window would take 11 GiB, and seem to fit in these 17.
    tight = "--gpu H100 --gpu-memory-utilization 0.88 --overhead 2"
    assert run(models.GEMMA3_27B, tight).exit_code == 1
    assert run(models.GEMMA3_27B, f"{tight} --max-num-batched-tokens 1024").exit_code == 0


@pytest.mark.parametrize(
    ("flags", "num_tokens", "num_sequences"),
    [
        ("--gpu L4", 2048, 256),
        ("--gpu A100", 2048, 256),
        ("--gpu H100", 8192, 1024),
        ("--gpu B200", 16384, 1024),
        ("--gpu H100 --max-num-batched-tokens 512", 512, 512),
        ("--gpu H100 --max-num-seqs 2 --max-model-len 1K", 2048, 2),
    ],
)
def test_batches_have_vllms_defaults_for_the_card(run, flags, num_tokens, num_sequences):
    result = json.loads(run(LLAMA_8B, f"{flags} --json").stdout)
    assert (result["max_num_batched_tokens"], result["max_num_seqs"]) == (num_tokens, num_sequences)


def test_a_recurrent_model_needs_a_block_for_each_sequence(run):
    flags = "--gpu H100 --weights 65 --max-model-len 8K --json"
    result = json.loads(run(models.QWEN3_NEXT, flags).stdout)
    assert not result["fits"]
    assert "--max-num-seqs (1,024)" in result["warnings"][0]
    assert result["remedies"][-1]["term"] == "sequences"
    for remedy in result["remedies"]:
        assert run(models.QWEN3_NEXT, f"{flags} {remedy['flags']}").exit_code == 0


def test_rope_scaling_lengthens_the_window_unless_it_is_already_counted():
    linear = {"rope_scaling": {"type": "linear", "factor": 2}}
    assert plan(models.QWEN_7B | linear).max_model_len == 65536
    assert plan(models.GEMMA3_4B).max_model_len == 131072


def compressed(ignore=("lm_head",), **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


@pytest.mark.parametrize(
    ("config", "scheme", "gigabytes"),
    [
        (LLAMA_8B, {"quant_method": "awq", "bits": 4, "group_size": 128}, 5.73),
        (LLAMA_70B, {"quant_method": "gptq", "bits": 4, "group_size": 128}, 39.8),
        (models.MIXTRAL, {"quant_method": "awq", "modules_to_not_convert": ["gate"]}, 24.65),
        (LLAMA_8B, {"quant_method": "fp8"}, 9.08),
        (LLAMA_8B, compressed(num_bits=8, type="float"), 9.08),
        (LLAMA_8B, compressed(num_bits=4, type="int", group_size=128), 5.70),
        (LLAMA_8B, compressed(["lm_head", "re:.*self_attn"], num_bits=8), 9.08 + 1.34),
        (LLAMA_8B, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, 6.03),
        (models.gpt_oss(36, 128), models.gpt_oss(36, 128)["quantization_config"], 65.25),
    ],
)
def test_a_quantised_checkpoint_is_sized_as_stored_and_needs_no_flag(config, scheme, gigabytes):
    result = plan(config | {"quantization_config": scheme}, quantization="fp8")
    assert result.weights_gib * 2**30 / 1e9 == pytest.approx(gigabytes, rel=0.005)
    assert "--quantization" not in result.command
    assert all(remedy.term != "weights" for remedy in result.remedies)


def test_dtypes_scale_the_weights_and_the_cache():
    wide = plan(LLAMA_8B, dtype="float32")
    assert (round(wide.weights_gib), wide.kv_bytes_per_token) == (30, 262144)
    assert plan(LLAMA_8B | {"torch_dtype": "float32"}).kv_bytes_per_token == 131072
    small = plan(LLAMA_8B, kv_cache_dtype="fp8", quantization="fp8")
    assert small.kv_bytes_per_token == 65536
    assert small.command.endswith("--kv-cache-dtype fp8 --quantization fp8")


def test_no_memory_fraction_is_advised():
    default, lower = plan(LLAMA_8B), plan(LLAMA_8B, gpu_memory_utilization=0.92)
    assert (default.gpu_memory_utilization, default.warnings) == (1, [])
    assert "--gpu-memory-utilization" not in render(default)
    gain = default.kv_cache_gib - lower.kv_cache_gib
    assert f"would be {gain:.1f} GiB larger" in lower.notes[0]
    assert "--gpu-memory-utilization 0.92" in lower.command


def test_the_json_keeps_its_released_keys(run):
    released = """
        model fits num_parameters quantization num_gpus gpu_memory_gib gpu_memory_utilization
        weights_gib overhead_gib kv_cache_gib kv_bytes_per_token kv_cache_tokens max_model_len
        sequence_gib max_concurrency longest_context command kvgate_command remedies warnings notes
    """
    assert set(json.loads(run(LLAMA_8B, "--gpu H100 --json").stdout)) >= set(released.split())


def test_a_refusal_is_json_too(run):
    done = run(LLAMA_8B, "--gpu H100 --tensor-parallel-size 3 --json")
    assert done.exit_code == 2
    assert "--pipeline-parallel-size 3" in json.loads(done.stdout)["error"]


def test_the_commands_survive_a_shell_and_agree_on_the_cap(tmp_path, monkeypatch):
    folder = tmp_path / "my model's $(copy); [b]"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    flags = ["--gpu", "NVIDIA h100", "--max-num-seqs", "48", "--json"]
    result = json.loads(CliRunner().invoke(app, ["plan", str(folder), *flags]).stdout)
    assert shlex.split(result["command"])[2] == str(folder)
    assert result["command"].endswith("--max-num-seqs 48")
    monkeypatch.setenv(*shlex.split(result["kvgate_command"])[1].split("=", 1))
    assert load_settings(None).upstreams[0].max_num_seqs == 48


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (LLAMA_8B, "--tensor-parallel-size 3", "does not divide the model's 32 attention heads"),
        (PUBLISHED["Phi-4"][0], "--tensor-parallel-size 4", "10 KV heads"),
        (LLAMA_8B, "--tensor-parallel-size 0", "--tensor-parallel-size must be"),
        (LLAMA_8B, "--pipeline-parallel-size 33", "32 layers"),
        (LLAMA_8B, "--max-model-len 1M", "more than the model's 131,072"),
        (LLAMA_8B, "--max-model-len long", "number of tokens"),
        (LLAMA_8B, "--gpu-memory nan", "--gpu-memory must be"),
        (LLAMA_8B, "--gpu-memory-utilization 90", "a fraction"),
        (LLAMA_8B, "--overhead -1", "--overhead must be"),
        (LLAMA_8B, "--weights nan", "--weights must be"),
        (LLAMA_8B, "--max-num-seqs 9000", "more than --max-num-batched-tokens (8,192)"),
        (LLAMA_8B, "--gpu H100", "not both"),
        (LLAMA_8B, "--kv-cache-dtype int3", "must be one of"),
        ("{", "", "not valid JSON"),
        ("[]", "", "JSON object"),
        ({}, "", "no model_type"),
        ({"model_type": "llama"}, "", "lacks hidden_size"),
        (LLAMA_8B | {"hidden_size": "big"}, "", "hidden_size must be a whole number"),
        (LLAMA_8B | {"model_type": "novel"}, "", "will not guess"),
        (LLAMA_8B | {"model_type": "deepseek_v4"}, "--weights 10", "will not guess"),
        (models.QWEN3_NEXT, "", "--weights GIB"),
        (LLAMA_8B | {"layer_types": ["linear_attention"] * 32}, "", "linear_attention"),
        (LLAMA_8B | {"quantization_config": {"quant_method": "aqlm"}}, "", "'aqlm'"),
    ],
)
def test_bad_input_is_named_and_is_not_mistaken_for_a_poor_fit(run, config, flags, expected):
    done = run(config, f"--gpu-memory 80 {flags}")
    assert (done.exit_code, done.stdout) == (2, "")
    assert expected in done.stderr


def test_a_missing_file_is_not_looked_up_on_the_hub():
    done = CliRunner().invoke(app, ["plan", "absent/config.json", "--gpu", "L4"])
    assert done.exit_code == 2
    assert "not a file, a folder or a hub id" in done.stderr


def test_a_damaged_config_gives_a_plan_or_an_explanation():
    rng = random.Random(1)
    configs = [case["config"] for case in RECORDED] + [row[0] for row in PUBLISHED.values()]
    junk = [None, 0, -1, 1, 1.5, True, "x", [], [1], {"a": 1}, 10**30, float("nan")]
    outcomes = set()
    for _ in range(600):
        config = dict(rng.choice(configs))
        config[rng.choice([*config, "text_config", "vision_config", "head_dim"])] = rng.choice(junk)
        try:
            model = read_model(Checkpoint(Config(config)), rng.choice([None, 10]))
            outcomes.add(make_plan("m", model, Deployment(2000)).kv_bytes_per_token > 0)
        except PlanError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
