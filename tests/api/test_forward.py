import json

import pytest

from kvgate.api import Api, OutputLimit
from tests.api.helpers import demand_of, forwarded, image


def test_unknown_fields_roles_and_key_order_survive():
    fields = {
        "messages": [
            {"content": ["a", image("data:,")], "role": "critic", "mood": 1},
            {
                "role": "assistant",
                "reasoning_content": "r",
                "tool_calls": [{"function": {"arguments": "{"}}],
            },
        ],
        "tools": [{"function": {"parameters": {"z": 1, "a": 10**30}, "name": "f", "new": 1}}],
        "zebra": {"b": None, "a": [1.0]},
    }
    expected = {**fields, "model": "m", "request_id": "id"}
    assert json.dumps(forwarded(demand_of(**fields))) == json.dumps(expected)


def test_priority_and_request_id_are_ours():
    demand = demand_of(priority=-9, request_id="theirs")
    assert forwarded(demand, priority=2)["priority"] == 2
    assert "priority" not in forwarded(demand)
    assert forwarded(demand)["request_id"] == "id"
    assert forwarded(demand_of(Api.RESPONSES))["request_id"] == "resp_id"
    assert forwarded(demand_of(Api.TOKENIZE), priority=2) == {"prompt": "Hello", "model": "m"}


def test_usage_is_asked_for_on_streams_only():
    assert "stream_options" not in forwarded(demand_of())
    assert "stream_options" not in forwarded(demand_of(Api.MESSAGES, stream=True))
    dormant = demand_of(stream=True, stream_options={"continuous_usage_stats": True, "new": 1})
    assert forwarded(dormant)["stream_options"] == {"new": 1, "include_usage": True}
    both = {"include_usage": True, "continuous_usage_stats": True}
    assert forwarded(demand_of(stream=True, stream_options=both))["stream_options"] == both


def test_an_omitted_limit_stays_omitted_unless_it_is_supplied():
    assert "max_tokens" not in forwarded(demand_of(), limit=OutputLimit(50))
    assert forwarded(demand_of(), limit=OutputLimit(50, True))["max_tokens"] == 50
    assert (
        forwarded(demand_of(Api.RESPONSES), limit=OutputLimit(50, True))["max_output_tokens"] == 50
    )


def test_a_lowered_limit_takes_along_what_must_stay_below_it():
    demand = demand_of(max_tokens=900, max_completion_tokens=800, min_tokens=700)
    body = forwarded(demand, limit=OutputLimit(50, True))
    assert body["max_tokens"] == body["max_completion_tokens"] == body["min_tokens"] == 50
    assert forwarded(demand)["max_tokens"] == 800

    demand = demand_of(
        Api.MESSAGES, max_tokens=9000, thinking={"type": "enabled", "budget_tokens": 8000}
    )
    assert forwarded(demand, limit=OutputLimit(1025, True))["thinking"]["budget_tokens"] == 1024
    assert forwarded(demand, limit=OutputLimit(1024, True))["thinking"] == {"type": "adaptive"}


@pytest.mark.parametrize("api", [api for api in Api if api.uses_engine])
def test_every_route_that_uses_the_engine_is_sent_the_salt(api):
    assert forwarded(demand_of(api, cache_salt="theirs"), cache_salt="ours")["cache_salt"] == "ours"


@pytest.mark.parametrize("api", [Api.CHAT, Api.COMPLETIONS])
def test_a_stream_is_asked_for_ids_or_else_for_running_usage(api):
    body = forwarded(demand_of(api, stream=True))
    assert (body["return_token_ids"], body["stream_options"]) == (True, {"include_usage": True})
    for fields in {"echo": True}, {"include_reasoning": False}:
        body = forwarded(demand_of(api, stream=True, **fields))
        assert "return_token_ids" not in body
        assert body["stream_options"] == {"include_usage": True, "continuous_usage_stats": True}
    assert "return_token_ids" not in forwarded(demand_of(api))
