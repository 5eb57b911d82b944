import itertools
import json
import random

import pytest

from kvgate.admission.messages import Usage
from kvgate.api import Api, StreamError, StreamReader, error_event
from kvgate.outcome import Outcome, Refusal
from tests.api.helpers import demand_of

DONE = b"data: [DONE]\n\n"
TRICKY = [
    "error",
    "usage",
    '"error":{"code":503}',
    '"usage":{}',
    "}\n\ndata: [DONE]\n\n",
    ".delta\ndata:",
]
USAGE = {
    "prompt_tokens": 30,
    "completion_tokens": 6,
    "prompt_tokens_details": {"cached_tokens": 16},
}


def data(**payload):
    return b"data: %b\n\n" % json.dumps(payload, separators=(",", ":")).encode()


def event(kind, **payload):
    return b"event: %b\n%b" % (kind.encode(), data(type=kind, **payload))


def token(text, **more):
    return data(choices=[{"delta": {"content": text}}], **more)


CHAT_STREAM = [b": keep-alive\n\n", *map(token, TRICKY), data(choices=[], usage=USAGE), DONE]
RESPONSES_USAGE = {
    "input_tokens": 30,
    "output_tokens": 6,
    "input_tokens_details": {"cached_tokens": 16},
}
RESPONSES_STREAM = [
    event("response.created", response={"error": None}),
    event("response.in_progress"),
    *(event("response.output_text.delta", delta=text) for text in TRICKY),
    event("response.incomplete", response={"error": None, "usage": RESPONSES_USAGE}),
]
CACHE_USAGE = {"input_tokens": 4, "cache_read_input_tokens": 16, "cache_creation_input_tokens": 10}
MESSAGES_STREAM = [
    event("message_start", message={"usage": CACHE_USAGE}),
    *(event("content_block_delta", delta={"text": text}) for text in TRICKY),
    event("message_delta", usage={"output_tokens": 6}),
    event("message_stop"),
]


def reader_for(api=Api.CHAT, **fields):
    return StreamReader(demand_of(api, stream=True, **fields))


@pytest.mark.parametrize(
    ("api", "events"),
    [(Api.CHAT, CHAT_STREAM), (Api.RESPONSES, RESPONSES_STREAM), (Api.MESSAGES, MESSAGES_STREAM)],
    ids=["chat", "responses", "messages"],
)
def test_a_stream_reads_the_same_however_it_is_cut(api, events):
    whole = b"".join(events)
    ends = [len(b"".join(events[:count])) for count in range(len(events) + 1)]
    rng = random.Random(1)
    for _ in range(200):
        places = rng.choice([ends, range(len(whole))])
        cuts = sorted({0, len(whole), *rng.sample(places, rng.randrange(len(places) + 1))})
        reader = reader_for(api, stream_options={"include_usage": True})
        outputs = [reader.feed(whole[start:end]) for start, end in itertools.pairwise(cuts)]
        assert b"".join(outputs) == whole
        assert all(output.endswith(b"\n\n") for output in outputs if output)
        assert (reader.output.num_events, reader.usage) == (6, Usage(30, 6, 16))
        assert (reader.done, reader.error) == (True, None)


@pytest.mark.parametrize(
    "dumps", [json.dumps, lambda value: json.dumps(value, separators=(",", ":"))]
)
@pytest.mark.parametrize("ending", [b"\n\n", b"\r\n\r\n"])
def test_the_usage_chunk_is_hidden_from_a_client_that_did_not_ask(dumps, ending):
    reader = reader_for()
    usage = b"data: " + dumps({"choices": [], "usage": USAGE}).encode() + ending
    assert reader.feed(token("a", usage=None) + usage) == token("a", usage=None)
    assert (reader.output.num_events, reader.usage) == (1, Usage(30, 6, 16))


def test_running_totals_are_relayed_and_count_only_once_the_stream_ends():
    reader = reader_for()
    assert reader.feed(token("a", usage=USAGE)) == token("a", usage=USAGE)
    assert (reader.output.num_events, reader.usage) == (1, None)
    reader.feed(DONE)
    assert reader.usage == Usage(30, 6, 16)


def test_what_comes_before_the_first_token_is_not_output():
    for api, opening in ((Api.CHAT, CHAT_STREAM[:1]), (Api.RESPONSES, RESPONSES_STREAM[:2])):
        reader = reader_for(api)
        assert reader.feed(b"".join(opening)) == b"".join(opening)
        assert reader.output.num_events == 0


def test_half_an_event_is_held_back():
    reader = reader_for()
    assert reader.feed(token("a") + token("b")[:20]) == token("a")
    assert not reader.done


@pytest.mark.parametrize(
    ("api", "chunk", "status"),
    [
        (Api.CHAT, data(error={"message": "busy", "code": 503}), 503),
        (Api.CHAT, data(error="busy"), 500),
        (Api.COMPLETIONS, data(object="error", message="busy", code=400), 400),
        (Api.MESSAGES, event("error", error={"type": "overloaded_error", "message": "busy"}), 503),
        (Api.RESPONSES, event("error", code="server_error", message="busy"), 500),
        (Api.RESPONSES, event("response.failed", response={"error": {"message": "busy"}}), 500),
    ],
)
def test_an_error_event_is_noticed_and_relayed(api, chunk, status):
    reader = reader_for(api)
    assert reader.feed(chunk) == chunk
    assert (reader.error, reader.output.num_events) == (StreamError(status, "busy"), 0)


@pytest.mark.parametrize("api", [Api.CHAT, Api.RESPONSES, Api.MESSAGES])
def test_our_own_error_event_is_whole_and_reads_as_an_error(api):
    ours = error_event(api, Refusal(Outcome.UPSTREAM_ERROR, "It\n\nbroke."))
    reader = reader_for(api)
    assert reader.feed(ours) == ours
    assert reader.error.message == "It\n\nbroke."


def with_ids(delta, ids, **more):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **more}
    return data(choices=[choice | ({} if ids is None else {"token_ids": ids})])


def test_ids_are_counted_and_taken_out_however_the_stream_is_cut():
    role = {"choices": [{"index": 0, "delta": {"role": "assistant"}}]}
    steps = [({}, [3]), *(({"content": text}, [1, 22]) for text in TRICKY), ({}, [4, 5])]
    steps += [({"content": ',"token_ids":[1]'}, [333])]
    sent = [data(**role, prompt_token_ids=[9] * 30), *(with_ids(*step) for step in steps)]
    whole = b"".join([*sent, with_ids({}, [2], finish_reason="stop")])
    shown = [data(**role), *(with_ids(delta, None) for delta, _ in steps if delta)]
    expected = b"".join([*shown, with_ids({}, None, finish_reason="stop")])
    ends, rng = list(itertools.accumulate(map(len, sent))), random.Random(2)
    for _ in range(200):
        places = rng.choice([ends, range(len(whole))])
        cuts = sorted({0, len(whole), *rng.sample(places, rng.randrange(len(places) + 1))})
        for reader, wanted in (reader_for(), expected), (reader_for(return_token_ids=True), whole):
            assert b"".join(reader.feed(whole[a:b]) for a, b in itertools.pairwise(cuts)) == wanted
            assert (reader.output.prompt_tokens, reader.output.num_tokens) == (30, 17)


def test_each_prompt_of_a_list_counts_once_when_it_has_begun():
    reader = reader_for(Api.COMPLETIONS, prompt=["a", "b", "c"], n=2)
    for index, size in (0, 5), (1, 5), (3, 7):
        choice = {"index": index, "text": "x", "prompt_token_ids": [1] * size, "token_ids": [8]}
        assert reader.feed(data(choices=[choice])) == data(choices=[{"index": index, "text": "x"}])
    assert (reader.output.prompt_tokens, reader.output.num_tokens) == (12, 3)


def test_a_message_with_no_stop_reason_was_given_up():
    for reason in None, "end_turn":
        reader = reader_for(Api.MESSAGES)
        reader.feed(event("message_delta", delta={"stop_reason": reason}))
        assert reader.gave_up == (reason is None)
