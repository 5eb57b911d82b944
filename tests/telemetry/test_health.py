"""The verdict on made-up snapshots, on a clock of the test's own."""

from dataclasses import replace

import pytest

from kvgate.admission import Limit
from kvgate.admission.messages import TenantStatus
from kvgate.outcome import Outcome
from kvgate.settings import Tenant
from kvgate.telemetry.history import History
from kvgate.telemetry.status import EngineView, UpstreamView
from kvgate.telemetry.waits import Stage, Waiter, wait_of
from tests.telemetry.test_history import add, limited_by, record

TENANTS = {
    "t": Tenant("t"),
    "bulk": Tenant("bulk", standing_wait_seconds=540),
    "capped": Tenant("capped", max_concurrent=1),
}


class Named:
    name = "m/0"


def snapshot(limit=Limit.NOTHING, waiter=None, demand=None, in_vllm=0):
    status = limited_by(limit)
    (model,) = status.models
    lanes = [TenantStatus(name, 0, 1) for name in TENANTS]
    model = replace(model, demand_ratio=demand, admission=replace(model.admission, tenants=lanes))
    engine = EngineView(0, Named, 1, in_vllm, None, None)
    upstream = UpstreamView("a", "up", None, "m", None, None, 0, [engine])
    return replace(status, models=[model], upstreams=[upstream], waiting=[waiter] * bool(waiter))


def judged(status, *ended, history=None, start=0):
    history = history or History(0)
    for second in range(start, start + 5):
        for tenant, outcome, count in ended:
            for _ in range(count):
                add(history, second, tenant, outcome)
        history.sample(status, TENANTS, second, 0)
    return history.health.state, history.health.cause, history.health.tenants


def waiting(tenant, seconds, stage=Stage.ROOM):
    return Waiter(tenant, "", "m", seconds, stage)


HEALTHY = ("healthy", None, [])


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        (snapshot(Limit.KV_CACHE, waiting("t", 6)), ("overloaded", "kv_cache", ["t"])),
        (snapshot(Limit.KV_CACHE, waiting("t", 4)), HEALTHY),
        (snapshot(Limit.KV_CACHE, waiting("bulk", 300), demand=4), HEALTHY),
        (snapshot(Limit.KV_CACHE, waiting("capped", 99)), HEALTHY),
        (snapshot(Limit.KV_CACHE, waiting("t", 99, Stage.QUOTA)), HEALTHY),
        (snapshot(Limit.KV_CACHE, replace(waiting("t", 300), flex=True)), HEALTHY),
        (snapshot(Limit.TENANT, waiting("t", 99)), HEALTHY),
        (snapshot(Limit.NO_REPLICA, waiting("t", 6)), ("failing", "no_replica", ["t"])),
        (snapshot(waiter=waiting("t", 6, Stage.INTAKE)), ("overloaded", "intake", ["t"])),
        (snapshot(waiter=waiting("t", 20, Stage.VLLM)), HEALTHY),
        (
            snapshot(waiter=waiting("t", 6, Stage.VLLM), in_vllm=2),
            ("overloaded", "inside_vllm", ["t"]),
        ),
        (snapshot(demand=3, in_vllm=40), ("overloaded", "inside_vllm", sorted(TENANTS))),
    ],
)
def test_overload_takes_full_engines_and_somebody_who_is_late_for_it(status, verdict):
    assert judged(status) == verdict


def test_requests_that_wait_for_vllms_next_step_are_no_queue():
    history = History(0)
    assert judged(snapshot(demand=0.18, in_vllm=2), history=history) == HEALTHY
    assert history.limits.by_model == {}


def test_refusals_are_overload_only_while_the_engines_are_full_and_then_pass():
    history, shed = History(0), ("t", Outcome.QUEUE_TIMEOUT, 1)
    assert judged(snapshot(Limit.TENANT), shed) == HEALTHY
    assert judged(snapshot(Limit.PREFILL), shed, history=history)[0] == "overloaded"
    assert judged(snapshot(), history=history, start=60) == HEALTHY


@pytest.mark.parametrize(
    ("ended", "verdict"),
    [
        ([(None, Outcome.INVALID_API_KEY, 1)], ("failing", "invalid_api_key", [])),
        ([("t", Outcome.MODEL_NOT_FOUND, 1)], ("failing", "model_not_found", [])),
        ([(None, Outcome.INVALID_API_KEY, 1), ("t", Outcome.OK, 1)], HEALTHY),
        ([("t", Outcome.RATE_LIMIT_EXCEEDED, 1)], HEALTHY),
        (
            [("t", Outcome.UPSTREAM_ERROR, 1), ("bulk", Outcome.OK, 99)],
            ("failing", "upstream_error", ["t"]),
        ),
        ([("t", Outcome.UPSTREAM_ERROR, 1), ("t", Outcome.OK, 99)], HEALTHY),
    ],
)
def test_failing_names_its_cause_and_its_victims(ended, verdict):
    assert judged(snapshot(), *ended) == verdict


def test_a_request_that_never_started_has_waited_unless_it_was_refused_at_once():
    assert wait_of(record(held_ms={"reading": 900, "others_ahead": 99_000})) == 99
    assert wait_of(record(held_ms={"reading": 9000, "counting": 3})) is None
