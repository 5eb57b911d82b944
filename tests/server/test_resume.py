"""Answers that are paused, or moved off a replica that fails or is drained."""

import asyncio
import json

import pytest
from aiohttp import web

from kvgate.admission import scheduler
from kvgate.fleet import replicas
from tests.support import behaviours as do
from tests.support.gate import CHAT, Reply, chat_body, settings_for, words
from tests.support.scripted_model import CALL, SCRIPT, ScriptedModel
from tests.support.waiting import until

USAGE = {"stream": True, "stream_options": {"include_usage": True}}
TOOLS = [{"type": "function", "function": {"name": "write"}}]
LONG = "<think>|</think>|" + "|".join(f" w{index}" for index in range(3000))


def seen(reply):
    """All that a client makes of a reply, however it is divided into events."""
    if not reply.body.startswith(b"data:"):
        return reply.json
    *events, done = reply.events
    whole = {"done": done, "heads": {(each.get("id"), each.get("created")) for each in events}}
    for each in events:
        whole |= {key: each[key] for key in ("usage", "error") if key in each}
        for choice in each.get("choices", ()):
            delta = choice.get("delta", choice)
            found = {key: delta.get(key) for key in ("role", "reasoning", "content", "text")}
            found |= {key: choice.get(key) for key in ("finish_reason", "token_ids")}
            for call in delta.get("tool_calls", ()):
                found |= call["function"] | {"ids": [1] * ("id" in call)}
            for key, value in found.items():
                if value:
                    whole[key] = whole[key] + value if key in whole else value
    return whole


@pytest.fixture
def start_model(start_vllm):
    async def start(model, **options):
        return await start_vllm(model=model, behaviour=model.answer(), **options)

    return start


def cutting(model, num_events, **options):
    """Closes the connection after so many events."""

    async def behave(call):
        call.released.set()
        return await model.answer(cut_after=num_events, **options)(call)

    return behave


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {**USAGE, "tools": TOOLS}),
        (CHAT, {**USAGE, "return_token_ids": True}),
        (CHAT, {"stream": True, "max_tokens": 14}),
        (CHAT, {}),
        ("/v1/completions", {**USAGE, "prompt": "hi", "max_tokens": 99}),
        ("/v1/completions", {"prompt": "hi"}),
    ],
)
async def test_a_cut_after_any_event_does_not_show(start_model, start_gate, path, fields):
    model = ScriptedModel(SCRIPT + CALL * ("tools" in fields))
    gate = await start_gate(vllm := await start_model(model))
    body = {"model": "m", **fields} if "prompt" in fields else chat_body(**fields)
    body.setdefault("max_tokens", 99 if "messages" in body else 16)
    uncut = seen(await gate.send(path, json=body))
    num_events = min(body["max_tokens"], model.script.count("|") + 1) + 3
    for count in range(1, num_events + 1):
        vllm.script.append(cutting(model, count))
        assert seen(await gate.send(path, json=body)) == uncut, count
    first, *cut = await gate.records(num_events + 1)
    for line in cut:
        assert (line["outcome"], line["moves"], line["pauses"]) == ("ok", 1, 0)
        assert all(line[key] == first[key] for key in ("prompt_tokens", "output_tokens"))
    assert gate.metric("answers_resumed_total", after="move") == len(cut)
    assert gate.metric("recomputed_tokens_total") == sum(e["recomputed_tokens"] for e in cut) > 0
    await gate.emptied()


async def test_an_uncut_answer_is_as_the_script_says(start_model, start_gate):
    gate = await start_gate(await start_model(ScriptedModel()))
    streamed, plain = seen(await gate.chat(stream=True)), (await gate.chat()).json
    texts = {"reasoning": "Let me think.\n\nSo it is.", "content": "One two <b> three four five"}
    assert texts.items() < streamed.items()
    assert "token_ids" not in streamed
    assert plain["choices"][0]["message"] == {"role": "assistant", "refusal": None, **texts}
    assert (plain["object"], plain["usage"]["completion_tokens"]) == ("whole", 19)


async def test_an_answer_may_break_off_again_while_it_repeats(start_model, start_gate):
    model = ScriptedModel(SCRIPT + CALL)
    gate = await start_gate(vllm := await start_model(model))
    uncut = seen(await gate.chat(tools=TOOLS, **USAGE))
    vllm.script += [cutting(model, 23), cutting(model, 3)]
    assert seen(await gate.chat(tools=TOOLS, **USAGE)) == uncut


@pytest.mark.parametrize(("num_other", "is_whole"), [(2, True), (99, False)])
async def test_a_tool_call_is_never_finished_with_another(
    start_model, start_gate, num_other, is_whole
):
    model = ScriptedModel(SCRIPT + CALL)
    gate = await start_gate(vllm := await start_model(model))
    other = model.answer(script=SCRIPT + CALL.replace("{a", "{b"))
    vllm.script += [cutting(model, 22), *[other] * num_other]
    whole = seen(await gate.chat(tools=TOOLS, stream=True))
    assert (whole["arguments"], "error" in whole) == (
        ("{a:1}", False) if is_whole else ("{a", True)
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ["x"]},
        {"n": 2},
        {"presence_penalty": 0.5},
        {"frequency_penalty": 0.5},
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"regex": "a"}},
        {"tools": TOOLS, "tool_choice": "required"},
        {"logprobs": True},
        {"bad_words": ["a b"]},
        {"thinking_token_budget": 5},
        {"include_reasoning": False},
        {"a_field_of_a_later_release": 1},
    ],
    ids=lambda fields: [*fields][-1],
)
async def test_an_answer_with_state_is_not_continued(start_model, start_gate, fields):
    model = ScriptedModel()
    gate = await start_gate(vllm := await start_model(model))
    vllm.script.append(cutting(model, 13))
    assert "error" in seen(await gate.chat(stream=True, **fields))
    assert len(vllm.calls) == 1


@pytest.mark.parametrize("lacks", ["the flag", "permission"])
async def test_without_the_flag_or_permission_nothing_starts_again(start_model, start_gate, lacks):
    model = ScriptedModel(takes_ids=lacks != "the flag")
    tenants = {"t": {"api_keys": ["k"], "resume": lacks != "permission"}}
    gate = await start_gate(vllm := await start_model(model), tenants=tenants)
    vllm.script.append(cutting(model, 13))
    assert "error" in seen(await gate.chat(stream=True, key="k"))
    await gate.chat(key="k")
    assert [call.body.get("stream") for call in vllm.calls] == [True, None]
    assert gate.metric("upstream_resumes") == model.takes_ids


async def test_a_replica_that_has_lost_its_flag_unseen_repeats_nothing(start_model, start_gate):
    model = ScriptedModel()
    gate = await start_gate(vllm := await start_model(model))
    await gate.chat(stream=True)
    vllm.script += [cutting(model, 13), ScriptedModel(takes_ids=False).answer()]
    whole = seen(await gate.chat(stream=True))
    assert (whole["content"], "error" in whole) == ("One two", True)
    assert "--enable-prompt-token-ids" in gate.proxy.status().upstreams[0].resume_problem


async def test_a_parser_that_cannot_find_its_place_mislabels_nothing(start_model, start_gate):
    model = ScriptedModel(finds_phase=False)
    gate = await start_gate(vllm := await start_model(model))
    uncut = seen(await gate.chat(**USAGE))
    vllm.script.append(cutting(model, 17))
    assert seen(await gate.chat(**USAGE)) == uncut


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("how", ["killed", "hung", "engine dead"])
async def test_an_answer_outlives_its_replica(start_model, start_gate, how, stream):
    model = ScriptedModel()
    vllms = [await start_model(model), await start_model(model)]
    gate = await start_gate(*vllms, timeouts={"stall_seconds": 0.2 if how == "hung" else 30})
    uncut = seen(await gate.chat(stream=stream))

    async def fails(call):
        [vllm] = [each for each in vllms if call in each.calls]
        for each in vllms:
            each.script.clear()
        vllm.hung, vllm.probe_behaviour = how == "hung", do.status(500)
        if how == "killed":
            asyncio.get_running_loop().call_later(0.05, asyncio.ensure_future, vllm.kill())
        last, then = (do.error_event(500), "end") if how == "engine dead" else (b"", "die")
        return await model.answer(cut_after=13, last=last, then=then)(call)

    for each in vllms:
        each.script.append(fails)
    assert seen(await gate.chat(stream=stream)) == uncut
    assert sorted(gate.states)[1] == "up" != sorted(gate.states)[0]


async def test_an_error_of_a_sound_replica_ends_the_answer(start_model, start_gate):
    model = ScriptedModel()
    gate = await start_gate(vllm := await start_model(model))
    last = do.error_event(500) + b"data: [DONE]\n\n"
    vllm.script += [model.answer(cut_after=13, last=last, then="end")] * 2
    assert seen(await gate.chat(stream=True))["error"]["message"] == "The engine says no."
    assert ((await gate.chat()).status, len(vllm.calls)) == (502, 2)


@pytest.mark.parametrize("returns", [True, False])
async def test_an_answer_waits_a_while_for_its_only_replica(
    start_model, start_gate, monkeypatch, returns
):
    monkeypatch.setattr(scheduler, "STRANDED_CHECK_SECONDS", 30 if returns else 0.05)
    model = ScriptedModel()
    gate = await start_gate(vllm := await start_model(model))
    uncut = seen(await gate.chat(**USAGE))
    vllm.script.append(model.answer(cut_after=13))
    response = await gate.open(json=chat_body(**USAGE))
    await vllm.kill()
    if returns:
        await until(lambda: gate.metric("requests_paused"))
        await vllm.start()
    whole = seen(await Reply.read(response))
    assert whole == uncut if returns else whole["error"]["code"] == "upstream_unavailable"


async def test_an_answer_waits_for_the_probe_of_a_replica_that_returns(
    start_model, start_gate, monkeypatch
):
    monkeypatch.setattr(replicas, "_PROBE_WAIT_SECONDS", 0.001)
    model, may_answer = ScriptedModel(), asyncio.Event()
    gate = await start_gate(vllm := await start_model(model))
    await until(lambda: gate.metric("upstream_resumes"))
    uncut = seen(await gate.chat(**USAGE))
    vllm.script.append(model.answer(cut_after=13))
    response = await gate.open(json=chat_body(**USAGE))
    await vllm.kill()
    await until(lambda: gate.metric("requests_paused"))

    async def slowly(request):
        await may_answer.wait()
        return web.json_response({"prompt": ""})

    vllm.other_routes["/detokenize"] = slowly
    await vllm.start()
    await gate.all_up()
    vllm.other_routes.clear()
    may_answer.set()
    assert seen(await Reply.read(response)) == uncut


async def test_an_answer_that_kills_two_replicas_is_given_no_third(start_model, start_gate):
    model = ScriptedModel()
    vllms = [await start_model(model) for _ in range(3)]
    gate = await start_gate(*vllms)

    async def kills(call):
        [vllm] = [each for each in vllms if call in each.calls]
        asyncio.get_running_loop().call_later(0.05, asyncio.ensure_future, vllm.kill())
        return await model.answer(cut_after=5)(call)

    for each in vllms:
        each.behaviour = kills
    assert "error" in seen(await gate.chat(stream=True))
    assert sum(len(each.calls) for each in vllms) == 2


@pytest.mark.parametrize("stream", [True, False])
async def test_batch_work_is_paused_for_a_chat_and_billed_once(start_model, start_gate, stream):
    model = ScriptedModel(LONG)
    tenants = {name: {"api_keys": [name], "priority": name} for name in ("batch", "interactive")}
    vllm = await start_model(model, capacity_tokens=4096)
    gate = await start_gate(vllm, tenants=tenants)
    uncut = seen(await gate.chat(words(2500, "a"), key="batch", stream=stream, max_tokens=900))
    vllm.script += [model.answer(hold_after=9), model.answer(script=SCRIPT)]
    batch = gate.begin(words(2500), key="batch", stream=stream, max_tokens=900)
    await until(lambda: len(vllm.calls) == 2)
    chat = await gate.chat(words(2500, "c"), key="interactive", stream=True, max_tokens=99)
    assert (chat.status, vllm.calls[1].aborted) == (200, True)
    assert seen(await batch) == uncut
    [line] = [line for line in await gate.records(3) if line["pauses"]]
    assert (line["output_tokens"], line["cached_tokens"], line["moves"]) == (900, 0, 0)
    assert line["paused_ms"] > 0
    await gate.emptied()


async def test_a_drained_replica_is_emptied_of_what_can_move(start_model, start_gate, caplog):
    model = ScriptedModel(LONG)
    old, new = await start_model(model), await start_model(model)
    gate = await start_gate(old)
    kinds = [{"stream": True}, {}, {"tools": TOOLS}, {"stream": True, "stop": "x"}]
    uncut = [seen(await gate.chat(**kind)) for kind in kinds]
    old.calls.clear()
    old.script += [model.answer(hold_after=9)] * 2 + [model.answer(cut_after=0)]
    old.script.append(model.answer(hold_after=9))
    tasks = []
    for kind in kinds:
        tasks.append(gate.begin(**kind))
        await until(lambda: len(old.calls) == len(tasks))
    await until(
        lambda: any(e.has_begun and e.record.stream for e in gate.proxy.front.gateway.exchanges)
    )
    gate.proxy.reconfigure(settings_for({"url": old.url, "drain": True}, new))
    assert [seen(await task) for task in tasks[:3]] == uncut[:3]
    assert (await gate.chat()).status == 200
    assert (len(old.calls), gate.metric("upstream_draining_requests")) == (4, 1)
    assert "has drained" not in caplog.text
    old.calls[3].released.set()
    assert seen(await tasks[3]) == uncut[3]
    await until(lambda: f"{old.name} has drained" in caplog.text)
    assert json.loads((await gate.admin("/status")).body)["upstreams"][0]["num_running"] == 0
