"""A job, a real proxy and a mock vLLM: long silences, and answers that vLLM cuts off."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from kvgate.batch import server
from kvgate.gateway import watchdog
from tests.batch.helpers import KEY, line, lines
from tests.support import behaviours as do
from tests.support.gate import Gate, settings_for
from tests.support.mock_vllm import MockVllm
from tests.support.waiting import until


@pytest.fixture
async def vllm():
    vllm = await MockVllm().start()
    yield vllm
    await vllm.kill()


@pytest.fixture
async def gate(vllm, monkeypatch):
    monkeypatch.setattr(watchdog, "SWEEP_SECONDS", 0.01)
    tenants = {"night": {"api_keys": [KEY], "priority": "batch", "max_concurrent": 2}}
    settings = settings_for(vllm, tenants=tenants, timeouts={"keep_alive_seconds": 0.02})
    async with AsyncExitStack() as stack:
        gate = await Gate.start(stack, settings)
        await gate.all_up()
        yield gate


async def test_lines_that_wait_or_run_in_silence_are_kept_alive(files, vllm, gate, monkeypatch):
    outcomes, real_head = [], server.real_head

    def watch(response):
        outcomes.append(response.headers["x-kvgate-outcome"])
        return real_head(response)

    monkeypatch.setattr(server, "real_head", watch)
    files.write(lines(20))
    vllm.behaviour = do.held()
    running = asyncio.create_task(files.run(gate.url))
    await until(lambda: outcomes.count("pending") == 20)
    vllm.release()
    rows = await running
    files.assert_all_answered(20)
    assert all(row["response"]["request_id"] and row["response"]["body"]["usage"] for row in rows)
    assert len(vllm.calls) == 20
    await until(lambda: gate.metric("tokens_total", kind="output") == 20 * do.NUM_OUTPUT_TOKENS)


def chat(text, is_cut):
    reason = "abort" if is_cut else "stop"
    choice = {"message": {"content": text}, "finish_reason": reason, "stop_reason": None}
    return {"object": "chat.completion", "choices": [choice]}


def response(text, is_cut):
    output = [{"content": [{"text": text}], "status": "completed", "type": "message"}]
    status = "cancelled" if is_cut else "completed"
    return {"object": "response", "output": output, "service_tier": "auto", "status": status}


def message(text, is_cut):
    reply = {"id": "1", "type": "message", "role": "assistant", "content": [{"text": text}]}
    ending = {"model": "m", "stop_reason": None if is_cut else "end_turn"}
    return reply | ending | {"usage": {"input_tokens": 1, "output_tokens": 1}}


def message_without_nulls(text, is_cut):
    return {name: value for name, value in message(text, is_cut).items() if value is not None}


@pytest.mark.parametrize("text", ["short", "long " * 200_000], ids=["short", "long"])
@pytest.mark.parametrize(
    ("url", "reply"),
    [
        ("/v1/chat/completions", chat),
        ("/v1/responses", response),
        ("/v1/messages", message),
        ("/v1/messages", message_without_nulls),
    ],
)
async def test_an_answer_that_was_cut_off_runs_again(files, vllm, gate, url, reply, text):
    item = line("r0", url=url, max_tokens=9)
    if reply is response:
        item["body"]["input"] = item["body"].pop("messages")
    files.write([item])
    vllm.script += [do.replies(reply(text, is_cut)) for is_cut in (True, False)]
    (row,) = await files.run(gate.url)
    assert (row["error"], row["response"]["body"] == reply(text, False)) == (None, True)
    assert await files.run(gate.url) == [row]
    assert len(vllm.calls) == 2
