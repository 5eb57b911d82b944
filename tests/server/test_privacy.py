"""With default settings, no tenant can reach what another has left in vLLM's caches."""

import json

import pytest
from aiohttp import web

from tests.support.gate import chat_body, words

TENANTS = {
    "a": {"api_keys": ["a"]},
    "b": {"api_keys": ["b"]},
    "open": {"api_keys": ["open"], "cache_salt": False},
    "also": {"api_keys": ["also"], "cache_salt": False},
    "trial": {"api_keys": ["trial"], "mode": "shadow"},
}


async def salt(gate, vllm, key, **fields):
    await gate.chat(key=key, **fields)
    return vllm.calls[-1].body.get("cache_salt")


async def test_a_tenant_does_not_find_anothers_prompt_cached(start_gate, vllm):
    gate = await start_gate(vllm, tenants=TENANTS)
    for key in "a", "b", "a", "open", "also":
        await gate.chat(words(100), key=key)
    assert [record["cached_tokens"] for record in await gate.records(5)] == [0, 0, 96, 0, 96]
    a, b, again, *shared = [call.body.get("cache_salt") for call in vllm.calls]
    assert (a, len({a, b, None}), shared) == (again, 3, [None, None])


async def test_a_salt_outlasts_restarts_and_keys(start_gate, vllm):
    first = await start_gate(vllm, tenants=TENANTS)
    second = await start_gate(vllm, tenants={"a": {"api_keys": ["new"]}})
    assert await salt(first, vllm, "a") == await salt(second, vllm, "new")


async def test_a_deployment_that_keeps_state_has_salts_of_its_own(start_gate, vllm, tmp_path):
    salts = [
        await salt(await start_gate(vllm, tenants=TENANTS, state_dir=tmp_path / name), vllm, "a")
        for name in ("one", "other", "one")
    ]
    assert salts[0] == salts[2] != salts[1]


@pytest.mark.parametrize("key", ["b", "open", "trial"])
async def test_knowing_anothers_salt_is_of_no_use(start_gate, vllm, key):
    gate = await start_gate(vllm, tenants=TENANTS)
    for fields in {}, {"cache_salt": "mine"}:
        known = await salt(gate, vllm, "a", **fields)
        assert known != await salt(gate, vllm, key, cache_salt=known)
        assert known != await salt(gate, vllm, key, **fields)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_nor_is_hiding_it_in_a_body_that_only_vllm_can_read(start_gate, vllm, encoding):
    gate = await start_gate(vllm, tenants=TENANTS)
    raw = json.dumps(chat_body(cache_salt="known", x=float("nan"))).encode(encoding)
    assert ((await gate.send(data=raw, key="trial")).status, vllm.calls) == (400, [])


async def test_a_prompt_on_another_route_has_its_tenants_salt(start_gate, vllm):
    async def echo(request):
        return web.json_response(await request.json())

    vllm.other_routes = {"/generate": echo}
    gate = await start_gate(vllm, tenants=TENANTS, extra_routes=["/generate"])
    reply = await gate.send("/generate", key="a", json={"token_ids": [1, 2]})
    assert reply.json == {"token_ids": [1, 2], "cache_salt": await salt(gate, vllm, "a")}


async def test_with_no_tenants_a_clients_salt_is_its_own_affair(gate, vllm):
    assert [await salt(gate, vllm, None), await salt(gate, vllm, None, cache_salt="s")] == [
        None,
        "s",
    ]


@pytest.mark.parametrize("key", ["b", "open", "trial"])
async def test_knowing_anothers_media_id_is_of_no_use(start_gate, vllm, key):
    async def sent_id(key, media_id):
        await gate.chat([{"type": "image_url", "image_url": None, "uuid": media_id}], key=key)
        return vllm.calls[-1].body["messages"][0]["content"][0]["uuid"]

    gate = await start_gate(vllm, tenants=TENANTS)
    known = await sent_id("a", "page-1")
    assert known == await sent_id("a", "page-1")
    assert known not in (await sent_id(key, "page-1"), await sent_id(key, known))
