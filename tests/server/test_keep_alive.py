"""A silent request gets bytes, and then still ends as its client can understand."""

import json

import anthropic
import openai
import pytest

from tests.support import behaviours as do
from tests.support.gate import Reply, chat_body
from tests.support.waiting import until

QUICK = {"keep_alive_seconds": 0.02}
COMMENT = b": keep-alive\n\n"
ASKS = {"x-kvgate-keep-alive": "true"}


@pytest.fixture
def start_full(start_gate, vllm):
    """A proxy whose one place is taken until the mock is released."""

    async def start(timeouts=QUICK, **tenant):
        limits = {"max_concurrent": 1, **tenant}
        gate = await start_gate(vllm, timeouts=timeouts, tenant_defaults=limits)
        vllm.behaviour = do.held()
        gate.begin()
        await until(lambda: vllm.calls)
        return gate

    return start


async def test_a_queued_stream_is_kept_alive_and_then_answered(start_full, vllm):
    gate = await start_full()
    response = await gate.open(json=chat_body(stream=True))
    assert await response.content.readexactly(2 * len(COMMENT)) == 2 * COMMENT
    vllm.release()
    body = (await Reply.read(response)).body
    assert body.replace(COMMENT, b"") == do.token_event() * 5 + b"data: [DONE]\n\n"


async def test_tokens_that_the_client_does_not_see_are_silence_too(start_gate, vllm):
    gate = await start_gate(vllm, timeouts=QUICK)
    vllm.behaviour = do.generates(("a", 1), ("", 1), then="pause")
    async with await gate.open(json=chat_body(stream=True)) as response:
        await response.content.readuntil(b'"a"')
        await response.content.readuntil(COMMENT)


@pytest.mark.parametrize("seconds", [0, 60])
async def test_until_then_a_refusal_keeps_its_status(start_full, seconds):
    gate = await start_full({"keep_alive_seconds": seconds}, max_wait_seconds=0.1)
    reply = await gate.chat(stream=True)
    assert (reply.status, "Retry-After" in reply.headers) == (503, True)


async def test_after_it_the_official_clients_raise_the_refusal(start_full):
    gate = await start_full(max_wait_seconds=0.4)
    fields = {"model": "m", "stream": True}
    messages = chat_body()["messages"]
    async with (
        openai.AsyncOpenAI(base_url=f"{gate.url}/v1", api_key="k", max_retries=0) as client,
        anthropic.AsyncAnthropic(base_url=gate.url, api_key="k", max_retries=0) as claude,
    ):
        for call in (
            client.chat.completions.create(messages=messages, **fields),
            client.completions.create(prompt="hi", **fields),
            client.responses.create(input="hi", **fields),
            claude.messages.create(messages=messages, max_tokens=5, **fields),
        ):
            stream = await call
            with pytest.raises((openai.APIError, anthropic.APIError), match=r"Retry-After: \d"):
                await anext(stream)


async def test_a_refusal_of_vllms_becomes_an_event_too(start_full, vllm):
    gate = await start_full()
    response = await gate.open(json=chat_body(stream=True))
    vllm.script.append(do.status(400))
    vllm.release()
    error = (await Reply.read(response)).events[0]["error"]
    assert (error["message"], error["type"]) == ("The engine says no.", "invalid_request_error")


async def test_a_stream_that_has_had_only_keep_alives_can_still_move(start_vllm, start_gate):
    pair = [await start_vllm(behaviour=do.held(after=0)) for _ in range(2)]
    gate = await start_gate(*pair, timeouts=QUICK)
    response = await gate.open(json=chat_body(stream=True))
    await until(lambda: any(vllm.calls for vllm in pair))
    doomed, spare = sorted(pair, key=lambda vllm: not vllm.calls)
    spare.release()
    await doomed.kill()
    assert len((await Reply.read(response)).events) == 6
    assert (await gate.records(1))[0]["outcome"] == "ok"


@pytest.mark.parametrize(
    ("how", "status"),
    [(do.answer(), 200), (do.replies({"text": "x" * 900_000}), 200), (do.status(400), 400)],
    ids=["small", "large", "refused"],
)
async def test_a_plain_request_is_kept_alive_only_if_it_asks(start_full, vllm, how, status):
    gate = await start_full()
    ordinary, response = gate.begin(), await gate.open(json=chat_body(), headers=ASKS)
    assert await response.content.readexactly(3) == b"   "
    vllm.script += [how, how]
    vllm.release()
    reply, ordinary = await Reply.read(response), await ordinary
    line, _, body = reply.body.partition(b"\n")
    head = json.loads(line)
    assert (reply.outcome, head["status"], body) == ("pending", status, ordinary.body)
    assert (ordinary.status, ordinary.outcome) == (status, head["headers"]["x-kvgate-outcome"])


async def test_a_pending_refusal_has_its_status_and_its_hint(start_full):
    gate = await start_full(max_wait_seconds=0.4)
    line, _, body = (await gate.chat(headers=ASKS)).body.partition(b"\n")
    assert (json.loads(line)["status"], json.loads(body)["error"]["code"]) == (503, "queue_timeout")
    assert "retry-after" in json.loads(line)["headers"]
