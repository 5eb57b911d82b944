"""A shadow request starts at once, and the real check says what would have held it."""

import pytest

from kvgate.admission import Limit, TenantPolicy
from kvgate.outcome import Outcome, Refusal
from tests.admission.gate import Gate


@pytest.mark.parametrize(
    ("policy", "spec", "options", "limit"),
    [
        ({}, {}, {}, Limit.KV_CACHE),
        ({}, {"capacity": 10**6, "max_num_seqs": 2}, {}, Limit.SEQUENCES),
        ({}, {"capacity": 10**6}, {"stream": False}, Limit.PREFILL),
        ({"max_concurrent": 3}, {"capacity": 10**6}, {}, Limit.TENANT),
        ({"max_kv_share": 0.01}, {"capacity": 10**6}, {}, Limit.TENANT),
    ],
)
def test_it_names_the_limit_for_the_first_request_that_enforcing_holds(
    policy, spec, options, limit
):
    enforcing, trial = (Gate(TenantPolicy("t", **policy), **spec) for _ in range(2))
    for _ in range(50):
        real = enforcing.send(4000, max_tokens=500, **options)
        shadow = trial.send(4000, max_tokens=500, shadow=True, **options)
        assert shadow in trial.started
        assert shadow.would_wait_for is enforcing.status.limit
        if real not in enforcing.started:
            break
    assert shadow.would_wait_for is limit


def test_nothing_is_held_once_the_load_has_gone():
    gate = Gate()
    flood = [gate.send(4000, max_tokens=500, shadow=True) for _ in range(50)]
    assert flood[-1].would_wait_for is Limit.KV_CACHE
    for request in flood:
        gate.end(request)
    assert gate.send(4000, max_tokens=500, shadow=True).would_wait_for is Limit.NOTHING


def test_with_no_engine_it_would_wait_for_one():
    gate = Gate()
    gate.core.set_available("a", False)
    assert gate.send(10, shadow=True).would_wait_for is Limit.NO_REPLICA


def test_one_that_is_too_large_for_its_tenant_gets_the_real_refusal():
    gate = Gate(TenantPolicy("t", max_kv_share=0.1))
    with pytest.raises(Refusal) as raised:
        gate.send(4000, shadow=True)
    assert raised.value.outcome is Outcome.REQUEST_TOO_LARGE_FOR_TENANT
