"""kvgate's own count equals vLLM's usage, on every API, through the official clients."""

import json
import uuid

import pytest

from tests.contract.traffic import BIG_NUMBER, Traffic

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, on text completions


def chat_usage(gate, request, stream):
    return completion_usage(gate, request, stream, gate.openai.chat.completions)


def completion_usage(gate, request, stream, resource=None):
    options = {"stream_options": {"include_usage": True}} if stream else {}
    create = (resource or gate.openai.completions).with_raw_response.create
    raw = create(model=gate.model, stream=stream, **options, **request)
    reply = list(raw.parse())[-1] if stream else raw.parse()
    return raw.headers, reply.usage.prompt_tokens


def response_usage(gate, request, stream):
    raw = gate.openai.responses.with_raw_response.create(model=gate.model, stream=stream, **request)
    reply = list(raw.parse())[-1].response if stream else raw.parse()
    return raw.headers, reply.usage.input_tokens


def message_usage(gate, request, stream):
    create = gate.anthropic.messages.with_raw_response.create
    raw = create(model=gate.model, stream=stream, **request)
    if stream:
        (usage,) = (event.usage for event in raw.parse() if event.type == "message_delta")
    else:
        usage = raw.parse().usage
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return raw.headers, usage.input_tokens + cached


def has_inline_system(send, request):
    return send is message_usage and any(each["role"] == "system" for each in request["messages"])


def with_single_parts(request):
    """Of an answer in a Responses input, kvgate counts the first part, as Python's vLLM does."""
    for item in request["input"] if isinstance(request["input"], list) else ():
        if item.get("role") == "assistant" and isinstance(item["content"], list):
            del item["content"][1:]
    return request


def num_tokenize_calls(vllm):
    return vllm.metric("http_requests_total", handler="/tokenize")


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize(
    ("make", "send", "num_requests"),
    [
        pytest.param(Traffic.chat, chat_usage, 110, id="chat"),
        pytest.param(Traffic.completion, completion_usage, 20, id="completions"),
        pytest.param(Traffic.response, response_usage, 40, id="responses"),
        pytest.param(Traffic.message, message_usage, 40, id="messages"),
    ],
)
def test_the_local_count_equals_usage(gate, vllm, parses_tools, make, send, num_requests, stream):
    traffic = Traffic(seed=int(stream), parses_tools=parses_tools)
    calls_before = num_tokenize_calls(vllm)
    assert calls_before > 0, "the start-up comparison should show in vLLM's metrics"

    num_asked = num_inexact = 0
    for _ in range(num_requests):
        request = make(traffic)
        if vllm.is_rust and send is response_usage:
            request = with_single_parts(request)
        headers, prompt_tokens = send(gate, request, stream)
        # docs/operations.md lists what is left to the Rust front end, and what is inexact there.
        is_inexact = vllm.is_rust and has_inline_system(send, request)
        num_inexact += is_inexact
        num_asked += is_inexact or (vllm.is_rust and str(BIG_NUMBER) in json.dumps(request))
        error = int(headers["x-kvgate-prompt-tokens"]) - prompt_tokens
        assert abs(error) <= (16 if is_inexact else 0), request

    # A late system turn takes a second call if the template rejects it.
    assert num_asked <= num_tokenize_calls(vllm) - calls_before <= num_asked + num_inexact
    assert gate.admin.metric("kvgate_count_mismatches_total") == 0
    assert "local tokenizer" in gate.admin.call("/status")[1]


def test_count_tokens_agrees_with_the_messages_count(gate, vllm, parses_tools):
    traffic = Traffic(seed=2, parses_tools=parses_tools)
    for _ in range(10):
        request = traffic.message()
        headers, used = message_usage(gate, request, stream=False)
        del request["max_tokens"]
        counted = gate.anthropic.messages.count_tokens(model=gate.model, **request)
        assert counted.input_tokens == used, request
        if not (vllm.is_rust and has_inline_system(message_usage, request)):
            assert used == int(headers["x-kvgate-prompt-tokens"]), request


def test_an_answer_of_several_parts_in_the_input_is_charged_at_vllms_count(own_gate, vllm):
    """The Rust front end reads every part, so our count is short there, and loses its trust."""
    parts = [{"type": "output_text", "text": text} for text in ("One.", "Two, and more.")]
    question = {"role": "user", "content": "Count."}
    request = {
        "input": [question, {"role": "assistant", "content": parts}, question],
        "max_output_tokens": 2,
        "extra_headers": {"X-Request-Id": uuid.uuid4().hex},
    }
    headers, used = response_usage(own_gate, request, stream=False)
    line = own_gate.logged(headers["x-request-id"])
    assert line["prompt_tokens"] == used
    assert line["counted_tokens"] < used if vllm.is_rust else line["counted_tokens"] == used
    assert own_gate.admin.metric("kvgate_count_mismatches_total") == vllm.is_rust
