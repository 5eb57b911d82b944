"""The work of a decision, counted in calls, does not grow with other people's requests."""

import pytest

from kvgate.admission import Priority, QueueLimits, TenantPolicy
from kvgate.admission.engine.prefix_tree import PrefixTree
from kvgate.admission.queue.waiting import FORGET_SECONDS
from kvgate.admission.selection import Selection
from tests.admission.gate import Gate, text


@pytest.fixture
def count_calls(monkeypatch):
    def watch(owner, name):
        calls, real = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or real(*args))
        return calls

    return watch


def test_waiting_lists_of_prompts_are_not_matched_whole_or_on_every_replica(count_calls):
    tenants = TenantPolicy("t", Priority.BATCH), TenantPolicy("u")
    gate = Gate(*tenants, pools=[f"r{number}" for number in range(64)], max_num_seqs=2)
    for _ in range(64):
        gate.send(100, tenant="u")
    for _ in range(2):
        gate.send([text(number, 100) for number in range(1024)])
    matches = count_calls(PrefixTree, "match")
    assert gate.send(100, tenant="u") in gate.started
    assert len(matches) < 100


def test_a_list_is_charged_for_exactly_what_was_cached():
    gate = Gate(capacity=10**6)
    gate.end(gate.send(text(1, 161)))
    assert gate.started[gate.send([text(n, 161) for n in range(100)])].num_cached_tokens == 160


def test_tenants_at_their_own_limit_are_not_looked_at_until_one_of_their_requests_ends(count_calls):
    capped = [TenantPolicy(f"c{number}", max_concurrent=1) for number in range(200)]
    gate = Gate(TenantPolicy("t"), *capped, capacity=10**6)
    pairs = [[gate.send(10, tenant=policy.name) for _ in range(2)] for policy in capped]
    checks = count_calls(Selection, "within_tenant_limits")
    assert gate.send(10) in gate.started
    assert len(checks) < 5
    gate.end(pairs[77][0])
    assert pairs[77][1] in gate.started


def test_tenants_whose_seats_have_lapsed_cost_nothing(count_calls):
    tenants = [TenantPolicy(f"t{number}") for number in range(200)]
    gate = Gate(*tenants)
    for policy in tenants:
        gate.end(gate.send(100, tenant=policy.name))
    gate.wait(60)
    owners = count_calls(Selection, "_yields_to")
    for _ in range(2):
        assert gate.send(10, tenant="t0") in gate.started
    assert not owners


def test_tenants_that_have_left_seats_are_not_looked_at_one_by_one(count_calls):
    tenants = [TenantPolicy(f"t{number}") for number in range(200)]
    gate = Gate(*tenants, capacity=10**6)
    for policy in tenants:
        gate.end(gate.send(100, tenant=policy.name))
    owners = count_calls(Selection, "_yields_to")
    assert gate.send(10, tenant="t0") in gate.started
    assert 0 < len(owners) <= 5


def test_a_removed_tenant_is_served_to_its_end_and_then_forgotten():
    gate = Gate(TenantPolicy("t"), TenantPolicy("u"))
    gate.core.configure([TenantPolicy("u")], QueueLimits())
    gate.end(gate.send(10))
    assert gate.status.tenants == []
    gate.wait(FORGET_SECONDS + 60)
    assert not gate.core._schedulers["m"].waiting.queues
    assert list(gate.core._policies) == ["u"]
