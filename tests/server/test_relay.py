"""What passes between the client and vLLM, in both directions."""

import asyncio
import json

import openai
import pytest
from aiohttp import web

from tests.support import behaviours as do
from tests.support.gate import Reply, chat_body, words
from tests.support.waiting import until


async def test_the_openai_client_works_plain_and_streamed(gate):
    async with openai.AsyncOpenAI(base_url=f"{gate.url}/v1", api_key="any") as client:
        whole = await client.chat.completions.create(**chat_body())
        stream = await client.chat.completions.create(**chat_body(), stream=True)
        pieces = [chunk.choices[0].delta.content async for chunk in stream]
        models = [model.id async for model in client.models.list()]
    assert whole.choices[0].message.content == "".join(pieces) == "word " * 5
    assert models == ["m"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_carries_its_id_count_and_wait(gate, vllm, stream):
    reply = await gate.chat(words(7), stream=stream)
    assert (reply.status, reply.outcome) == (200, "ok")
    assert reply.headers["x-kvgate-prompt-tokens"] == "7"
    assert reply.headers["x-kvgate-queue-ms"].isdigit()
    assert reply.headers["x-request-id"] == vllm.calls[0].body["request_id"]
    assert "x-kvgate-max-tokens" not in reply.headers


async def test_a_stream_is_marked_against_buffering_and_never_compressed(gate, vllm):
    reply = await gate.chat(stream=True, headers={"Accept-Encoding": "gzip"})
    assert reply.headers["X-Accel-Buffering"] == "no"
    assert "Content-Encoding" not in reply.headers
    assert "Accept-Encoding" not in vllm.calls[0].headers


async def test_events_reach_the_client_as_they_come(gate, vllm):
    vllm.behaviour = do.held(after=1)
    response = await gate.open(json=chat_body(stream=True))
    assert await response.content.readuntil(b"\n\n") == do.token_event()
    vllm.release()
    assert (await Reply.read(response)).events[-1] == "[DONE]"


async def test_a_stream_that_arrives_all_at_once_is_relayed_whole(gate, vllm):
    events = do.token_event("one") + do.token_event("two") + b"data: [DONE]\n\n"

    async def all_at_once(call):
        return web.Response(body=events, content_type="text/event-stream")

    vllm.behaviour = all_at_once
    for _ in range(2):  # the second one on the same connections
        assert (await gate.chat(stream=True)).body == events
    await until(lambda: gate.metric("requests_total", outcome="ok") == 2)


async def test_a_keep_alive_comment_opens_the_stream(gate, vllm):
    vllm.behaviour = do.streams(b": keep-alive\n\n", then="pause")
    async with await gate.open(json=chat_body(stream=True)) as response:
        assert await response.content.readuntil(b"\n\n") == b": keep-alive\n\n"


async def test_unknown_fields_roles_and_key_order_reach_vllm(gate, vllm):
    schema = {"properties": {"z": {}, "a": {}}, "type": "object"}
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": schema}},
        {"type": "function", "function": {"name": "bare"}},
    ]
    sent = {"model": "m", "messages": [{"role": "critic", "content": "hm"}], "tools": tools}
    sent["novel"] = {"b": 1, "a": [2]}
    assert (await gate.send(json=sent)).status == 200
    received = {name: vllm.calls[0].body[name] for name in sent}
    assert json.dumps(received) == json.dumps(sent)


async def test_only_allowed_headers_reach_vllm(gate, vllm):
    allowed = {"traceparent": "00-ab-cd-01", "anthropic-beta": "x"}
    steering = {"X-Vllm-Priority": "-9", "X-data-parallel-rank": "1"}
    await gate.chat(headers=allowed | steering | {"Cookie": "a=b"}, priority=-9, request_id="mine")
    (call,) = vllm.calls
    assert all(call.headers[name] == value for name, value in allowed.items())
    assert not any(name in call.headers for name in (*steering, "Cookie"))
    assert call.body["priority"] == 1
    assert call.body["request_id"] != "mine"


async def test_an_engine_without_metrics_gets_the_tenants_priority_too(start_vllm, start_gate):
    vllm = await start_vllm(metrics="empty")
    await (await start_gate(vllm)).chat(priority=3)
    assert vllm.calls[0].body["priority"] == 1


@pytest.mark.parametrize("torn", [b"", b'data: {"choices":[{"del'])
async def test_a_stream_that_dies_ends_in_an_error_event(start_vllm, start_gate, torn):
    first, second = await start_vllm(), await start_vllm()
    first.behaviour = second.behaviour = do.streams(do.token_event() * 3 + torn, then="die")
    gate = await start_gate(first, second)
    response = await gate.open(json=chat_body(stream=True))
    first.release()
    second.release()
    *tokens, error, done = (await Reply.read(response)).events
    assert (len(tokens), error["error"]["code"], done) == (3, "upstream_error", "[DONE]")
    assert gate.metric("requests_total", outcome="upstream_error") == 1
    assert len(first.calls + second.calls) == 1


async def test_a_stream_that_ends_cleanly_but_early_is_a_failure(gate, vllm):
    vllm.behaviour = do.streams(do.token_event())
    assert (await gate.chat(stream=True)).events[1]["error"]["code"] == "upstream_error"


async def test_an_error_event_of_vllm_is_passed_on_once_and_counted_as_a_failure(gate, vllm):
    chunks = (do.token_event(), do.error_event(500), b"data: [DONE]\n\n")
    vllm.behaviour = do.streams(*chunks)
    assert (await gate.chat(stream=True)).body == b"".join(chunks)
    assert gate.metric("requests_total", outcome="upstream_error") == 1


async def test_a_refusal_in_the_first_event_becomes_a_real_status(gate, vllm):
    vllm.behaviour = do.streams(do.error_event(400), b"data: [DONE]\n\n")
    reply = await gate.chat(stream=True)
    assert (reply.status, reply.outcome) == (400, "upstream_refused")
    assert reply.message == "The engine says no."


async def test_a_refusal_of_vllm_arrives_unchanged_with_its_retry_hint(gate, vllm):
    vllm.script += [do.status(429, {"Retry-After": "7"}), do.status(429)]
    reply = await gate.chat()
    assert (reply.status, reply.outcome) == (429, "upstream_refused")
    assert reply.json == {"error": {"message": "The engine says no.", "code": 429}}
    assert (reply.headers["Retry-After"], reply.headers["retry-after-ms"]) == ("7", "7000")
    assert int((await gate.chat()).headers["Retry-After"]) >= 1


async def test_a_client_that_leaves_at_the_last_event_was_served(gate, vllm):
    usage = do.event({"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 9}})
    vllm.behaviour = do.streams(do.token_event(), usage, b"data: [DONE]\n\n", then="pause")
    response = await gate.open(json=chat_body(stream=True))
    await response.content.readuntil(b"[DONE]")
    response.close()
    (record,) = await gate.records(1)
    assert (record["outcome"], record["output_tokens"]) == ("ok", 9)


async def test_hundreds_of_streams_are_open_at_once_while_scrapes_go_on(start_vllm, start_gate):
    vllm = await start_vllm(capacity_tokens=1_000_000, behaviour=do.held())
    gate = await start_gate(vllm)
    chats = [gate.begin(stream=True, max_tokens=8) for _ in range(300)]
    await until(lambda: len(vllm.open_calls) == 300)
    num_scrapes = vllm.count("/metrics")
    await until(lambda: vllm.count("/metrics") > num_scrapes + 1)
    vllm.release()
    assert {reply.status for reply in await asyncio.gather(*chats)} == {200}


async def test_a_count_that_vllm_contradicts_is_reported(gate, vllm):
    await gate.chat()
    assert gate.metric("count_mismatches_total") == 0
    vllm.behaviour = do.answer(prompt_tokens=99)
    await gate.chat()
    assert gate.metric("count_mismatches_total", model="m") == 1
