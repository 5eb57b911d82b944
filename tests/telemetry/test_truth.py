"""Incidents on a real proxy, and what its page and its metrics say of them."""

import asyncio
import re
import time

import pytest

from kvgate.admission.messages import TenantStatus
from kvgate.gateway.exchange import Awaiting
from kvgate.server import admin, front, reports, views
from kvgate.telemetry import harm, metrics
from kvgate.telemetry.history.tenants import LASTING_SECONDS
from tests.support import behaviours as do
from tests.support.gate import chat_body, settings_for, words
from tests.support.waiting import until
from tests.telemetry.test_history import record


@pytest.fixture(autouse=True)
def skip_ahead(monkeypatch):
    """Moves the history's clock, first to the start of a minute, since it counts by minutes."""
    skipped = [60 - time.monotonic() % 60]
    for module in (admin, reports, metrics):
        monkeypatch.setattr(module, "monotonic", lambda: time.monotonic() + sum(skipped))
    return skipped.append


def keyed(**tenants):
    return {name: {"api_keys": [f"sk-{name}"], **tenant} for name, tenant in tenants.items()}


async def tones(tab):
    return await tab.each("#verdict p", "node.className")


async def test_an_overload_is_shown_to_someone_who_comes_after_it(
    tab, start_vllm, start_gate, skip_ahead
):
    vllm = await start_vllm(capacity_tokens=4096, behaviour=do.held())
    gate = await start_gate(vllm, tenants=keyed(chat={"max_wait_seconds": 2}))
    # Its first token comes before the others do, so that they wait for the cache, not for prefill.
    running = await gate.open(json=chat_body(words(3000, "a"), stream=True), key="sk-chat")
    await running.content.readline()
    await asyncio.gather(*(gate.chat(words(3000, tag), key="sk-chat") for tag in "bcd"))
    vllm.release()
    await running.read()
    await gate.records(4)
    skip_ahead(180)
    await until(lambda: not gate.proxy.metrics.history.limits.by_model)

    await tab.go(gate.admin_url)
    await tab.shows("#verdict", "chat, until 3 min ago: Of 4 requests in the last 5 min, 3 refused")
    assert await tones(tab) == ["good", "warn past"]
    await tab.shows("#traffic", "KV cache")
    for drawn in ("#traffic .bar.red", "#traffic .strip .orange", "#replicas .line.blue"):
        assert await tab.each(drawn, "node.getBBox().height > 10") == [True], drawn

    skip_ahead(1800)
    await tab.shows("#verdict .plain", "chat, until 33 min ago: Of 4 requests in the last hour")
    assert await tones(tab) == ["good", "plain past"]
    await tab.click("[data-seconds='3600']")
    await tab.shows("#figures div", "Refused\n3\n")
    skip_ahead(1800)
    await tab.shows("#figures div", "Refused\n0\n")
    await tab.shows("#verdict", "1", "String(node.children.length)")


async def test_each_refused_tenant_is_named_with_its_reason_and_leads_the_table(
    tab, start_vllm, start_gate, skip_ahead
):
    crowd = {f"team-{number}": {} for number in range(32)}
    tenants = keyed(**crowd, long={}, hasty={"tokens_per_minute": 10_000})
    gate = await start_gate(await start_vllm(window=8192), tenants=tenants)
    for name in crowd:
        await gate.chat(key=f"sk-{name}")
    for number in range(12):
        await gate.chat(words(4000, f"p{number}-"), key="sk-hasty", max_tokens=5)
    await gate.chat(key="sk-long", max_tokens=9000)

    await tab.go(gate.admin_url)
    await tab.shows(
        "#verdict", "hasty: Of 12 requests in the last 5 min, 10 refused (over its rate"
    )
    await tab.shows("#verdict", "long: Of 1 request in the last 5 min, 1 refused (longer than")
    assert await tones(tab) == ["warn", "bad", "bad"]
    assert [row[0] for row in (await tab.rows("#tenants"))[:3]] == [
        "hasty standard\nrefused: over its rate limit",
        "long standard\nrefused: longer than the model's window",
        "team-0 standard",
    ]
    assert await tab.each("#tenants td .bad") == ["10", "1"]

    skip_ahead(LASTING_SECONDS + 1)
    await tab.shows("#verdict", "hasty, until")
    assert await tab.each("#tenants .bad") == []


async def test_shadow_mode_under_overload_is_not_green_and_ends_in_a_conclusion(
    tab, start_vllm, start_gate
):
    vllm = await start_vllm(capacity_tokens=4096)
    gate = await start_gate(vllm, mode="shadow", tenant_defaults={"max_wait_seconds": 1})
    await tab.go(gate.admin_url)
    await tab.shows("#trial", "Too early to say.")
    for _ in range(50):
        await gate.chat(stream=True)
    await tab.shows("#trial", "vLLM has coped by itself.")
    await gate.chat(max_tokens=5000)

    vllm.behaviour = do.held(after=0)
    chats = [gate.begin(words(1000, f"p{n}-"), stream=True, ignore_eos=True) for n in range(12)]
    await tab.shows("#verdict", "vLLM has more than it can start.")
    await until(lambda: gate.metric("requests_running") == 12)
    for chat in chats:
        chat.cancel()
    await tab.shows("#trial", "Enforcing is worth trying.")
    await tab.shows("#trial", "First check the 1 request that the settings would refuse.")
    await tab.shows("#trial", "Requests\t63")
    (text,) = await tab.each("#trial")
    assert "Given up before any output\t12 (19%)" in text
    assert "Refused: longer than the model's window\n1 (2%)" in text
    num_held = sum(bool(record["would_wait_for"]) for record in await gate.records(63))
    assert sum(map(int, re.findall(r"Held: .*\n(\d+)", text))) == num_held > 0
    assert "good" not in await tones(tab)


async def test_those_who_still_wait_are_in_every_wait_and_the_page_says_overloaded(
    tab, start_vllm, start_gate, monkeypatch
):
    vllm = await start_vllm(capacity_tokens=4096)
    gate = await start_gate(vllm, tenants=keyed(chat={}, bulk={"priority": "batch"}))
    for _ in range(20):
        await gate.chat(stream=True, key="sk-chat")
    vllm.behaviour = do.held()
    running = await gate.open(json=chat_body(words(3000, "a"), stream=True), key="sk-chat")
    await running.content.readline()
    chats = [gate.begin(words(3000, tag), stream=True, key="sk-chat") for tag in "bcd"]
    gate.begin(words(3000, "e"), stream=True, key="sk-bulk")
    await until(lambda: gate.num_waiting == 4)
    gather = views.waiters
    monkeypatch.setattr(front, "waiters", lambda *args: gather(*args[:2], args[2] + 130))

    await tab.go(gate.admin_url)
    await tab.shows("#verdict p", "Overloaded for chat. 3 requests have waited a median of 2 min")
    await tab.shows("#verdict p:first-child", "Add a replica")
    await tab.shows("#figures div", "Waiting\n4\nnow · median 2 min, oldest 2 min")
    rows = {row[0]: row[2:4] for row in await tab.rows("#tenants")}
    assert rows["chat standard"] == ["3\noldest 2 min", "2 min"]
    view = (await gate.admin("/history?seconds=300")).json
    assert view["points"][-1]["first_token"][1] > 125
    status = (await gate.admin("/status")).json
    assert (status["health"]["state"], status["totals"]["wait_p95_seconds"] > 125) == (
        "overloaded",
        True,
    )
    assert gate.metric("oldest_wait_seconds", tenant="chat", model="m") > 130
    assert gate.metric("ongoing_wait_seconds_bucket", le="60.0") == 0
    assert gate.metric("ongoing_wait_seconds_count") == 4
    assert [gate.metric("overloaded", tenant=name) for name in ("chat", "bulk")] == [1, 0]

    for chat in chats:
        chat.cancel()
    await until(lambda: gate.metric("oldest_wait_seconds", tenant="chat") == 0)
    running.close()


async def test_a_wait_for_memory_is_a_wait_and_a_slow_upload_is_not(start_vllm, start_gate):
    gate = await start_gate(await start_vllm())
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{"
    _, writer = await gate.raw(head)
    exchanges = gate.proxy.front.gateway.exchanges
    await until(lambda: [each.awaiting for each in exchanges] == [Awaiting.BODY])
    (exchange,) = exchanges
    exchange.arrived_at -= 60

    def waiting():
        found = views.waiters(exchanges, gate.proxy._bookings, exchange.since + 7)
        return [(each.stage, round(each.seconds)) for each in found]

    assert waiting() == []
    with exchange.meanwhile(Awaiting.OURSELVES):
        assert waiting() == [("intake", 7)]
    writer.close()


async def test_it_is_failing_while_every_caller_has_a_bad_key(
    tab, start_vllm, start_gate, skip_ahead
):
    gate = await start_gate(await start_vllm(), tenants=keyed(chat={}))
    for _ in range(5):
        await gate.chat(key="sk-old")
    await tab.go(gate.admin_url)
    await tab.shows("#verdict .bad", "Failing for every caller. Cause: missing")
    await tab.shows("#verdict p:first-child", "api_keys")
    await gate.chat(key="sk-chat")
    await tab.shows("#verdict p:first-child", "Needs attention.")
    await tab.shows("#verdict", "Callers without a tenant: 5 refused")
    skip_ahead(LASTING_SECONDS + 1)
    await tab.shows("#verdict .good", "Healthy.")


async def test_replicas_that_are_away_each_have_their_own_cause(tab, start_vllm, start_gate):
    vllms = [await start_vllm() for _ in range(3)]
    gate = await start_gate(*vllms)
    await vllms[0].kill()
    vllms[1].healthy = False
    await until(lambda: gate.states.count("up") == 1)
    await tab.go(gate.admin_url)
    away = gate.proxy.status().upstreams[:2]
    assert away[0].problem != away[1].problem
    for each in away:
        await tab.shows("#verdict p", f"Not serving: {each.name}. {each.problem[:20]}")


async def test_requests_that_wait_for_quota_are_waiting(tab, start_vllm, start_gate):
    tenants = keyed(idle={}, batch={"priority": "batch", "requests_per_minute": 5})
    gate = await start_gate(await start_vllm(), tenants=tenants)
    for _ in range(5):
        await gate.chat(key="sk-batch")
    for _ in range(41):
        gate.begin(key="sk-batch")
    await until(lambda: gate.metric("requests_waiting", tenant="batch", model="m") == 41)
    assert gate.metric("requests_waiting_for_quota") == 41
    assert [each["num_waiting"] for each in (await gate.admin("/status")).json["tenants"]] == [
        0,
        41,
    ]
    assert gate.metric("demand_ratio") < 0.05, "more replicas would not help"

    await tab.go(gate.admin_url)
    await tab.shows("#figures div", "Waiting\n41\n")
    await tab.shows("#figures div", "41 for quota")
    await tab.shows("#verdict", "Requests wait for quota.")
    await tab.shows("#verdict", "Waiting: batch (41).")
    assert [cell.split("\n")[0] for cell in (await tab.rows("#tenants"))[0][:3]] == [
        "batch batch",
        "0",
        "41",
    ]


async def test_a_killed_replicas_readings_are_gone_and_its_loss_is_remembered(
    tab, start_vllm, start_gate, skip_ahead
):
    vllms = [await start_vllm(num_running=9, kv_usage=0.5), await start_vllm()]
    gate = await start_gate(*vllms)
    await tab.go(gate.admin_url)
    await tab.shows("#replicas", "9 running")
    await vllms[0].kill()
    await tab.shows("#verdict .bad", f"Not serving: {vllms[0].name}.")
    skip_ahead(60)
    page = (await gate.admin("/metrics")).body.decode()
    assert re.findall(r'observed_tokens{.*upstream="(.*)"', page) == [vllms[1].name]
    (engine,) = (await gate.admin("/status")).json["upstreams"][0]["engines"]
    assert (engine["vllm_running"], engine["admission"]["observed_tokens"]) == (None, None)
    reaches_now = "String(node.getBBox().x + node.getBBox().width > 95)"
    await tab.shows("#replicas article:first-child .line.orange", "false", reaches_now)
    await tab.shows("#replicas article:last-child .line.orange", "true", reaches_now)
    assert re.search("no reading for", *await tab.each("#replicas article:first-child"))
    assert "9 running" not in (await tab.each("#replicas"))[0]

    await vllms[0].start()
    await tab.shows("#events li:first-child", f"The replica {vllms[0].name} is back.")
    await tab.shows("#events li:nth-child(2)", f"The replica {vllms[0].name} was lost.")
    assert await tones(tab) == ["good"]


async def test_readings_that_stop_coming_are_dropped_while_the_replica_serves_on(
    start_vllm, start_gate, monkeypatch
):
    vllm = await start_vllm(num_running=9, kv_usage=0.5)
    gate = await start_gate(vllm)
    await until(lambda: gate.metric("kv_observed_tokens") == 32768)
    vllm.metrics = "error"
    monkeypatch.setattr(views, "STALE_SECONDS", 0.05)
    monkeypatch.setattr("kvgate.admission.engine.correction.STALE_SECONDS", 0.05)
    await until(lambda: gate.proxy.status().upstreams[0].engines[0].vllm_running is None)
    assert b"kvgate_kv_observed_tokens{" not in (await gate.admin("/metrics")).body
    assert gate.states == ["up"]


async def test_clients_that_give_up_are_shown(tab, start_vllm, start_gate):
    vllm = await start_vllm()
    gate = await start_gate(vllm)
    for _ in range(4):
        await gate.chat(stream=True)
    vllm.behaviour = do.held(after=0)
    chats = [gate.begin(stream=True) for _ in range(4)]
    await until(lambda: len(vllm.calls) == 8)
    for chat in chats:
        chat.cancel()
    await tab.go(gate.admin_url)
    await tab.shows("#verdict", "Of 8 requests in the last 5 min, 4 given up (the client left")
    await tab.shows("#figures div", "Given up\n4\n")
    assert (await tab.rows("#tenants"))[0][-1] == "4"
    assert gate.metric("requests_harmed_total", harm="gave_up") == 4


async def test_a_stall_is_counted_and_a_trial_sizes_a_stream_that_has_no_usage(
    start_vllm, start_gate, monkeypatch
):
    monkeypatch.setattr(harm, "STALL_SECONDS", 0.04)
    vllm = await start_vllm(behaviour=do.held())
    gate = await start_gate(vllm, mode="shadow")
    async with await gate.open(json=chat_body(stream=True)) as response:
        await response.content.readany()
        began = time.monotonic()
        await until(lambda: time.monotonic() - began > 0.05)
        vllm.release()
        await response.read()
    (record,) = await gate.records(1)
    assert record["longest_gap_ms"] >= 50
    assert gate.metric("requests_harmed_total", harm="stalled") == 1
    # Its client asked for no usage, so its events were counted.
    assert (record["output_tokens"], record["usage_estimated"]) == (5, True)
    assert record["token_gap_ms"] is not None


async def test_paused_and_moved_answers_and_a_drained_replica_are_shown(
    tab, start_vllm, start_gate, monkeypatch
):
    vllms = [await start_vllm(behaviour=do.held()), await start_vllm()]
    gate = await start_gate(vllms[0])
    chat = gate.begin(stream=True)
    await until(lambda: vllms[0].calls)
    gate.proxy.reconfigure(settings_for({"url": vllms[0].url, "drain": True}, vllms[1]))
    await tab.go(gate.admin_url)
    await tab.shows(".state", "draining, 1 running")
    await tab.shows("#replicas", "Cannot continue answers: ")

    snapshot = gate.proxy.reports.snapshot

    def with_paused():
        status = snapshot()
        status.models[0].admission.tenants.append(TenantStatus("default", 2, 0, num_paused=2))
        return status

    monkeypatch.setattr(gate.proxy.reports, "snapshot", with_paused)
    gate.proxy.metrics.add(record("default", pauses=3, moves=1, recomputed_tokens=4500))
    await tab.shows("#figures div", "now · 2 more paused")
    await tab.shows("#figures div", "Waiting\n0\n")
    await tab.shows("#traffic", "Last 5 min: 3 pauses, 1 move, 4.5k tokens computed again")
    vllms[0].release()
    await chat
    await tab.shows(".state", "drained and empty")


async def test_a_reload_and_a_drain_are_events(tab, start_vllm, start_gate):
    vllms = [await start_vllm(behaviour=do.held()), await start_vllm()]
    gate = await start_gate(vllms[0])
    gate.begin(stream=True)
    await until(lambda: vllms[0].calls)
    await tab.go(gate.admin_url)
    gate.proxy.reconfigure(settings_for(vllms[1]))
    gate.proxy.metrics.reloaded(["upstreams changed"])
    await tab.shows("#events", "The settings were reloaded.\nupstreams changed")
    await tab.shows("#events", f"The replica {vllms[0].name} began to drain.")
    vllms[0].release()
    await tab.shows("#events", f"The replica {vllms[0].name} was removed")


async def test_the_demand_counts_replicas_and_is_absent_with_none_up(start_vllm, start_gate):
    vllms = [await start_vllm(num_engines=2, behaviour=do.held(after=0)) for _ in range(3)]
    gate = await start_gate(*vllms, mode="shadow")
    gate.begin(words(3000), stream=True)
    await until(lambda: gate.metric("demand_ratio") > 0)
    (model,) = gate.proxy.status().models
    assert sum(model.report.demand_engines.values()) == pytest.approx(6 * model.demand_ratio)
    assert model.demand_replicas["standard"] == pytest.approx(3 * model.demand_ratio)
    for vllm in vllms:
        await vllm.kill()
    await until(lambda: "up" not in gate.states)
    assert b"\nkvgate_demand" not in (await gate.admin("/metrics")).body


@pytest.mark.parametrize(
    ("path", "mark", "total"),
    [
        ("/metrics", b"requests_running{", 500),
        ("/status", b'"mode"', 500),
        ("/history", b'"mode"', 50),
    ],
)
async def test_a_page_of_many_tenants_is_written_a_few_at_a_time(
    start_vllm, start_gate, monkeypatch, path, mark, total
):
    gate = await start_gate(await start_vllm(), tenants=keyed(**{f"t{n}": {} for n in range(500)}))
    counts, write = [], admin.web.StreamResponse.write

    async def counting(response, data):
        counts.append(data.count(mark))
        await write(response, data)

    monkeypatch.setattr(admin.web.StreamResponse, "write", counting)
    assert (await gate.admin(path)).status == 200
    assert (sum(counts), max(counts) <= total / 5) == (total, True)
    assert (await gate.session.head(gate.admin_url + path)).status == 200
    assert (await gate.admin("/history?seconds=7")).body == b"`seconds` must be 300 or 3600.\n"
