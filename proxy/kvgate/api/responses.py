"""Turns a Responses request into the chat that vLLM makes of it."""

import json
from typing import Any

from kvgate.api.chat import read_chat
from kvgate.api.codec import dump_body
from kvgate.api.demand import Chat, Trait
from kvgate.api.fields import Json, must_be, objects, optional, required
from kvgate.api.policy import FieldPolicy

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
# vLLM describes these to the model in words of its own, which change from release to release.
_REWORDED_TOOLS = ("custom", "tool_search")


def read_responses(body: Json, policy: FieldPolicy) -> Chat:
    given = [] if body.get("input") == {} else body.get("input")  # as vLLM takes it
    if not isinstance(given, str | list):
        raise must_be("a string or an array of items", "input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages: list[Json] = []
    if instructions := optional(body, "instructions", str):
        messages.append({"role": "system", "content": instructions})
    understood = [
        _add_item(messages, item, f"input[{index}]")
        for index, item in enumerate(objects(items, "input"))
    ]
    if not messages:
        raise must_be("a string or an array of at least one item", "input")

    tools = objects(body.get("tools"), "tools")
    continues = bool(items) and _is_unfinished(items[-1])
    request = {
        "messages": messages,
        "tools": [{"function": function} for tool in tools for function in _functions(tool)],
        "tool_choice": body.get("tool_choice"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": (optional(body, "reasoning", dict) or {}).get("effort"),
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
    }
    chat = read_chat(request, policy, made_from="input")
    chat.traits.add(Trait.RESPONSES)
    chat.approximate |= (
        not all(understood)
        or any(tool.get("type") in _REWORDED_TOOLS for tool in tools)
        or bool(body.get("previous_input_messages"))
    )
    return chat


def _is_unfinished(item: Json) -> bool:
    can_continue = item.get("type", "message") in ("message", "reasoning")
    return can_continue and item.get("status") in ("in_progress", "incomplete")


def _add_item(messages: list[Json], item: Json, where: str) -> bool:
    """False if we do not know how vLLM renders the item. Its JSON then stands in for it."""
    kind = item.get("type")
    if kind in _CALLS:
        turn = _assistant_turn(messages, lacking=None)
        turn.setdefault("tool_calls", []).append(_convert_call(item, where))
    elif kind in _RESULTS:
        result = {"role": "tool", "content": item.get("output")}
        messages.append({**result, "tool_call_id": item.get("call_id")})
    elif kind == "reasoning":
        text = _first_text(item.get("content") or item.get("summary"), where)
        _assistant_turn(messages, lacking="reasoning")["reasoning"] = text
    elif item.get("role") == "assistant":
        text = _first_text(item.get("content"), where)
        _assistant_turn(messages, lacking="content")["content"] = text
    elif "role" in item:
        required(item, "role", str, where)
        messages.append(item)
        return kind in (None, "message")
    else:
        required(item, "type", str, where)
        messages.append({"role": "user", "content": dump_body(item).decode()})
        return False
    return True


def _assistant_turn(messages: list[Json], lacking: str | None) -> Json:
    """Reasoning, text and calls that follow one another make up one message."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _first_text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    parts = objects(content, f"{where}.content")
    return (optional(parts[0], "text", str, f"{where}.content[0]") or "") if parts else ""


def _convert_call(item: Json, where: str) -> Json:
    name = required(item, "name", str, where)
    if item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": optional(item, "input", str, where) or ""})
    else:
        arguments = required(item, "arguments", str, where)
        if namespace := optional(item, "namespace", str, where):
            name = f"{namespace}__{name}"
    function = {"name": name, "arguments": arguments}
    return {"id": item.get("call_id"), "function": function, "type": "function"}


def _functions(tool: Json) -> list[Json]:
    """The functions that a tool shows to the model. Hosted tools show none."""
    if tool.get("type") in ("function", "custom"):
        return [tool]
    if tool.get("type") != "namespace":
        return []
    namespace = required(tool, "name", str, "tools[]")
    return [
        {**member, "name": f"{namespace}__{required(member, 'name', str, 'tools[].tools[]')}"}
        for member in objects(tool.get("tools"), "tools[].tools")
        if member.get("type") == "function"
    ]
