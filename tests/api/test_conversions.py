"""The Messages and Responses APIs become the chats that vLLM makes of them."""

from kvgate.api import Api
from tests.api.helpers import HELLO, demand_of, user_says


def text(words, kind="text"):
    return {"type": kind, "text": words}


def test_an_anthropic_tool_exchange_becomes_chat_messages():
    answer = [
        {"type": "thinking", "thinking": "Hm."},
        text("Looking."),
        {"type": "tool_use", "id": "t", "name": "f", "input": {"a": 1}},
    ]
    result = {"type": "tool_result", "tool_use_id": "t", "content": [text("1"), text("2")]}
    (chat,) = demand_of(
        Api.MESSAGES,
        system=[text("x-anthropic-billing-header: 1"), text("Be "), text("brief.")],
        messages=[{"role": "assistant", "content": answer}, *user_says(text("Go on."), result)],
        tools=[{"name": "f", "input_schema": {"properties": {}}}],
    ).prompts
    call = {"id": "t", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    assert chat.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "t", "content": "1\n2"},
        {"role": "user", "content": "Go on."},
    ]
    (tool,) = chat.options["tools"]
    assert tool["function"]["parameters"] == {"properties": {}, "type": "object"}
    assert not chat.approximate


def test_responses_items_of_one_turn_become_one_message():
    items = [
        {"type": "reasoning", "summary": [text("Hm.", "summary_text")]},
        {"role": "assistant", "content": [text("First.", "output_text"), text("Dropped.")]},
        {
            "type": "function_call",
            "call_id": "c",
            "namespace": "ns",
            "name": "f",
            "arguments": "{}",
        },
        {"type": "function_call_output", "call_id": "c", "output": "42"},
        {"role": "assistant", "content": "It is", "status": "incomplete"},
    ]
    (chat,) = demand_of(Api.RESPONSES, instructions="Be brief.", input=items).prompts
    call = {"id": "c", "type": "function", "function": {"name": "ns__f", "arguments": "{}"}}
    assert chat.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "reasoning": "Hm.", "content": "First.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "42"},
        {"role": "assistant", "content": "It is"},
    ]
    assert chat.options == {"add_generation_prompt": False, "continue_final_message": True}


def test_what_we_cannot_render_passes_as_an_approximation():
    assert demand_of(Api.RESPONSES, input=[*HELLO, {"type": "tool_search_output"}]).approximate
    assert demand_of(Api.RESPONSES, tools=[{"type": "custom", "name": "patch"}]).approximate
    assert demand_of(Api.MESSAGES, messages=user_says({"type": "document"})).approximate
    assert demand_of(messages=user_says({"type": "hologram"})).approximate
    assert demand_of(Api.COMPLETIONS, suffix="end").approximate


def test_a_custom_tool_in_a_namespace_is_counted_but_not_exactly():
    members = [{"type": "function", "name": "read"}, {"type": "custom", "name": "patch"}]
    tools = [{"type": "namespace", "name": "files", "tools": members}]
    call = {"type": "custom_tool_call", "namespace": "files", "name": "patch", "input": "é"}
    for fields in ({"tools": tools}, {"input": [{"type": "additional_tools", "tools": tools}]}):
        demand = demand_of(Api.RESPONSES, instructions="Hi", **fields)
        names = [tool["function"]["name"] for tool in demand.prompts[0].options["tools"]]
        assert (names, demand.approximate) == (["files__read", "files__patch"], True)
    (message,) = demand_of(Api.RESPONSES, input=[call]).prompts[0].messages
    function = {"name": "files__patch", "arguments": '{"input": "é"}'}
    assert message["tool_calls"][0]["function"] == function


def test_an_agents_message_is_a_users_with_its_texts_joined():
    parts = [
        {"type": "input_text", "text": "a"},
        {"type": "encrypted_content", "encrypted_content": "b"},
    ]
    demand = demand_of(Api.RESPONSES, input=[{"type": "agent_message", "content": parts}])
    assert demand.prompts[0].messages == user_says({"type": "input_text", "text": "ab"})
    assert not demand.approximate
