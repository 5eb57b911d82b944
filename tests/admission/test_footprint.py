"""The ledger learns what a request takes, from the gauge of a simulated engine."""

import random
from dataclasses import replace

import pytest

from kvgate.admission import PoolSpec, Reading, Sizing, TenantPolicy
from kvgate.admission.engine.state import EngineState
from kvgate_loadtest.harness import NO_SETTINGS, Setup, simulate
from kvgate_loadtest.harness.engines import GEMMA3, GPTOSS, QWEN3NEXT
from kvgate_loadtest.sim.layout import LAYOUTS, Layout
from kvgate_loadtest.workloads import Span, Turn, closed_loop
from tests.admission.gate import Gate

ENGINES = {
    "window": GEMMA3,
    "small window": GPTOSS,
    "only windows": replace(GPTOSS, layout=Layout(0, 32, window=1024)),
    "state": QWEN3NEXT,
    "state, no prefix cache": replace(QWEN3NEXT, prefix_caching=False),
    "both": replace(QWEN3NEXT, layout=LAYOUTS["mixed"]),
}


@pytest.mark.parametrize("old_labels", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
def test_the_ledger_agrees_with_the_gauge_for_short_requests_and_long_ones(
    engine, old_labels, monkeypatch
):
    errors, observe = [], EngineState.observe

    def compare(state, reading, now):
        """Before the reading has taught it anything."""
        state.catch_up(now)
        if now > 5 and reading.num_running >= 10 and not state.prefill.pending:
            errors.append(abs(state.ledger.room / state.capacity / reading.kv_usage - 1))
        return observe(state, reading, now)

    monkeypatch.setattr(EngineState, "observe", compare)
    rng = random.Random(1)
    sizes = [200] * 30 + [5000] * 30 + [rng.randrange(100, 6000) for _ in range(30)]
    jobs = [Turn((Span(i, n),), rng.randrange(100, 500), None) for i, n in enumerate(sizes)]
    setup = Setup(ENGINES[engine], tenants=NO_SETTINGS, old_labels=old_labels)
    simulate(closed_loop(jobs, 14), setup)
    assert len(errors) > 15
    assert sorted(errors)[len(errors) * 3 // 4] < 0.12


def test_other_peoples_requests_are_not_learned_as_our_own_size():
    gate = Gate(capacity=100_000, sizing=Sizing.LEARNED)
    for _ in range(4):
        gate.send(1600)
    for kv_usage, num_running in [(0.064, 4)] * 10 + [(0.864, 5)] * 50:
        gate.wait(0.2)
        gate.observe(Reading(kv_usage, num_running, 0))
    assert gate.pool.reserved_tokens == pytest.approx(6400, rel=0.05)
    assert gate.pool.foreign_tokens == pytest.approx(80_000, rel=0.01)


def test_a_tenants_share_is_of_the_room_that_its_requests_really_take():
    gate = Gate(TenantPolicy("t", max_kv_share=0.5), pools=())
    gate.core.set_pool("m", "a", PoolSpec(100_000, sizing=Sizing.LEARNED, state_room=9000))
    for _ in range(10):
        gate.send(100, max_tokens=0)
    assert len(gate.started) == 5
