"""With no settings, kvgate is no worse than the engine alone."""

from dataclasses import replace

import pytest

from kvgate_loadtest.harness import NO_SETTINGS, Setup, simulate
from kvgate_loadtest.harness.cases import draw_case
from kvgate_loadtest.harness.defaults import loop
from kvgate_loadtest.harness.engines import GEMMA3, GPTOSS, H100_70B, LONG_WINDOW, QWEN3NEXT
from kvgate_loadtest.harness.search import MAX_TIME_RATIO, compare
from kvgate_loadtest.results import summarise, summarise_by_tenant
from kvgate_loadtest.sim.engine import EngineConfig
from kvgate_loadtest.workloads import Sizes, build

# What learning a new engine may cost, which only shows in runs of a few seconds.
COLD_START_SECONDS = 1.0


def both(traffic, engine=None, **options):
    setup = Setup(engine or EngineConfig(), tenants=NO_SETTINGS, **options)
    return [simulate(traffic, each).results for each in (replace(setup, tenants=None), setup)]


KNOWN_HARM = {
    3: "the longest answer lands on the slow replica, which taking turns misses by chance",
    7: "one caller hangs up who would just have been served",
    11: "agents wait beyond the default deadline on an engine that needs 48 minutes for them",
}


@pytest.mark.parametrize("seed", range(1, 17))
def test_a_short_search_finds_no_harm(seed, request):
    if seed in KNOWN_HARM:
        request.applymarker(pytest.mark.xfail(reason=KNOWN_HARM[seed], strict=True))
    found = compare(seed)
    assert found.num_lost == 0, found
    assert found.time_ratio <= MAX_TIME_RATIO + COLD_START_SECONDS / found.seconds_alone, found


def test_a_case_is_fixed_by_its_seed():
    assert draw_case(3) == draw_case(3) != draw_case(4)


@pytest.mark.parametrize(
    ("workload", "most"), [("closed", 1.08), ("gather", 1.08), ("agents", 0.55)]
)
def test_scripts_and_agents_lose_nothing(workload, most):
    alone, gated = map(summarise, both(build(workload)))
    assert gated.lost == 0
    assert gated.seconds <= most * alone.seconds


def test_a_ramp_of_workers_on_a_large_engine_loses_nothing():
    alone, gated = map(summarise, both(loop(256, 400, 15, seed=1), H100_70B, stream=False))
    assert (gated.lost, gated.ok) == (0, 400)
    assert gated.seconds <= 1.08 * alone.seconds


def test_overload_is_still_served_promptly():
    alone, gated = map(summarise, both(build("overload")))
    assert gated.good_tokens >= 4.5 * alone.good_tokens


@pytest.mark.parametrize(
    ("engine", "workload"), [(GEMMA3, "reasoning"), (QWEN3NEXT, "reasoning"), (GPTOSS, "summaries")]
)
def test_hybrid_models_neither_stall_nor_idle(engine, workload):
    alone, gated = map(summarise, both(build(workload), engine))
    assert gated.stalled <= 2
    assert gated.seconds <= 1.08 * alone.seconds


def test_a_long_prompt_among_chats_starts_about_as_soon():
    alone, gated = map(summarise_by_tenant, both(build("long_prompts"), LONG_WINDOW))
    assert gated["agents"].ttft_max <= 1.4 * alone["agents"].ttft_max
    assert gated["chat"].lost == 0


def test_a_call_that_is_served_on_a_retry_is_not_lost():
    tenants = [replace(NO_SETTINGS[0], name="agents", patient=False, max_wait_seconds=20)]
    traffic = build("gather", sizes=Sizes(load=0.6))
    once, thrice = (
        summarise(simulate(traffic, Setup(tenants=tenants, retries=n)).results) for n in (0, 2)
    )
    assert once.lost == once.refused > 0
    assert thrice.lost == len(traffic) - thrice.ok < once.lost


@pytest.mark.parametrize("engine", [GEMMA3, GPTOSS])
def test_conversations_keep_their_prefixes_in_a_cache_with_windows(engine):
    alone, gated = map(summarise, both(build("agents"), engine))
    assert gated.seconds <= 0.75 * alone.seconds
