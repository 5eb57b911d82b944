"""The autoscaling signal."""

import contextlib
from dataclasses import replace
from functools import cache

import pytest

from kvgate.admission import Priority, QueueLimits, Reading, TenantPolicy
from kvgate.outcome import Refusal
from kvgate_loadtest.harness.simulation import _Simulation
from kvgate_loadtest.results import Status
from tests.admission.gate import Gate
from tests.reporting.trials import FEW_SLOTS, INTERACTIVE, STANDARD, capacity_per_second, chats, run

# A slow or small engine, so that few requests fill it. With a rate above its capacity, and sizes.
BOUND_BY = {
    "cache": (STANDARD, 3, 3500, 150),
    "prefill": (INTERACTIVE, 3.5, 4500, 8),
    "sequences": (replace(FEW_SLOTS, engine=replace(FEW_SLOTS.engine, max_num_seqs=4)), 5, 200, 60),
}


@cache
def capacity(bound):
    return capacity_per_second(*BOUND_BY[bound], seconds=120)


@pytest.mark.parametrize(
    ("bound", "load", "shadow", "retries"),
    [
        ("cache", 0.4, False, 0),
        ("cache", 2, True, 0),
        ("cache", 4, False, 0),
        ("prefill", 0.4, True, 0),
        ("prefill", 2, False, 2),
        ("prefill", 4, True, 0),
        ("sequences", 2, False, 0),
        ("sequences", 4, True, 0),
    ],
)
def test_demand_reads_the_load_that_is_offered(bound, load, shadow, retries):
    setup, _, *sizes = BOUND_BY[bound]
    arrivals = chats(load * capacity(bound), 60, *sizes)
    offered = sum(each.start_seconds > 15 for each in arrivals) / 45 / capacity(bound)
    found = run(arrivals, replace(setup, retries=retries), shadow=shadow, until_seconds=60)
    assert found.demand_ratio(40, 60) == pytest.approx(offered, rel=0.25)


def demand(gate):
    return sum(gate.report.demand_engines.values())


def flooded(policy, max_num_seqs=1, limits=None, **options):
    """One request runs throughout, and more keep coming."""
    gate = Gate(policy, max_num_seqs=max_num_seqs, limits=limits)
    gate.send(100, max_tokens=50)
    for _ in range(150):
        gate.decode(10, 0.02)
        with contextlib.suppress(Refusal):
            gate.core.check_room("t", "m", 0)
            gate.send(100, max_tokens=50, **options)
    return gate


def test_refused_work_counts_also_when_it_was_never_read():
    assert demand(flooded(TenantPolicy("t"))) > 5
    assert demand(flooded(TenantPolicy("t"), limits=QueueLimits(max_requests=1))) > 5


def test_retries_and_a_tenants_own_cap_ask_for_no_more_engines():
    assert demand(flooded(TenantPolicy("t"), is_retry=True)) == pytest.approx(1, abs=0.1)
    assert demand(flooded(TenantPolicy("t", max_concurrent=1), max_num_seqs=100)) < 0.2


def test_a_backlog_keeps_it_up_after_arrivals_have_stopped_and_then_it_falls():
    gate = Gate(TenantPolicy("t", Priority.BATCH, 1, 540, 540), max_num_seqs=1)
    for request in [gate.send(100, max_tokens=50) for _ in range(60)][:50]:
        gate.decode(50, 0.02)
        gate.end(request, 50)
    by_priority = gate.report.demand_engines
    assert by_priority == pytest.approx(dict.fromkeys(Priority, 0) | {Priority.BATCH: 1}, abs=0.05)
    while running := [r for r in gate.started if r in gate.core._schedulers["m"].running]:
        gate.end(running[0], 50)
    for _ in range(35):
        gate.decode(50, 0.02)
    assert demand(gate) == 0


def test_two_proxies_each_report_their_part_of_a_full_engine():
    gate = Gate()
    for _ in range(10):
        gate.send(100, max_tokens=50)
    for _ in range(40):
        gate.wait(1)
        gate.observe(Reading(kv_usage=1.0, num_running=30, num_waiting=10))
    assert demand(gate) == pytest.approx(0.25, abs=0.03)


def test_reporting_changes_no_decision():
    arrivals = chats(16, 6, 900, 130)
    unobserved = _Simulation(INTERACTIVE).run(arrivals).results
    assert run(arrivals, INTERACTIVE).results == unobserved
    assert {result.status for result in unobserved} == {Status.OK, Status.REFUSED}
