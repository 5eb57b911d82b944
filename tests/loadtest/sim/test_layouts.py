"""The simulator beside a recording of vLLM's own scheduler (loadtest/rig/record_blocks.py)."""

import json
import random
from pathlib import Path

import pytest

from kvgate_loadtest.harness.engines import GPTOSS, QWEN3NEXT
from kvgate_loadtest.sim.engine import Engine, EngineConfig
from kvgate_loadtest.sim.layout import LAYOUTS, parse_layout

LINES = Path(__file__).with_name("vllm_blocks.jsonl").read_text().splitlines()


def replay(recording):
    config = EngineConfig(**recording["flags"], layout=LAYOUTS[recording["layout"]])
    engine, used, cached = Engine(config), [], {}
    while len(used) <= recording["requests"][-1][0] or engine.has_work:
        for number, (step, pieces, answer) in enumerate(recording["requests"]):
            if step == len(used):
                prompt = b"".join(random.Random(i).randbytes(4 * n) for i, n in pieces)
                engine.add(number, prompt, answer)
        engine.schedule()
        cached |= {output.request_id: output.num_cached_tokens for output in engine.complete()}
        used.append(round(engine.stats().kv_usage * (config.num_blocks - 1)))
    return used[::20], [cached[number] for number in sorted(cached)]


@pytest.mark.parametrize("recording", [*map(json.loads, LINES)], ids=lambda each: each["layout"])
def test_blocks_in_use_and_cache_hits_are_vllms(recording):
    used, cached = replay(recording)
    assert cached == recording["cached_tokens"]
    recorded = recording["used_blocks_every_20_steps"]
    if LAYOUTS[recording["layout"]].num_state_layers:
        # After a preemption, vLLM resumes from states that the simulator does not keep.
        error = sum(abs(ours - theirs) for ours, theirs in zip(used, recorded, strict=False))
        assert error < 0.02 * sum(recorded)
        used, recorded = used[:60], recorded[:60]
    assert used == recorded


@pytest.mark.parametrize(("config", "on_the_rig"), [(GPTOSS, "36782"), (QWEN3NEXT, "318924")])
def test_the_reported_size_is_vllms(config, on_the_rig):
    assert config.cache_labels()["kv_cache_size_tokens"] == on_the_rig


def test_a_layout_is_a_name_or_three_numbers():
    assert parse_layout("62, 6, 1024") == parse_layout("gemma3")
    assert parse_layout("48,4,0") == parse_layout("qwen3next")
    for text in ("llama", "4,0,1", "4,2", "4,2,-1"):
        with pytest.raises(ValueError, match="LAYERS,PERIOD,WINDOW"):
            parse_layout(text)


def test_speculative_decoding_gives_the_same_answer_in_fewer_steps():
    engine, lengths = Engine(EngineConfig(num_speculative_tokens=3)), []
    engine.add("a", bytes(400), 500)
    while engine.has_work:
        engine.schedule()
        lengths += [output.num_output_tokens for output in engine.complete()]
    assert (lengths[0], lengths[-1], engine.stats().generation_tokens_total) == (1, 500, 500)
    assert 150 < len(lengths) < 250
    assert engine.stats().kv_usage == 0
