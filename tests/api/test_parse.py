from array import array

import pytest

from kvgate.api import Api, FieldPolicy, Trait
from kvgate.outcome import Outcome
from tests.api.helpers import HELLO, demand_of, forwarded, refusal_of, user_says


@pytest.mark.parametrize(
    ("given", "read"), [("100", 100), (" 100.0 ", 100), (100.0, 100), (True, 1), ("1_000", 1000)]
)
def test_a_lax_integer_is_forwarded_as_it_was_read(given, read):
    demand = demand_of(max_tokens=given)
    assert demand.max_tokens == read
    assert repr(forwarded(demand)["max_tokens"]) == repr(read)


@pytest.mark.parametrize(
    ("given", "read"), [("TRUE", True), (1, True), ("off", False), ("0", False)]
)
def test_a_lax_boolean_is_forwarded_as_it_was_read(given, read):
    demand = demand_of(stream=given)
    assert demand.stream is read
    assert forwarded(demand)["stream"] is read


@pytest.mark.parametrize(
    ("api", "fields", "param"),
    [
        (Api.CHAT, {"max_tokens": 1.5}, "max_tokens"),
        (Api.CHAT, {"max_tokens": "many"}, "max_tokens"),
        (Api.CHAT, {"max_tokens": 0}, "max_tokens"),
        (Api.CHAT, {"max_tokens": 10**30}, "max_tokens"),
        (Api.CHAT, {"max_tokens": 5, "min_tokens": 6}, "min_tokens"),
        (Api.CHAT, {"n": -1}, "n"),
        (Api.CHAT, {"stream": "maybe"}, "stream"),
        (Api.CHAT, {"stream": []}, "stream"),
        (Api.CHAT, {"model": 4}, "model"),
        (Api.CHAT, {"cache_salt": ""}, "cache_salt"),
        (Api.CHAT, {"messages": []}, "messages"),
        (Api.CHAT, {"messages": "Hello"}, "messages"),
        (Api.CHAT, {"messages": [*HELLO, {"content": "x"}]}, "messages[1].role"),
        (Api.CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (Api.CHAT, {"tools": [{"function": {}}]}, "tools[0].function.name"),
        (Api.CHAT, {"continue_final_message": True}, "continue_final_message"),
        (Api.COMPLETIONS, {"prompt": ""}, "prompt"),
        (Api.COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (Api.COMPLETIONS, {"prompt": [[1], 2]}, "prompt"),
        (Api.COMPLETIONS, {"prompt": [-1]}, "prompt"),
        (Api.COMPLETIONS, {"prompt": [2**40]}, "prompt"),
        (Api.EMBEDDINGS, {"messages": HELLO}, "input"),
        (Api.RESPONSES, {"input": None}, "input"),
        (Api.MESSAGES, {"max_tokens": None}, "max_tokens"),
        (Api.TOKENIZE, {"prompt": ["a"]}, "prompt"),
        (Api.DETOKENIZE, {"tokens": ["a"]}, "tokens"),
    ],
)
def test_a_malformed_field_is_named(api, fields, param):
    refusal = refusal_of(api, **fields)
    assert (refusal.outcome, refusal.param) == (Outcome.INVALID_REQUEST, param)
    assert param in refusal.message


def test_each_api_reads_its_own_output_limit():
    assert demand_of(max_tokens=9, max_completion_tokens=5).max_tokens == 5
    assert demand_of(max_tokens=9, max_completion_tokens=None).max_tokens == 9
    assert demand_of(Api.COMPLETIONS, max_completion_tokens=5).max_tokens is None
    assert demand_of(Api.RESPONSES, max_tokens=9, max_output_tokens=5).max_tokens == 5


def test_an_echo_may_ask_for_no_output():
    demand = demand_of(Api.COMPLETIONS, echo=True, max_tokens=0)
    assert (demand.max_tokens, forwarded(demand)["max_tokens"]) == (1, 0)


def test_prompts_come_in_four_shapes():
    def prompts(given):
        return demand_of(Api.COMPLETIONS, prompt=given).prompts

    ids = array("I", [7, 8]).tobytes()
    assert prompts("a") == ["a"]
    assert prompts(["1", "2"]) == ["1", "2"]
    assert prompts([7, 8]) == [ids]
    assert prompts([[7, 8], [7, 8]]) == [ids, ids]


def test_sequences_are_prompts_times_choices_and_are_capped():
    policy = FieldPolicy(max_sequences=6)
    assert demand_of(Api.COMPLETIONS, policy, prompt=["a", "b"], n=3).n == 3
    assert demand_of(n=4, use_beam_search=True).n == 4
    assert demand_of(n=2, best_of=4).n == 2  # vLLM ignores it
    assert "8 sequences" in refusal_of(Api.COMPLETIONS, policy, prompt=["a", "b"], n=4).message


@pytest.mark.parametrize(
    ("fields", "forced"),
    [
        ({}, False),
        ({"ignore_eos": "false", "logit_bias": {}, "min_tokens": 1}, False),
        ({"ignore_eos": "true"}, True),
        ({"min_tokens": 500}, True),
        ({"min_tokens": 4, "max_tokens": 4}, True),
        ({"logit_bias": {"2": -100}}, True),
        ({"allowed_token_ids": [5]}, True),
    ],
)
def test_output_that_cannot_end_by_itself_is_forced(fields, forced):
    assert demand_of(**fields).forced_output is forced


def test_scoring_the_prompt_skips_the_cache():
    assert demand_of().reads_cache
    assert not demand_of(prompt_logprobs=0).reads_cache
    assert not demand_of(echo=True).reads_cache
    assert demand_of(Api.COMPLETIONS, echo=True).reads_cache
    assert not demand_of(Api.COMPLETIONS, echo=True, logprobs=0).reads_cache


def test_traits_name_what_a_request_uses():
    tools = [{"function": {"name": "f"}}]
    assert demand_of().traits == demand_of(tools=[]).traits == {Trait.CHAT}
    assert demand_of(tools=tools, tool_choice="none", messages=user_says("a")).traits == {
        Trait.CHAT,
        Trait.PARTS,
        Trait.TOOLS,
        Trait.TOOLS_OFF,
    }
    assert demand_of(Api.EMBEDDINGS).traits == {Trait.TEXT, Trait.EMBEDDINGS}


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (Api.CHAT, {"messages": [{"role": "assistant", "reasoning_content": ["a"]}]}),
        (Api.CHAT, {"messages": [{"role": "user", "content": {}}]}),
        (Api.CHAT, {"messages": [{"role": "user", "content": [{"type": "text", "text": 0}]}]}),
        (Api.CHAT, {"messages": [{"role": "assistant", "content": "a", "tool_calls": ""}]}),
        (Api.CHAT, {"messages": [{"role": "user", "content": "a", "tool_calls": 5}]}),
        (Api.COMPLETIONS, {"prompt": [1, "2", 3.0], "include_reasoning": []}),
        (Api.MESSAGES, {"ignore_eos": "text", "min_tokens": {}, "stream_interval": 0}),
    ],
)
def test_what_is_merely_odd_goes_to_vllm_as_it_came(api, fields):
    assert forwarded(demand_of(api, **fields)).items() >= fields.items()
