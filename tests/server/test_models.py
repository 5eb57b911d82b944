"""Names, adapters, and where requests are placed."""

import asyncio

import pytest

from kvgate.upstream import replica
from tests.support import behaviours as do
from tests.support.gate import words
from tests.support.waiting import until


async def listed(gate, **options):
    reply = await gate.send("/v1/models", "GET", **options)
    return {card["id"]: card for card in reply.json["data"]}


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
async def test_an_upstream_url_works_with_or_without_its_suffix(start_gate, vllm, suffix):
    gate = await start_gate({"url": vllm.url + suffix})
    assert (await gate.chat()).status == 200
    assert gate.metric("kv_capacity_tokens", upstream=vllm.name) == 65536


async def test_every_name_of_a_model_leads_to_one_queue(start_vllm, start_gate):
    vllm = await start_vllm(names=("org/name", "short"))
    gate = await start_gate(vllm, models={"org/name": {"aliases": ["gpt-4o"]}})
    for name in ("org/name", "short", "gpt-4o", None):
        assert (await gate.chat(model=name)).status == 200
    assert {call.body["model"] for call in vllm.calls} == {"org/name"}
    assert gate.metric("requests_total", model="org/name") == 4
    assert list(await listed(gate)) == ["org/name", "short", "gpt-4o"]
    for path in ("org/name", "org%2Fname"):
        assert (await gate.send(f"/v1/models/{path}", "GET")).json["id"] == "org/name"


async def test_each_model_goes_to_its_own_replicas(start_vllm, start_gate):
    a, b = await start_vllm(names=("a",)), await start_vllm(names=("b",))
    gate = await start_gate(a, b)
    assert (await gate.chat(model="b")).status == 200
    assert (len(a.calls), len(b.calls)) == (0, 1)
    for name in ("c", None):
        reply = await gate.chat(model=name)
        assert (reply.status, reply.outcome) == (404, "model_not_found")
        assert "a, b" in reply.message


async def test_a_configured_model_whose_replica_is_late_is_worth_a_retry(start_vllm, start_gate):
    early, late = await start_vllm(), await start_vllm(names=("b",))
    await late.kill()
    gate = await start_gate(early, late, models={"b": {}}, wait=False)
    assert [(await gate.chat(model=name)).status for name in "mbc"] == [200, 503, 404]


async def test_a_tenant_sees_only_its_own_models(start_vllm, start_gate):
    a = await start_vllm(names=("a", "a2"), adapters=("tuned",))
    gate = await start_gate(a, await start_vllm(names=("b",)), tenant_defaults={"models": ["a2"]})
    assert list(await listed(gate)) == ["a", "a2"]
    assert (await gate.chat(model="a")).status == 200
    missing = (await gate.chat(model="X")).message
    for name in ("b", "tuned"):
        assert (await gate.chat(model=name)).message == missing.replace("X", name)
    assert (await gate.send("/v1/models/b", "GET")).status == 404


async def test_a_models_window_is_its_smallest_replicas(start_vllm, start_gate):
    gate = await start_gate(await start_vllm(window=4096), await start_vllm(window=512))
    assert (await listed(gate))["m"]["max_model_len"] == 512
    assert (await gate.chat(words(600))).outcome == "context_length_exceeded"


async def test_a_late_adapter_shares_its_parents_window_and_pool_but_no_prefix(gate, vllm):
    vllm.adapters = ("tuned",)
    for name in ("m", "tuned", "tuned"):
        assert (await gate.chat(words(100), model=name)).status == 200
    records = await gate.records(3)
    assert [(r["model"], r["adapter"], r["cached_tokens"]) for r in records] == [
        ("m", None, 0),
        ("m", "tuned", 0),
        ("m", "tuned", 96),
    ]
    assert vllm.calls[-1].body["model"] == "tuned"
    assert (await gate.chat(words(4096), model="tuned")).outcome == "context_length_exceeded"
    assert (await listed(gate))["tuned"]["parent"] == "m"


async def test_an_unloaded_adapter_disappears(start_vllm, start_gate, monkeypatch):
    monkeypatch.setattr(replica, "RECHECK_SECONDS", 0.02)
    vllm = await start_vllm(adapters=("tuned",))
    gate = await start_gate(vllm)
    vllm.adapters = ()
    await until(lambda: not gate.proxy.status().models[0].adapters)
    assert (await gate.chat(model="tuned")).outcome == "model_not_found"


async def test_an_adapter_goes_only_to_replicas_that_have_it(start_vllm, start_gate):
    bare, tuned = await start_vllm(), await start_vllm(adapters=("tuned",), behaviour=do.held())
    gate = await start_gate(bare, tuned)
    for index in range(6):
        gate.begin(words(200, f"p{index}-"), model="tuned", stream=True)
    await until(lambda: len(bare.calls + tuned.calls) == 6)
    assert bare.calls == []


async def test_a_flood_of_unknown_names_costs_vllm_few_lookups(gate, vllm):
    num_lookups = vllm.count("/v1/models")
    await asyncio.gather(*(gate.chat(model=f"no{index}") for index in range(50)))
    assert vllm.count("/v1/models") - num_lookups < 10


async def test_data_parallel_engines_are_separate_pools(start_vllm, start_gate):
    vllm = await start_vllm(num_engines=2, capacity_tokens=4096, behaviour=do.held())
    gate = await start_gate(vllm)
    assert [gate.metric("kv_capacity_tokens", engine=rank) for rank in "01"] == [4096, 4096]
    for tag in "abc":  # three fit in the sum, but only one in each engine
        gate.begin(words(2500, tag), stream=True, max_tokens=8)
    await until(lambda: (len(vllm.calls), gate.num_waiting) == (2, 1))
    for calls in (vllm.probes, vllm.calls):
        assert sorted(call.headers["X-data-parallel-rank"] for call in calls) == ["0", "1"]


async def test_a_prompt_returns_to_the_replica_that_holds_its_prefix(start_vllm, start_gate):
    vllms = [await start_vllm(), await start_vllm()]
    gate = await start_gate(*vllms)
    for turn in range(4):
        await gate.chat(words(2000 + 20 * turn))
    assert sorted(len(vllm.calls) for vllm in vllms) == [0, 4]


async def test_one_shared_prefix_still_uses_every_replica(start_vllm, start_gate):
    options = {"window": 16384, "capacity_tokens": 20_000, "behaviour": do.held()}
    vllms = [await start_vllm(**options) for _ in range(4)]
    gate = await start_gate(*vllms, tenant_defaults={"priority": "batch"})
    prefix = words(8000)
    chats = [gate.begin(f"{prefix} {words(300, f'q{n}-')}", stream=True) for n in range(100)]
    chats.append(gate.begin(words(500, "other"), stream=True))
    await until(lambda: all(vllm.calls for vllm in vllms))
    for vllm in vllms:
        vllm.release()
    assert {reply.status for reply in await asyncio.gather(*chats)} == {200}
