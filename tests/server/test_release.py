"""A reservation lives exactly as long as its request."""

import asyncio

import pytest

from tests.support import behaviours as do
from tests.support.gate import Reply, chat_body, words
from tests.support.waiting import until


@pytest.fixture
async def gate(start_gate, vllm):
    """One request at a time, so that a leaked place would lock the next request out."""
    return await start_gate(vllm, tenant_defaults={"max_concurrent": 1})


async def assert_free_after(gate, vllm, outcome):
    await until(lambda: gate.metric("requests_total", outcome=outcome) == 1)
    vllm.release()
    assert (await gate.chat()).status == 200
    await gate.emptied()


async def test_leaving_while_counted_frees_everything(gate, vllm):
    vllm.tokenizes_up_to_bytes = 500
    num_counts = vllm.count("/tokenize")
    chat = gate.begin(words(500))
    await until(lambda: vllm.count("/tokenize") > num_counts)
    chat.cancel()
    await assert_free_after(gate, vllm, "client_closed")
    assert len(vllm.calls) == 1


async def test_a_queued_request_whose_client_left_is_never_sent(gate, vllm):
    vllm.behaviour = do.held()
    gate.begin("first")
    await until(lambda: vllm.calls)
    queued = gate.begin("second")
    await until(lambda: gate.num_waiting == 1)
    queued.cancel()
    await assert_free_after(gate, vllm, "client_closed")
    assert not any(b"second" in call.raw for call in vllm.calls)


@pytest.mark.parametrize(
    ("stream", "num_events"), [(False, 0), (True, 0), (True, 2)], ids=["plain", "prefill", "stream"]
)
async def test_leaving_while_running_aborts_the_request_in_vllm(gate, vllm, stream, num_events):
    vllm.behaviour = do.held(after=num_events)
    if num_events:
        (await gate.open(json=chat_body(stream=True))).close()
    else:
        chat = gate.begin(stream=stream)
        await until(lambda: vllm.calls)
        chat.cancel()
    await until(lambda: vllm.calls[0].aborted)
    await assert_free_after(gate, vllm, "client_closed")


@pytest.mark.parametrize(
    ("code", "status", "outcome"),
    [
        (400, 400, "upstream_refused"),
        (500, 502, "upstream_error"),
        (502, 502, "upstream_error"),
        (504, 504, "upstream_timeout"),
    ],
)
async def test_a_failure_of_vllm_frees_everything(gate, vllm, code, status, outcome):
    vllm.script.append(do.status(code))
    reply = await gate.chat()
    assert (reply.status, reply.outcome) == (status, outcome)
    await assert_free_after(gate, vllm, outcome)


@pytest.mark.parametrize("num_events", [0, 2])
async def test_a_stream_that_falls_silent_is_ended(start_gate, vllm, num_events):
    gate = await start_gate(
        vllm, tenant_defaults={"max_concurrent": 1}, timeouts={"silence_seconds": 0.3}
    )
    vllm.script.append(do.held(after=num_events))
    reply = await gate.chat(stream=True)
    error = reply.events[num_events] if num_events else reply.json
    assert (reply.status, error["error"]["code"]) == (
        200 if num_events else 504,
        "upstream_timeout",
    )
    await until(lambda: vllm.calls[0].aborted)
    await assert_free_after(gate, vllm, "upstream_timeout")


async def test_a_client_that_reads_nothing_is_dropped(start_gate, vllm):
    gate = await start_gate(
        vllm, tenant_defaults={"max_concurrent": 1}, timeouts={"client_write_seconds": 0.1}
    )
    vllm.script.append(do.floods())
    async with await gate.open(json=chat_body(stream=True)):
        await until(lambda: vllm.calls[0].aborted)
        await assert_free_after(gate, vllm, "client_closed")


async def test_a_place_is_held_until_the_last_byte(gate, vllm):
    vllm.script.append(do.held(after=2))
    first = await gate.open(json=chat_body(stream=True))
    second = gate.begin()
    await until(lambda: gate.num_waiting == 1)
    assert len(vllm.calls) == 1
    vllm.release()
    assert (await Reply.read(first)).events[-1] == "[DONE]"
    assert (await second).status == 200


async def test_a_fault_of_ours_is_a_500_that_frees_everything(gate, vllm, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("kvgate.gateway.job.upstream_body", None)
        reply = await gate.chat()
    assert (reply.status, reply.outcome) == (500, "internal_error")
    assert reply.headers["x-request-id"] in caplog.text
    caplog.clear()
    await assert_free_after(gate, vllm, "internal_error")


async def test_a_replica_that_is_removed_and_added_again_starts_from_zero(start_gate, vllm):
    gate = await start_gate(vllm)
    settings = gate.proxy.settings
    vllm.behaviour = do.held()
    chats = [gate.begin(stream=True) for _ in range(3)]
    await until(lambda: len(vllm.calls) == 3)
    gate.proxy.reconfigure(settings.model_copy(update={"upstreams": ()}))
    gate.proxy.reconfigure(settings)
    await gate.all_up()
    assert (gate.metric("requests_running"), gate.metric("kv_reserved_tokens")) == (3, 0)
    vllm.release()
    assert all(reply.events[-1] == "[DONE]" for reply in await asyncio.gather(*chats))
    assert (gate.metric("requests_running"), gate.metric("kv_reserved_tokens")) == (0, 0)
