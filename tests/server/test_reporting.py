"""Metrics, the request log and /status, as an operator reads them."""

import dataclasses
import re
from pathlib import Path

import pytest

from kvgate.outcome import Outcome
from kvgate.telemetry import Record
from tests.support import behaviours as do
from tests.support.gate import words
from tests.support.waiting import until

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
async def gate(start_gate, vllm):
    tenant = {"api_keys": ["sk-secret"], "max_concurrent": 1, "requests_per_minute": 10}
    return await start_gate({"url": vllm.url, "name": "gpu-a"}, tenants={"team": tenant})


async def test_a_request_is_logged_with_its_usage_and_without_its_words(gate, caplog):
    reply = await gate.chat("confidential words", stream=True, key="sk-secret")
    (record,) = await gate.records(1)
    expected = {
        "request_id": reply.headers["x-request-id"],
        "route": "/v1/chat/completions",
        "tenant": "team",
        "model": "m",
        "outcome": "ok",
        "status": 200,
        "upstream": "gpu-a",
        "prompt_tokens": 2,
        "output_tokens": 5,
        "usage_estimated": False,
    }
    assert {name: record[name] for name in expected} == expected
    assert 0 <= record["queue_ms"] <= record["first_token_ms"] <= record["duration_ms"]
    assert not re.search("confidential|sk-secret", gate.log_text + caplog.text)


async def test_metrics_add_up(gate):
    for _ in range(2):
        await gate.chat(words(100), stream=True, key="sk-secret")
    await gate.chat()
    labels = {"tenant": "team", "model": "m"}
    assert gate.metric("requests_total", **labels, outcome="ok") == 2
    assert gate.metric("requests_total", tenant="", outcome="invalid_api_key") == 1
    kinds = ("prompt_cached", "prompt_uncached", "output")
    assert [gate.metric("tokens_total", **labels, kind=kind) for kind in kinds] == [96, 104, 10]
    assert gate.metric("queue_wait_seconds_count", **labels) == 2
    assert gate.metric("time_to_first_token_seconds_count", **labels) == 2


async def test_the_status_shows_what_runs_what_waits_and_why(gate, vllm):
    await gate.chat(key="sk-secret")
    vllm.behaviour, vllm.kv_usage = do.held(), 0.25
    for _ in range(3):
        gate.begin(words(160), stream=True, key="sk-secret")
    await until(lambda: gate.num_waiting == 2 and gate.metric("kv_observed_tokens") == 16384)
    status = (await gate.admin("/status")).json
    (upstream,), (tenant,), (model,) = status["upstreams"], status["tenants"], status["models"]
    assert (upstream["name"], upstream["state"], upstream["version"]) == ("gpu-a", "up", "0.35.0")
    assert upstream["engines"][0]["admission"]["reserved_tokens"] >= 160
    assert (tenant["num_running"], tenant["num_waiting"]) == (1, 2)
    assert tenant["quota"]["requests_used"] > 0.2
    assert tenant["totals"]["outcomes"] == status["totals"]["outcomes"] == {"ok": 1}
    assert tenant["totals"]["wait_p95_seconds"] is not None
    assert model["admission"]["limit"] == "tenant"


async def test_the_docs_name_every_metric_log_field_and_outcome(gate):
    page = (await gate.admin("/metrics")).body.decode()
    metrics = re.findall(r"^# TYPE kvgate_(\w+)", page, re.MULTILINE)
    fields = [field.name for field in dataclasses.fields(Record)]
    assert len(metrics) > 15
    for names, file in ((metrics + fields, "monitoring.md"), (Outcome, "api.md")):
        text = (DOCS / file).read_text()
        assert [name for name in names if f"`{name}`" not in text] == []
