"""Requests that are wrong at the level of HTTP."""

import gzip
import json

import pytest

from tests.support.gate import CHAT, chat_body
from tests.support.waiting import until

BODY = json.dumps(chat_body()).encode()


def head(*lines, version=b"1.1"):
    return b"\r\n".join(
        [b"POST %b HTTP/%b" % (CHAT.encode(), version), b"Host: x", *lines, b"\r\n"]
    )


def request(*lines, body=BODY, **options):
    return head(b"Content-Length: %d" % len(body), *lines, **options) + body


async def reply_head(gate, data):
    reader, writer = await gate.raw(data)
    try:
        return (await reader.readuntil(b"\r\n\r\n")).decode()
    finally:
        writer.close()


@pytest.mark.parametrize(
    "path",
    [
        "/invocations",
        "/sleep",
        "/metrics",
        "/v1/load_lora_adapter",
        "/v1/responses/resp_1/cancel",
        "/v1/chat/completions/%2e%2e/%2e%2e/%2e%2e/invocations",
    ],
)
async def test_an_unlisted_route_never_reaches_vllm(gate, vllm, path):
    vllm.requests.clear()
    reply = await gate.send(path, data=BODY)
    assert (reply.status, reply.outcome) == (404, "route_not_found")
    assert [request.path for request in vllm.requests if request.method == "POST"] == []


@pytest.mark.parametrize("path", ["/chat/completions", f"/v1{CHAT}"])
async def test_a_near_miss_is_told_the_right_route(gate, path):
    assert f"Use {CHAT}" in (await gate.send(path, data=BODY)).message


@pytest.mark.parametrize(
    ("method", "path", "allowed"), [("GET", CHAT, "POST"), ("POST", "/v1/models", "GET")]
)
async def test_a_wrong_method_is_told_the_right_one(gate, method, path, allowed):
    reply = await gate.send(path, method)
    assert (reply.status, reply.headers["Allow"]) == (405, allowed)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, b'{"model": 5, "messages": "hi"}'],
    ids=["empty", "broken", "array", "binary", "deep", "types"],
)
async def test_a_malformed_body_is_a_400(gate, vllm, body):
    reply = await gate.send(data=body)
    assert (reply.status, reply.outcome, vllm.calls) == (400, "invalid_request", [])


async def test_a_field_that_defeats_counting_is_refused(gate):
    reply = await gate.chat(kv_transfer_params={"prompt_token_ids": [1]})
    assert (reply.status, reply.outcome) == (400, "field_not_allowed")


async def test_a_compressed_body_is_refused_by_name(gate):
    reply = await gate.send(data=gzip.compress(BODY), headers={"Content-Encoding": "gzip"})
    assert reply.status == 400
    assert "Content-Encoding" in reply.message


@pytest.mark.parametrize(
    "data",
    [
        head(b"Content-Length: 1001"),
        head(b"Content-Length: 1001", b"Expect: 100-continue"),
        head(b"Transfer-Encoding: chunked") + b"3e9\r\n" + b"x" * 1001,
    ],
    ids=["declared", "announced", "chunked"],
)
async def test_an_oversized_body_is_refused_before_its_end(start_gate, vllm, data):
    gate = await start_gate(vllm, limits={"max_body_bytes": 1000})
    reply = await reply_head(gate, data)
    assert reply.startswith("HTTP/1.1 413")
    assert "body_too_large" in reply


async def test_a_client_that_sends_all_of_an_oversized_body_still_reads_the_refusal(
    start_gate, vllm
):
    gate = await start_gate(vllm, limits={"max_body_bytes": 1000})
    assert (await gate.chat("x" * 900_000)).status == 413


async def test_a_client_that_asks_first_is_invited_to_send_its_body(gate):
    assert (await gate.send(data=BODY, expect100=True)).status == 200


async def test_a_slow_body_is_a_408(start_gate, vllm):
    gate = await start_gate(vllm, timeouts={"body_seconds": 0.05})
    assert (await reply_head(gate, request()[:-5])).startswith("HTTP/1.1 408")


async def test_a_client_that_vanishes_within_its_body_has_an_outcome(gate):
    reader, writer = await gate.raw(head(b"Content-Length: 99", b"Expect: 100-continue"))
    await reader.readuntil(b"\r\n\r\n")
    writer.transport.abort()
    await until(lambda: gate.metric("requests_total", outcome="client_closed") == 1)


async def test_chunking_that_breaks_midway_is_refused(start_gate, vllm):
    gate = await start_gate(vllm, timeouts={"body_seconds": 0.2})
    reader, writer = await gate.raw(head(b"Transfer-Encoding: chunked", b"Expect: 100-continue"))
    await reader.readuntil(b"\r\n\r\n")
    writer.write(b"2\r\n{}\r\nzz\r\n")
    # aiohttp's C parser does not tell the handler, which then sees a body that never ends.
    assert (await reader.readline()).split()[1] in (b"400", b"408")
    writer.close()


@pytest.mark.parametrize(
    "line",
    [
        b"Authorization: Bearer sk-secret\x01",
        b"Authorization: Bearer sk-secret" + b"x" * 40_000,
        b"Content-Length: sk-secret",
        b"x-kvgate-max-wait-ms: sk-secret",
        b"x-kvgate-max-wait-ms: -1",
        b"x-kvgate-max-wait-ms: nan",
    ],
    ids=lambda line: line[:32].decode(),
)
async def test_a_bad_header_is_a_400_and_is_not_logged(gate, line, caplog):
    assert " 400 " in await reply_head(gate, request(line))
    assert "sk-secret" not in caplog.text + gate.log_text


@pytest.mark.parametrize(
    "line",
    [
        b"traceparent: \xff\xfe",
        b"Authorization: Bearer \xff",
        b"x-stainless-read-timeout: NOT_GIVEN",
        b"Content-Type: text/plain; charset=\xff",
        b"Connection: upgrade\r\nUpgrade: h2c",
    ],
)
async def test_an_odd_header_that_does_no_harm_is_ignored(gate, line):
    assert " 200 " in await reply_head(gate, request(line))


async def test_an_old_client_gets_its_stream_and_then_a_close(gate):
    body = json.dumps(chat_body(stream=True)).encode()
    reader, writer = await gate.raw(request(body=body, version=b"1.0"))
    assert (await reader.read()).endswith(b"data: [DONE]\n\n")
    writer.close()


async def test_a_name_from_a_client_stays_out_of_labels_and_is_logged_only_as_a_path(gate):
    assert (await gate.chat(model='evil"}\n')).status == 404
    assert (await gate.send("/v1/models/evil%ff%0a", "GET")).status == 404
    assert (await gate.send("/evil", "GET")).status == 404
    lines = await gate.records(3)
    assert lines[2].pop("path") == "/evil"
    assert "evil" not in (await gate.admin("/metrics")).body.decode() + str(lines)
