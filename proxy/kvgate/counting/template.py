"""Renders a chat to text with the model's template, as vLLM does."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2.ext
import jinja2.meta
from jinja2 import nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvgate.api import Chat, FieldPolicy, Json, Trait
from kvgate.api.chat import read_chat
from kvgate.counting import rust_conversation as rust
from kvgate.counting.content_format import wants_parts
from kvgate.counting.conversation import (
    AS_SENT,
    PYTHON_ORDER,
    RUST_ORDER,
    merge_system,
    template_messages,
    without_developer,
)
from kvgate.upstream import FrontEnd

# transformers takes these itself, whether or not the template names them.
_ALWAYS_PASSED = frozenset(
    {"tools", "documents", "add_generation_prompt", "continue_final_message"}
)
# transformers has rules of its own for these. Any other chat it only copies, which takes as long
# as the rendering, so those go straight to the compiled template.
_NEED_TRANSFORMERS = frozenset(
    {Trait.CONTINUATION, Trait.DEVELOPER, Trait.REASONING, Trait.VARIABLES}
)
_EFFORTS = ("low", "medium", "high", "xhigh", "max")


class TemplateRejection(Exception):
    """The template raised on a request, as it will in vLLM."""


class _GenerationTag(jinja2.ext.Extension):
    """Lets us parse `{% generation %}`, a tag that transformers adds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@dataclass(frozen=True, slots=True)
class _Variant:
    source: str
    wants_parts: bool
    has_developer: bool
    variables: frozenset[str]
    compiled: jinja2.Template | None

    @classmethod
    def of(cls, source: str) -> "_Variant":
        from transformers.utils import chat_template_utils

        compile_template = getattr(chat_template_utils, "_compile_jinja_template", None)
        tree = _environment(_GenerationTag).parse(source)
        return cls(
            source,
            wants_parts(tree),
            has_developer='"developer"' in source or "'developer'" in source,
            variables=_ALWAYS_PASSED | jinja2.meta.find_undeclared_variables(tree),
            compiled=_quickened(compile_template(source)) if compile_template else None,
        )


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None, front_end: FrontEnd) -> None:
        """`tokenizer` is transformers'. Without a `source`, its own template is used."""
        self._tokenizer = tokenizer
        self._is_rust = front_end is FrontEnd.RUST
        self._constants = {**tokenizer.special_tokens_map, "documents": None}
        self._plain = _Variant.of(tokenizer.get_chat_template(source, tools=None))
        self._with_tools = _Variant.of(tokenizer.get_chat_template(source, tools=[]))

    def render(self, chat: Chat) -> str:
        variant = self._with_tools if "tools" in chat.options else self._plain
        convert = self._rust_messages if self._is_rust else self._python_messages
        messages, options = convert(chat, variant), chat.options
        if chat.thinking_disabled:
            options = {**options, "reasoning_effort": self._effort_without_thinking}
        variables = {k: v for k, v in _variables(options).items() if k in variant.variables}
        try:
            if variant.compiled is not None and chat.traits.isdisjoint(_NEED_TRANSFORMERS):
                del variables["continue_final_message"]
                return variant.compiled.render(self._constants, messages=messages, **variables)
            text: str = self._tokenizer.apply_chat_template(
                messages, chat_template=variant.source, tokenize=False, **variables
            )
        except Exception as error:  # a template can raise anything
            raise TemplateRejection(str(error)) from error
        return text

    def _python_messages(self, chat: Chat, variant: _Variant) -> list[Json]:
        messages = chat.messages
        if chat.may_merge_system and self._needs_system_first:
            messages = merge_system(messages, "")
        order = AS_SENT if Trait.RESPONSES in chat.traits else PYTHON_ORDER
        messages = template_messages(messages, as_parts=variant.wants_parts, order=order)
        if variant.has_developer or Trait.DEVELOPER not in chat.traits:
            return messages
        return without_developer(messages)

    def _rust_messages(self, chat: Chat, variant: _Variant) -> list[Json]:
        if chat.may_merge_system:  # It joins a turn's blocks otherwise, and they are joined by now.
            raise rust.AskVllm
        messages = list(map(rust.plain, chat.messages))
        if Trait.DEVELOPER in chat.traits and not variant.has_developer:
            messages = rust.without_developer(messages, takes_late_system=self._takes_late_system)
        as_parts = variant.wants_parts and rust.may_have_parts(messages)
        messages = template_messages(messages, as_parts=as_parts, order=RUST_ORDER)
        rust.check_numbers([chat.options.get("tools"), *(m.get("tool_calls") for m in messages)])
        return messages

    @cached_property
    def _takes_late_system(self) -> bool:
        """The Rust front end's test: a system message after an answer must show in the prompt."""
        roles = ("system", "user", "assistant", "system", "user")
        messages = [{"role": role, "content": f"(turn {i})"} for i, role in enumerate(roles)]
        try:
            text = self.render(read_chat({"messages": messages}, FieldPolicy()))
        except TemplateRejection:
            return False
        return all(message["content"] in text for message in messages)

    @cached_property
    def _needs_system_first(self) -> bool:
        """vLLM's test, which is run without the functions that transformers gives a template."""
        messages = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
        try:
            for variant in (self._plain, self._with_tools):
                template = _environment().from_string(variant.source)
                template.render(messages=messages, add_generation_prompt=False)
        except Exception:
            return True
        return False

    @cached_property
    def _effort_without_thinking(self) -> str:
        """vLLM asks for no reasoning only of a template that shows it knows the request."""
        none = self._try_effort("none")
        return "low" if none is None or none in map(self._try_effort, _EFFORTS) else "none"

    def _try_effort(self, effort: str) -> str | None:
        request = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort}
        try:
            return self.render(read_chat(request, FieldPolicy()))
        except TemplateRejection:
            return None


def _quickened(template: jinja2.Template) -> jinja2.Template:
    """Jinja spends as long on these two as on rendering a short chat."""
    template.globals = dict(template.globals)  # a chain of mappings, copied for each render
    sandbox: Any = template.environment
    is_safe, safe = type(sandbox).is_safe_attribute, set[tuple[type, str]]()

    def is_safe_attribute(holder: Any, name: str, value: Any) -> bool:
        """The sandbox judges by the holder's type and the name alone."""
        if (type(holder), name) not in safe and is_safe(sandbox, holder, name, value):
            safe.add((type(holder), name))
        return (type(holder), name) in safe

    sandbox.is_safe_attribute = is_safe_attribute
    return template


def _variables(options: Json) -> Json:
    """`tools`, then the request's own variables, then its other top-level fields. Later wins."""
    fields = dict(options)
    given = fields.pop("chat_template_kwargs", {})
    variables = {"tools": fields.pop("tools", None)}
    if "reasoning_effort" in fields and "enable_thinking" not in given:
        fields["enable_thinking"] = fields["reasoning_effort"] != "none"
    for layer in (given, fields):
        variables |= {k: v for k, v in layer.items() if v is not None and v != "auto"}
    return variables


def _environment(*extensions: type[jinja2.ext.Extension]) -> jinja2.Environment:
    return ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, *extensions]
    )
