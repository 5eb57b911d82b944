"""Where kvgate acts for vLLM, or changes a request, it agrees with the real thing."""

import json

import anthropic
import openai
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, on text completions

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"


def outcome(server, fields):
    status, text = server.call(CHAT, {"messages": HELLO, **fields})
    usage = json.loads(text).get("usage") or {}
    return status, usage.get("prompt_tokens"), usage.get("completion_tokens")


def test_a_stream_has_no_usage_chunk_unless_asked_and_is_still_charged(gate):
    def charged():
        return gate.admin.metric("kvgate_tokens_total", kind="output")

    before = charged()
    stream = gate.openai.chat.completions.create(
        model=gate.model, messages=HELLO, max_tokens=7, stream=True, extra_body={"ignore_eos": True}
    )
    chunks = list(stream)
    assert all(chunk.choices for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "length"
    assert charged() - before == 7


def test_the_anthropic_stream_helper_assembles_a_message(gate):
    with gate.anthropic.messages.stream(model=gate.model, messages=HELLO, max_tokens=4) as stream:
        message = stream.get_final_message()
    assert 1 <= message.usage.output_tokens <= 4


def test_an_exact_fit_passes_and_one_token_more_is_refused(gate):
    prompt = [1000] * (gate.window - 3)
    reply = gate.openai.completions.create(model=gate.model, prompt=prompt, max_tokens=3)
    assert reply.usage.prompt_tokens == len(prompt)
    with pytest.raises(openai.BadRequestError) as refused:
        gate.openai.completions.create(model=gate.model, prompt=prompt, max_tokens=4, stream=True)
    assert refused.value.code == "context_length_exceeded"
    assert f"maximum context length is {gate.window} tokens" in refused.value.message


def test_an_overflow_gives_the_true_count_in_anthropics_words(gate):
    messages = [{"role": "user", "content": "word " * (gate.window + 500)}]
    true_count = gate.anthropic.messages.count_tokens(model=gate.model, messages=messages)
    with pytest.raises(anthropic.BadRequestError) as refused:
        gate.anthropic.messages.create(model=gate.model, messages=messages, max_tokens=5)
    assert f"prompt is too long: {true_count.input_tokens} tokens" in refused.value.message


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 1, "unknown": {"kept": 10**30}},
        {"max_tokens": 1.5},
        {"max_tokens": 0},
        {"max_tokens": 2, "min_tokens": 3},
        {"max_tokens": 1, "truncate_prompt_tokens": 0},
        {"max_tokens": 1, "continue_final_message": True},
        {"max_tokens": 1, "tools": []},
        {"max_tokens": 1, "messages": []},
        {"max_tokens": 1, "messages": [*HELLO, {"role": "system", "content": "Late."}]},
        {"max_tokens": 1, "messages": [{"role": "user", "content": [{"type": "nonsense"}]}]},
    ],
    ids=json.dumps,
)
def test_a_doubtful_request_ends_as_it_does_without_the_proxy(gate, vllm, fields):
    assert outcome(gate, fields) == outcome(vllm, fields)


@pytest.mark.parametrize(
    ("loose", "strict"),
    [
        (
            {"max_tokens": "3", "n": 2.0, "ignore_eos": "yes"},
            {"max_tokens": 3, "n": 2, "ignore_eos": True},
        ),
        (
            {"max_tokens": 9, "max_completion_tokens": "3.0", "ignore_eos": 1, "stream": "off"},
            {"max_tokens": 3, "ignore_eos": True},
        ),
        ({"max_tokens": True}, {"max_tokens": 1}),
    ],
    ids=["strings", "two limits", "a switch for a number"],
)
def test_loose_values_mean_what_the_python_front_end_takes_them_for(gate, vllm, loose, strict):
    served = outcome(vllm, strict)
    assert served[0] == 200
    assert outcome(gate, loose) == served
    assert outcome(vllm, loose) == ((400, None, None) if vllm.is_rust else served)


def test_text_survives_tokenize_and_detokenize(gate):
    _, text = gate.call("/tokenize", {"prompt": "Grüße, 世界", "add_special_tokens": False})
    _, text = gate.call("/detokenize", {"tokens": json.loads(text)["tokens"]})
    assert json.loads(text)["prompt"] == "Grüße, 世界"
