"""Prompts and output limits against the model's window."""

import pytest

from tests.support.gate import chat_body, words
from tests.support.waiting import until


@pytest.fixture
async def vllm(start_vllm):
    return await start_vllm(window=65536, capacity_tokens=200_000)


async def test_a_limit_past_the_window_is_refused_and_an_exact_fit_passes(gate):
    assert (await gate.chat(words(10969), max_tokens=65536)).outcome == "context_length_exceeded"
    assert (await gate.chat(words(10969), max_tokens=54567)).status == 200


async def test_clamping_lowers_the_limit_and_says_so(start_gate, vllm):
    gate = await start_gate(vllm, on_context_overflow="clamp")
    reply = await gate.chat(words(10969), max_tokens=65536)
    assert reply.headers["x-kvgate-max-tokens"] == "54567"
    assert vllm.calls[0].body["max_tokens"] == 54567


async def test_an_overflow_is_a_400_that_agents_recognise(start_vllm, start_gate):
    vllm = await start_vllm(window=32768)
    reply = await (await start_gate(vllm)).chat(words(40000), max_tokens=1000, stream=True)
    assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")
    assert reply.message.startswith(
        "This model's maximum context length is 32768 tokens. "
        "The request needs 41000 (40000 prompt, 1000 output)."
    )
    assert vllm.calls == []


async def test_a_refusal_has_the_shape_of_the_api_called(gate):
    reply = await gate.send("/v1/messages?beta=true", json=chat_body(max_tokens=70_000))
    assert (reply.status, reply.json["type"]) == (400, "error")
    assert reply.outcome == "context_length_exceeded"


async def test_an_estimate_never_causes_a_400(start_vllm, start_gate):
    gate = await start_gate(await start_vllm(window=256))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert (await gate.chat([image] * 4, max_tokens=200)).status == 200
    assert gate.metric("count_mismatches_total") == 0


async def test_a_huge_prompt_being_counted_holds_up_nobody(gate, vllm):
    vllm.tokenizes_up_to_bytes = 1 << 20
    huge = gate.begin("word " * 1_000_000)
    await until(lambda: vllm.count("/tokenize"))
    assert (await gate.admin("/health")).status == 200
    assert (await gate.chat(stream=True)).events[-1] == "[DONE]"
    assert not huge.done()
