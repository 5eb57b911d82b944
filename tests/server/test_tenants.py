"""Keys and quotas, seen from outside."""

import asyncio

import pytest

from kvgate.api import Api
from kvgate.gateway import identity
from tests.support import behaviours as do
from tests.support.gate import chat_body, words
from tests.support.waiting import until


@pytest.fixture
def start_for_tenant(start_gate, vllm):
    return lambda **tenant: start_gate(vllm, tenants={"t": {"api_keys": ["sk-t"], **tenant}})


@pytest.fixture
async def protected(start_vllm):
    return await start_vllm(api_key="sk-vllm")


@pytest.mark.parametrize("key", [None, "sk-wrong"])
async def test_every_route_needs_a_key(start_for_tenant, vllm, key):
    gate = await start_for_tenant()
    replies = [await gate.send(api.value, json=chat_body(), key=key) for api in Api]
    replies += [await gate.send(path, "GET", key=key) for path in ("/v1/models", "/v1/models/m")]
    assert {(reply.status, reply.outcome) for reply in replies} == {(401, "invalid_api_key")}
    assert (vllm.calls, vllm.count("/tokenize")) == ([], 0)


async def test_with_tenants_vllm_sees_only_the_upstream_key(start_gate, protected):
    upstream = {"url": protected.url, "api_key": "sk-vllm"}
    gate = await start_gate(upstream, tenants={"t": {"api_keys": ["sk-t"]}})
    assert (await gate.chat(headers={"x-api-key": "sk-t"})).status == 200
    assert (await gate.chat(key="sk-vllm")).status == 401
    assert not any("sk-t" in str(request.headers) for request in protected.requests)


async def test_vllm_refusing_the_upstream_key_is_not_blamed_on_the_client(start_gate, protected):
    upstream = {"url": protected.url, "api_key": "sk-vllm"}
    gate = await start_gate(upstream, tenants={"t": {"api_keys": ["sk-t"]}})
    protected.api_key = "sk-rotated"
    assert (await gate.chat(key="sk-t")).status in (502, 503)
    await until(lambda: "refused the api_key" in (gate.proxy.problem or ""))


async def test_without_tenants_a_protected_vllm_stays_protected(start_gate, protected):
    gate = await start_gate({"url": protected.url, "api_key": "sk-vllm"})
    for key in (None, "sk-wrong", "sk-é"):
        assert (await gate.chat(key=key)).outcome == "invalid_api_key"
        assert (await gate.send("/tokenize", json={"prompt": "a"}, key=key)).status == 401
    assert (protected.calls, protected.count("/tokenize")) == ([], 0)
    assert (await gate.chat(headers={"x-api-key": "sk-vllm"})).status == 200


async def test_a_request_that_came_before_vllm_needs_its_key_too(start_gate, protected):
    await protected.kill()
    gate = await start_gate({"url": protected.url, "api_key": "sk-vllm"}, wait=False)
    body = b'{"prompt": "a"}'
    head = (
        b"POST /tokenize HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    )
    reader, writer = await gate.raw(head % len(body))
    await reader.readuntil(b"\r\n\r\n")
    await protected.start()
    await gate.all_up()
    writer.write(body)
    assert b" 401 " in await reader.readline()
    writer.close()


async def test_a_checked_key_is_remembered_for_a_time(start_gate, protected, monkeypatch):
    gate = await start_gate({"url": protected.url, "api_key": "sk-vllm"})
    num_lookups = protected.count("/v1/models")
    await asyncio.gather(*(gate.chat(key="sk-vllm") for _ in range(5)))
    await gate.chat(key="sk-vllm")
    assert protected.count("/v1/models") == num_lookups + 1
    now = identity.monotonic() + identity.REMEMBER_SECONDS
    monkeypatch.setattr(identity, "monotonic", lambda: now)
    protected.api_key = "sk-rotated"
    assert (await gate.chat(key="sk-vllm")).outcome == "invalid_api_key"


async def test_a_protected_vllm_with_no_upstream_key_is_explained(start_gate, protected, caplog):
    gate = await start_gate(protected, wait=False)
    await until(lambda: "Set api_key for this upstream" in caplog.text)
    reply, ready = await gate.chat(key="sk-vllm"), await gate.admin("/ready")
    assert (reply.status, ready.status) == (503, 503)
    assert "api_key" in reply.message
    assert b"api_key" in ready.body


async def test_simultaneous_calls_cannot_overspend_a_quota(start_for_tenant, vllm):
    gate = await start_for_tenant(tokens_per_minute=1000)
    vllm.behaviour = do.held()
    chats = [gate.begin(words(390), max_tokens=10, key="sk-t") for _ in range(5)]
    await until(lambda: sum(chat.done() for chat in chats) + len(vllm.calls) == 5)
    vllm.release()
    replies = await asyncio.gather(*chats)
    assert sorted(reply.status for reply in replies) == [200, 200, 429, 429, 429]
    assert all(reply.headers["x-ratelimit-limit-tokens"] == "1000" for reply in replies)
    assert all("retry-after-ms" in reply.headers for reply in replies if reply.status == 429)


async def test_a_small_quota_serves_an_open_ended_call_and_refuses_a_hopeless_one(
    start_vllm, start_gate
):
    vllm = await start_vllm(window=131_072, capacity_tokens=200_000)
    gate = await start_gate(vllm, tenant_defaults={"tokens_per_minute": 20_000})
    hopeless = await gate.chat(words(21_000))
    assert (hopeless.status, hopeless.outcome) == (400, "request_too_large_for_tenant")
    assert (await gate.chat("hi")).status == 200
    assert "max_tokens" not in vllm.calls[0].body


def tokens_charged(gate, allowance):
    return gate.proxy.status().tenants[0].quota.tokens_used * allowance


async def test_a_stream_is_charged_without_showing_a_usage_chunk(start_for_tenant):
    gate = await start_for_tenant(tokens_per_minute=120)
    *chunks, _ = (await gate.chat(words(50), stream=True, key="sk-t")).events
    assert all(chunk["choices"] for chunk in chunks)
    assert gate.metric("tokens_total", tenant="t") == 55
    assert 30 < tokens_charged(gate, 120) <= 55


async def test_an_aborted_stream_pays_for_its_prompt_and_output_so_far(start_for_tenant, vllm):
    gate = await start_for_tenant(tokens_per_minute=120)
    vllm.behaviour = do.streams(do.token_event() * 4, then="pause")
    (await gate.open(json=chat_body(words(50), stream=True), key="sk-t")).close()
    (record,) = await gate.records(1)
    assert (record["prompt_tokens"], record["output_tokens"]) == (50, 4)
    assert record["usage_estimated"]
    assert 30 < tokens_charged(gate, 120) <= 54


@pytest.mark.parametrize("code", [400, 500])
async def test_a_request_that_vllm_fails_costs_no_tokens(start_for_tenant, vllm, code):
    gate = await start_for_tenant(tokens_per_minute=120)
    vllm.behaviour = do.status(code)
    await gate.chat(words(50), key="sk-t")
    assert tokens_charged(gate, 120) == 0


async def test_tokenizing_counts_as_a_request(start_for_tenant):
    gate = await start_for_tenant(requests_per_minute=3)
    calls = [
        ("/tokenize", {"prompt": "a b"}),
        ("/detokenize", {"tokens": [1]}),
        ("/v1/messages/count_tokens", chat_body()),
        ("/tokenize", {"prompt": "a b"}),
    ]
    replies = [await gate.send(path, json=body, key="sk-t") for path, body in calls]
    assert [reply.status for reply in replies] == [200, 200, 200, 429]
    assert replies[0].json["count"] == 2


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a b c"}),
        ("/v1/embeddings", {"input": "a b c"}),
        ("/v1/responses", {"input": "a b c"}),
        ("/v1/messages", chat_body("a b c", max_tokens=9)),
    ],
)
async def test_every_route_that_uses_the_engine_is_budgeted(start_for_tenant, vllm, path, body):
    gate = await start_for_tenant()
    vllm.behaviour = do.held()
    call = asyncio.create_task(gate.send(path, json=body, key="sk-t"))
    await until(lambda: vllm.calls)
    assert gate.metric("kv_reserved_tokens") > 0
    vllm.release()
    assert ((await call).status, vllm.calls[0].request.path) == (200, path)
    assert gate.metric("tokens_total", kind="prompt_uncached") == 3


async def test_tenants_with_a_cache_salt_share_no_prefix(start_gate, vllm):
    tenants = {name: {"api_keys": [f"sk-{name}"], "cache_salt": True} for name in "ab"}
    gate = await start_gate(vllm, tenants=tenants)
    for name in "aab":
        await gate.chat(words(100), key=f"sk-{name}")
    first, again, other = (call.body["cache_salt"] for call in vllm.calls)
    assert first == again != other
    assert [record["cached_tokens"] for record in await gate.records(3)] == [0, 96, 0]
