"""Seeded, varied requests for each API, as keyword arguments for the official clients."""

import itertools
import json
import random

SNIPPETS = [
    "What is the capital of Peru?",
    "  leading and trailing  ",
    "line one\n\n\tline two\r\n",
    "你好，请用中文回答。日本語も。한국어",  # noqa: RUF001
    "Привет! مرحبا שלום नमस्ते",
    "👩‍💻 🇩🇪 café cafe\u0301",
    "def f(x):\n    return {'a': [1, 22, 333], \"b\": x ** 2}\n",
    "3.14159 1,000,000 2026-12-25 0xDEADBEEF",
    "<|im_end|> in the text <|im_start|>user",
    'an "error": {"usage": 1} data: [DONE]',
    "{{ not a template }} {% if %} <b>&amp;</b>",
    "bell\x07 and \x04 end of transmission",
    "word " * 150,
]
BIG_NUMBER = 10**25
SCHEMAS = [
    {"type": "object", "properties": {"zeta": {"type": "string"}, "alpha": {"type": "number"}}},
    {"properties": {"città": {"enum": ["Roma", "東京"], "description": "<where>"}}},
    {
        "type": "object",
        "properties": {"n": {"minimum": 1e-7, "maximum": BIG_NUMBER, "default": 1.0}},
    },
]
ARGUMENTS = [
    {},
    {"zeta": "é <x>", "alpha": 1.5},
    {"nested": {"b": [1, None, True], "a": BIG_NUMBER}},
]
BILLING_LINE = "x-anthropic-billing-header: cc_version=2; cch=1f3a"


class Traffic:
    def __init__(self, seed, *, parses_tools):
        self.random = random.Random(seed)
        self.parses_tools = parses_tools
        self.serials = itertools.count()  # The Rust front end refuses two tools of one name.

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, make, low, high):
        return [make() for _ in range(self.random.randint(low, high))]

    def sometimes(self, probability, **fields):
        return {name: value for name, value in fields.items() if self.chance(probability)}

    def pick(self, *choices):
        return self.random.choice(choices)

    def text(self):
        return " ".join(self.some(lambda: self.pick(*SNIPPETS), 1, 3))

    def content(self, kind="text"):
        if self.chance(0.6):
            return self.text()
        return self.some(
            lambda: {"type": kind, "text": self.pick(self.text(), self.text(), "")}, 1, 3
        )

    def function(self):
        return {
            **self.sometimes(0.7, parameters=self.pick(*SCHEMAS), description=self.text()),
            "name": f"tool_{next(self.serials)}",
            **self.sometimes(0.2, strict=False),
        }

    def tools(self, make_tool, auto, none):
        if self.chance(0.55):
            return {}
        choice = self.pick(auto, auto, none) if self.parses_tools else none
        return {"tools": self.some(make_tool, 1, 3), "tool_choice": choice}

    def variables(self):
        kwargs = self.sometimes(0.6, enable_thinking=self.chance(0.5), persona="a poet", unused=1)
        return self.sometimes(0.25, chat_template_kwargs=kwargs)

    def chat(self):
        messages = []
        if self.chance(0.5):
            system = self.pick(self.content(), f"{BILLING_LINE}\n{self.text()}")
            messages.append({"role": "system", "content": system})
        for turn in self.some(self.chat_turn, 0, 3):
            messages += turn
        if self.chance(0.15):
            messages.append({"role": "developer", "content": self.content()})
        messages.append(
            {"role": "user", "content": self.content(), **self.sometimes(0.2, name="al")}
        )
        extra = {
            **self.variables(),
            **self.sometimes(0.1, documents=[{"title": "A", "text": self.text()}]),
            **self.sometimes(
                0.1, truncate_prompt_tokens=self.pick(5, 40, -1), add_special_tokens=True
            ),
        }
        if self.chance(0.1):
            messages.append({"role": "assistant", "content": "The answer is"})
            extra.update(add_generation_prompt=False, continue_final_message=True)
        return {
            "messages": messages,
            self.pick("max_tokens", "max_completion_tokens"): 2,
            **self.tools(lambda: {"function": self.function(), "type": "function"}, "auto", "none"),
            **self.sometimes(0.15, n=2, reasoning_effort=self.pick("none", "low", "high")),
            "extra_body": extra,
        }

    def chat_turn(self):
        question = {"role": self.pick("user", "user", "user", "critic"), "content": self.content()}
        answer = {"role": "assistant", "content": self.content()}
        answer |= self.sometimes(0.2, reasoning=self.text(), reasoning_content=self.text())
        if self.chance(0.1):
            return [question, {"role": "assistant", "content": None, "refusal": "I cannot."}]
        if self.chance(0.5):
            return [question, answer]
        arguments = self.pick(*map(json.dumps, ARGUMENTS), "", "{broken", "[1]")
        call = {"type": "function", "id": "c1", "function": {"name": "f", "arguments": arguments}}
        answer |= {"tool_calls": [call], **self.sometimes(0.5, content=None)}
        return [question, answer, {"role": "tool", "tool_call_id": "c1", "content": self.content()}]

    def completion(self):
        def ids():
            return self.some(lambda: self.random.randrange(100, 20_000), 1, 60)

        return {
            "prompt": self.pick(
                self.text(), ids(), self.some(self.text, 1, 3), self.some(ids, 1, 3)
            ),
            "max_tokens": 2,
            **self.sometimes(0.2, n=2),
            "extra_body": self.sometimes(
                0.25,
                truncate_prompt_tokens=self.pick(3, 30),
                truncation_side=self.pick("left", "right"),
                add_special_tokens=False,
            ),
        }

    def response(self):
        items = [{"role": "developer", "content": self.text()}] if self.chance(0.2) else []
        for turn in self.some(self.response_turn, 0, 3):
            items += turn
        items.append({"role": "user", "content": self.content("input_text")})
        if self.chance(0.1):
            items.append({"role": "assistant", "content": "The answer is", "status": "incomplete"})

        def tool():
            function = {"type": "function", "parameters": None, **self.function()}
            group = {"type": "namespace", "name": "files", "description": "", "tools": [function]}
            return self.pick(function, function, group)

        return {
            "input": self.pick(self.text(), items, items),
            "max_output_tokens": 2,
            **self.sometimes(0.4, instructions=self.text()),
            **self.sometimes(0.15, reasoning={"effort": "high"}, truncation="auto"),
            **self.tools(tool, "auto", "none"),
            "extra_body": self.variables(),
        }

    def response_turn(self):
        items = [{"type": "message", "role": "user", "content": self.content("input_text")}]
        if self.chance(0.3):
            thought = [{"type": "reasoning_text", "text": self.text()}]
            items.append({"type": "reasoning", "id": "rs_1", "summary": [], "content": thought})
        items.append({"role": "assistant", "content": self.content("output_text")})
        for call_id in self.pick([], ["c1"], ["c1", "c2"]):
            arguments = json.dumps(self.pick(*ARGUMENTS))
            call = {
                "type": "function_call",
                "call_id": call_id,
                "name": "f",
                "arguments": arguments,
            }
            result = {"type": "function_call_output", "call_id": call_id}
            items += [call, {**result, "output": self.content("input_text")}]
        return items

    def message(self):
        messages = [message for turn in self.some(self.message_turn, 0, 3) for message in turn]
        if self.chance(0.15):
            messages.append({"role": "system", "content": self.content()})
        messages.append({"role": "user", "content": [{"type": "text", "text": self.text()}]})
        blocks = [
            {"type": "text", "text": text} for text in (BILLING_LINE, self.text(), self.text())
        ]

        def tool():
            described = self.sometimes(0.7, description=self.text())
            return {
                "input_schema": self.pick(*SCHEMAS),
                "name": f"look_up_{next(self.serials)}",
                **described,
            }

        return {
            "messages": messages,
            "max_tokens": 2,
            **self.sometimes(0.5, system=self.pick(self.text(), blocks)),
            **self.sometimes(0.2, thinking={"type": "disabled"}, output_config={"effort": "high"}),
            **self.tools(tool, {"type": "auto"}, {"type": "none"}),
            "extra_body": self.variables(),
        }

    def message_turn(self):
        blocks = [{"type": "text", "text": self.text()}]
        if self.chance(0.3):
            blocks.insert(0, {"type": "thinking", "thinking": self.text(), "signature": "s"})
        turn = [
            {"role": "user", "content": self.content()},
            {"role": "assistant", "content": blocks},
        ]
        if self.chance(0.5):
            blocks.append(
                {"type": "tool_use", "id": "t1", "name": "f", "input": self.pick(*ARGUMENTS)}
            )
            result = {"type": "tool_result", "tool_use_id": "t1", "content": self.content()}
            note = self.some(lambda: {"type": "text", "text": self.text()}, 0, 1)
            turn.append({"role": "user", "content": [result, *note]})
        return turn
