"""What must hold of our own parsers for any bytes. `scripts/fuzz` searches for bytes that break it.

The first two bytes of an input choose the API and where the rest is cut into chunks.
"""

import json
import math

from kvgate.api import Api, Body, Demand, FieldPolicy, LargeReply, StreamReader, parse_request
from kvgate.api import upstream_body as forwarded
from kvgate.api.window import OutputLimit
from kvgate.outcome import Refusal
from kvgate.upstream import parse_metrics
from tests.api.helpers import MINIMAL
from tests.support.behaviours import error_event, event, token_event

APIS = list(Api)
_USAGE = {"prompt_tokens": 9, "input_tokens": 9, "prompt_tokens_details": {"cached_tokens": 8}}


def _split(data):
    api, size, rest = APIS[data[0] % len(APIS)], data[1] + 1, data[2:]
    return api, rest, [rest[start : start + size] for start in range(0, len(rest), size)]


def event_stream(data):
    """The client gets the same whole events, wherever the stream is cut."""
    api, whole, chunks = _split(data)
    demand = Demand(api, Body({}), 0, stream=True, wants_usage=True)
    reader = StreamReader(demand)
    passed = b"".join(map(reader.feed, chunks))
    assert whole.startswith(passed)
    assert passed == StreamReader(demand).feed(whole)
    assert not passed or passed.endswith((b"\n\n", b"\n\r\n"))
    StreamReader(Demand(api, Body({}), 0, stream=True), max_cached_tokens=1).feed(whole)


def large_reply(data):
    api, whole, chunks = _split(data)
    reply, at_once = LargeReply(api, None), LargeReply(api, None)
    assert b"".join(map(reply.feed, [*chunks, b""])) == whole
    assert b"".join(map(at_once.feed, [whole, b""])) == whole
    assert reply.usage == at_once.usage
    list(map(LargeReply(api, 1).feed, [*chunks, b""]))


def metrics_page(data):
    for reading in parse_metrics(data[2:]).readings.values():
        values = [getattr(reading, name) for name in reading.__slots__]
        assert all(0 <= value < math.inf for value in values if value is not None)


def request_body(data):
    """It is refused, or vLLM reads in what we send the same things that we read."""
    api, raw, _ = _split(data)
    try:
        demand = parse_request(api, raw, FieldPolicy())
        limit = OutputLimit(5, lowered=True) if api.generates else None
        options = {"model": "m", "priority": 1, "request_id": "r", "cache_salt": "s"}
        sent = b"".join(forwarded(demand, limit=limit, **options))
    except Refusal:
        return
    again = parse_request(api, sent, FieldPolicy())
    assert (again.prompts, again.n, again.stream) == (demand.prompts, demand.n, demand.stream)


SEEDS = {
    event_stream: [
        token_event() * 2 + event({"choices": [], "usage": _USAGE}) + b"data: [DONE]\n\n",
        b": ping\n\n" + error_event(503),
        b"event: content_block_delta\n" + event({"type": "content_block_delta"}),
        event({"type": "response.completed", "response": {"usage": _USAGE}}),
        event({"type": "message_start", "message": {"usage": _USAGE}}),
    ],
    large_reply: [
        json.dumps({"choices": [{"finish_reason": "abort"}], "usage": _USAGE}).encode(),
        json.dumps({"usage": _USAGE | {"prompt_tokens": 10**100}}).encode(),
    ],
    metrics_page: [
        b'vllm:kv_cache_usage_perc{engine="0"} 0.5\nvllm:num_requests_running{engine="1"} 3.0\n',
        b'vllm:cache_config_info{block_size="16",engine="0"} 1.0\nprocess_start_time_seconds 1e9\n',
        b'vllm:num_requests_waiting_by_reason{engine="0",reason="deferred"} 2\n',
    ],
    request_body: [
        json.dumps(body | {"n": "2", "stream": 1}).encode() for body in MINIMAL.values()
    ],
}


def seeds_of(target):
    return [bytes([api, 7]) + seed for seed in SEEDS[target] for api in range(len(APIS))]
