"""Requests and texts on which our counting is compared before it is trusted."""

from kvgate.api import Chat, FieldPolicy, Json, Trait
from kvgate.api.chat import read_chat

# Where tokenizers differ from one another: spaces, digits, scripts, normal forms, odd bytes.
AWKWARD_TEXTS = (
    "",
    " ",
    "word",
    "One of the things, in the end, is that it was in New York. See example.com, e.g. a.b,c.",
    " Leading, and trailing  ",
    "\n\nIt's 1234567.89 o'clock; THEY'LL say  3 \t things!\r\n\r\n",
    "def f(x):\n\tif x <= 0x1F:\n        return {'a': [1, 22, 333]}  # note\n",
    "你好，世界。こんにちは 안녕하세요 Привет مرحبا שלום नमस्ते ภาษาไทย",  # noqa: RUF001
    "caf\u00e9 cafe\u0301 \ufb01n \uff21\uff22 \u00bd x\u00b2 \u0130\u00df \u0663\u0664",
    "\U0001f469\u200d\U0001f4bb \U0001f1e9\U0001f1ea\u00a0\u2003\u200b\u2028\ufeff\ufffd\u2581a",
    "a" * 300 + " " * 70 + "=" * 130 + "\n" * 20,
    "\x00\x01\x04\x0b\x1b[0m\x1f\x7f\x85",
)
TEXT_PROBE = "".join(AWKWARD_TEXTS)

_USER = {"role": "user", "content": "What is the weather in Zürich, 東京 and Nairobi?"}
_ANSWER = {"role": "assistant", "content": " Mild:\n\n12 to 15 °C. "}
_SYSTEM = {"role": "system", "content": "Be brief."}
_DEVELOPER = {"role": "developer", "content": "Use °C."}
_PARTS = [{"type": "text", "text": text} for text in ("One.", "", "Two.")]
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Où?"}}}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "<now>", "parameters": _SCHEMA},
    },
    {"type": "function", "function": {"name": "time"}},
]
_FUNCTION = {"name": "weather", "arguments": '{"city":"Zürich"}'}
_CALL = {"id": "call12345", "type": "function", "function": _FUNCTION}
_EXCHANGE: list[Json] = [
    _USER,
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call12345", "content": "14 °C"},
]

_REQUESTS: list[tuple[Trait, Json]] = [
    (Trait.CHAT, {"messages": [_USER]}),
    (Trait.CHAT, {"messages": [_SYSTEM, _USER, _ANSWER, {"role": "user", "content": TEXT_PROBE}]}),
    (Trait.PARTS, {"messages": [{"role": "user", "content": _PARTS}]}),
    (Trait.TOOLS, {"messages": [_USER], "tools": _TOOLS[:1]}),
    (Trait.TOOLS, {"messages": [_SYSTEM, _USER], "tools": _TOOLS}),
    (Trait.TOOL_CALLS, {"messages": _EXCHANGE}),
    (Trait.DEVELOPER, {"messages": [_SYSTEM, _DEVELOPER, _USER]}),
    (Trait.DEVELOPER, {"messages": [_SYSTEM, _USER, _ANSWER, _DEVELOPER, _USER]}),
    (Trait.REASONING, {"messages": [_USER, {**_ANSWER, "reasoning": "It is May."}, _USER]}),
    (Trait.REASONING, {"messages": [_USER, {**_EXCHANGE[1], "reasoning": "Ask."}, _EXCHANGE[2]]}),
    (Trait.VARIABLES, {"messages": [_USER], "chat_template_kwargs": {"enable_thinking": False}}),
    (Trait.VARIABLES, {"messages": [_USER], "reasoning_effort": "low"}),
    (Trait.VARIABLES, {"messages": [_USER], "documents": [{"title": "May", "text": "Mild."}]}),
    (
        Trait.CONTINUATION,
        {
            "messages": [_USER, _ANSWER],
            "add_generation_prompt": False,
            "continue_final_message": True,
        },
    ),
]


def chat_probes() -> list[tuple[Trait, Chat]]:
    """Chats, each with the trait that it vouches for."""
    return [(trait, read_chat(request, FieldPolicy())) for trait, request in _REQUESTS]
