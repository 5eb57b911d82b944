"""Renders a chat to text with the model's template, as vLLM does."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2.ext
import jinja2.meta
from jinja2 import nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvgate.api import Chat, Json, Trait
from kvgate.counting.content_format import wants_parts
from kvgate.counting.conversation import merge_system, template_messages

# transformers takes these itself, whether or not the template names them.
_ALWAYS_PASSED = frozenset(
    {"tools", "documents", "add_generation_prompt", "continue_final_message"}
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

    @classmethod
    def of(cls, source: str) -> "_Variant":
        tree = _environment(_GenerationTag).parse(source)
        return cls(
            source,
            wants_parts(tree),
            has_developer='"developer"' in source or "'developer'" in source,
            variables=_ALWAYS_PASSED | jinja2.meta.find_undeclared_variables(tree),
        )


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None) -> None:
        """`tokenizer` is transformers'. Without a `source`, its own template is used."""
        self._tokenizer = tokenizer
        self._plain = _Variant.of(tokenizer.get_chat_template(source, tools=None))
        self._with_tools = _Variant.of(tokenizer.get_chat_template(source, tools=[]))

    def render(self, chat: Chat) -> str:
        variant = self._with_tools if "tools" in chat.options else self._plain
        messages, options = chat.messages, chat.options
        if chat.may_merge_system and self._needs_system_first:
            messages = merge_system(messages, "")
        if chat.thinking_disabled:
            options = {**options, "reasoning_effort": self._effort_without_thinking}
        messages = template_messages(
            messages, as_parts=variant.wants_parts, has_developer=variant.has_developer
        )
        variables = {k: v for k, v in _variables(options).items() if k in variant.variables}
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, chat_template=variant.source, tokenize=False, **variables
            )
        except Exception as error:  # a template can raise anything
            raise TemplateRejection(str(error)) from error
        return text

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
        options = {"add_generation_prompt": True, "reasoning_effort": effort}
        try:
            return self.render(Chat([{"role": "user", "content": "Hi"}], options, {Trait.CHAT}))
        except TemplateRejection:
            return None


def _variables(options: Json) -> Json:
    """`tools`, then the request's own variables, then its other top-level fields. Later wins."""
    fields = dict(options)
    given = fields.pop("chat_template_kwargs", {})
    variables = {"tools": fields.pop("tools", None)}
    if "reasoning_effort" in fields and "enable_thinking" not in given:
        fields["enable_thinking"] = fields["reasoning_effort"] != "none"
    for layer in (given, fields):
        variables.update((k, v) for k, v in layer.items() if v is not None and v != "auto")
    return variables


def _environment(*extensions: type[jinja2.ext.Extension]) -> jinja2.Environment:
    return ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, *extensions]
    )
