"""Streams keep their pace on simulated engines, and at little cost."""

from dataclasses import replace

import pytest

from kvgate_loadtest.harness import NO_SETTINGS, Setup, simulate
from kvgate_loadtest.harness.engines import GEMMA3, H100, LONG_WINDOW, QWEN3NEXT
from kvgate_loadtest.harness.pace import agreement, with_gap
from kvgate_loadtest.results import summarise_by_tenant
from kvgate_loadtest.sim.engine import EngineConfig
from kvgate_loadtest.workloads import Sizes, build


def run(workload, engine, sizes=None, **setup):
    traffic = build(workload, sizes=sizes or Sizes())
    return summarise_by_tenant(simulate(traffic, Setup(engine, **setup)).results)


def test_the_simulated_h100_agrees_with_the_real_one():
    _, *rows = agreement(None)
    assert [float(row[-1]) for row in rows] == pytest.approx([1] * len(rows), rel=0.1)


def test_overloaded_chats_are_smooth_for_little_goodput():
    paced, free = (run("h100_overload", H100, **s)["chat"] for s in ({}, {"tenants": with_gap(0)}))
    assert paced.token_gap_p95 <= 0.055 < free.token_gap_p50
    assert paced.smooth_tokens >= 0.9 * free.good_tokens


@pytest.mark.parametrize("engine", [H100, replace(H100, num_speculative_tokens=3)])
def test_chats_are_smooth_beside_a_batch(engine):
    paced, free = (run("h100_neighbour", engine, **s) for s in ({}, {"tenants": with_gap(0)}))
    assert paced["chat"].token_gap_p95 <= 0.055
    assert paced["batch"].seconds <= 1.15 * free["batch"].seconds


def test_a_huge_prompt_holds_nobody_up():
    sliced, alone = run("h100_long_prompts", H100), run("h100_long_prompts", H100, tenants=None)
    assert sliced["chat"].ttft_p95 <= 0.5
    assert sliced["chat"].stall_max <= 0.25
    assert sliced["agents"].ttft_max <= 1.4 * alone["agents"].ttft_max
    assert sliced["agents"].cached_share == 0


@pytest.mark.parametrize("engine", [LONG_WINDOW, GEMMA3, QWEN3NEXT])
@pytest.mark.parametrize("stream", [True, False])
def test_slices_need_no_settings_and_suit_every_layout(engine, stream):
    sliced, alone = (
        run("long_prompts", engine, tenants=tenants, stream=stream)
        for tenants in (NO_SETTINGS, None)
    )
    assert sliced["chat"].ttft_p95 <= (0.2 if stream else 1) * alone["chat"].ttft_p95
    assert sliced["agents"].ttft_max <= 1.4 * alone["agents"].ttft_max


@pytest.mark.parametrize("tenants", [{}, {"tenants": NO_SETTINGS}])
def test_vllms_own_threshold_still_works_for_prompts_that_go_whole(tenants):
    engine = replace(LONG_WINDOW, long_prefill_token_threshold=512)
    gated = run("long_prompts", engine, exact_ids=False, **tenants)["chat"]
    assert gated.lost == 0
    assert gated.ttft_p95 <= 1.2 * run("long_prompts", engine, tenants=None)["chat"].ttft_p95


def test_a_small_batch_that_keeps_the_pace_by_itself_is_not_held_back():
    engine, sizes = EngineConfig(max_num_batched_tokens=416), Sizes(duration=0.5)
    paced, free = (run("overload", engine, sizes, tenants=with_gap(s))["chat"] for s in (0.05, 0))
    assert paced.smooth_tokens >= 0.97 * free.good_tokens


def test_a_target_out_of_reach_leaves_the_engine_working():
    sizes = Sizes(duration=0.5)
    best, free = (
        run("overload", EngineConfig(), sizes, tenants=with_gap(s))["chat"] for s in (0.001, 0)
    )
    assert best.token_gap_p95 <= 0.04 < free.token_gap_p50
    assert best.good_tokens >= 0.4 * free.good_tokens


@pytest.mark.parametrize(("stream", "least"), [(True, 0.85), (False, 0.75)])
def test_with_the_threshold_a_shared_document_is_seldom_computed_twice(stream, least):
    """Without waiting for its prefix, about 0.66 is cached. A plain prefill's end is seen late."""
    engine = EngineConfig(long_prefill_token_threshold=256)
    assert run("documents", engine, stream=stream)["batch"].cached_share > least
