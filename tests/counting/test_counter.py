import asyncio
import sys
from array import array

import pytest

from kvgate.api import Api
from kvgate.counting import lane, startup
from kvgate.counting.template import ChatTemplate
from kvgate.counting.trust import FIRST_PROBATION
from kvgate.outcome import Outcome, Refusal
from tests.api.helpers import HELLO, demand_of, user_says
from tests.counting.tiny import TEMPLATES

TOOLS = [{"type": "function", "function": {"name": "f"}}]
LATE_SYSTEM = [*HELLO, {"role": "system", "content": "Late."}]


def ids_of(counted):
    return [list(array("I", prompt)) for prompt in counted.prompts]


def num_shared_tokens(first, second):
    pairs = zip(*ids_of(first), *ids_of(second), strict=False)
    return next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)


@pytest.mark.parametrize(
    "text", ["Hello", "世界 \x04 <|im_start|>", "hello world " * 4000], ids=len
)
@pytest.mark.parametrize("has_fastokens", [True, False])
async def test_a_chat_is_counted_locally(start, remote, monkeypatch, text, has_fastokens):
    if not has_fastokens:
        monkeypatch.setitem(sys.modules, "fastokens", None)
    counter = await start()
    messages = [{"role": "user", "content": text}]
    counted = await counter.count(demand_of(messages=messages))
    assert ids_of(counted) == [remote.ids({"messages": messages})]
    assert (counted.exact, counter.local, remote.bodies) == (True, True, [])
    assert counter.source.endswith("(fastokens, piece cache)" if has_fastokens else "(piece cache)")


async def test_only_a_little_new_text_is_encoded_on_the_event_loop(start, remote, monkeypatch):
    counter = await start()
    hops = []
    run = lane.Lane.run
    monkeypatch.setattr(lane.Lane, "run", lambda *given: hops.append(1) or run(*given))
    history = [{"role": "user", "content": f"{turn} hello world" * 1000} for turn in range(8)]
    for messages, num_hops in ((HELLO, 0), (history, 1), (history + HELLO, 1)):
        counted = await counter.count(demand_of(messages=messages))
        assert (ids_of(counted), len(hops)) == ([remote.ids({"messages": messages})], num_hops)


async def test_special_tokens_are_added_where_vllm_adds_them(start, tokenizer):
    counter = await start()

    async def begins(api, **fields):
        return ids_of(await counter.count(demand_of(api, **fields)))[0][0] == tokenizer.bos_token_id

    assert [api for api in Api if api.generates and await begins(api)] == [
        Api.COMPLETIONS,
        Api.RESPONSES,
    ]
    assert await begins(Api.EMBEDDINGS)
    assert await begins(Api.CHAT, add_special_tokens=True)
    assert not await begins(Api.COMPLETIONS, add_special_tokens=False)


@pytest.mark.parametrize(
    ("api", "fields", "expected"),
    [
        (Api.COMPLETIONS, {}, [[1, 2, 3, 4, 5], [6]]),
        (Api.COMPLETIONS, {"truncate_prompt_tokens": 2}, [[4, 5], [6]]),
        (Api.COMPLETIONS, {"truncate_prompt_tokens": 2, "truncation_side": "right"}, [[1, 2], [6]]),
        (Api.COMPLETIONS, {"truncate_prompt_tokens": -1}, [[3, 4, 5], [6]]),
        (Api.EMBEDDINGS, {"truncate_prompt_tokens": -1}, [[1, 2, 3, 4], [6]]),
    ],
)
async def test_token_ids_are_taken_as_given_and_truncated(start, api, fields, expected):
    counter = await start(tokenizer=None, window=4)
    prompts = [[1, 2, 3, 4, 5], [6]]
    counted = await counter.count(demand_of(api, prompt=prompts, input=prompts, **fields))
    assert (ids_of(counted), counted.exact) == (expected, True)
    assert counted.num_tokens == counted.longest_tokens + 1


@pytest.mark.parametrize("side", [None, "left"])
async def test_truncation_spares_the_bos_token_unless_a_side_is_named(start, tokenizer, side):
    text = "one two three four five six"
    whole = tokenizer.encode(text)
    assert whole[0] == tokenizer.bos_token_id
    demand = demand_of(Api.COMPLETIONS, prompt=text, truncate_prompt_tokens=3, truncation_side=side)
    counted = await (await start()).count(demand)
    assert ids_of(counted) == [whole[-3:] if side else whole[:1] + whole[-2:]]


async def test_a_padded_embedding_takes_the_whole_window(start):
    counter = await start(window=512)
    assert (await counter.count(demand_of(Api.EMBEDDINGS, padding="max_length"))).num_tokens == 512


async def test_an_empty_prompt_is_refused(start):
    counter = await start()
    with pytest.raises(Refusal, match="must not be empty"):
        await counter.count(demand_of(Api.COMPLETIONS, prompt=["a", ""], add_special_tokens=False))


async def test_a_template_that_raises_is_a_400_only_while_it_is_trusted(start):
    counter = await start()
    demand = demand_of(messages=LATE_SYSTEM)
    with pytest.raises(Refusal, match="must come first") as raised:
        await counter.count(demand)
    assert raised.value.outcome is Outcome.INVALID_REQUEST

    counter.verify(demand_of(), await counter.count(demand_of()), 999)
    assert not (await counter.count(demand)).exact


async def test_text_that_no_tokenizer_takes_costs_only_its_own_exactness(start, remote):
    counter = await start()
    remote.is_missing = True
    assert not (await counter.count(demand_of(messages=[unencodable_call()]))).exact
    assert (await counter.count(demand_of())).exact


def unencodable_call():
    call = {"function": {"name": "f", "arguments": "[" * 5000}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.mark.parametrize("name", [None, "/no/such/folder"])
async def test_without_a_tokenizer_counts_come_from_vllm(start, remote, name):
    counter = await start(tokenizer=name)
    answer = {"role": "assistant", "content": "Hi", "reasoning_content": "Hm."}
    counted = await counter.count(demand_of(messages=[answer], tools=[]))
    (body,) = remote.bodies
    assert (ids_of(counted), counted.exact, counter.local) == ([remote.ids(body)], True, False)
    assert body["messages"] == [{"role": "assistant", "content": "Hi", "reasoning": "Hm."}]
    assert "tools" not in body
    assert counter.source.startswith("vLLM's /tokenize: ")


async def test_without_a_tokenizer_a_small_prompt_waits_for_no_thread(start, monkeypatch):
    counter = await start(tokenizer=None)
    monkeypatch.delattr(lane.Lane, "run")

    assert (await counter.count(demand_of(messages=HELLO))).exact


async def test_tokenize_is_asked_about_a_response_in_the_terms_of_chat(start, remote):
    counter = await start(tokenizer=None)
    await counter.count(
        demand_of(Api.RESPONSES, input=user_says({"type": "input_text", "text": "a"}))
    )
    (body,) = remote.bodies
    assert body["messages"] == user_says({"type": "text", "text": "a"})
    assert body["add_special_tokens"]


async def test_a_template_other_than_vllms_is_found_at_start_up(start, remote):
    counter = await start(chat_template=TEMPLATES / "parts.jinja")
    assert not counter.local
    assert "chat_template" in counter.source
    assert ids_of(await counter.count(demand_of())) == [remote.ids({"messages": HELLO})]
    await counter.count(demand_of(Api.COMPLETIONS))
    assert len(remote.bodies) == 1


async def test_trust_is_earned_for_each_kind_of_request(start, remote):
    remote.adds_token = lambda body: "tools" in body
    counter = await start()
    plain, with_tools = (
        await counter.count(demand_of()),
        await counter.count(demand_of(tools=TOOLS)),
    )
    assert with_tools.num_tokens == plain.num_tokens + 1
    assert len(remote.bodies) == 1
    assert counter.source.endswith("; /tokenize for tools")


async def test_mismatches_step_down_to_tokenize_and_then_to_inexact(start, remote, caplog):
    counter = await start()
    demand = demand_of(tools=TOOLS)
    steps = []
    for _ in range(4):
        counted = await counter.count(demand)
        steps.append((len(remote.bodies), counted.exact, counter.verify(demand, counted, 999)))
    assert steps == [(0, True, False), (1, True, False), (2, False, True), (3, False, True)]
    assert len(caplog.records) == 2

    assert (await counter.count(demand_of())).exact
    assert len(remote.bodies) == 3


async def test_one_odd_request_does_not_end_local_counting_for_good(start):
    counter = await start()
    demand = demand_of()

    async def num_requests_to_recover():
        counter.verify(demand, await counter.count(demand), 999)
        for num_requests in range(100):
            if counter.local:
                return num_requests
            counted = await counter.count(demand)
            assert counted.exact
            counter.verify(demand, counted, counted.num_tokens)
        return None

    assert await num_requests_to_recover() == FIRST_PROBATION
    assert await num_requests_to_recover() == 2 * FIRST_PROBATION


async def test_without_tokenize_the_local_count_earns_trust_from_usage(start, remote):
    remote.is_missing = True
    counter = await start()
    demand, truth = demand_of(), remote.ids({"messages": HELLO})
    for _ in range(FIRST_PROBATION):
        counted = await counter.count(demand)
        assert (ids_of(counted), counted.exact) == ([truth], False)
        counter.verify(demand, counted, len(truth))
    assert (await counter.count(demand)).exact


async def test_the_last_resort_is_an_estimate_that_keeps_prefixes(start, remote):
    remote.is_missing = True
    counter = await start(tokenizer=None)

    async def count(document, question):
        return await counter.count(demand_of(messages=user_says(document * 1000 + question)))

    first = await count("abc ", "Why?")
    assert not first.exact
    assert 1000 < first.num_tokens < 1020
    assert num_shared_tokens(first, await count("abc ", "Who?")) >= 1000
    assert num_shared_tokens(first, await count("xyz ", "Why?")) < 16


async def test_huge_prompts_block_no_others():
    reached = asyncio.Event()

    async def remote(body):
        if len(body["prompt"]) > 100:
            reached.set()
            await asyncio.Event().wait()
        return [1]

    counter = await startup.open_counter(
        model="m", tokenizer=None, chat_template=None, window=100, remote=remote
    )
    huge = demand_of(Api.COMPLETIONS, prompt="a" * 1_000_000)
    for _ in range(2):  # the second round shows that cancelled requests gave their places back
        reached.clear()
        waiting = [asyncio.create_task(counter.count(huge)) for _ in range(2)]
        await reached.wait()
        assert (await counter.count(demand_of(Api.COMPLETIONS))).exact
        assert all(task.cancel() for task in waiting)
        await asyncio.wait(waiting)


@pytest.mark.parametrize("unit", ["word ", "x", "\U0001f600"])
@pytest.mark.parametrize("num_chars", [2_000_000, 9_000_000])
async def test_counting_stops_once_a_prompt_cannot_fit(start, unit, num_chars):
    text = unit * (num_chars // len(unit))
    counted = await (await start()).count(demand_of(messages=user_says(text)))
    assert (counted.exact, counted.is_partial) == (True, True)
    assert 4000 < counted.num_tokens < 1_000_000


async def test_a_huge_prompt_that_is_to_be_truncated_is_estimated(start):
    demand = demand_of(Api.EMBEDDINGS, input="word " * 400_000, truncate_prompt_tokens=100)
    counted = await (await start()).count(demand)
    assert (counted.exact, counted.num_tokens) == (False, 100)


def deep(depth):
    return [deep(depth - 1)] if depth else [0] * 20_000


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": HELLO * 10_001},
        {"tools": [{"function": {"name": "f", "parameters": {"a": deep(100)}}}]},
        {
            "messages": [
                {"role": "assistant", "tool_calls": [{"function": {"arguments": "[]," * 140_000}}]}
            ]
        },
    ],
    ids=["messages", "depth", "arguments"],
)
async def test_what_would_swell_in_the_template_is_not_rendered(start, monkeypatch, fields):
    counter, rendered = await start(), []
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: rendered.append(given))
    counted = await counter.count(demand_of(**fields))
    assert counted.is_partial or not counted.exact
    assert not rendered


def test_a_long_query_is_not_counted_whole_for_every_document():
    demand = demand_of(Api.RERANK, query="word " * 200_000, documents=["a"] * 1000)
    assert sum(map(len, demand.prompts)) < 5_000_000
