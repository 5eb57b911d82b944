"""Whatever works against vLLM works through kvgate."""

import json

import aiohttp
import pytest
from aiohttp import web

from kvgate.api import API_OF_PATH
from tests.api.helpers import MINIMAL
from tests.support import behaviours as do
from tests.support.gate import CHAT, chat_body
from tests.support.waiting import until

PAGE = "https://app.example"
AUDIO = "/v1/audio/transcriptions"
IMAGE = {"content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}]}


async def echo(request):
    seen = {"type": request.content_type, "query": request.query_string, "method": request.method}
    return web.json_response({**seen, "size": len(await request.read())})


@pytest.mark.parametrize("path", [path for path, api in API_OF_PATH.items() if api.uses_engine])
async def test_each_route_is_counted_and_charged(gate, vllm, path):
    usage = {"prompt_tokens": 77, "input_tokens": 77}
    vllm.behaviour = do.replies({"usage": usage, "meta": {"billed_units": usage}})
    reply = await gate.send(path + "/", json=MINIMAL[API_OF_PATH[path]])
    assert (reply.status, vllm.calls[0].request.path) == (200, path)
    (record,) = await gate.records(1)
    assert (record["route"], record["prompt_tokens"]) == (path, 77)
    assert record["counted_tokens"] > 0


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/rerank", {"query": "a", "documents": [IMAGE]}),
        ("/score", {"queries": "a", "documents": "b", "text_1": IMAGE, "text_2": "b"}),
        ("/v2/embed", {"images": ["http://127.0.0.1:9/a.png"]}),
        ("/v2/embed", {"inputs": [IMAGE]}),
        ("/classify", {"messages": [{"role": "user", **IMAGE}]}),
        ("/v1/embeddings", {"input": [[{"role": "user", **IMAGE}]]}),
        (f"{CHAT}/batch", {"messages": [[{"role": "user", **IMAGE}]]}),
        ("/pooling", {"data": {"url": "http://127.0.0.1:9/a.png"}}),
    ],
)
async def test_no_route_lets_a_client_make_vllm_fetch_a_url(gate, path, body):
    assert (await gate.send(path, json=body)).outcome == "field_not_allowed"


@pytest.mark.parametrize(
    ("limits", "count", "size"),
    [
        ({}, 2048, 3),
        ({"max_concurrent": 32}, 100, 3),
        ({"max_kv_share": 0.5}, 200, 200),
        ({"tokens_per_minute": 1000}, 200, 200),
    ],
)
async def test_a_limit_on_a_sum_refuses_no_batch(start_gate, vllm, limits, count, size):
    gate = await start_gate(vllm, tenant_defaults=limits)
    inputs = [[index] * size for index in range(count)]
    vllm.behaviour = do.answer(prompt_tokens=count * size)
    reply = await gate.send("/v1/embeddings", json={"input": inputs})
    assert (reply.status, int(reply.headers["x-kvgate-prompt-tokens"])) == (200, count * size)
    assert vllm.calls[0].body["input"] == inputs


async def test_a_batch_beyond_max_concurrent_runs_by_itself(start_gate, vllm):
    gate = await start_gate(vllm, tenant_defaults={"max_concurrent": 2})
    vllm.behaviour = do.held()
    gate.begin()
    await until(lambda: vllm.calls)
    now = {"x-kvgate-max-wait-ms": "0"}
    assert (await gate.send("/v1/embeddings", json={"input": [*"abc"]}, headers=now)).status == 503


async def test_extra_routes_need_a_key_and_count_as_a_request(start_gate, start_vllm):
    vllms = [await start_vllm(names=(name,)) for name in ("m", "whisper")]
    vllms[1].other_routes[AUDIO] = echo
    tenants = {"a": {"api_keys": "sk-a", "requests_per_minute": 1}}
    gate = await start_gate(*vllms, extra_routes=["/v1/audio/*"], tenants=tenants)

    def form():
        data = aiohttp.FormData({"model": "whisper"})
        data.add_field("file", b"\xff" * 1000, filename="a.wav")
        return data

    assert (await gate.send(AUDIO, data=form())).status == 401
    seen = (await gate.send(f"{AUDIO}?a=1", data=form(), key="sk-a")).json
    assert (seen["type"], seen["query"], seen["size"] > 1000) == (
        "multipart/form-data",
        "a=1",
        True,
    )
    assert (await gate.send(AUDIO, data=form(), key="sk-a")).status == 429
    assert (await gate.records(3))[1]["route"] == "/v1/audio/*"


@pytest.mark.parametrize("path", ["/v1/audio/%2e%2e/%2e%2e/sleep", "/v1/audio/..%2f..%2fsleep"])
async def test_a_pattern_does_not_lead_out_of_itself(start_gate, vllm, path):
    gate = await start_gate(vllm, extra_routes="/v1/audio/*")
    reader, writer = await gate.raw(b"GET %b HTTP/1.1\r\nHost: x\r\n\r\n" % path.encode())
    assert b"route_not_found" in await reader.readuntil(b"\r\n\r\n")
    writer.close()


async def test_shadow_mode_passes_any_route_but_the_controls(start_gate, vllm):
    controls = [
        "/sleep",
        "/reset_prefix_cache",
        "/v1/load_lora_adapter",
        "/update_weights",
        "/pause",
    ]
    vllm.other_routes = dict.fromkeys([*controls, "/v1/novel"], echo)
    tenants = {"a": {"api_keys": "sk-a", "mode": "shadow"}, "b": {"api_keys": "sk-b"}}
    gate = await start_gate(vllm, tenants=tenants)
    assert (await gate.send("/v1/novel", "DELETE", key="sk-a")).json["method"] == "DELETE"
    assert (await gate.records(1))[0]["would_refuse"] == "route_not_found"
    assert (await gate.send("/v1/novel", "HEAD", key="sk-a")).status == 200
    assert (await gate.send("/v1/novel", key="sk-b")).status == 404
    assert {(await gate.send(path, key="sk-a")).status for path in controls} == {404}


async def test_a_listed_page_may_call_and_read_refusals(start_gate, vllm):
    gate = await start_gate(vllm, allowed_origins=f"{PAGE}:443/", tenants={"a": {"api_keys": "k"}})
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    reply = await gate.send(method="OPTIONS", headers={"Origin": PAGE, **asks})
    assert (reply.status, reply.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
    for key in ("k", "wrong"):
        reply = await gate.chat(key=key, stream=True, headers={"Origin": PAGE})
        assert reply.headers["Access-Control-Allow-Origin"] == PAGE
    reply = await gate.send(method="OPTIONS", headers={"Origin": "https://other.example", **asks})
    assert (reply.status, "allowed_origins" in reply.message) == (405, True)
    assert "Access-Control-Allow-Origin" not in reply.headers


async def test_only_a_page_that_is_listed_by_name_may_send_cookies(start_gate, vllm):
    gate = await start_gate(vllm, allowed_origins=[PAGE, "*"])
    for origin, granted in ((PAGE, "true"), ("https://other.example", None)):
        headers = (await gate.chat(headers={"Origin": origin})).headers
        assert headers["Access-Control-Allow-Origin"] == origin
        assert headers.get("Access-Control-Allow-Credentials") == granted


async def test_the_version_is_vllms(gate):
    assert (await gate.send("/version", "GET")).json == {"version": "0.35.0"}


@pytest.mark.parametrize(("version", "seen"), [("0.35.0", "mine"), ("0.10.2", None)])
async def test_the_callers_id_is_logged_and_passed_on_where_that_is_safe(
    start_gate, start_vllm, version, seen
):
    gate = await start_gate(vllm := await start_vllm(version=version))
    reply = await gate.chat(headers={"X-Request-Id": "mine", "x-session-id": "s"})
    assert reply.headers["x-request-id"] == (await gate.records(1))[0]["request_id"] == "mine"
    assert vllm.calls[0].headers.get("X-Request-Id") == seen
    assert vllm.calls[0].headers["x-session-id"] == "s"
    assert len((await gate.chat(headers={"X-Request-Id": "x" * 999})).headers["x-request-id"]) == 32


async def test_the_node_sdks_timeout_shortens_the_wait(start_gate, vllm):
    gate = await start_gate({"url": vllm.url, "max_num_seqs": 1})
    vllm.behaviour = do.held()
    gate.begin()
    await until(lambda: vllm.calls)
    assert (await gate.chat(headers={"X-Stainless-Timeout": "0.1"})).outcome == "queue_timeout"


@pytest.mark.parametrize(("is_local", "ranks"), [(True, {"0", "1"}), (False, {"2", "3"})])
async def test_a_second_nodes_ranks_are_probed(start_gate, start_vllm, is_local, ranks):
    vllm = await start_vllm(num_engines=2, first_rank=2, takes_local_ranks=is_local)
    gate = await start_gate(vllm)
    vllm.calls.clear()
    assert {(await gate.chat(f"w{index}")).status for index in range(6)} == {200}
    assert {call.headers["X-data-parallel-rank"] for call in vllm.calls} == ranks


async def test_a_priority_goes_to_messages_in_a_header(start_gate, start_vllm):
    gate = await start_gate(vllm := await start_vllm())
    await gate.send("/v1/messages", json=chat_body(max_tokens=5))
    assert vllm.calls[0].headers["X-Vllm-Priority"] == "1"


async def test_a_private_cache_is_never_silently_shared(start_gate, start_vllm):
    tenants = {"a": {"api_keys": "k", "cache_salt": True}}
    gate = await start_gate(await start_vllm(version="0.20.0"), tenants=tenants)
    reply = await gate.send("/v1/messages", json=chat_body(max_tokens=5), key="k")
    assert (reply.status, "upgrade vLLM" in reply.message) == (400, True)
    assert (await gate.chat(key="k")).status == 200


async def test_our_limit_on_an_estimate_is_lifted_if_vllm_finds_less_room(start_gate, vllm):
    gate = await start_gate(vllm, tenant_defaults={"max_output_tokens": 4000})
    overflow = do.status(400, message="This model's maximum context length is 4096 tokens.")
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    vllm.script += [overflow, do.answer(), overflow, overflow, overflow]
    assert (await gate.chat(image)).status == 200
    assert [call.body["max_tokens"] for call in vllm.calls] == [4000, None]
    assert (await gate.chat(image)).status == (await gate.chat()).status == 400
    assert len(vllm.calls) == 5


async def test_a_name_belongs_to_every_replica_that_lists_it(start_gate, start_vllm):
    old, new = [
        await start_vllm(names=(name, "chat"), behaviour=do.held()) for name in ("v1", "v2")
    ]
    gate = await start_gate(old, new)
    for count in range(1, 5):
        gate.begin(model="chat")
        await until(lambda: len(old.calls + new.calls) == count)  # noqa: B023
    assert len(old.calls) == len(new.calls) == 2
    new.release()
    await old.kill()
    await until(lambda: "down" in gate.states)
    assert (await gate.chat(model="chat")).status == 200


async def test_an_adapter_that_vllm_loads_on_request_works_at_once(start_gate, start_vllm):
    gate = await start_gate(await start_vllm(unloaded_adapters=("lazy",)))
    assert (await gate.chat(model="lazy")).status == 200
    assert (await gate.records(1))[0]["adapter"] == "lazy"
    assert (await gate.chat(model="unknown")).outcome == "model_not_found"


async def test_a_stored_response_is_continued_where_it_is_by_any_proxy(start_gate, start_vllm):
    vllms = [await start_vllm() for _ in range(2)]
    gates = [await start_gate(*vllms, allowed_fields="previous_response_id") for _ in range(2)]
    await gates[0].send("/v1/responses", json={"input": "a"})
    (home,) = [vllm for vllm in vllms if vllm.calls]
    for turn in range(6):
        previous = json.loads(home.calls[-1].raw)["request_id"]
        body = {"input": f"b{turn}", "previous_response_id": previous}
        assert (await gates[1].send("/v1/responses", json=body)).status == 200
    assert len(home.calls) == 7
