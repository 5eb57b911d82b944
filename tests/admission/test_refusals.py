"""Bounds, deadlines, tenant limits and early refusal."""

import pytest

from kvgate.admission import Limit, PoolSpec, Priority, QueueLimits, TenantPolicy
from kvgate.outcome import Outcome, Refusal
from tests.admission.gate import Gate, text


def outcomes(gate):
    return [refusal.outcome for refusal in gate.refused.values()]


def test_the_queue_holds_exactly_its_bound_and_the_rest_expire_by_their_deadline():
    gate = Gate(max_num_seqs=4, limits=QueueLimits(max_requests=8))
    for _ in range(50):
        gate.send(10)
    assert len(gate.started) == 4
    assert outcomes(gate) == [Outcome.QUEUE_FULL] * 38
    gate.wait(19.9)
    assert len(gate.refused) == 38
    gate.wait(0.2)
    assert outcomes(gate)[38:] == [Outcome.QUEUE_TIMEOUT] * 8
    assert all(refusal.retry_after_seconds >= 1 for refusal in gate.refused.values())


@pytest.mark.parametrize("priority", [Priority.STANDARD, Priority.BATCH])
def test_a_flood_cannot_lock_another_tenant_out(priority):
    tenants = TenantPolicy("t", priority), TenantPolicy("u")
    gate = Gate(*tenants, max_num_seqs=1, limits=QueueLimits(max_requests=3))
    flood = [gate.send(10) for _ in range(4)]
    with pytest.raises(Refusal, match="queue is full"):
        gate.core.check_room("t", "m")
    gate.core.check_room("u", "m")
    gate.send(10, tenant="u")
    assert list(gate.refused) == flood[-1:]


def test_a_client_can_shorten_its_wait_even_to_nothing():
    gate = Gate(max_num_seqs=1)
    assert gate.send(10, max_wait_seconds=0) in gate.started
    assert gate.send(10, max_wait_seconds=0) in gate.refused


def serve(gate, arrivals_per_tick):
    """Ten requests a second are served. Gives the waits and the early refusals."""
    arrived_at, waits, refusals = {}, [], []
    for count in arrivals_per_tick:
        for _ in range(count):
            try:
                arrived_at[gate.send(10)] = gate.now
            except Refusal as refusal:
                refusals.append(refusal)
        if gate.started:
            request = next(iter(gate.started))
            del gate.started[request]
            waits.append(gate.now - arrived_at[request])
            gate.end(request)
        gate.wait(0.1)
    return waits, refusals


def test_a_burst_may_use_the_whole_deadline_and_so_may_those_behind_it():
    gate = Gate(max_num_seqs=1)
    waits, refusals = serve(gate, [150] + ([0] * 9 + [1]) * 20)
    assert not refusals
    assert not gate.refused
    assert max(waits) == pytest.approx(15, abs=0.5)


def test_lasting_overload_is_shed_at_once_down_to_the_standing_wait():
    gate = Gate(max_num_seqs=1)
    waits, refusals = serve(gate, [2] * 300)
    assert len(waits) == 300
    assert max(waits) < 4
    assert 2 <= waits[-1] <= 2.6
    assert not gate.refused
    assert {refusal.outcome for refusal in refusals} == {Outcome.WAIT_TOO_LONG}
    assert "priority: batch" in refusals[0].message
    assert 2 <= gate.status.predicted_wait_seconds[Priority.BATCH] <= 2.6
    assert gate.status.predicted_wait_seconds[Priority.INTERACTIVE] == 0


def test_the_retry_hint_is_the_time_until_the_wait_would_be_allowed():
    gate = Gate(max_num_seqs=1)
    serve(gate, [150] + [0] * 29)
    with pytest.raises(Refusal) as raised:
        gate.send(10, max_wait_seconds=2)
    assert raised.value.retry_after_seconds == pytest.approx(10, abs=1.5)


def test_max_concurrent_counts_sequences_over_all_models_and_holds_only_its_tenant():
    gate = Gate(TenantPolicy("t", max_concurrent=3), TenantPolicy("u", Priority.BATCH))
    gate.core.set_pool("other", "b", PoolSpec(10_000))
    first = gate.send(10, n=2, model="other")
    second = gate.send(10, n=2)
    assert second not in gate.started
    assert gate.status.limit is Limit.TENANT
    assert gate.send(10, tenant="u") in gate.started
    gate.end(first)
    assert second in gate.started


def test_a_wait_for_the_tenants_own_limit_says_so():
    gate = Gate(TenantPolicy("t", max_concurrent=1))
    gate.send(10)
    waiter = gate.send(10)
    gate.wait(21)
    assert "max_concurrent" in gate.refused[waiter].message


def test_max_kv_share_counts_a_shared_prefix_once():
    gate = Gate(TenantPolicy("t", max_kv_share=0.5))
    for question in range(5):
        gate.send(text("doc", 4000) + text(question, 16))
    gate.send(1000)
    assert len(gate.started) == 5


@pytest.mark.parametrize(
    "request_",
    [
        {"prompt": 10, "n": 4},
        {"prompt": 5001},
        {"prompt": 10, "max_tokens": 5000, "forced_output": True},
    ],
)
def test_what_could_never_fit_the_tenant_is_refused_for_good(request_):
    gate = Gate(TenantPolicy("t", max_concurrent=3, max_kv_share=0.5))
    with pytest.raises(Refusal) as raised:
        gate.send(**request_)
    assert raised.value.outcome is Outcome.REQUEST_TOO_LARGE_FOR_TENANT
    assert gate.send(10, max_tokens=10**6) in gate.started


def test_a_waiter_outlasts_a_short_outage_and_is_told_of_a_long_one():
    gate = Gate()
    gate.core.set_available("a", False)
    early = gate.send(10)
    gate.wait(15)
    late = gate.send(10, pools=frozenset("a"))
    gate.wait(6)
    gate.core.set_available("a", True)
    gate.poll()
    assert gate.refused[early].outcome is Outcome.UPSTREAM_UNAVAILABLE
    assert late in gate.started


def test_a_busy_replica_is_tried_again_after_a_rest_within_the_first_deadline():
    gate = Gate()
    request, tries = gate.send(10), 0
    while gate.started.pop(request, None):
        tries += 1
        gate.core.requeue(request, gate.now, busy=True)
        gate.poll()
        assert request not in gate.started
        gate.wait(1)
    assert tries == 21
    assert outcomes(gate) == [Outcome.QUEUE_TIMEOUT]


def test_time_lost_on_a_failed_replica_does_not_count_as_waiting():
    gate = Gate(pools="ab", max_num_seqs=1)
    request, other = gate.send(10), gate.send(10)
    gate.wait(60)
    gate.core.set_available(gate.started.pop(request).pool, False)
    gate.core.requeue(request, gate.now, busy=False)
    gate.wait(10)
    gate.end(other)
    assert request in gate.started


def test_a_conversation_under_way_is_not_shed_for_the_cold_requests_that_it_will_pass():
    gate = Gate(max_num_seqs=1)
    gate.end(gate.send(text("history", 1000)))
    gate.started.clear()
    serve(gate, [2] * 100)
    with pytest.raises(Refusal):
        [gate.send(10) for _ in range(5)]
    turn = gate.send(text("history", 1000) + text("next", 10))
    gate.end(next(iter(gate.started)))
    assert turn in gate.started
