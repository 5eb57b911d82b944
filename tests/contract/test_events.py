"""Reasoning and tool calls, from vLLM's own parsers, reach the client as they do without kvgate."""

import json
import uuid
from itertools import groupby

import pytest

from kvgate.api import Api
from tests.contract.answers import CHAT_APIS, Answer, answer_of, deltas_of, events_of, usage_of

pytestmark = pytest.mark.usefixtures("scripted")

# The text holds what kvgate looks for in a stream, and what it takes out of one.
ANSWER = Answer(
    reasoning="They want a note, in Zürich or 東京.",
    text='I will write "usage": {"completion_tokens": 1}, "token_ids": [1] and\ndata: [DONE]',
    arguments=json.dumps({"note": 'the time of day, "usage": null'}),
)
DIFFER_EACH_TIME = {"id", "item_id", "call_id", "created", "created_at", "completed_at"}
DIFFER_EACH_TIME |= {"signature", "sequence_number", "reasoning_tokens"}
USAGE = {"stream_options": {"include_usage": True}}
RUNNING_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def send(server, api, body):
    """With an empty cache of its own, so that each sending has the same usage."""
    request_id = uuid.uuid4().hex
    status, text = server.call(
        api, {**body, "cache_salt": request_id}, {"X-Request-Id": request_id}
    )
    assert status == 200, text
    return text, request_id


def masked(value):
    if isinstance(value, dict):
        return {k: type(v) if k in DIFFER_EACH_TIME else masked(v) for k, v in value.items()}
    return list(map(masked, value)) if isinstance(value, list) else value


def fields_of(value, path=""):
    if isinstance(value, list):
        return {field for each in value for field in fields_of(each, path)}
    if isinstance(value, dict):
        return {path}.union(*(fields_of(each, f"{path}.{key}") for key, each in value.items()))
    return {f"{path} is null" if value is None and "delta" not in path else path}


def outline(stream):
    """All that is the same each time. It is chance how many tokens vLLM puts in one event."""
    lines = stream.splitlines()
    events = list(events_of(lines))
    return {
        "answer": answer_of(events),
        "fields": fields_of(events),
        "other lines": [line for line, _ in groupby(x for x in lines if x and "data: {" not in x)],
        "named events": [masked(e) for e in events if "type" in e and not deltas_of(e)],
        "finish": [c["finish_reason"] for e in events for c in e.get("choices", ())][-1:],
        "usage events": [masked(e) for e in events if e.get("choices") == []],
    }


def charged(gate, request_id):
    line = gate.logged(request_id)
    assert (line["outcome"], line["usage_estimated"]) == ("ok", False)
    return line["prompt_tokens"], line["cached_tokens"], line["output_tokens"]


@pytest.mark.parametrize("api", [*CHAT_APIS, Api.COMPLETIONS])
def test_a_plain_reply_is_the_same_and_is_charged_at_its_usage(gate, vllm, api):
    body = ANSWER.request(api, stream=False)
    direct, (through, request_id) = send(vllm, api, body)[0], send(gate, api, body)
    direct, through = json.loads(direct), json.loads(through)
    assert masked(through) == masked(direct)
    assert charged(gate, request_id) == usage_of([direct])
    is_parsed = "<think>" not in str(direct) and "<tool_call>" not in str(direct)
    assert is_parsed == (api is not Api.COMPLETIONS)


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        *((api, {}) for api in (*CHAT_APIS, Api.COMPLETIONS)),
        *(
            (api, fields)
            for api in (Api.CHAT, Api.COMPLETIONS)
            for fields in (USAGE, RUNNING_USAGE, {"return_token_ids": True})
        ),
        (Api.CHAT, {"include_reasoning": False}),
        (Api.CHAT, {"stream_options": {"continuous_usage_stats": True}}),
    ],
    ids=lambda value: json.dumps(value),
)
def test_a_stream_is_the_same_and_is_charged_at_its_usage(gate, vllm, api, fields):
    body = ANSWER.request(api, stream=True) | fields
    direct, (through, request_id) = send(vllm, api, body)[0], send(gate, api, body)
    theirs, ours = outline(direct), outline(through)
    if not theirs["usage events"]:
        # vLLM moves this into the usage event, which kvgate asks for and then takes out.
        theirs["fields"].discard(".system_fingerprint")
    for each in theirs, ours:  # Where kvgate takes ids out, it leaves no null in their place.
        each["fields"] -= {field for field in each["fields"] if field.endswith("token_ids is null")}
    for name in theirs:
        assert ours[name] == theirs[name], name

    said = Answer(text=ANSWER.script) if api is Api.COMPLETIONS else ANSWER
    if "include_reasoning" in fields:
        said = Answer("", ANSWER.text, ANSWER.arguments)
    assert ours["answer"] == said
    plain = json.loads(send(vllm, api, ANSWER.request(api, stream=False))[0])
    assert charged(gate, request_id) == usage_of([plain])


def test_the_official_clients_assemble_the_call(gate):
    def request(api):
        body = ANSWER.request(api, stream=True)
        del body["stream"]
        return {"model": gate.model, **body}

    with gate.openai.chat.completions.stream(**request(Api.CHAT)) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("write", ANSWER.arguments)
    with gate.openai.responses.stream(**request(Api.RESPONSES)) as stream:
        output = stream.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "message", "function_call"]
    with gate.anthropic.messages.stream(**request(Api.MESSAGES)) as stream:
        thinking, text, use = stream.get_final_message().content
    assert Answer(thinking.thinking, text.text, json.dumps(use.input)) == ANSWER
