"""Long prompts and pace through the whole proxy, before the simulated vLLM."""

import asyncio

import pytest

from kvgate.admission.engine import slices, step_cost
from kvgate_loadtest.sim import routes
from kvgate_loadtest.sim.engine import EngineConfig
from kvgate_loadtest.sim.requests import ApiError
from kvgate_loadtest.sim.server import SimulatedVllm
from kvgate_loadtest.words import WORDS
from tests.support.gate import chat_body, settings_for
from tests.support.waiting import until

TENANTS = {
    "chat": {"api_keys": "sk-chat", "priority": "interactive", "max_token_gap_ms": 0.01},
    "agent": {"api_keys": "sk-agent", "cache_salt": True},
}
LONG = "".join(WORDS[index * 7 % len(WORDS)] for index in range(4000))


@pytest.fixture
async def busy(stack, start_gate, monkeypatch):
    """A proxy with one protected stream running, for which 4,000 tokens are a long prompt."""
    monkeypatch.setattr(step_cost.StepCost, "long_seconds", 0.001)
    monkeypatch.setattr(step_cost.StepCost, "reach", lambda _, begin, seconds: begin + 500)
    monkeypatch.setattr(slices, "ARRIVAL_MEMORY_SECONDS", 1000)
    config = EngineConfig(2**14, max_model_len=2**16, speed=10)
    vllm = await stack.enter_async_context(SimulatedVllm(config, model="m"))
    gate = await start_gate(vllm, tenants=TENANTS)
    gate.begin(key="sk-chat", stream=True, seed=60_000)
    await until(lambda: gate.metric("token_gap_target_seconds"))
    return gate, vllm


@pytest.fixture
def completions(monkeypatch):
    """The slices that reach vLLM. A test may set `then` to a coroutine function."""
    generate = routes.Routes._generate

    async def watched(self, request, body):
        if request.path == "/v1/completions" and "-slice-" in (body.request_id or ""):
            watched.bodies.append(body)
            await watched.then()
        return await generate(self, request, body)

    watched.bodies, watched.then = [], lambda: asyncio.sleep(0)
    monkeypatch.setattr(routes.Routes, "_generate", watched)
    return watched


@pytest.mark.parametrize("stream", [False, True])
async def test_the_answer_usage_and_charge_are_those_of_a_whole_prompt(busy, completions, stream):
    gate, vllm = busy
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = await gate.chat(LONG, key="sk-agent", seed=3, **options)
    usage = (reply.events[-2] if stream else reply.json)["usage"]
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (3, 0)
    (record,) = await gate.records(1)
    assert record["slices"] == len(completions.bodies) >= 5
    assert (record["attempts"], record["cached_tokens"]) == (1, 0)
    charged = gate.metric("tokens_total", tenant="agent")
    assert charged == usage["prompt_tokens"] + 3 == record["prompt_tokens"] + 3
    stats = vllm.engine.stats()
    assert stats.prompt_tokens_total - stats.cached_tokens_total < 1.1 * usage["prompt_tokens"]


async def test_a_client_that_leaves_stops_the_slices(busy, completions):
    gate, _ = busy
    completions.then = asyncio.Event().wait
    task = gate.begin(LONG, key="sk-agent")
    await until(lambda: completions.bodies)
    task.cancel()
    (record,) = await gate.records(1)
    assert (record["outcome"], record["slices"]) == ("client_closed", 1)
    assert gate.metric("requests_running", tenant="agent") == 0


@pytest.mark.parametrize("status", [404, 500])
async def test_after_a_failed_slice_the_prompt_goes_whole(busy, completions, status, caplog):
    async def fail():
        raise ApiError("No.", status=status)

    gate, _ = busy
    completions.then = fail
    reply = await gate.send(json=chat_body(LONG, seed=3), key="sk-agent")
    assert (reply.status, len(completions.bodies)) == (200, 1)
    assert f"a slice failed (status {status})" in caplog.text


async def test_a_target_out_of_reach_is_reported_and_gaps_are_measured(busy, caplog):
    gate, _ = busy
    assert gate.metric("token_gap_unreachable") == 1
    warnings = [r for r in caplog.get_records("setup") if "max_token_gap_ms" in r.getMessage()]
    assert len(warnings) == 1
    for stream in (True, False):
        await gate.chat(key="sk-chat", stream=stream, seed=11)
    streamed, plain = await gate.records(2)
    gap_ms = (streamed["duration_ms"] - streamed["first_token_ms"]) / 10
    assert (streamed["token_gap_ms"], plain["token_gap_ms"]) == (
        pytest.approx(gap_ms, abs=0.1),
        None,
    )
    assert gate.metric("token_gap_seconds_count", tenant="chat") == 1
    assert gate.metric("request_duration_seconds_count", tenant="chat") == 2


async def test_slices_are_billed_if_vllm_then_rejects_the_request(busy, completions, monkeypatch):
    gate, _ = busy
    generate = routes.Routes._generate

    async def rejecting(self, request, body):
        if request.path != "/v1/completions":
            raise ApiError("No.")
        return await generate(self, request, body)

    monkeypatch.setattr(routes.Routes, "_generate", rejecting)
    assert (await gate.chat(LONG, key="sk-agent")).outcome == "upstream_refused"
    (record,) = await gate.records(1)
    assert record["prompt_tokens"] == len(completions.bodies[-1].prompt) > 2000


async def test_a_request_does_not_start_on_the_replica_that_failed_its_slice(
    busy, start_vllm, monkeypatch
):
    gate, vllm = busy
    other, paths = await start_vllm(window=2**16), []

    async def failing(self, request, body):
        if not paths:
            gate.proxy.reconfigure(settings_for(vllm, other, tenants=TENANTS))
        paths.append(request.path)
        raise ApiError("No.", status=500)

    monkeypatch.setattr(routes.Routes, "_generate", failing)
    assert (await gate.chat(LONG, key="sk-agent")).status == 200
    (record,) = await gate.records(1)
    assert (record["slices"], record["attempts"], record["upstream"]) == (1, 1, other.name)
    assert set(paths) == {"/v1/completions"}


async def test_a_removed_replica_is_not_drained_while_it_has_a_slice(busy, completions, start_vllm):
    gate, _ = busy
    completions.then = (released := asyncio.Event()).wait
    other, reply = await start_vllm(window=2**16), gate.begin(LONG, key="sk-agent")
    await until(lambda: completions.bodies)
    gate.proxy.reconfigure(settings_for(other, tenants=TENANTS))
    assert [each.num_running for each in gate.proxy.status().draining] == [2]  # with the stream
    released.set()
    assert (await reply).status == 200
