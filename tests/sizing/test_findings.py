import json
from dataclasses import replace
from pathlib import Path

import pytest

from kvgate.admission.messages import Reading
from kvgate.sizing.findings import diagnose, diagnose_traffic
from kvgate.sizing.history import History, Lengths, read_history

# Five seconds of the rig's gauges and counters, as the fields of `Reading` in order.
RECORDED = json.loads((Path(__file__).parent / "rig_readings.json").read_text())


def steady(usage, running, waiting, *, generated=50, prompt=0):
    """Counters rise by so much at each reading."""
    return [Reading(usage, running, waiting, 7, i * generated, i * prompt) for i in range(20)]


def codes(readings, **settings):
    return {finding.code for finding in diagnose(readings, **settings)}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("idle", set()),
        ("reasoning", {"cache_pressure", "preemption"}),
        ("max-num-seqs 4", {"sequence_cap"}),
        ("long prompts", {"prefill_backlog"}),
    ],
)
def test_real_vllm_is_diagnosed(case, expected):
    assert codes([Reading(*row) for row in RECORDED[case]]) == expected


def test_a_busy_engine_with_room_and_old_preemptions_has_no_finding():
    assert codes(steady(0.6, 30, 0, prompt=2000)) == set()


def test_a_steady_count_of_long_prefills_is_neither_a_cap_nor_a_full_cache():
    assert codes(steady(0.2, 2, 30, generated=2, prompt=6000)) == {"prefill_backlog"}


def test_a_cache_with_no_room_for_one_more_large_request_is_full():
    assert codes(steady(0.8, 3, 5)) == {"cache_pressure"}
    assert codes(steady(0.8, 3, 0)) == set()


def test_a_full_cache_is_not_met_with_a_memory_fraction():
    (finding,) = diagnose(steady(0.95, 3, 5))
    assert "--gpu-memory-utilization is set and the card is not shared, drop it" in finding.advice


def test_a_known_cap_is_found_although_the_proxy_holds_the_queue():
    assert codes(steady(0.1, 4, 0), max_num_seqs=4) == {"sequence_cap"}
    assert codes(steady(0.1, 4, 0), max_num_seqs=8) == set()


def test_a_passing_burst_is_no_finding():
    readings = steady(0.3, 10, 0)
    readings[5:8] = steady(0.95, 40, 9)[5:8]
    assert codes(readings) == set()


def test_prefix_reuse_is_judged_only_where_prompts_are_the_work():
    def found(hits, generated):
        last = History(num_queried_tokens=5e4, num_hit_tokens=hits, num_generated_tokens=generated)
        return [finding.code for finding in diagnose_traffic(History(), last)]

    assert found(500, 5000) == ["poor_prefix_reuse"]
    assert found(20_000, 5000) == found(500, 9e4) == []


def test_cached_prompts_are_no_prefill_backlog():
    assert codes(steady(0.2, 4, 30, prompt=20_000), hit_rate=0.99) == {"sequence_cap"}


def test_a_frozen_engine_is_not_called_capped_and_missing_series_prove_nothing():
    assert codes(steady(0.3, 4, 9, generated=0)) == {"no_progress"}
    assert codes([Reading()] * 5) == set()


def test_draft_acceptance_is_judged_on_recent_traffic_when_there_is_enough():
    before = History(num_draft_tokens=10_000, num_accepted_tokens=1000)
    (finding,) = diagnose_traffic(before, before)
    assert (finding.code, finding.evidence[:3]) == ("low_draft_acceptance", "10%")
    assert not diagnose_traffic(before, History(num_draft_tokens=11_000, num_accepted_tokens=1500))
    assert diagnose_traffic(before, History(num_draft_tokens=11_000, num_accepted_tokens=1499))
    assert not diagnose_traffic(History(), History())


def test_history_adds_up_the_engines_and_skips_what_it_cannot_read():
    lines = [
        f'vllm:request_prompt_tokens_bucket{{engine="{engine}",le="{bound}"}} {count}'
        for engine, counts in enumerate([(100, 100, 100), (0, 99, 100)])
        for bound, count in zip(("100.0", "500.0", "+Inf"), counts, strict=True)
    ]
    lines += [
        'vllm:request_generation_tokens_bucket{le="soon"} 3',
        'vllm:request_generation_tokens_bucket{le="5"} NaN',
        'vllm:spec_decode_num_draft_tokens_total{engine="0"} 30',
        'vllm:spec_decode_num_draft_tokens_total{engine="1"} 10',
        'vllm:spec_decode_num_accepted_tokens_total{engine="0"} 8',
    ]
    history = read_history("\n".join(lines).encode(), window=900)
    assert history == History(Lengths(200, p50=100, p99=500, longest=900), None, {}, 40, 8)


def test_requests_that_wait_for_a_lora_slot_are_no_sign_of_a_cap():
    readings = steady(0.1, 9, 2)
    assert codes(readings) == {"sequence_cap"}
    assert codes([replace(reading, num_deferred=2) for reading in readings]) == set()
