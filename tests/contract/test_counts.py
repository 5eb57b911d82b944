"""kvgate's own count equals vLLM's usage, on every API, through the official clients."""

import pytest

from tests.contract.traffic import Traffic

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

    for _ in range(num_requests):
        request = make(traffic)
        headers, prompt_tokens = send(gate, request, stream)
        assert int(headers["x-kvgate-prompt-tokens"]) == prompt_tokens, request

    assert num_tokenize_calls(vllm) == calls_before, "a count fell back to /tokenize"
    assert gate.admin.metric("kvgate_count_mismatches_total") == 0
    assert "local tokenizer" in gate.admin.call("/status")[1]


def test_count_tokens_agrees_with_the_messages_count(gate, parses_tools):
    traffic = Traffic(seed=2, parses_tools=parses_tools)
    for _ in range(10):
        request = traffic.message()
        headers, _ = message_usage(gate, request, stream=False)
        del request["max_tokens"]
        counted = gate.anthropic.messages.count_tokens(model=gate.model, **request)
        assert counted.input_tokens == int(headers["x-kvgate-prompt-tokens"]), request
