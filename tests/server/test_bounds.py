"""Whatever one client sends, it holds a bounded share of the proxy, and others are served."""

import asyncio
import json

import pytest

from kvgate.gateway import cpu
from kvgate.server import connections, listener
from tests.support import behaviours as do
from tests.support.gate import CHAT, chat_body
from tests.support.waiting import until

MIB = 1 << 20
TENANTS = {name: {"api_keys": [f"sk-{name}"]} for name in "ab"}
SMALL_BUDGET = {"max_body_bytes": 2 * MIB, "max_memory_bytes": 20 * MIB}


def head(length, key="sk-a", *lines):
    start = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n"
    return f"{start}Content-Length: {length}\r\n{''.join(lines)}\r\n".encode()


def unfinished_head(num_lines, size):
    return b"GET / HTTP/1.1\r\n" + b"".join(
        b"x-%d: %b\r\n" % (i, b"a" * size) for i in range(num_lines)
    )


async def last_words(reader):
    try:
        return await reader.read()
    except ConnectionError:
        return b""


@pytest.fixture
async def opened():
    """Connections that the test leaves open."""
    pairs = []
    yield pairs
    for _, writer in pairs:
        writer.transport.abort()


async def test_headers_are_bounded_in_all(gate, opened):
    opened.append(await gate.raw(unfinished_head(4, 30_000)))
    assert b" 431 " in await last_words(opened[0][0])
    large = {f"x-{index}": "a" * 30_000 for index in range(3)}
    assert (await gate.chat(headers=large)).status == 200


async def test_headers_are_bounded_in_time_and_an_idle_connection_is_not(
    start_gate, vllm, opened, monkeypatch
):
    monkeypatch.setattr(listener, "SWEEP_SECONDS", 0.01)
    gate = await start_gate(vllm, timeouts={"body_seconds": 0.05})
    opened += [await gate.raw(b""), await gate.raw(b"GET /health HTTP/1.1\r\n")]
    assert b" 408 " in await last_words(opened[1][0])
    opened[0][1].write(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
    assert b" 200 " in await opened[0][0].readline()


@pytest.mark.parametrize(
    "data",
    [
        unfinished_head(2, 30_000),
        unfinished_head(120, 1),
        unfinished_head(2, 30_000) + b"Host: x\r\n\r\n",
        b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n" + unfinished_head(2, 30_000),
    ],
    ids=["unfinished", "many lines", "finished, then idle", "behind a request"],
)
async def test_large_headers_share_one_bound(gate, opened, monkeypatch, data):
    monkeypatch.setattr(connections, "MAX_HEAVY_BYTES", 200_000)
    for _ in range(12):
        opened.append(await gate.raw(data))
    await last_words(opened[0][0])
    await until(lambda: gate.metric("connections") <= 6)
    assert (await gate.chat()).status == 200


async def test_a_kept_connection_does_not_grow_heavier(gate, monkeypatch):
    monkeypatch.setattr(connections, "MAX_HEAVY_BYTES", 0)
    for _ in range(30):
        assert (await gate.chat()).status == 200
    assert gate.metric("connections") == 1


async def test_idle_connections_give_way_and_busy_ones_do_not(
    start_gate, vllm, opened, monkeypatch
):
    monkeypatch.setattr(connections, "MIN_IDLE_SECONDS", 0.05)
    gate = await start_gate(vllm, limits={"max_connections": 10})
    vllm.script.append(do.held())
    stream = gate.begin(stream=True)
    await until(lambda: vllm.calls)
    for _ in range(30):
        opened.append(await gate.raw(b""))
    assert (await gate.chat()).status == 200
    assert gate.metric("connections") == 10
    vllm.release()
    assert (await stream).events[-1] == "[DONE]"


async def test_a_tenant_cannot_take_every_connection(start_gate, vllm, opened):
    gate = await start_gate(vllm, tenants=TENANTS, limits={"max_connections": 10})
    for _ in range(8):
        opened.append(await gate.raw(head(100)))
    await until(lambda: gate.proxy.front.memory.num_requests == 8)
    refused = await gate.chat(key="sk-a")
    assert (refused.outcome, "connections" in refused.message) == ("queue_full", True)
    assert (await gate.chat(key="sk-b")).status == 200


async def test_unfinished_bodies_hold_half_of_the_memory_and_no_chat_up(start_gate, vllm, opened):
    gate = await start_gate(vllm, tenants=TENANTS, limits=SMALL_BUDGET)
    for _ in range(30):
        opened.append(await gate.raw(head(2 * MIB) + b"{"))
    await until(lambda: gate.proxy.front.memory.num_requests == 30)
    assert 4 * MIB <= gate.metric("request_memory_bytes") <= 12 * MIB
    assert (await gate.chat(key="sk-a")).status == 200
    assert (await gate.chat(key="sk-b", padding="x" * MIB)).status == 200
    late = await gate.chat(key="sk-a", padding="x" * MIB, headers={"x-kvgate-max-wait-ms": "0"})
    assert (late.outcome, "memory" in late.message) == ("queue_timeout", True)
    for _, writer in opened:
        writer.transport.abort()
    await until(lambda: not gate.metric("request_memory_bytes"))


@pytest.mark.parametrize(("chunked", "count"), [(None, 24), (True, 6)])
async def test_a_burst_of_large_bodies_waits_and_is_all_served(start_gate, vllm, chunked, count):
    gate = await start_gate(vllm, limits=SMALL_BUDGET)
    body = json.dumps(chat_body(padding="x" * 900_000)).encode()
    replies = await asyncio.gather(*(gate.send(data=body, chunked=chunked) for _ in range(count)))
    assert {reply.status for reply in replies} == {200}
    await until(lambda: not gate.metric("request_memory_bytes"))


async def test_an_open_stream_no_longer_holds_its_body(gate, vllm):
    vllm.behaviour = do.held()
    response = await gate.open(json=chat_body(stream=True, padding="x" * 500_000))
    assert gate.metric("request_memory_bytes") < 1000
    response.close()


@pytest.mark.parametrize("data", [b"{", json.dumps(chat_body("w " * 5000)).encode()])
async def test_a_bad_request_is_charged_before_the_work(start_gate, vllm, data):
    gate = await start_gate(vllm, tenant_defaults={"requests_per_minute": 1})
    replies = await asyncio.gather(*(gate.send(data=data) for _ in range(3)))
    assert sorted(reply.status for reply in replies) == [400, 429, 429]
    assert (await gate.chat()).status == 429


async def test_a_served_request_is_charged_once(start_gate, vllm):
    gate = await start_gate(vllm, tenant_defaults={"requests_per_minute": 3})
    replies = await asyncio.gather(*(gate.chat() for _ in range(4)))
    assert sorted(reply.status for reply in replies) == [200, 200, 200, 429]


async def test_short_of_cpu_the_highest_class_goes_first_and_the_rest_are_told(
    start_gate, vllm, monkeypatch, caplog
):
    monkeypatch.setattr(cpu, "NUM_AT_ONCE", 0)  # so the test hands out the turns
    monkeypatch.setattr(cpu, "MAX_STANDING_SECONDS", 0)
    monkeypatch.setattr(cpu, "_MIN_STANDING_SECONDS", 0)
    tenants = {
        name: {"api_keys": [name], "priority": name, "max_wait_seconds": 60}
        for name in ("batch", "interactive")
    }
    gate = await start_gate(vllm, tenants=tenants)
    waiting = []
    for name in tenants:
        waiting.append(gate.begin(name, key=name))
        await until(lambda: gate.proxy.front.memory.num_requests == len(waiting))
    shed = await gate.chat(key="batch")
    assert (shed.outcome, "short of CPU" in shed.message) == ("wait_too_long", True)
    assert "short of CPU" in caplog.text
    gate.proxy.front.gateway._preparer._cpu._turns.give_back()
    assert [reply.status for reply in await asyncio.gather(*waiting)] == [200, 200]
    records = {record["tenant"]: record for record in await gate.records(3) if record["attempts"]}
    assert 0 < records["interactive"]["queue_ms"] < records["batch"]["queue_ms"]


async def test_a_large_reply_is_passed_on_whole_and_charged(gate, vllm):
    usage = {"prompt_tokens": 2, "completion_tokens": 7}
    sent = {"choices": [{"text": '"usage":{' * 400_000}], "usage": usage, "more": [0] * 100_000}
    vllm.behaviour = do.replies(sent)
    reply = await gate.chat()
    assert (reply.json, "Content-Length" in reply.headers) == (sent, True)
    (record,) = await gate.records(1)
    assert (record["output_tokens"], record["usage_estimated"]) == (7, False)


async def test_large_headers_are_charged_to_their_tenant(start_gate, vllm, opened):
    gate = await start_gate(vllm, limits={"max_body_bytes": 1000, "max_memory_bytes": MIB})
    for _ in range(20):
        opened.append(await gate.raw(head(100, "sk-a", f"x: {'a' * 30_000}\r\n")))
    assert "queue_full" in {record["outcome"] for record in await gate.records(1)}
    assert gate.metric("request_memory_bytes") <= MIB


async def test_reading_goes_on_after_a_turn_that_read_its_fill(gate, monkeypatch):
    monkeypatch.setattr(connections, "MAX_TURN_BYTES", 10_000)
    replies = await asyncio.gather(*(gate.chat(padding="x" * MIB) for _ in range(8)))
    assert {reply.status for reply in replies} == {200}


async def test_a_small_body_that_swells_is_held_to_the_budget(start_gate, vllm):
    gate = await start_gate(vllm, limits=SMALL_BUDGET)
    vllm.behaviour = do.held()
    body = {"input": [[1]] * 250, "padding": "max_length"}  # 4 MB of ids
    calls = [asyncio.create_task(gate.send("/v1/embeddings", json=body)) for _ in range(8)]
    assert {record["outcome"] for record in await gate.records(6)} == {"queue_full"}
    assert gate.metric("request_memory_bytes") <= 10 * MIB
    vllm.release()
    await asyncio.gather(*calls)


async def test_when_each_turn_has_time_for_one_request_all_are_served(gate, monkeypatch):
    monkeypatch.setattr(cpu, "TURN_SECONDS", -1)
    chats = [gate.begin() for _ in range(60)]
    await until(lambda: gate.proxy.front.memory.num_requests)
    for leaving in chats[::2]:
        leaving.cancel()
    assert {reply.status for reply in await asyncio.gather(*chats[1::2])} == {200}
