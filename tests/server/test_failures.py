"""Replicas that start late, restart, die, sleep or hang."""

import asyncio
import socket

import pytest

from kvgate.upstream import dns, replica
from tests.support import behaviours as do
from tests.support.gate import Reply, chat_body, words
from tests.support.waiting import until

QUICK_STALL = {"stall_seconds": 0.25}


@pytest.fixture
async def pair(start_vllm):
    return [await start_vllm(), await start_vllm()]


async def test_start_up_prints_each_fact_with_its_source(start_gate, vllm, caplog):
    await start_gate(vllm)
    for line in (
        "model: m (/v1/models)",
        "window: 4,096 tokens (/v1/models)",
        "KV cache: 65,536 tokens (/metrics, num_gpu_blocks x block_size)",
        "block size: 16 tokens (/metrics)",
        "counting: vLLM's /tokenize",
    ):
        assert line in caplog.text


async def test_the_proxy_may_start_before_vllm(start_gate, vllm):
    await vllm.kill()
    gate = await start_gate(vllm, wait=False)
    reply = await gate.chat()
    assert (reply.status, reply.outcome) == (503, "upstream_unavailable")
    assert "Retry-After" in reply.headers
    assert [(await gate.admin(path)).status for path in ("/health", "/ready")] == [200, 503]
    assert (await gate.send("/health", "GET")).status == 503
    await vllm.start()
    await gate.all_up()
    assert (await gate.chat()).status == (await gate.send("/health", "GET")).status == 200


@pytest.mark.parametrize("quick", [False, True], ids=["slow", "between scrapes"])
async def test_a_restart_with_other_settings_is_followed(gate, vllm, quick):
    await gate.chat(words(100))
    if not quick:
        await vllm.kill()
        await until(lambda: gate.metric("upstream_up") == 0)
        assert (await gate.chat()).outcome == "upstream_unavailable"
    vllm.window, vllm.capacity_tokens, vllm.num_engines = 512, 2048, 2
    vllm.restart_in_place() if quick else await vllm.start()
    await until(lambda: len(vllm.probes) == 3 and gate.states == ["up"])
    assert gate.metric("kv_capacity_tokens", engine="1") == 2048
    assert (await gate.chat(words(600))).outcome == "context_length_exceeded"
    assert (await gate.chat(words(100))).status == 200


async def test_a_restart_with_the_same_settings_empties_the_prefix_index(gate, vllm):
    await gate.chat(words(100))
    vllm.restart_in_place()
    await until(lambda: len(vllm.probes) == 2 and gate.states == ["up"])
    await gate.chat(words(100))
    assert gate.metric("tokens_total", kind="prompt_cached") == 0


async def test_a_restart_with_another_model_is_followed(gate, vllm):
    vllm.names = ("new",)
    assert (await gate.chat(model="new")).status == 200
    assert (await gate.chat(model="m")).status == 404


async def test_a_replica_takes_no_traffic_until_it_has_answered_a_warm_up(start_gate, pair):
    cold, warm = pair
    cold.hung = True
    gate = await start_gate(cold, warm, wait=False, timeouts=QUICK_STALL)
    await until(lambda: cold.probes and gate.states[1] == "up")
    await asyncio.gather(*(gate.chat(words(50, f"p{index}-")) for index in range(6)))
    assert (len(cold.calls), len(warm.calls)) == (0, 6)
    cold.hung = False
    await gate.all_up()


async def test_a_replica_that_is_busy_with_other_clients_counts_as_warm(start_vllm, start_gate):
    vllm = await start_vllm(hung=True, generating=True)
    assert (await start_gate(vllm, timeouts=QUICK_STALL)).states == ["up"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_has_sent_nothing_moves_when_its_replica_dies(
    start_gate, pair, stream
):
    gate = await start_gate(*pair)
    for vllm in pair:
        vllm.behaviour = do.held(after=0)
    chat = gate.begin(stream=stream)
    await until(lambda: any(vllm.calls for vllm in pair))
    doomed, spare = sorted(pair, key=lambda vllm: not vllm.calls)
    spare.release()
    await doomed.kill()
    assert (await chat).status == 200
    (record,) = await gate.records(1)
    assert (record["upstream"], record["attempts"], record["outcome"]) == (spare.name, 2, "ok")
    await gate.emptied()


async def test_a_replica_that_refuses_connections_loses_no_request(start_gate, pair, monkeypatch):
    monkeypatch.setattr("kvgate.admission.core.CALM_SCRAPE_SECONDS", 60)
    gate = await start_gate(*pair)
    ids = {"model": "m", "prompt": list(range(2000))}  # these need no call to be counted
    await gate.send("/v1/completions", json=ids)
    holder, spare = sorted(pair, key=lambda vllm: not vllm.calls)
    await holder.kill()
    assert (await gate.send("/v1/completions", json=ids)).status == 200
    assert (len(spare.calls), gate.metric("upstream_up", upstream=holder.name)) == (1, 0)


async def test_a_request_that_fails_everywhere_is_tried_on_three_replicas(start_vllm, start_gate):
    vllms = [await start_vllm(behaviour=do.status(500)) for _ in range(4)]
    gate = await start_gate(*vllms)
    assert (await gate.chat(words(500))).status == 502
    assert sorted(len(vllm.calls) for vllm in vllms) == [0, 1, 1, 1]


async def test_a_dropped_connection_is_tried_once_more_on_a_lone_replica(gate, vllm):
    vllm.script += [do.drops()]
    assert (await gate.chat()).status == 200
    vllm.behaviour = do.drops()
    assert (await gate.chat()).outcome == "upstream_error"
    assert len(vllm.calls) == 4


async def test_a_replica_that_does_not_count_is_passed_over(start_gate, pair, monkeypatch):
    monkeypatch.setattr("kvgate.fleet.tokenizers.FIRST_TRY_SECONDS", 0.5)
    gate = await start_gate(*pair)
    pair[0].tokenizes_up_to_bytes = 0
    for _ in range(2):
        assert (await gate.chat(words(7))).headers["x-kvgate-prompt-tokens"] == "7"
    assert [vllm.count("/tokenize") for vllm in pair] == [1, 2]


async def test_a_sleeping_replica_is_set_aside_until_it_wakes(gate, vllm):
    vllm.asleep = True
    await until(lambda: gate.states == ["asleep"])
    assert (await gate.chat()).outcome == "upstream_unavailable"
    vllm.asleep = False
    await gate.all_up()
    assert (await gate.chat()).status == 200


async def test_a_dead_engine_behind_a_live_server_is_set_aside(start_gate, vllm, monkeypatch):
    monkeypatch.setattr(replica, "RECHECK_SECONDS", 0.02)
    gate = await start_gate(vllm)
    vllm.healthy = False
    await until(lambda: gate.states == ["down"])
    vllm.healthy = True
    await gate.all_up()


async def test_a_silent_hang_frees_the_budget_and_the_replica_returns(start_gate, vllm):
    gate = await start_gate(vllm, timeouts=QUICK_STALL)
    vllm.script.append(do.held(after=2))
    begun = await gate.open(json=chat_body(stream=True))
    vllm.hung = True
    plain = await gate.chat()
    assert (plain.status, plain.outcome) == (504, "upstream_timeout")
    assert (await Reply.read(begun)).events[2]["error"]["code"] == "upstream_timeout"
    assert gate.metric("upstream_up") == gate.metric("kv_reserved_tokens") == 0
    vllm.hung = False
    await gate.all_up()
    assert (await gate.chat()).status == 200


async def test_a_request_on_a_hung_replica_moves_to_another(start_gate, pair):
    gate = await start_gate(*pair, timeouts=QUICK_STALL, tenant_defaults={"max_wait_seconds": 0.2})
    await gate.chat(words(2000))
    holder, spare = sorted(pair, key=lambda vllm: not vllm.calls)
    holder.hung = True
    assert (await gate.chat(words(2000), stream=True)).events[-1] == "[DONE]"
    assert (len(holder.calls), len(spare.calls)) == (2, 1)


async def test_a_hang_is_found_even_if_every_client_gives_up_first(start_gate, vllm):
    gate = await start_gate(vllm, timeouts=QUICK_STALL)
    vllm.hung = True
    chat = gate.begin()
    await until(lambda: vllm.calls)
    chat.cancel()
    await until(lambda: gate.metric("upstream_up") == 0)


@pytest.mark.parametrize("stream", [False, True], ids=["long plain answer", "preempted stream"])
async def test_silence_is_no_hang_while_probes_are_answered(start_gate, vllm, stream):
    silence = {"silence_seconds": 60 if stream else 0.05}
    gate = await start_gate(vllm, timeouts=QUICK_STALL | silence)
    vllm.behaviour = do.held()
    chat = gate.begin(stream=stream)
    await until(lambda: len(vllm.probes) >= 3)
    vllm.release()
    assert ((await chat).status, gate.metric("requests_total", outcome="ok")) == (200, 1)


async def test_a_probe_stuck_behind_a_long_prefill_is_no_hang(start_gate, vllm):
    gate = await start_gate(vllm, timeouts={"stall_seconds": 0.5})
    vllm.behaviour = do.held(after=0)
    chat = gate.begin(stream=True)
    await until(lambda: vllm.calls)
    vllm.hung = True
    await until(lambda: len(vllm.probes) == 2)
    vllm.kv_usage = 0.1
    await until(lambda: vllm.probes[1].aborted)
    vllm.hung = False
    vllm.release()
    assert (await chat).events[-1] == "[DONE]"
    assert gate.metric("requests_total", outcome="ok") == 1


async def test_replicas_follow_a_dns_name(start_vllm, start_gate, monkeypatch):
    first = await start_vllm(behaviour=do.held())
    try:
        second = await start_vllm(host="127.0.0.2", port=first.port)
    except OSError:
        pytest.skip("this system has only one loopback address")
    records, lookups = [first.host], []

    async def resolve(host):
        lookups.append(host)
        if not records:
            raise socket.gaierror("no answer")
        return list(records)

    monkeypatch.setattr(dns, "resolve", resolve)
    gate = await start_gate(
        {"url": f"http://pods.test:{first.port}", "name": "v", "discover": "dns"}
    )
    running = await gate.open(json=chat_body(stream=True))
    assert first.calls[0].headers["Host"] == f"pods.test:{first.port}"

    records[:] = [second.host]
    await until(lambda: gate.metric("upstream_up", upstream="v@127.0.0.2") == 1)
    records.clear()
    lookups.clear()
    await until(lambda: len(lookups) > 1)
    assert ((await gate.chat()).status, len(second.calls), gate.states) == (200, 1, ["up"])
    first.release()
    assert (await Reply.read(running)).events[-1] == "[DONE]"
