"""Replicas of unequal speed."""

from dataclasses import replace

import pytest

from kvgate_loadtest.harness.defaults import loop
from kvgate_loadtest.harness.simulation import NO_SETTINGS, Setup, _Simulation, simulate
from kvgate_loadtest.sim.config import EngineConfig
from kvgate_loadtest.workloads import Sizes
from kvgate_loadtest.workloads.draws import Draws

SLOW = EngineConfig(speed=0.2)


def chats(per_second, seconds):
    return Draws(1, Sizes()).chats(per_second, (0, seconds), prompt=200, answer=30)


def slow_share(report, num_slow=1):
    return sum(report.prompt_tokens_by_replica[-num_slow:]) / sum(report.prompt_tokens_by_replica)


@pytest.mark.parametrize("count", [1, 5], ids=["a pair", "a large fleet"])
def test_slow_replicas_are_spared_while_the_fast_ones_keep_up(count):
    setup = Setup(num_replicas=count, other_replicas=[SLOW] * count, tenants=NO_SETTINGS)
    assert slow_share(simulate(chats(8, 40), setup), count) < 0.1


def test_a_slow_replica_does_its_part_under_overload():
    setup = Setup(other_replicas=[EngineConfig(speed=0.4)], tenants=NO_SETTINGS)
    assert slow_share(simulate(loop(300, 300, 0, 1), setup)) > 0.25


def test_a_replica_that_has_recovered_is_found_to_be_fast():
    simulation = _Simulation(Setup(other_replicas=[SLOW], tenants=NO_SETTINGS))
    engine = simulation._replicas["1"].engine
    simulation._clock.after(10, lambda: setattr(engine, "config", replace(SLOW, speed=1)))
    assert slow_share(simulation.run(chats(16, 50))) > 0.25
