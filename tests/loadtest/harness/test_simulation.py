import pytest

from kvgate_loadtest.harness import Setup, simulate
from kvgate_loadtest.harness.engines import HUGE_CACHE
from kvgate_loadtest.harness.studies import describe, service_ratio
from kvgate_loadtest.results import Status, summarise, summarise_by_tenant
from kvgate_loadtest.workloads import Conversation, Sizes, Span, Turn, build

ALONE = Setup(tenants=None)


def run(workload, setup=None, **sizes):
    return summarise(simulate(build(workload, sizes=Sizes(**sizes)), setup).results)


@pytest.mark.parametrize(
    ("workload", "figure", "on_the_rig"),
    [
        ("overload", "good_tokens", 101_000),
        ("closed", "seconds", 65),
        ("agents", "seconds", 144),
    ],
)
def test_with_no_proxy_the_simulator_agrees_with_the_rig(workload, figure, on_the_rig):
    assert getattr(run(workload, ALONE), figure) == pytest.approx(on_the_rig, rel=0.1)


def test_light_traffic_is_not_held_back():
    gated, alone = run("light"), run("light", ALONE)
    assert gated.ok == gated.sent
    assert gated.ttft_p50 <= alone.ttft_p50 + 0.003


def test_overload_is_shed_at_once_and_what_is_served_is_good():
    gated = run("overload", duration=0.5)
    assert gated.good_tokens > 2.5 * run("overload", ALONE, duration=0.5).good_tokens
    assert gated.good >= 0.98 * gated.ok
    assert gated.refusal_p50 == 0


def test_an_engine_with_large_batches_does_not_hide_a_queue_of_its_own():
    gated = run("overload", Setup(HUGE_CACHE), load=3, duration=0.7)
    assert gated.good >= 0.98 * gated.ok


@pytest.mark.parametrize("delay", [{"network_seconds": 0.2}, {"frontend_seconds": 0.3}])
def test_pacing_does_not_starve_a_distant_or_slow_vllm(delay):
    near = run("overload", duration=0.4)
    assert run("overload", Setup(**delay), duration=0.4).good_tokens > 0.9 * near.good_tokens


@pytest.mark.parametrize(
    "setup",
    [Setup(), Setup(stream=False), Setup(stream=False, metrics=False), Setup(num_replicas=2)],
)
@pytest.mark.parametrize("workload", ["documents", "agents"])
def test_prefixes_are_computed_about_once(workload, setup):
    summary = run(workload, setup)
    assert summary.ok == summary.sent
    assert summary.cached_share > 0.8


@pytest.mark.parametrize("stream", [True, False])
def test_long_answers_are_seldom_preempted(stream):
    traffic = build("reasoning", sizes=Sizes(load=0.6))
    assert (
        4 * simulate(traffic, Setup(stream=stream)).preemptions
        < simulate(traffic, ALONE).preemptions
    )


def test_interactive_tenants_are_served_beside_agents_and_a_batch():
    tenants = summarise_by_tenant(simulate(build("platform")).results)
    assert all(summary.ok == summary.sent for summary in tenants.values())
    assert all(tenants[name].good == tenants[name].sent for name in ("chat", "rag"))
    assert tenants["agents"].seconds < 0.7 * tenants["batch"].seconds


@pytest.mark.parametrize("prompts", [("cached", "ordinary"), ("huge", "ordinary")])
def test_service_follows_the_weights(prompts):
    """Over two minutes, since a cold start overcharges small requests and repays them later."""
    assert service_ratio(*prompts, seconds=120) == pytest.approx(3, rel=0.15)


def test_a_window_sized_request_and_a_cold_one_start_during_a_flood_of_cached_ones():
    def ask(at, *spans):
        return Conversation("batch", at, (Turn(spans, 100, 200),))

    flood_seconds = 30  # at over twice the rate that the engine serves
    flood = [ask(i / 40, Span(0, 3000), Span(10 + i, 40)) for i in range(40 * flood_seconds)]
    results = simulate([*flood, ask(3, Span(1, 16_100)), ask(4, Span(2, 2000))]).results
    large_and_cold = [r for r in results if not 3000 < r.size < 3100]
    assert [r.status for r in large_and_cold] == [Status.OK, Status.OK]
    assert max(r.sent + r.ttft for r in large_and_cold) < flood_seconds
    assert max(r.sent + r.ttft for r in results) > 2 * flood_seconds


@pytest.mark.parametrize("workload", ["overload", "neighbour"])
def test_a_run_that_serves_nothing_reports_no_latency(workload):
    too_long = Conversation("chat", 0, (Turn((Span(0, 20_000),), 10, 10),))
    assert "none served" in describe(workload, [simulate([too_long])])
