"""Real vLLM finds a prompt's slices in its cache, and its usage can be set right."""

import json
import uuid
from array import array

import pytest

from kvgate.api import Api, StreamReader, parse_request, slice_body, with_limited_cached
from kvgate.api.policy import FieldPolicy
from kvgate.upstream import parse_metrics
from tests.contract.conftest import eventually

CACHE_FIELDS = ("prompt_tokens_details", "input_tokens_details", "input_tokens")
CACHE_FIELDS += ("cache_read_input_tokens", "cache_creation_input_tokens")


def cache_figures(reply):
    """From every usage in a reply or a stream."""
    texts = [line[6:] for line in reply.splitlines() if line.startswith("data: {")] or [reply]
    holders = [(e := json.loads(text)).get("response") or e.get("message") or e for text in texts]
    return [
        [each["usage"].get(name) for name in CACHE_FIELDS] for each in holders if each.get("usage")
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [Api.CHAT, Api.RESPONSES, Api.MESSAGES])
def test_after_slices_the_usage_is_that_of_a_prompt_sent_whole(vllm, api, stream):
    messages = [{"role": "user", "content": "Some words to fill the blocks. " * 60}]
    body = {"messages": messages, "max_tokens": 2, "stream": stream}
    if api is Api.RESPONSES:
        body = {"input": messages, "max_output_tokens": 2, "stream": stream}
    elif stream and api is Api.CHAT:
        body["stream_options"] = {"include_usage": True}
    whole = vllm.call(api, body | {"cache_salt": uuid.uuid4().hex})[1]

    body["cache_salt"] = uuid.uuid4().hex
    demand = parse_request(api, json.dumps(body).encode(), FieldPolicy())
    ids = array("I", json.loads(vllm.call("/tokenize", {"messages": messages})[1])["tokens"])
    for end, hit in (129, 0), (257, 128):
        fields = {"model": vllm.model, "priority": 1, "request_id": uuid.uuid4().hex}
        piece = slice_body(memoryview(ids[:end].tobytes()), cache_salt=body["cache_salt"], **fields)
        usage = json.loads(vllm.call(Api.COMPLETIONS, json.loads(piece))[1])["usage"]
        assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (
            end,
            hit,
        )
    sliced = vllm.call(api, body)[1].encode()
    limited = (
        StreamReader(demand, 0).feed(sliced) if stream else with_limited_cached(api, sliced, 0)
    )
    assert cache_figures(limited.decode()) == cache_figures(whole) != cache_figures(sliced.decode())


def test_vllm_reports_the_gaps_that_pace_is_learned_from(vllm):
    def reading():
        return parse_metrics(vllm.call("/metrics")[1].encode()).readings[0]

    before = reading()
    vllm.call(Api.COMPLETIONS, {"prompt": "Hello", "max_tokens": 9, "ignore_eos": True})
    eventually(lambda: reading().generation_tokens_total >= before.generation_tokens_total + 9)
    after = reading()
    assert after.generation_tokens_total - before.generation_tokens_total == 9
    assert after.first_tokens_total - before.first_tokens_total == 1
    assert after.gap_seconds_total > before.gap_seconds_total
