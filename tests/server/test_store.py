"""Two proxies in front of one vLLM."""

import pytest

from kvgate.fleet import leases
from kvgate.tenancy import store as store_module
from tests.support import behaviours as do
from tests.support.gate import words
from tests.support.waiting import until
from tests.tenancy.redis_server import RedisServer


@pytest.fixture
def store(monkeypatch):
    # A busy test machine must not look like a hung store.
    monkeypatch.setattr(store_module, "_CALL_SECONDS", 10)
    with RedisServer() as server:
        yield server


async def test_proxies_with_a_store_share_a_quota(store, start_gate, vllm):
    settings = {"store": {"url": store.url}, "tenant_defaults": {"requests_per_minute": 2}}
    a, b = await start_gate(vllm, **settings), await start_gate(vllm, **settings)
    assert [(await gate.chat()).status for gate in (a, b, a, b)] == [200, 200, 429, 429]


async def test_proxies_without_a_store_each_grant_the_whole_quota(start_gate, vllm):
    settings = {"tenant_defaults": {"requests_per_minute": 1}}
    a, b = await start_gate(vllm, **settings), await start_gate(vllm, **settings)
    assert [(await gate.chat()).status for gate in (a, b, a, b)] == [200, 200, 429, 429]


async def two_with_leases(store, start_gate, vllm):
    gates = [await start_gate(vllm, store={"url": store.url}) for _ in range(2)]
    await until(lambda: [store.client.hlen(key) for key in store.client.keys("*pool*")] == [2])
    leased_after = store.client.info("commandstats")["cmdstat_evalsha"]["calls"] + 6
    await until(
        lambda: store.client.info("commandstats")["cmdstat_evalsha"]["calls"] > leased_after
    )
    return gates


async def test_a_busy_proxy_gets_the_cache_that_an_idle_one_leaves(store, start_vllm, start_gate):
    vllm = await start_vllm(capacity_tokens=4096, behaviour=do.held())
    busy, _ = await two_with_leases(store, start_gate, vllm)
    for index in range(16):
        busy.begin(words(500, f"p{index}-"), stream=True, max_tokens=8)
    await until(lambda: len(vllm.calls) >= 6)  # half of the cache holds 4


async def test_proxies_divide_a_cache_until_the_store_goes_down(
    store, start_vllm, start_gate, monkeypatch
):
    # Both ask for all of it from the start. Otherwise the one whose requests came first would
    # start more than its half, and those run on when its share shrinks.
    demands = leases.demands
    monkeypatch.setattr(leases, "demands", lambda model: dict.fromkeys(demands(model), 1.0))
    vllm = await start_vllm(capacity_tokens=4096, behaviour=do.held())  # its usage stays at 0
    gates = await two_with_leases(store, start_gate, vllm)
    for index in range(16):
        gates[index % 2].begin(words(500, f"p{index}-"), stream=True, max_tokens=8)
    await until(
        lambda: all(g.proxy.status().models[0].admission.limit == "kv_cache" for g in gates)
    )
    assert 6 <= sum(gate.metric("requests_running") for gate in gates) <= 9
    assert gates[0].metric("store_up") == 1

    store.kill()
    await until(lambda: len(vllm.calls) >= 12)
    await until(lambda: not any(gate.metric("store_up") for gate in gates))
