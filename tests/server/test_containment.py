"""A failure is contained and explained, and is neither missed nor imagined."""

import asyncio
import json
import shutil
import ssl
import subprocess

import aiohttp
import pytest
from aiohttp import web

from kvgate.gateway.crashes import REMEMBER_SECONDS, Crashes
from kvgate.outcome import Refusal
from kvgate.upstream import pool
from tests.support import behaviours as do
from tests.support.gate import Reply, chat_body
from tests.support.waiting import until

ENGINE_DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."


def crashes_on_poison(vllm, how):
    async def behave(call):
        if b"poison" not in call.raw:
            return await do.answer()(call)
        vllm.healthy = False
        return await how(call)

    vllm.behaviour = behave


@pytest.mark.parametrize(
    ("how", "stream", "num_dead"),
    [
        (do.status(500, message=ENGINE_DEAD), False, 1),
        (do.status(500), False, 1),
        (do.streams(do.error_event(500)), True, 1),
        (do.drops(), False, 2),  # which looks just like a replica that was killed
    ],
)
async def test_a_request_that_crashes_its_engine_leaves_replicas_serving(
    start_gate, start_vllm, how, stream, num_dead
):
    vllms = [await start_vllm() for _ in range(3)]
    for vllm in vllms:
        crashes_on_poison(vllm, how)
    gate = await start_gate(*vllms)
    for _ in range(3):  # as an SDK would
        reply = await gate.chat("poison", stream=stream)
        assert (reply.status, reply.headers["x-should-retry"]) == (502, "false")
    assert sum(not vllm.healthy for vllm in vllms) == num_dead
    assert (await gate.chat()).status == 200


def test_a_bystander_may_retry_and_blame_is_forgotten():
    crashes = Crashes()
    assert not crashes.note(7, 0, was_alone=False)
    crashes.check(7, 1)
    assert crashes.note(7, 2, was_alone=False)
    with pytest.raises(Refusal, match="crashed vLLM"):
        crashes.check(7, 3)
    crashes.check(8, 3)
    crashes.check(7, 3 + REMEMBER_SECONDS)


async def test_vllms_reason_reaches_the_client_and_not_the_log(gate, vllm, caplog):
    vllm.behaviour = do.status(500, message="No kernel for: my secret")
    assert "No kernel for: my secret" in (await gate.chat()).message
    await gate.records(1)
    assert "secret" not in gate.log_text + caplog.text


@pytest.mark.parametrize("reason", ["abort", "error"])
@pytest.mark.parametrize("kind", ["plain", "large", "stream"])
async def test_an_answer_that_the_engine_gave_up_on_is_not_ok(gate, vllm, kind, reason):
    reply = {"choices": [{"text": "x" * 900_000 * (kind == "large"), "finish_reason": reason}]}
    events = do.token_event(), do.event(reply), b"data: [DONE]\n\n"
    vllm.behaviour = do.streams(*events) if kind == "stream" else do.replies(reply)
    assert reason.encode() in (await gate.chat(stream=kind == "stream")).body
    assert (await gate.records(1))[0]["outcome"] == "upstream_error"


def stops_after(num_bytes):
    async def behave(call):
        response = web.StreamResponse(headers={"Content-Length": str(2 * num_bytes)})
        await response.prepare(call.request)
        await response.write(b" " * num_bytes)
        await call.released.wait()

    return behave


async def test_a_plain_reply_that_stops_half_way_times_out(start_gate, vllm):
    gate = await start_gate(vllm, timeouts={"silence_seconds": 0.1})
    vllm.script += [stops_after(10), stops_after(900_000)]
    assert (await gate.chat()).status == 504
    with pytest.raises(aiohttp.ClientPayloadError):
        await gate.chat()
    assert [record["outcome"] for record in await gate.records(2)] == ["upstream_timeout"] * 2
    await gate.emptied()


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"stream_interval": 5000}])
async def test_a_stream_that_hides_its_tokens_may_be_silent(start_gate, vllm, fields):
    gate = await start_gate(vllm, timeouts={"silence_seconds": 0.05})
    vllm.behaviour = do.held()
    hiding = gate.begin(stream=True, **fields)
    await until(lambda: vllm.calls)
    assert (await gate.chat(stream=True)).events[-2]["error"]["code"] == "upstream_timeout"
    vllm.release()
    assert b"error" not in (await hiding).body


async def test_a_slow_reader_is_timed_by_its_progress(gate, vllm):
    sent = {"text": "x" * 20_000_000}
    vllm.behaviour = do.replies(sent)
    response = await gate.open(json=chat_body())
    (exchange,) = gate.proxy.front.gateway.exchanges
    first = await response.content.readexactly(1_000_000)
    since = exchange.since
    second = await response.content.readexactly(10_000_000)
    assert exchange.since > since
    assert json.loads(first + second + await response.read()) == sent


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
async def test_a_tls_upstream_streams_and_is_verified(
    start_gate, start_vllm, tmp_path, monkeypatch
):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=vllm"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    await asyncio.to_thread(subprocess.run, [*command.split(), *names], check=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    vllm = await start_vllm(tls=tls)
    with pytest.raises(pool.CannotConnect):
        await pool.ConnectionPool(vllm.url, None, 20).send("GET", "/health", [], {}, None)

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setattr(pool, "tls_context", ssl.create_default_context)
    gate = await start_gate(vllm)
    vllm.script.append(do.held())
    response = await gate.open(json=chat_body(stream=True))
    vllm.release()
    assert len((await Reply.read(response)).events) == do.NUM_OUTPUT_TOKENS + 1
    vllm.script.append(do.replies(sent := {"text": "x" * 3_000_000}))
    assert (await gate.chat(padding="x" * 900_000)).json == sent
