"""What kvgate believes about an engine's speed is what the simulated engine does."""

from dataclasses import replace

import pytest

from kvgate.admission import Reading
from kvgate_loadtest.harness.simulation import NO_SETTINGS, Setup, _Simulation
from kvgate_loadtest.results import Status
from kvgate_loadtest.sim.config import EngineConfig
from kvgate_loadtest.sim.cost import step_seconds
from kvgate_loadtest.workloads import Span, Turn, build, closed_loop
from tests.admission.gate import Gate


def serve(conversations, setup):
    """Gives the results, and the status of each engine at the end."""
    simulation = _Simulation(setup)
    report = simulation.run(conversations)
    (status,) = simulation._gate.status(simulation._clock.now)
    return report, status.engines


def jobs(count, num_workers, answer_tokens=40):
    sizes = (400 + 250 * (number % 5) for number in range(count))
    turns = [Turn((Span(i, size),), answer_tokens, None) for i, size in enumerate(sizes)]
    return closed_loop(turns, num_workers, 5)


def true_tokens_per_second(engine):
    return 1000 * engine.speed / step_seconds([(500, 1000)], engine.prompt_cost)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 0.25), ({"stream": False}, 0.25), ({"metrics": False}, 0.5)],
    ids=["streams", "plain", "no metrics"],
)
@pytest.mark.parametrize(("speed", "prompt_cost"), [(1, 120), (0.2, 1), (4, 1)])
def test_the_speed_of_prefill_is_learned_on_any_engine(speed, prompt_cost, options, tolerance):
    engine = EngineConfig(speed=speed, prompt_cost=prompt_cost)
    _, (status,) = serve(jobs(50, 12), Setup(engine, tenants=NO_SETTINGS, **options))
    truth = true_tokens_per_second(engine)
    assert status.prefill_tokens_per_second == pytest.approx(truth, rel=tolerance)


def test_a_wait_for_a_slot_is_not_taken_for_slow_prefill():
    engine = EngineConfig(max_num_seqs=2)
    _, (status,) = serve(jobs(60, 12), Setup(engine, tenants=NO_SETTINGS))
    assert status.prefill_tokens_per_second > 0.75 * true_tokens_per_second(engine)


def test_hits_in_a_second_tier_are_not_taken_for_fast_prefill():
    engine = EngineConfig(num_blocks=1100, has_second_tier=True)
    _, (status,) = serve(jobs(40, 6) * 4, Setup(engine, tenants=NO_SETTINGS))
    assert status.prefill_tokens_per_second < 1.5 * true_tokens_per_second(engine)


def test_on_a_slow_engine_each_caller_is_served_or_refused_in_time_from_the_start():
    report, _ = serve(build("light"), Setup(EngineConfig(prompt_cost=40)))
    assert {result.status for result in report.results} == {Status.OK, Status.REFUSED}


@pytest.mark.parametrize("answer_tokens", [1, 40])
def test_distance_costs_no_throughput(answer_tokens):
    near = Setup(tenants=NO_SETTINGS)
    far = replace(near, network_seconds=0.1, frontend_seconds=0.1)
    load = jobs(200, 100, answer_tokens)
    ends = [max(r.ended for r in serve(load, setup)[0].results) for setup in (near, far)]
    assert ends[1] < 1.1 * ends[0]


@pytest.mark.parametrize(("is_estimate", "starts"), [(False, False), (True, True)])
def test_silence_holds_requests_back_unless_a_download_may_explain_it(is_estimate, starts):
    gate, silent = Gate(capacity=10**6), Reading(0, 0, 0, 0, 0, 0)
    gate.observe(silent)
    for _ in range(3):
        gate.send(1000, 100, stream=False, is_estimate=is_estimate)
    for _ in range(10):
        gate.wait(0.2)
        gate.observe(silent)
    assert (gate.send(100) in gate.started) is starts


def test_prompts_whose_callers_leave_halfway_do_not_mislead():
    engine = EngineConfig(prompt_cost=40)
    _, (status,) = serve(build("light", seed=4), Setup(engine, tenants=NO_SETTINGS))
    truth = true_tokens_per_second(engine)
    assert status.prefill_tokens_per_second == pytest.approx(truth, rel=0.25)


def test_counters_that_stand_still_while_answers_come_do_not_make_an_engine_slow():
    gate = Gate(capacity=100_000)
    before = gate.pool.prefill_tokens_per_second
    for _ in range(50):
        request = gate.send(1000)
        gate.wait(0.01)
        gate.end(request)
        gate.send(1000, stream=False, max_tokens=1)
        gate.wait(0.5)
        gate.observe(Reading(0.0, 0, 0, 0, 0, 0))
        gate.core.finish(next(reversed(gate.started)), gate.now)
    assert gate.pool.prefill_tokens_per_second >= before
