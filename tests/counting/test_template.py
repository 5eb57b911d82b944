import json

import jinja2
import pytest

from kvgate.api import Api
from kvgate.counting.content_format import wants_parts
from kvgate.counting.template import ChatTemplate, TemplateRejection
from kvgate.upstream import FrontEnd
from tests.api.helpers import HELLO, demand_of, user_says

AS_STRING = "{{ messages | tojson }}"
AS_PARTS = AS_STRING + "{% for m in messages %}{% for p in m.content %}{% endfor %}{% endfor %}"
PARTS = ["a", {"type": "text", "text": ""}, {"type": "thinking", "thinking": "b", "mood": 1}]


@pytest.fixture
def render(tokenizer):
    def render(source, api=Api.CHAT, **fields):
        (chat,) = demand_of(api, **fields).prompts
        return json.loads(ChatTemplate(tokenizer, source, FrontEnd.PYTHON).render(chat))

    return render


def says(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", False),
        ("{% for m in messages %}{% for c in m.tool_calls %}{% endfor %}{% endfor %}", False),
        ("{% for d in documents %}{% for p in d.content %}{% endfor %}{% endfor %}", False),
        ("{% for p in messages[0].content %}{% endfor %}", False),
        ("{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}", False),
        ("{% for m in messages %}{% for p in m['content'] | list %}{% endfor %}{% endfor %}", True),
        (
            "{% set r = messages[1:] %}"
            "{% for m in r %}{% for p in m.content %}{% endfor %}{% endfor %}",
            True,
        ),
        (
            "{% set ns = namespace(r=messages) %}"
            "{% for m in ns.r %}{% for p in m.content %}{% endfor %}{% endfor %}",
            True,
        ),
        (
            "{% macro f(x) %}{% for p in x %}{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ f(x=m.content) }}{% endfor %}",
            True,
        ),
        ("{% for p in content %}{% endfor %}", True),
    ],
)
def test_a_template_wants_parts_if_it_loops_over_content(source, expected):
    assert wants_parts(jinja2.Environment().parse(source)) is expected


def test_content_is_joined_for_a_template_that_wants_strings(render):
    refusal = {**says("assistant", None), "refusal": "No."}
    messages = [*user_says(*PARTS), {**says("user", None), "name": "al", "mood": 1}, refusal]
    assert render(AS_STRING, messages=messages) == [
        says("user", "a\nb"),
        {**says("user", ""), "name": "al"},
        says("assistant", "No."),
    ]


def test_content_is_wrapped_for_a_template_that_wants_parts(render):
    a, empty, b = ({"type": "text", "text": text} for text in ("a", "", "b"))
    messages = [says("user", "a"), says("user", PARTS), says("user", None), says("tool", PARTS)]
    contents = [message["content"] for message in render(AS_PARTS, messages=messages)]
    assert contents == [[a], [a, empty, {**b, "mood": 1}], [], "a\n\nb"]


@pytest.mark.parametrize(
    ("given", "seen"), [('{"a": 1}', {"a": 1}), ("", {}), ("{", {}), ("[1]", {})]
)
def test_tool_call_arguments_become_an_object(render, given, seen):
    message = {"role": "assistant", "tool_calls": [{"function": {"arguments": given}}]}
    assert render(AS_STRING, messages=[message])[0]["tool_calls"] == [
        {"function": {"arguments": seen}}
    ]


def test_tools_have_fixed_keys_in_a_fixed_order(render):
    tools = [{"function": {"parameters": {"z": 1, "a": 2}, "name": "f", "unknown": 1}}]
    assert json.dumps(render("{{ tools | tojson }}", tools=tools)) == (
        '[{"type": "function", "function": '
        '{"name": "f", "description": null, "parameters": {"z": 1, "a": 2}}}]'
    )


def test_a_developer_message_joins_the_system_prompt_unless_the_template_knows_the_role(render):
    messages = [says("system", "x-anthropic-billing-header: 1\nA"), *HELLO, says("developer", "B")]
    assert render(AS_STRING, messages=messages) == [says("system", "A\n\nB"), *HELLO]
    assert render(AS_STRING + "{# 'developer' #}", messages=messages)[2]["role"] == "developer"


def test_later_template_variables_win(render):
    source = "{{ [reasoning_effort, enable_thinking, mood | default('unset')] | tojson }}"
    kwargs = {"reasoning_effort": "low", "mood": "auto"}
    assert render(source, reasoning_effort="none", chat_template_kwargs=kwargs) == [
        "none",
        False,
        "unset",
    ]
    kwargs = {"enable_thinking": False, "mood": "calm"}
    assert render(source, reasoning_effort="high", chat_template_kwargs=kwargs) == [
        "high",
        False,
        "calm",
    ]


def test_anthropics_inline_system_text_moves_only_if_the_template_insists(render):
    fields = {"system": "A", "messages": [*HELLO, says("system", "B")]}
    strict = "{% if messages[2:] %}{{ raise_exception('No.') }}{% endif %}" + AS_STRING
    assert render(AS_STRING, Api.MESSAGES, **fields) == [says("system", "A"), *fields["messages"]]
    assert render(strict, Api.MESSAGES, **fields) == [says("system", "AB"), *HELLO]


def test_disabled_thinking_is_low_effort_for_a_template_that_cannot_do_none(render):
    source = "{{ reasoning_effort | tojson }}"
    off = {"thinking": {"type": "disabled"}}
    assert render(source, Api.MESSAGES, **off) == "none"
    assert render(source.replace("|", "| replace('none', 'high') |"), Api.MESSAGES, **off) == "low"


def test_the_keys_of_a_call_are_in_the_order_that_each_api_gives_them(render):
    source = "{{ messages[0].tool_calls[0].function | list | tojson }}"
    function = {"name": "f", "arguments": "{}"}
    message = {"role": "assistant", "tool_calls": [{"function": function}]}
    item = {"type": "function_call", "call_id": "c", **function}
    assert render(source, messages=[message]) == ["arguments", "name"]
    assert render(source, Api.RESPONSES, input=[item]) == ["name", "arguments"]


@pytest.mark.parametrize("unsafe", ["messages.append(1)", "messages.__class__.__name__"])
def test_the_sandbox_holds_at_every_rendering(render, unsafe):
    source = "{{ messages.count(1) }}{{ " + unsafe + " }}"
    for _ in range(2):
        with pytest.raises(TemplateRejection, match="unsafe"):
            render(source, messages=[says("user", "Hi")])
