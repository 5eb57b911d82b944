"""A bill is what vLLM did, and a guess may delay a request but never ends it."""

import asyncio
import base64
import struct
import zlib
from datetime import date

import pytest
from aiohttp import web

from kvgate.tenancy.usage import keeper_for
from tests.support import behaviours as do
from tests.support.gate import chat_body, words
from tests.support.waiting import until

KEY = "sk-t"


@pytest.fixture
def start(start_gate, vllm, tmp_path):
    def start(extra_routes=(), **tenant):
        tenants = {"t": {"api_keys": [KEY], **tenant}}
        return start_gate(vllm, tenants=tenants, state_dir=tmp_path, extra_routes=extra_routes)

    return start


async def kept(gate, num_requests):
    """The rows of `kvgate usage`, by member."""
    keeper = keeper_for(gate.proxy.settings)
    while True:
        rows = {row.member: counts async for row, counts in keeper.rows(date.min, date.max)}
        if sum(counts.requests for counts in rows.values()) >= num_requests:
            await keeper.close()
            return rows
        await asyncio.sleep(0.05)


async def stopped(gate, num_events, path="/v1/chat/completions", **body):
    """The record of a stream whose client leaves after so many events."""
    before = gate.log_text.count("\n")
    response = await gate.open(path, json=body or chat_body(words(50), stream=True), key=KEY)
    for _ in range(num_events):
        await response.content.readuntil(b"\n\n")
    response.close()
    record = (await gate.records(before + 1))[-1]
    return record["prompt_tokens"], record["output_tokens"], record["usage_estimated"]


def picture(seed, width=64, height=64):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    png = (
        b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"%d" % seed
    )
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def video(seed):
    data = base64.b64encode(b"%08d" % seed * 500).decode()
    return {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{data}"}}


async def test_a_stopped_stream_is_billed_its_tokens_whatever_came_before(start, vllm):
    gate = await start()
    vllm.behaviour = do.generates(("x" * 9000, 3000))
    for number in range(10):
        await gate.chat(words(9, f"a{number}-"), key=KEY, stream=True)
    await gate.records(10)
    vllm.behaviour = do.generates(*[("a", 1)] * 500, ("", 2), ("many", 30), then="pause")
    assert await stopped(gate, 502) == (50, 532, False)


async def test_running_usage_stands_in_where_there_are_no_ids(start, vllm):
    gate = await start()
    vllm.behaviour = do.generates(("", 400), ("Yes", 1), then="pause")
    body = chat_body(words(50), stream=True, include_reasoning=False)
    assert await stopped(gate, 2, **body) == (50, 401, False)


async def test_the_text_is_counted_where_an_api_tells_nothing(start, vllm):
    gate = await start()
    delta = b"event: response.output_text.delta\n" + do.event(
        {"type": "response.output_text.delta", "delta": words(40) + '\n"quoted" '}
    )
    vllm.behaviour = do.streams(*[delta] * 3, then="pause")
    body = {"input": words(50), "stream": True}
    assert (await stopped(gate, 3, "/v1/responses", **body))[1:] == (123, True)


@pytest.mark.parametrize("fields", [{}, {"include_reasoning": False}])
@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"return_token_ids": True},
        {"stream_options": {"include_usage": True}},
        {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    ],
)
@pytest.mark.parametrize("mode", ["enforce", "shadow"])
async def test_a_client_sees_the_stream_that_it_asked_for(start, vllm, mode, asked, fields):
    gate = await start(mode=mode)
    vllm.behaviour = do.generates(("", 1), ("a", 1), ("", 2), ('"token_ids":[1]', 5), ("b", 1))
    body = chat_body(stream=True, **asked, **fields)
    direct = await gate.session.post(f"{vllm.url}/v1/chat/completions", json=body)
    assert (await gate.send(json=body, key=KEY)).body == await direct.read()
    (record,) = await gate.records(1)
    assert (record["output_tokens"], record["usage_estimated"]) == (10, False)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_that_vllm_never_reached_is_not_billed(start, vllm, stream):
    gate = await start()
    vllm.behaviour = do.held(after=0)
    chat = gate.begin(words(500), key=KEY, stream=stream)
    await until(lambda: vllm.calls)
    chat.cancel()
    (record,) = await gate.records(1)
    assert (record["prompt_tokens"], record["output_tokens"]) == (0, 0)


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
async def test_a_stream_that_opens_with_a_refusal_is_not_billed(start, vllm, mode):
    gate = await start(mode=mode)
    vllm.behaviour = do.streams(do.error_event(400), b"data: [DONE]\n\n")
    assert b"says no" in (await gate.chat(key=KEY, stream=True)).body
    assert (await gate.records(1))[0]["prompt_tokens"] == 0


async def test_our_own_figure_for_cached_tokens_is_marked(start):
    gate = await start()
    for _ in range(2):
        await gate.chat(words(100), key=KEY)
    records = await gate.records(2)
    assert [(r["cached_tokens"], r["usage_estimated"]) for r in records] == [(0, False), (96, True)]
    assert (await kept(gate, 2))[""].estimated_requests == 1


async def test_small_images_are_served_under_a_budget_that_they_fit(start, vllm):
    gate = await start(tokens_per_day=3000)
    vllm.behaviour = do.answer(prompt_tokens=346)
    assert (await gate.chat([picture(seed) for seed in range(5)], key=KEY)).status == 200


@pytest.mark.parametrize("num_before", [0, 3])
async def test_large_media_at_once_pass_a_budget_by_one_request_at_most(
    start_vllm, start_gate, tmp_path, num_before
):
    vllm = await start_vllm(window=32_768, capacity_tokens=1 << 20)
    vllm.behaviour = do.answer(prompt_tokens=12_000)
    tenants = {"t": {"api_keys": [KEY], "tokens_per_day": 100_000}}
    gate = await start_gate(vllm, tenants=tenants, state_dir=tmp_path)
    for seed in range(num_before):
        await gate.chat([video(seed)], key=KEY)
    replies = await asyncio.gather(*(gate.chat([video(100 + i)], key=KEY) for i in range(30)))
    assert {reply.outcome for reply in replies} == {"ok", "budget_exceeded"}
    assert 100_000 - 12_005 < len(vllm.calls) * 12_005 <= 100_000 + 12_005


async def test_a_budget_that_is_spent_during_a_wait_ends_that_wait(start, vllm):
    gate = await start(tokens_per_day=5000, max_concurrent=1)
    vllm.behaviour = do.answer(hold_after=0, prompt_tokens=6000)
    first = gate.begin(key=KEY, max_tokens=5)
    await until(lambda: vllm.calls)
    second = gate.begin(key=KEY, max_tokens=5)
    await until(lambda: gate.num_waiting)
    vllm.release()
    assert [(await each).outcome for each in (first, second)] == ["ok", "budget_exceeded"]
    await gate.emptied()


async def test_a_cached_prompt_reserves_only_what_it_will_cost(start_vllm, start_gate):
    tenant = {"api_keys": [KEY], "tokens_per_minute": 10_000, "cached_token_weight": 0}
    gate = await start_gate(await start_vllm(window=16_384), tenants={"t": tenant})
    for turn in range(5):
        assert (await gate.chat(words(6000 + 200 * turn), key=KEY, max_tokens=20)).status == 200


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"logit_bias": {"7": 5}}, 200),
        ({"ignore_eos": True, "stop": ["."]}, 200),
        ({"min_tokens": 50}, 200),
        ({"ignore_eos": True}, 400),
        ({"min_tokens": 2500}, 400),
    ],
)
@pytest.mark.parametrize("limit", [{"tokens_per_minute": 2000}, {"max_kv_share": 0.03}])
async def test_only_a_certain_answer_can_be_too_long_for_a_tenant(start, limit, fields, status):
    gate = await start(**limit)
    if "max_kv_share" in limit and fields == {"min_tokens": 2500}:
        fields = {"min_tokens": 3000}
    assert (await gate.chat(key=KEY, max_tokens=3000, **fields)).status == status


@pytest.mark.parametrize("limit", [{"tokens_per_day": 20_000}, {"requests_per_minute": 10}])
async def test_shadow_mode_keeps_every_stream_with_its_member(start, vllm, limit):
    gate = await start(mode="shadow", **limit)
    vllm.behaviour = do.generates(("text", 990))
    for number in range(50):
        await gate.chat(words(10, f"s{number}-"), key=KEY, stream=True, user=f"u{number}")
    assert await kept(gate, 50) == {f"u{number}": (1, 10, 0, 990, 0) for number in range(50)}
    assert any(record["would_refuse"] for record in await gate.records(50))


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
async def test_another_route_is_billed_what_its_reply_reports(start, vllm, mode):
    async def generate(request):
        return web.json_response({"usage": {"input_tokens": 900, "output_tokens": 200}})

    async def transcribe(request):
        return web.json_response({"usage": {"type": "duration", "seconds": 3}})

    vllm.other_routes = {"/generate": generate, "/transcribe": transcribe}
    gate = await start(["/generate", "/transcribe"], mode=mode, tokens_per_day=1000)
    for name, path, method in (
        ("stored", "/generate", "GET"),
        ("audio", "/transcribe", "POST"),
        ("text", "/generate", "POST"),
    ):
        reply = await gate.send(path, method, key=KEY, headers={"x-kvgate-user": name})
        assert reply.status == 200
    assert await kept(gate, 3) == {
        "stored": (1, 0, 0, 0, 0),
        "audio": (1, 0, 0, 0, 1),
        "text": (1, 900, 0, 200, 0),
    }
    outcome = (await gate.send("/generate", key=KEY)).outcome
    assert outcome == ("ok" if mode == "shadow" else "budget_exceeded")


async def test_another_route_counts_against_max_concurrent(start, vllm):
    entered, may_end = asyncio.Event(), asyncio.Event()

    async def generate(request):
        entered.set()
        await may_end.wait()
        return web.json_response({})

    vllm.other_routes = {"/generate": generate}
    gate = await start(["/generate"], max_concurrent=1, max_wait_seconds=0)
    running = asyncio.create_task(gate.send("/generate", key=KEY))
    await entered.wait()
    others = await gate.send("/generate", key=KEY), await gate.chat(key=KEY)
    may_end.set()
    assert [each.outcome for each in (await running, *others)] == ["ok", *["queue_timeout"] * 2]
    assert (await gate.chat(key=KEY)).status == 200


@pytest.mark.parametrize(("default", "sent"), [(2048, 2048), (3500, 3000), (None, 3000)])
async def test_a_cap_never_raises_the_models_own_limit(start, vllm, default, sent):
    vllm.default_max_tokens = default
    gate = await start(max_output_tokens=3000)
    assert (await gate.chat(key=KEY)).headers["x-kvgate-max-tokens"] == str(sent)
    await gate.chat(key=KEY, max_tokens=4000)
    assert [call.body["max_tokens"] for call in vllm.calls] == [sent, 3000]
