"""In shadow mode only authentication may refuse, and nothing is altered or delayed."""

import json
from collections import Counter

import pytest

from tests.support import behaviours as do
from tests.support.gate import chat_body, words
from tests.support.waiting import until


@pytest.fixture
def start_shadow(start_gate, vllm):
    return lambda **tenant: start_gate(vllm, mode="shadow", tenant_defaults=tenant)


async def test_the_body_and_headers_reach_vllm_as_they_came(start_shadow, vllm):
    gate = await start_shadow(max_output_tokens=2, cache_salt="a secret of some length")
    raw = json.dumps(chat_body(stream=True, priority=-3, max_tokens="70"), indent=3).encode()
    reply = await gate.send(data=raw, headers={"X-Request-Id": "mine"})
    assert (vllm.calls[0].raw, vllm.calls[0].headers["X-Request-Id"]) == (raw, "mine")
    assert reply.body == do.token_event() * 5 + b"data: [DONE]\n\n"
    assert "x-kvgate-max-tokens" not in reply.headers
    (record,) = await gate.records(1)
    assert (record["shadow"], record["would_refuse"], record["lowered_max_tokens"]) == (
        True,
        None,
        2,
    )
    assert gate.metric("shadow_decisions_total", decision="start") == 1


async def test_a_streams_headers_do_not_wait_for_its_first_event(start_shadow, vllm):
    gate = await start_shadow()
    vllm.behaviour = do.streams(then="pause")
    async with await gate.open(json=chat_body(stream=True)) as response:
        assert response.status == 200


async def test_a_usage_chunk_that_vllm_adds_is_not_hidden(start_shadow, vllm):
    usage = do.event({"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 1}})
    chunks = (do.token_event(), usage, b"data: [DONE]\n\n")
    vllm.behaviour = do.streams(*chunks)
    assert (await (await start_shadow()).chat(stream=True)).body == b"".join(chunks)


@pytest.mark.parametrize(
    ("tenant", "fields", "decision"),
    [
        ({}, {"max_tokens": 5000}, "context_length_exceeded"),
        ({}, {"vllm_xargs": {"a": 1}}, "field_not_allowed"),
        ({}, {"n": "many"}, "invalid_request"),
        ({"models": ["other"]}, {}, "model_not_found"),
        ({"max_concurrent": 1}, {"n": 2}, "request_too_large_for_tenant"),
        ({"max_kv_share": 0.00001}, {}, "request_too_large_for_tenant"),
    ],
)
async def test_a_refusal_is_recorded_and_not_made(start_shadow, tenant, fields, decision):
    gate = await start_shadow(**tenant)
    assert (await gate.chat(**fields)).status == 200
    (record,) = await gate.records(1)
    assert (record["outcome"], record["would_refuse"], record["output_tokens"]) == (
        "ok",
        decision,
        5,
    )
    assert gate.metric("shadow_decisions_total", decision=decision) == 1


@pytest.mark.parametrize(
    ("priority", "decision"), [("standard", "rate_limit_exceeded"), ("batch", "wait")]
)
async def test_a_spent_quota_is_recorded(start_shadow, priority, decision):
    gate = await start_shadow(requests_per_minute=1, priority=priority)
    for count in (1, 2):
        assert (await gate.chat()).status == 200
        last = (await gate.records(count))[-1]
    assert gate.metric("shadow_decisions_total", decision=decision) == 1
    refill = ("quota", pytest.approx(60_000, rel=0.5)) if decision == "wait" else (None, None)
    assert (last["would_wait_for"], last["would_wait_ms"]) == refill


@pytest.mark.parametrize(
    ("tenant", "cause"), [({"max_concurrent": 1}, "cap"), ({"tokens_per_day": 1000}, "quota")]
)
async def test_a_wait_for_its_tenants_other_requests_is_no_refusal(
    start_vllm, start_gate, tmp_path, tenant, cause
):
    vllm = await start_vllm(behaviour=do.held())
    gate = await start_gate(vllm, mode="shadow", tenant_defaults=tenant, state_dir=str(tmp_path))
    gate.begin(words(600), stream=True)
    await until(lambda: gate.metric("requests_running") == 1)
    vllm.behaviour = do.answer()
    assert (await gate.chat(words(600))).status == 200
    (record,) = await gate.records(1)
    would = record["would_refuse"], record["would_wait_for"], record["would_wait_ms"]
    assert would == (None, cause, None)
    assert gate.metric("shadow_decisions_total", decision="wait") == 1


async def test_a_full_cache_holds_nothing_back(start_vllm, start_gate):
    vllm = await start_vllm(capacity_tokens=4096, behaviour=do.held())
    gate = await start_gate(vllm, mode="shadow")
    for tag in "abcd":
        gate.begin(words(3000, tag), stream=True)
    await until(lambda: len(vllm.calls) == 4 and gate.metric("kv_reserved_tokens") >= 12_000)
    vllm.release()
    waits = Counter((r["would_wait_for"], r["would_wait_ms"]) for r in await gate.records(4))
    assert waits[None, 0] == gate.metric("shadow_decisions_total", decision="start") == 1
    assert waits["kv_cache", None] + waits["prefill", None] == 3
    assert gate.metric("shadow_decisions_total", decision="wait") == 3
    await gate.emptied()


async def test_a_request_does_not_wait_to_be_counted(start_shadow, vllm):
    gate = await start_shadow()
    vllm.tokenizes_up_to_bytes = 0
    assert (await gate.chat()).status == 200
    assert gate.log_text == ""  # its record still waits for the count


@pytest.mark.parametrize("code", [500, 503])
async def test_a_failure_of_vllm_is_passed_on(start_shadow, vllm, code):
    vllm.behaviour = do.status(code)
    reply = await (await start_shadow()).chat()
    assert (reply.status, reply.message, len(vllm.calls)) == (code, "The engine says no.", 1)


async def test_vllm_answers_for_what_the_proxy_cannot_read(start_shadow):
    gate = await start_shadow()
    assert (await gate.send(data=b"{")).message == "Bad JSON"
    assert (await gate.chat(model="other")).message == "No such model"


async def test_a_replica_that_is_set_aside_is_still_tried(start_vllm, start_gate):
    gate = await start_gate(await start_vllm(healthy=False), mode="shadow", wait=False)
    await until(lambda: "/health" in gate.proxy.problem)
    assert (await gate.chat()).status == 200


async def test_a_client_that_leaves_frees_what_was_booked(start_shadow, vllm):
    gate = await start_shadow()
    vllm.behaviour = do.held()
    chat = gate.begin(stream=True)
    await until(lambda: gate.metric("requests_running") == 1 and vllm.calls)
    chat.cancel()
    await gate.emptied()
    assert (await gate.records(1))[0]["outcome"] == "client_closed"


async def test_keys_and_aliases_apply_and_the_mode_is_per_tenant(start_gate, vllm):
    tenants = {"new": {"api_keys": ["sk-new"], "mode": "shadow"}, "old": {"api_keys": ["sk-old"]}}
    gate = await start_gate(vllm, tenants=tenants, models={"m": {"aliases": ["gpt"]}})
    keys = ("sk-new", "sk-old", "sk-wrong")
    replies = [await gate.chat(model="gpt", max_tokens=5000, key=key) for key in keys]
    assert [reply.status for reply in replies] == [200, 400, 401]
    assert "Authorization" not in vllm.calls[0].headers
