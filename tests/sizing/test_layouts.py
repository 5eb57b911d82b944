"""The arithmetic of the cache, against answers that vLLM 0.35 gave."""

import pytest

from kvgate.sizing.config import Config
from kvgate.sizing.deployment import GIB, Deployment
from kvgate.sizing.families import KNOWN_TYPES, PLAIN_TYPES
from kvgate.sizing.memory import divide_memory
from kvgate.sizing.model import read_model
from kvgate.sizing.source import Checkpoint
from tests.sizing import models
from tests.sizing.models import RECORDED


def with_cache(config, cache_gib, **flags):
    """On GPUs that hold nothing but this much cache each."""
    model = read_model(Checkpoint(Config(config)), weights_gib=1e-9)
    flags = {"max_num_batched_tokens": 8192, "max_num_seqs": 1, **flags}
    return divide_memory(model, Deployment(cache_gib + 1e-6, overhead_gib=0, **flags))


def test_every_known_type_was_compared():
    assert {case["name"] for case in RECORDED} >= KNOWN_TYPES


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
def test_the_cache_equals_that_of_vllms_planner(case):
    memory, vllm = with_cache(case["config"], case["cache_gib"], **case["flags"]), case["vllm"]
    if "error" in vllm:
        assert "KV cache is needed" in vllm["error"]
        assert not memory.fits
        assert f"maximum model length is {memory.longest_context}." in vllm["error"]
    else:
        assert (memory.fits, memory.max_model_len) == (True, vllm["max_model_len"])
        assert memory.cache_tokens == pytest.approx(vllm["kv_cache_tokens"], rel=0.002)


# The rig is given a number of blocks. Each is tokens x layers in a group x one layer's bytes.
@pytest.mark.parametrize(
    ("config", "cache_bytes", "length", "batch_tokens", "logged"),
    [
        (models.GEMMA3_27B, 28673 * 16 * 10 * 8192, 131072, 2048, 371_439),
        (models.gpt_oss(24, 32), 4600 * 16 * 12 * 2048, 16384, 8192, 36_782),
        (models.QWEN3_NEXT, 601 * 544 * 12 * 2048, 131072, 2048, 318_924),
    ],
    ids=["gemma3", "gptoss", "qwen3next"],
)
def test_the_cache_is_near_what_the_rig_logged(config, cache_bytes, length, batch_tokens, logged):
    flags = {"max_model_len": length, "max_num_batched_tokens": batch_tokens}
    memory = with_cache(config, cache_bytes / GIB, **flags)
    assert memory.cache_tokens == pytest.approx(logged, rel=0.03)


def test_counted_weights_are_those_that_vllm_builds():
    cases = [case for case in RECORDED if case["name"] in PLAIN_TYPES]
    assert len(cases) == len(PLAIN_TYPES)
    for case in cases:
        counted = 2 * read_model(Checkpoint(Config(case["config"]))).num_parameters
        assert counted == pytest.approx(case["vllm"]["weight_bytes"], rel=0.01), case["name"]
