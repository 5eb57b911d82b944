"""Turns a Responses request into the chat that vLLM makes of it."""

import json
from itertools import groupby
from typing import Any

from kvgate.api.chat import read_chat
from kvgate.api.codec import dump_body
from kvgate.api.demand import Chat, Trait
from kvgate.api.fields import Json, must_be, objects, optional, required
from kvgate.api.policy import FieldPolicy

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_AGENT_TEXT_TYPES = ("input_text", "encrypted_content")
_SHOWN_TOOLS = ("function", "custom")  # the model is not told of hosted tools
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
    tools, understood = objects(body.get("tools"), "tools"), True
    for index, item in enumerate(objects(items, "input")):
        if item.get("type") == "additional_tools":  # vLLM merges these with the others by name
            tools, understood = [*tools, *objects(item.get("tools"), "input[].tools")], False
        else:
            understood &= _add_item(messages, item, f"input[{index}]")
    if not messages:
        raise must_be("a string or an array of at least one item", "input")

    tools = [member for tool in tools for member in _members(tool)]
    continues = bool(items) and _is_unfinished(items[-1])
    request = {
        "messages": messages,
        "tools": [{"function": tool} for tool in tools if tool.get("type") in _SHOWN_TOOLS],
        "tool_choice": body.get("tool_choice"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": (optional(body, "reasoning", dict) or {}).get("effort"),
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
    }
    chat = read_chat(request, policy, made_from="input")
    chat.traits.add(Trait.RESPONSES)
    chat.approximate |= (
        not understood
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
    elif kind == "agent_message":
        messages.append({"role": "user", "content": _agent_parts(item, where)})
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


def _agent_parts(item: Json, where: str) -> list[Json]:
    """vLLM joins the texts that follow one another, and takes encrypted content for text."""
    parts: list[Json] = []
    given = objects(item.get("content"), f"{where}.content")
    for is_text, run in groupby(given, lambda part: part.get("type") in _AGENT_TEXT_TYPES):
        if is_text:
            texts = (
                required(part, part["type"].removeprefix("input_"), str, f"{where}.content[]")
                for part in run
            )
            parts.append({"type": "input_text", "text": "".join(texts)})
        else:
            parts += run
    return parts


def _first_text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    parts = objects(content, f"{where}.content")
    return (optional(parts[0], "text", str, f"{where}.content[0]") or "") if parts else ""


def _convert_call(item: Json, where: str) -> Json:
    name = required(item, "name", str, where)
    if item["type"] == "custom_tool_call":
        text = optional(item, "input", str, where) or ""
        arguments = json.dumps({"input": text}, ensure_ascii=False)
    else:
        arguments = required(item, "arguments", str, where)
    if namespace := optional(item, "namespace", str, where):
        name = f"{namespace}__{name}"
    function = {"name": name, "arguments": arguments}
    return {"id": item.get("call_id"), "function": function, "type": "function"}


def _members(tool: Json) -> list[Json]:
    """The tools of a namespace, under the names that the model sees. Any other tool is itself."""
    if tool.get("type") != "namespace":
        return [tool]
    namespace = required(tool, "name", str, "tools[]")
    return [
        {**member, "name": f"{namespace}__{required(member, 'name', str, 'tools[].tools[]')}"}
        for member in objects(tool.get("tools"), "tools[].tools")
    ]
