"""A slice's body, and usage that reads as if the prompt had gone whole."""

import json
from array import array

import pytest

from kvgate.api import Api, StreamReader, slice_body, usage_of_reply, with_limited_cached
from tests.api.helpers import demand_of


def chat_usage(read, written):
    details = {"cached_tokens": read, "created_cache_tokens": written}
    return {"prompt_tokens": 1000, "completion_tokens": 3, "prompt_tokens_details": details}


def responses_usage(read, written):
    details = {
        "cached_tokens": read,
        "cache_write_tokens": written,
        "cached_tokens_per_turn": [read],
    }
    return {"input_tokens": 1000, "output_tokens": 3, "input_tokens_details": details}


def messages_usage(read, written):
    cache = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return {"input_tokens": 1000 - read - written, "output_tokens": 3, **cache}


def older_messages_usage(read, _):
    return {"input_tokens": 1000 - read, "output_tokens": 3, "cache_read_input_tokens": read}


USAGES = [
    (Api.CHAT, chat_usage),
    (Api.COMPLETIONS, chat_usage),
    (Api.RESPONSES, responses_usage),
    (Api.MESSAGES, messages_usage),
    (Api.MESSAGES, older_messages_usage),
]


def stream(api, usage):
    def event(kind, **payload):
        text = json.dumps({"type": kind, **payload} if kind else payload, separators=(",", ":"))
        return (f"event: {kind}\n" if kind else "") + f"data: {text}\n\n"

    if api is Api.RESPONSES:
        return event("response.completed", response={"usage": usage}).encode()
    if api is Api.MESSAGES:
        events = (
            event("message_start", message={"usage": usage}),
            event("message_delta", usage=usage),
        )
        return "".join((*events, event("message_stop"))).encode()
    text = event("", choices=[{"delta": {"content": '"usage"'}}])
    return (text + event("", choices=[], usage=usage) + "data: [DONE]\n\n").encode()


@pytest.mark.parametrize(("api", "usage"), USAGES)
def test_a_reply_reports_its_slices_as_written_and_not_as_read(api, usage):
    reply = json.dumps({"id": "1", "usage": usage(960, 32)}).encode()
    limited = with_limited_cached(api, reply, 160)
    assert json.loads(limited) == {"id": "1", "usage": usage(160, 832)}
    assert usage_of_reply(api, limited).prompt_tokens == 1000
    assert with_limited_cached(api, reply, 960) == reply


@pytest.mark.parametrize(("api", "usage"), USAGES)
@pytest.mark.parametrize("chunk_size", [7, 10_000])
def test_so_does_a_stream(api, usage, chunk_size):
    demand = demand_of(api, stream=True, stream_options={"include_usage": True})
    reader, sent = StreamReader(demand, 160), stream(api, usage(960, 32))
    chunks = (sent[at : at + chunk_size] for at in range(0, len(sent), chunk_size))
    assert b"".join(map(reader.feed, chunks)) == stream(api, usage(160, 832))
    assert reader.usage.cached_tokens == 960


@pytest.mark.parametrize("reply", [b"", b"[]", b'{"usage": 3}', b'{"message": "no", "usage": {}}'])
def test_a_reply_with_no_cache_figures_is_left_alone(reply):
    assert with_limited_cached(Api.CHAT, reply, 0) == reply


@pytest.mark.parametrize("salt", [None, "tenant"])
def test_a_slice_has_the_salt_of_its_request(salt):
    ids = memoryview(array("I", [5, 2**31]).tobytes())
    body = json.loads(slice_body(ids, model="lora", priority=1, request_id="id", cache_salt=salt))
    assert body.pop("cache_salt", None) == salt
    ours = {"model": "lora", "max_tokens": 1, "priority": 1, "request_id": "id"}
    assert body == {"prompt": [5, 2**31], **ours}
