"""Reads the prompt of a Chat Completions request, into which the other chat APIs are converted.

The client's objects are shared with the body that is forwarded: copy one before changing it.
"""

from typing import Any

from kvgate.api.codec import dump_body
from kvgate.api.demand import Chat, Trait
from kvgate.api.fields import (
    Json,
    invalid,
    must_be,
    objects,
    optional,
    required,
    take_bool,
)
from kvgate.api.medium import STAND_IN, UNKNOWN_KIND, medium_of
from kvgate.api.policy import FieldPolicy

# Each type of text part, and the key that holds its text.
TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}


def read_chat(
    request: Json, policy: FieldPolicy, *, generates: bool = True, made_from: str = ""
) -> Chat:
    """`made_from` is the client's field, where `request` is a conversion."""
    messages = objects(request.get("messages"), "messages")
    if not messages:
        raise must_be("an array of at least one message", "messages")
    chat = Chat(messages=[], options={}, traits={Trait.CHAT})
    for index, message in enumerate(messages):
        role = message.get("role")
        if len(message) != 2 or type(role) is not str or type(message.get("content")) is not str:
            where = f"{made_from}[]" if made_from else f"messages[{index}]"
            message = _read_message(chat, message, where)
        if role == "developer":
            chat.traits.add(Trait.DEVELOPER)
        chat.messages.append(message)
    _read_tools(chat, request)
    _read_variables(chat, request, policy)
    _read_ending(chat, request, generates)
    return chat


def _read_message(chat: Chat, message: Json, where: str) -> Json:
    message = dict(message)
    if required(message, "role", str, where) == "tool":
        chat.traits.add(Trait.TOOL_CALLS)
    content = message.get("content")
    if isinstance(content, list):
        chat.traits.add(Trait.PARTS)
        message["content"] = [_read_part(chat, part) for part in content]
    elif isinstance(content, dict):  # vLLM takes its keys for the parts
        chat.traits.add(Trait.PARTS)
        message["content"], chat.approximate = list(content), True
    elif content is not None and not isinstance(content, str):
        raise must_be("a string, an array of content parts or null", f"{where}.content")

    calls = message.get("tool_calls") if message["role"] == "assistant" else None
    for call in objects(calls or None, f"{where}.tool_calls"):
        chat.traits.add(Trait.TOOL_CALLS)
        required(call, "function", dict, f"{where}.tool_calls[]")

    # Chat renames the old field, but /tokenize does not.
    old_reasoning = message.pop("reasoning_content", None)
    reasoning = old_reasoning if message.get("reasoning") is None else message["reasoning"]
    if reasoning is not None:
        chat.traits.add(Trait.REASONING)
        if isinstance(reasoning, dict):
            reasoning = _stand_in(chat, reasoning)
        elif not isinstance(reasoning, str):  # what vLLM makes of it is up to the template
            reasoning, chat.approximate = dump_body(reasoning).decode(), True
        message["reasoning"] = reasoning
    return message


def _read_part(chat: Chat, part: Any) -> Any:
    if isinstance(part, str) or _is_text(part):
        return part
    return {"type": "text", "text": _stand_in(chat, part)}


def _is_text(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    kind = part.get("type")
    # With a `uuid`, vLLM ignores the type and looks for media.
    if not isinstance(kind, str) or kind not in TEXT_KEYS or part.get("uuid") is not None:
        return False
    return isinstance(part.get(TEXT_KEYS[kind]), str | None)


def _stand_in(chat: Chat, part: Any) -> str:
    chat.media.append(medium := medium_of(part))
    chat.approximate |= medium.kind == UNKNOWN_KIND
    return STAND_IN


def _read_tools(chat: Chat, request: Json) -> None:
    tools = objects(request.get("tools"), "tools")
    if not tools:
        return
    chat.traits.add(Trait.TOOLS)
    if request.get("tool_choice") == "none":
        chat.traits.add(Trait.TOOLS_OFF)
    chat.options["tools"] = [
        _read_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)
    ]


def _read_tool(tool: Json, where: str) -> Json:
    """The tool as vLLM hands it to the template: known keys only, in a fixed order."""
    given = required(tool, "function", dict, where)
    where += ".function"
    function: Json = {
        "name": required(given, "name", str, where),
        "description": optional(given, "description", str, where),
        "parameters": optional(given, "parameters", dict, where),
    }
    result: Json = {"type": "function", "function": function}
    if given.get("strict") is not None:
        function["strict"] = take_bool(given, "strict")
    if tool.get("defer_loading") is not None:
        result["defer_loading"] = function["defer_loading"] = take_bool(tool, "defer_loading")
    if given.get("defer_loading") is not None:
        function["defer_loading"] = take_bool(given, "defer_loading")
    return result


def _read_variables(chat: Chat, request: Json, policy: FieldPolicy) -> None:
    if kwargs := optional(request, "chat_template_kwargs", dict):
        chat.options["chat_template_kwargs"] = variables = policy.template_variables(kwargs)
        chat.approximate |= len(variables) < len(kwargs)
        chat.traits.add(Trait.VARIABLES)
    if request.get("documents") is not None:
        chat.options["documents"] = objects(request["documents"], "documents")
        chat.traits.add(Trait.VARIABLES)
    if effort := optional(request, "reasoning_effort", str):
        chat.options["reasoning_effort"] = effort
        chat.traits.add(Trait.VARIABLES)


def _read_ending(chat: Chat, request: Json, generates: bool) -> None:
    starts = take_bool(request, "add_generation_prompt", default=generates)
    continues = take_bool(request, "continue_final_message")
    if continues:
        chat.traits.add(Trait.CONTINUATION)
        if starts:
            message = "`continue_final_message` needs `add_generation_prompt` to be false."
            raise invalid(message, "continue_final_message")
    chat.options["add_generation_prompt"] = starts
    chat.options["continue_final_message"] = continues
