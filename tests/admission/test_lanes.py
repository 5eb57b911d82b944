"""A tenant's flex requests wait in the batch class, under the caps of its others."""

import pytest

from kvgate.admission import TenantStatus
from kvgate.settings import Tenant
from tests.admission.gate import Gate

FLEX = Tenant("t").as_flex().lane


def gate_for(**caps):
    tenant = Tenant("t", **caps)
    return Gate(tenant.policy, tenant.as_flex().policy, Tenant("other").policy)


def test_any_standard_request_goes_before_an_older_flex_one():
    gate = gate_for()
    running = gate.send(7000, tenant="other")
    flex, own = gate.send(7000, tenant=FLEX), gate.send(7000)
    assert TenantStatus("t", num_waiting=2, num_running=0) in gate.status.tenants
    gate.end(running)
    gate.wait(10)
    assert (own in gate.started, flex in gate.started) == (True, False)


@pytest.mark.parametrize("cap", [{"max_concurrent": 1}, {"max_kv_share": 0.1}])
@pytest.mark.parametrize("lanes", [("t", FLEX), (FLEX, "t")])
def test_a_cap_counts_both_lanes_and_an_end_in_one_frees_the_other(cap, lanes):
    gate = gate_for(**cap)
    first, second = (gate.send(700, tenant=lane) for lane in lanes)
    gate.wait(5)
    assert list(gate.started) == [first]
    assert gate.status.tenants == [TenantStatus("t", num_waiting=1, num_running=1)]
    gate.end(first)
    assert second in gate.started
