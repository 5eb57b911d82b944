"""Turns an Anthropic Messages request into the chat that vLLM makes of it."""

from typing import Any

from kvgate.api.chat import read_chat
from kvgate.api.codec import dump_body
from kvgate.api.demand import Chat, Trait
from kvgate.api.fields import Json, must_be, objects, optional, required
from kvgate.api.policy import FieldPolicy

# Claude Code opens its system prompt with this and a value that changes on every request.
BILLING_HEADER = "x-anthropic-billing-header"

_KNOWN_BLOCKS = frozenset(
    {"text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result", "tool_reference"}
)


def read_messages(body: Json, policy: FieldPolicy) -> Chat:
    turns = objects(body.get("messages"), "messages")
    messages = _system_messages(body.get("system"), "system")
    has_inline_system = has_unknown_block = False
    for index, turn in enumerate(turns):
        where = f"messages[{index}]"
        role, content = required(turn, "role", str, where), turn.get("content")
        where += ".content"
        if not isinstance(content, str | list):
            raise must_be("a string or an array of content blocks", where)
        if isinstance(content, list):
            kinds = [
                required(block, "type", str, where + "[]") for block in objects(content, where)
            ]
            has_unknown_block |= not _KNOWN_BLOCKS.issuperset(kinds)
        if role == "system":
            has_inline_system = True
            if not (isinstance(content, str) and content.startswith(BILLING_HEADER)):
                messages += _system_messages(content, where)
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            messages += _convert_turn(role, content, where + "[]")

    choice = optional(body, "tool_choice", dict) or {}
    request = {
        "messages": messages,
        "tools": [_convert_tool(tool) for tool in objects(body.get("tools"), "tools")],
        "tool_choice": choice.get("type"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": (optional(body, "output_config", dict) or {}).get("effort"),
    }
    chat = read_chat(request, policy, made_from="messages")
    chat.traits.add(Trait.MESSAGES)
    chat.approximate |= has_unknown_block
    chat.may_merge_system = has_inline_system
    if (optional(body, "thinking", dict) or {}).get("type") in ("disabled", "between_tools"):
        chat.thinking_disabled = True
        chat.options["reasoning_effort"] = "none"
        chat.traits.add(Trait.VARIABLES)
    return chat


def _system_messages(system: Any, where: str) -> list[Json]:
    if not isinstance(system, str):
        blocks = [block for block in objects(system, where) if block.get("type") == "text"]
        texts = [optional(block, "text", str, where + "[]") or "" for block in blocks]
        system = "".join(text for text in texts if not text.startswith(BILLING_HEADER))
    return [{"role": "system", "content": system}] if system else []


def _convert_turn(role: str, blocks: list[Json], where: str) -> list[Json]:
    """Tool results become messages of their own, ahead of what else the turn holds."""
    results: list[Json] = []
    parts: list[Json] = []
    message: Json = {"role": role}
    thoughts: list[str] = []
    for block in blocks:
        match block["type"]:
            case "text" if text := optional(block, "text", str, where):
                parts.append({"type": "text", "text": text})
            case "image" if block.get("source"):
                parts.append(_convert_image(block, where))
            case "thinking" if block.get("thinking") is not None:
                thoughts.append(required(block, "thinking", str, where))
            case "tool_use":
                message.setdefault("tool_calls", []).append(_convert_tool_use(block, where))
            case "tool_result" if role == "user":
                results += _convert_tool_result(block, where)
            case "tool_result":
                parts.append({"type": "text", "text": f"Tool result: {block.get('content') or ''}"})
            case kind if kind not in _KNOWN_BLOCKS:
                parts.append({"type": "file", "file": block})
    if thoughts:
        message["reasoning"] = "".join(thoughts)
    if parts:
        message["content"] = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
    return [*results, message] if parts or role != "user" else results


def _convert_image(block: Json, where: str) -> Json:
    source = required(block, "source", dict, where)
    where += ".source"
    if source.get("type") == "url":
        url = required(source, "url", str, where)
    else:
        url = "data:;base64," + (optional(source, "data", str, where) or "")
    return {"type": "image_url", "image_url": {"url": url}}


def _convert_tool_use(block: Json, where: str) -> Json:
    function = {
        "name": optional(block, "name", str, where) or "",
        "arguments": dump_body(optional(block, "input", dict, where) or {}).decode(),
    }
    # vLLM makes up a missing id from the time, which has this many digits.
    call_id = optional(block, "id", str, where) or "call_1000000000"
    return {"id": call_id, "type": "function", "function": function}


def _convert_tool_result(block: Json, where: str) -> list[Json]:
    content = block.get("content")
    references: list[Json] = []
    images: list[Json] = []
    if not isinstance(content, str):
        where += ".content"
        texts = []
        for item in objects(content, where):
            match item.get("type"):
                case "text":
                    texts.append(optional(item, "text", str, where + "[]") or "")
                case "image":
                    images.append(_convert_image(item, where + "[]"))
                case "tool_reference" if name := item.get("tool_name") or item.get("name"):
                    references.append({"type": "tool_reference", "name": name})
        content = "\n".join(texts)
    if references:
        content = [*references, {"type": "text", "text": content}] if content else references
    result = {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": content}
    return [result, {"role": "user", "content": images}] if images else [result]


def _convert_tool(tool: Json) -> Json:
    schema = optional(tool, "input_schema", dict, "tools[]") or {}
    function = {**tool, "parameters": {**schema, "type": schema.get("type", "object")}}
    return {"function": function}
