import json

import pytest

from kvgate.api import Api, FieldPolicy
from kvgate.outcome import Outcome
from tests.api.helpers import HELLO, demand_of, forwarded, image, refusal_of, user_says

GUARDED = [
    "kv_transfer_params",
    "ec_transfer_params",
    "vllm_xargs",
    "chat_template",
    "prompt_embeds",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "background",
    "previous_response_id",
]
URL = "https://images.example/cat.png"
CDN = FieldPolicy(allowed_media_domains=frozenset({"Images.Example"}))
ANTHROPIC_IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}
RESPONSES_IMAGE = {"type": "input_image", "image_url": URL}


@pytest.mark.parametrize("name", GUARDED)
def test_a_guarded_field_is_refused_unless_it_is_empty_or_allowed(name):
    for api in Api:
        refusal = refusal_of(api, **{name: "x"})
        assert (refusal.outcome, refusal.param) == (Outcome.FIELD_NOT_ALLOWED, name)
    assert name not in forwarded(demand_of(**{name: None}))
    assert name not in forwarded(demand_of(**{name: False}))
    policy = FieldPolicy(allowed_fields=frozenset({name}))
    assert forwarded(demand_of(policy=policy, **{name: "x"}))[name] == "x"


def test_an_allowed_template_is_never_ours_to_render():
    policy = FieldPolicy(allowed_fields=frozenset({"chat_template"}))
    for fields in (
        {"chat_template": "{{ 1 }}"},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    ):
        demand = demand_of(policy=policy, **fields)
        assert demand.approximate
        assert "{{ 1 }}" not in repr(demand.prompts)


@pytest.mark.parametrize("api", [Api.CHAT, Api.RESPONSES, Api.MESSAGES, Api.COUNT_TOKENS])
@pytest.mark.parametrize("name", ["chat_template", "tokenize", "max_length", "tokenizer_kwargs"])
def test_template_kwargs_may_not_steer_the_tokenizer(api, name):
    assert refusal_of(api, chat_template_kwargs={name: 1}).param == f"chat_template_kwargs.{name}"
    demand = demand_of(api, chat_template_kwargs={name: None, "enable_thinking": False})
    assert forwarded(demand)["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (Api.CHAT, {"messages": user_says(image(URL))}),
        (Api.CHAT, {"messages": user_says({"video_url": URL})}),
        (Api.CHAT, {"messages": user_says({"type": "audio_url", "audio_url": {"url": URL}})}),
        (Api.CHAT, {"messages": user_says({"type": "text", "uuid": "u", "image_url": URL})}),
        (Api.TOKENIZE, {"messages": user_says(image(URL))}),
        (Api.EMBEDDINGS, {"input": None, "messages": user_says(image(URL))}),
        (Api.RESPONSES, {"input": user_says(RESPONSES_IMAGE)}),
        (Api.RESPONSES, {"input": [{"type": "function_call_output", "output": [RESPONSES_IMAGE]}]}),
        (Api.RESPONSES, {"input": [{"type": "agent_message", "content": [RESPONSES_IMAGE]}]}),
        (Api.RESPONSES, {"input": [{"type": "news", "pages": {"first": [[RESPONSES_IMAGE]]}}]}),
        (Api.RESPONSES, {"input": [{"type": "news", "content": [{"video_url": URL}]}]}),
        (Api.RESPONSES, {"input": [{"role": "assistant", "content": [{}, RESPONSES_IMAGE]}]}),
        (Api.RESPONSES, {"previous_input_messages": user_says(RESPONSES_IMAGE)}),
        (Api.COMPLETIONS, {"content_parts": [{"type": "audio_url", "url": URL}]}),
        (Api.CHAT, {"messages": user_says({"role": "user", "image_url": URL})}),
        (Api.CHAT_BATCH, {"messages": [user_says(image(URL))]}),
        (Api.RERANK, {"query": {"content": [image(URL)]}}),
        (Api.SCORE, {"text_2": [{"content": [image(URL)]}]}),
        (Api.COHERE_EMBED, {"images": [URL]}),
        (Api.COHERE_EMBED, {"inputs": [{"content": [image(URL)]}]}),
        (Api.MESSAGES, {"system": [ANTHROPIC_IMAGE]}),
        (Api.MESSAGES, {"messages": user_says({**ANTHROPIC_IMAGE, "type": "document"})}),
        (Api.MESSAGES, {"messages": user_says(ANTHROPIC_IMAGE)}),
        (
            Api.COUNT_TOKENS,
            {"messages": user_says({"type": "tool_result", "content": [ANTHROPIC_IMAGE]})},
        ),
    ],
)
def test_media_is_fetched_only_from_allowed_hosts(api, fields):
    assert refusal_of(api, **fields).outcome is Outcome.FIELD_NOT_ALLOWED
    assert URL in repr(forwarded(demand_of(api, CDN, **fields)))


@pytest.mark.parametrize(
    "url",
    [
        "https://images.example.other.example/a",
        "https://images.example@other.example/a",
        "https://images.example\\@other.example/a",
        "https://other.example/images.example",
        "file://images.example/a",
        " data:image/png;base64,AAAA",
    ],
)
def test_a_url_that_only_resembles_an_allowed_one_is_refused(url):
    assert (
        refusal_of(policy=CDN, messages=user_says(image(url))).outcome is Outcome.FIELD_NOT_ALLOWED
    )


@pytest.mark.parametrize(
    "messages",
    [
        user_says({"type": "prompt_embeds", "data": "AAAA"}),
        user_says({"image_embeds": "AAAA"}),
        user_says({"video_embeds": None, "uuid": ""}),
        [{"role": "assistant", "reasoning_content": {"type": "prompt_embeds", "data": "AAAA"}}],
    ],
)
def test_embeddings_inside_messages_are_refused(messages):
    assert refusal_of(messages=messages).outcome is Outcome.FIELD_NOT_ALLOWED


def test_a_refusal_says_where_the_url_stands():
    item = {"type": "agent_message", "content": [RESPONSES_IMAGE]}
    assert refusal_of(Api.RESPONSES, input=[item]).param == "input[0].content[0].image_url"


SCHEMA = {
    "type": "object",
    "properties": {"image_url": {"type": "string"}},
    "examples": [image(URL)],
}
USE = {"type": "tool_use", "input": {**image(URL), "uuid": "1"}}
CALL = {"id": "1", "function": {"name": "f", "arguments": json.dumps(image(URL))}}


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (Api.CHAT, {"tools": [{"function": {"name": "f", "parameters": SCHEMA}}]}),
        (Api.CHAT, {"response_format": {"json_schema": {"schema": SCHEMA}}}),
        (Api.CHAT, {"metadata": {"last": image(URL)}, "trace": {"image_url": URL, "uuid": "1"}}),
        (Api.CHAT, {"messages": [{"role": "assistant", "content": None, "tool_calls": [CALL]}]}),
        (Api.CHAT, {"messages": user_says({"type": "text", "text": json.dumps(image(URL))})}),
        (Api.CHAT, {"messages": user_says({"type": "text", "text": "a", "image_embeds": None})}),
        (Api.CHAT, {"messages": [{**HELLO[0], "uuid": "1", "author": {"image_url": URL}}]}),
        (Api.CHAT, {"documents": [{"type": "product", "image_url": URL, "uuid": "1"}]}),
        (Api.CHAT, {"chat_template_kwargs": {"logo": image(URL)}}),
        (Api.RESPONSES, {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        (Api.RESPONSES, {"input": [{"type": "tool_search_call", "arguments": image(URL)}]}),
        (Api.MESSAGES, {"tools": [{"name": "f", "input_schema": SCHEMA}]}),
        (
            Api.MESSAGES,
            {"messages": [{"role": "assistant", "content": [USE]}]},
        ),
    ],
)
def test_what_only_mentions_media_passes_unchanged(api, fields):
    assert forwarded(demand_of(api, namespace="a", **fields)).items() >= fields.items()


FOLDER = FieldPolicy(allowed_media_paths=frozenset({"/data", "/my films"}))


@pytest.mark.parametrize(
    "url",
    [
        "file:///data/1.png",
        "FILE:/data/a/b.png",
        "file:///data/a/../1.png?../../..#/../..",
        "file:///%64ata/%252e%252e/1.png",
        "file:///my%20films/1.png",
    ],
)
def test_a_file_under_an_allowed_folder_passes(url):
    messages = user_says(image(url))
    assert forwarded(demand_of(policy=FOLDER, messages=messages))["messages"] == messages
    assert "allowed_media_paths" in refusal_of(messages=messages).message


@pytest.mark.parametrize(
    "url",
    [
        "file:///data",
        "file:///data/",
        "file:///database/1.png",
        "file:///data/../other/1.png",
        "file:///data/%2e%2E/other/1.png",
        "file:///data/..%2fother/1.png",
        "file:///data/.\t./other/1.png",
        "file:///data/..\\other/1.png",
        "file:///data/1.png%00",
        "file:///other/1.png?/../../data/1.png",
        "file:///other/1.png#/../../data/1.png",
        "file://data/1.png",
        "file://localhost/data/1.png",
        "file:data/1.png",
    ],
)
def test_any_other_file_is_refused(url):
    refusal = refusal_of(policy=FOLDER, messages=user_says(image(url)))
    assert refusal.outcome is Outcome.FIELD_NOT_ALLOWED
    assert "allowed_media_paths" in refusal.message
