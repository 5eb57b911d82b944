"""What a request's log line and spans say of where it came from and what held it."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kvgate.telemetry.spans import tracer_from_environment
from tests.support import behaviours as do
from tests.support.gate import words
from tests.support.waiting import until

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}


@pytest.mark.parametrize("header", ["X-Claude-Code-Session-Id", "session-id", "x-session-id"])
async def test_the_line_has_the_callers_ids_and_address(gate, header):
    headers = {header: "chat-7", "X-Request-Id": "r-1", "X-Forwarded-For": "192.0.2.7"}
    await gate.chat(headers=headers | TRACEPARENT)
    (line,) = await gate.records(1)
    fields = ("request_id", "trace_id", "conversation_id", "client_address", "forwarded_for")
    assert [line[field] for field in fields] == [
        "r-1",
        TRACE_ID,
        "chat-7",
        "127.0.0.1",
        "192.0.2.7",
    ]


async def test_odd_ids_are_left_out(gate):
    await gate.chat(headers={"traceparent": "junk", "session-id": "x" * 129})
    (line,) = await gate.records(1)
    assert (line["status"], line["trace_id"], line["conversation_id"]) == (200, None, None)


async def test_a_404_names_its_path_and_not_its_query(gate):
    await gate.send("/chat/completion?key=sk-secret")
    assert (await gate.records(1))[0]["path"] == "/chat/completion"
    assert "sk-secret" not in gate.log_text


async def test_a_refused_request_says_what_held_it(start_gate, vllm):
    gate = await start_gate(vllm, tenant_defaults={"max_concurrent": 1})
    vllm.script.append(do.held())
    gate.begin()
    await until(lambda: vllm.calls)
    assert (await gate.chat(headers={"x-kvgate-max-wait-ms": "300"})).status == 503
    (line,) = await gate.records(1)
    assert 0 < line["held_ms"]["cap"] <= sum(line["held_ms"].values()) <= line["duration_ms"] + 1


async def test_a_wait_for_the_cache_is_told_from_a_wait_behind_others(start_gate, start_vllm):
    vllm = await start_vllm(capacity_tokens=4096, behaviour=do.held())
    gate = await start_gate(vllm)
    for number, name in enumerate(("running", "first", "second")):
        leaver = gate.begin(words(3000, name), stream=True, max_tokens=8)
        await until(lambda: vllm.calls and gate.num_waiting == number)  # noqa: B023
    await gate.admin("/metrics")  # takes over a millisecond, the least that is reported
    leaver.cancel()
    (line,) = await gate.records(1)
    assert "others_ahead" in line["held_ms"]
    assert "kv_cache" not in line["held_ms"]
    assert line["predicted_wait_ms"] is not None


@pytest.fixture
async def spans(stack, monkeypatch):
    """What an OTLP collector has received."""
    received = []

    async def collect(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            received.extend(span for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect)
    collector = await stack.enter_async_context(Server(app))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.port}")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    return received


async def test_spans_join_the_callers_trace_to_vllms(spans, start_gate, vllm):
    gate = await start_gate(vllm)
    await gate.chat("private words", stream=True, user="ci", headers=TRACEPARENT)
    (root,) = await until(lambda: [s for s in spans if s.parent_span_id.hex() == PARENT_ID])
    assert (root.name, root.trace_id.hex()) == ("POST /v1/chat/completions", TRACE_ID)
    attributes = {pair.key: pair.value.string_value for pair in root.attributes}
    assert (attributes["kvgate.member"], attributes["kvgate.outcome"]) == ("ci", "ok")
    steps = [span for span in spans if span.parent_span_id == root.span_id]
    assert [step.name for step in steps][-2:] == ["first token", "answer"]
    assert steps[-1].end_time_unix_nano == root.end_time_unix_nano
    assert any(root.span_id.hex() in r.headers.get("traceparent", "") for r in vllm.requests)
    assert "private" not in str(spans)


def test_spans_are_off_unless_asked_for_and_a_missing_exporter_is_named(monkeypatch, caplog):
    assert tracer_from_environment() is None
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    assert tracer_from_environment() is None
    assert "'zipkin' is not installed" in caplog.text
