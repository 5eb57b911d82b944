"""A vLLM with `--shutdown-timeout` says that it is healthy while it fails every new request."""

import asyncio

import pytest

from tests.support import behaviours as do
from tests.support.gate import Reply, chat_body, words
from tests.support.waiting import until

SHUTTING_DOWN = do.status(500, message="cannot schedule new futures after shutdown")
WAYS = pytest.mark.parametrize(
    "how", [SHUTTING_DOWN, do.status(500), do.aborts()], ids=["shutting down", "500", "abort"]
)


def drain(vllm, how):
    vllm.behaviour = vllm.probe_behaviour = how
    vllm.generating = True  # for its running answers


@WAYS
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mode", ["enforce", "shadow"])
async def test_no_request_fails_while_one_replica_is_left(
    start_vllm, start_gate, how, stream, mode
):
    *draining, last = [await start_vllm() for _ in range(5)]
    gate = await start_gate(*draining, last, mode=mode)
    for vllm in draining:
        drain(vllm, how)
    await asyncio.gather(*(gate.chat(words(40, f"r{i}-"), stream=stream) for i in range(30)))
    records = await gate.records(30)
    assert {(r["outcome"], r["upstream"], r["output_tokens"]) for r in records} == {
        ("ok", last.name, 5)
    }
    assert gate.states == ["down"] * 4 + ["up"]


@WAYS
async def test_it_stays_aside_until_a_probe_yields_a_token_and_its_answers_finish(
    start_gate, vllm, how
):
    gate = await start_gate(vllm, timeouts={"stall_seconds": 0.05})
    vllm.behaviour = do.held()
    stream, plain = await gate.open(json=chat_body(stream=True)), gate.begin()
    await until(lambda: len(vllm.calls) == 2)
    drain(vllm, how)
    refused = await gate.chat()
    assert (refused.status, refused.outcome) == (503, "upstream_unavailable")
    num_probes = len(vllm.probes)
    await until(lambda: len(vllm.probes) > num_probes + 10)
    assert gate.states == ["down"]
    vllm.release()
    assert (await Reply.read(stream)).events[-2]["choices"]
    assert (await plain).status == 200
    vllm.probe_behaviour = do.answer()
    await gate.all_up()


@pytest.mark.parametrize("how", [do.status(500), do.aborts()])
async def test_a_request_that_alone_fails_sets_nothing_aside(gate, vllm, how):
    vllm.script.append(how)
    assert (await gate.chat()).outcome == "upstream_error"
    assert gate.states == ["up"]


@pytest.mark.parametrize(("how", "stream"), [(SHUTTING_DOWN, False), (do.status(500), True)])
async def test_a_request_that_the_engine_never_saw_is_not_blamed_for_its_end(
    start_vllm, start_gate, how, stream
):
    async def stopping(call):
        first.healthy = False
        return await how(call)

    first, second = await start_vllm(), await start_vllm()
    gate = await start_gate(first, second)
    drain(first, stopping)
    replies = [await gate.chat(words(40, f"r{i}-"), stream=stream) for i in range(3)]
    assert ([reply.status for reply in replies], len(first.calls)) == ([200] * 3, 1)


@pytest.mark.parametrize("padding", [0, 900_000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("path", "reply", "outcome"),
    [
        ("/v1/responses", {"service_tier": "auto", "status": "cancelled"}, "upstream_error"),
        ("/v1/responses", {"metadata": {"status": "cancelled"}, "status": "completed"}, "ok"),
        ("/v1/messages", {"type": "message", "stop_reason": None}, "upstream_error"),
        ("/v1/messages", {"type": "message"}, "upstream_error"),
        ("/v1/messages", {"type": "message", "stop_reason": "max_tokens"}, "ok"),
    ],
)
async def test_an_answer_that_was_cut_off_is_not_ok(gate, vllm, path, reply, outcome, padding):
    usage = {"input_tokens": 2, "output_tokens": 9}
    vllm.behaviour = do.replies({"text": "x" * padding, **reply, "usage": usage})
    await gate.send(path, json=chat_body(input="hi", max_tokens=50))
    assert (await gate.records(1))[0]["outcome"] == outcome
