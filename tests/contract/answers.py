"""Requests whose answer is scripted, and the parts of that answer as each API gives them."""

import json
from dataclasses import dataclass

from kvgate.api import Api

CHAT_APIS = [Api.CHAT, Api.RESPONSES, Api.MESSAGES]
_SCHEMA = {"type": "object", "properties": {"note": {"type": "string"}}}
_PART_OF_EVENT = {
    "response.reasoning_text.delta": "reasoning",
    "response.output_text.delta": "text",
    "response.function_call_arguments.delta": "arguments",
}


@dataclass(frozen=True)
class Answer:
    reasoning: str = ""
    text: str = ""
    arguments: str = ""

    @property
    def script(self):
        call = f'<tool_call>{{"name": "write", "arguments": {self.arguments}}}</tool_call>'
        return f"<think>{self.reasoning}</think>{self.text}{call}"

    def request(self, api, *, stream):
        prompt = f"§{self.script}§"
        messages = [{"role": "user", "content": prompt}]
        function = {"name": "write", "parameters": _SCHEMA}
        body = {
            Api.COMPLETIONS: {"prompt": prompt, "max_tokens": 2000},
            Api.CHAT: {"messages": messages, "tools": [{"type": "function", "function": function}]},
            Api.RESPONSES: {"input": messages, "tools": [{"type": "function", **function}]},
            Api.MESSAGES: {
                "messages": messages,
                "tools": [{"name": "write", "input_schema": _SCHEMA}],
                "max_tokens": 2000,
            },
        }[api]
        return {**body, "stream": stream}


def events_of(lines):
    """The JSON events of a stream."""
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def deltas_of(event):
    """What an event adds to the answer, as pairs of a part's name and its text."""
    found = []
    for choice in event.get("choices", ()):
        delta = choice.get("delta", {})
        found += [("reasoning", delta.get("reasoning")), ("text", delta.get("content"))]
        found += [("text", choice.get("text"))]
        calls = delta.get("tool_calls") or ()
        found += [("arguments", call["function"].get("arguments")) for call in calls]
    if event.get("type") in _PART_OF_EVENT:
        found += [(_PART_OF_EVENT[event["type"]], event["delta"])]
    if event.get("type") == "content_block_delta":
        keys = {"reasoning": "thinking", "text": "text", "arguments": "partial_json"}
        found += [(part, event["delta"].get(key)) for part, key in keys.items()]
    return [(part, text) for part, text in found if text]


def answer_of(events):
    parts = {}
    for event in events:
        for part, text in deltas_of(event):
            parts[part] = parts.get(part, "") + text
    return Answer(**parts)


def usage_of(events):
    """The prompt, cached and output tokens that a reply or its events report last."""
    holders = (event.get("response") or event.get("message") or event for event in events)
    usage = [holder["usage"] for holder in holders if holder.get("usage")][-1]
    if "cache_read_input_tokens" in usage:
        cached = usage["cache_read_input_tokens"]
        prompt = usage["input_tokens"] + cached + usage["cache_creation_input_tokens"]
        return prompt, cached, usage["output_tokens"]
    if "input_tokens" in usage:
        cached = usage["input_tokens_details"]["cached_tokens"]
        return usage["input_tokens"], cached, usage["output_tokens"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return usage["prompt_tokens"], cached, usage["completion_tokens"]
