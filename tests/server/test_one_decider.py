"""Proxies on one store, of which one decides for all."""

import asyncio
import contextlib
from time import monotonic

import pytest

from kvgate.admission import Admission, Limit, Refuse, Request, Slice
from kvgate.fleet.hosts import election, mail
from kvgate.fleet.sharing import messages as say
from kvgate.fleet.sharing.core import SharedCore
from kvgate.fleet.sharing.veil import packed, veiled
from kvgate.gateway.config import Config
from kvgate.outcome import Outcome
from tests.admission.gate import text
from tests.server.test_resume import LONG, seen
from tests.support import behaviours as do
from tests.support.gate import settings_for, words
from tests.support.scripted_model import SCRIPT, ScriptedModel
from tests.support.waiting import until

TENANTS = {
    name: {
        "api_keys": [name],
        "priority": name,
        "max_wait_seconds": 60,
        "standing_wait_seconds": 60,
    }
    for name in ("interactive", "standard", "batch")
}


@pytest.fixture
def start_fleet(store, start_gate, monkeypatch):
    """The first of them decides."""
    monkeypatch.setattr(election, "RENEW_SECONDS", 0.05)

    async def start(*vllms, count=2, **settings):
        gates = []
        for _ in range(count):
            gates.append(await start_gate(*vllms, store={"url": store.url}, **settings))
            await until(lambda: roles(gates) == ["decider"] + ["follower"] * (len(gates) - 1))
        return gates

    return start


@pytest.fixture
async def small(start_vllm):
    """Its cache holds two of `begin`'s requests, and its gauge stays at 0."""
    return await start_vllm(capacity_tokens=1200, behaviour=do.held())


def roles(gates):
    return [gate.proxy.election.role for gate in gates]


def begin(gate, tag, **options):
    return gate.begin(words(500, tag), stream=True, max_tokens=8, **options)


def booked(gate):
    """What its core has running and waiting, whoever's they are."""
    [model] = gate.proxy._bookings.admission.status(monotonic())
    return sum(t.num_running for t in model.tenants), sum(t.num_waiting for t in model.tenants)


@contextlib.contextmanager
def cut_off(gate):
    """From the store, as by a partition or a freeze."""
    pool = gate.proxy.election._redis.connection_pool
    path, pool.connection_kwargs["path"] = pool.connection_kwargs["path"], "/no/such/socket"
    connections = [*pool._available_connections, *pool._in_use_connections]
    for connection in connections:
        connection.path = "/no/such/socket"
        if connection._writer:
            connection._writer.transport.abort()
    yield
    for connection in [*pool._available_connections, *pool._in_use_connections]:
        connection.path = path
    pool.connection_kwargs["path"] = path


async def test_one_cache_and_one_order_hold_for_all(start_fleet, small):
    a, b = await start_fleet(small, tenants=TENANTS)
    tasks = [begin(a, "a", key="batch"), begin(b, "b", key="batch")]
    await until(lambda: len(small.calls) == 2)
    for gate, key in (a, "batch"), (b, "standard"):
        tasks.append(begin(gate, key, key=key))
        await until(lambda: booked(a) == (2, len(tasks) - 2))
    for name in "requests_running", "requests_waiting":
        await until(lambda name=name: [gate.metric(name) for gate in (a, b)] == [1, 1])
    small.calls[0].released.set()
    await until(lambda: len(small.calls) == 3)
    assert b"standard0" in small.calls[2].raw
    small.release()
    assert [(await task).status for task in tasks] == [200] * 4
    await until(lambda: booked(a) == booked(b) == (0, 0))


async def test_a_prefix_is_found_whichever_proxy_has_sent_it(start_fleet, start_vllm):
    vllms = [await start_vllm() for _ in range(3)]
    gates = await start_fleet(*vllms)
    for index in range(6):
        await gates[index % 2].chat(words(500) + f" question{index}")
    assert sorted(len(vllm.calls) for vllm in vllms) == [0, 0, 6]
    assert [line["cached_tokens"] for line in await gates[1].records(3)] == [496] * 3


async def test_a_refusal_and_a_hang_up_cross_too(start_fleet, small):
    a, b = await start_fleet(small, queue={"max_requests": 1})
    for tag in "ab":
        begin(a, tag)
    await until(lambda: len(small.calls) == 2)
    leaver = begin(b, "c")
    await until(lambda: booked(a) == (2, 1))
    refused = await begin(b, "d")
    assert (refused.outcome, "Retry-After" in refused.headers) == ("queue_full", True)
    leaver.cancel()
    await until(lambda: booked(a) == (2, 0))


async def test_a_followers_answer_is_paused_for_the_deciders_chat(start_fleet, start_vllm):
    model = ScriptedModel(LONG)
    vllm = await start_vllm(model=model, behaviour=model.answer(), capacity_tokens=4096)
    a, b = await start_fleet(vllm, tenants=TENANTS)
    uncut = seen(await b.chat(words(2500, "a"), key="batch", stream=True, max_tokens=900))
    vllm.script += [model.answer(hold_after=9), model.answer(script=SCRIPT)]
    batch = b.begin(words(2500), key="batch", stream=True, max_tokens=900)
    await until(lambda: len(vllm.calls) == 2)
    assert (await a.chat(words(2500, "c"), key="interactive", max_tokens=99)).status == 200
    assert seen(await batch) == uncut
    assert [(line["pauses"], line["output_tokens"]) for line in await b.records(2)][1] == (1, 900)


@pytest.mark.parametrize("fault", ["decider", "follower", "store"])
async def test_no_booking_leaks_or_counts_twice_through_a_fault(start_fleet, small, store, fault):
    gates = await start_fleet(small, count=3)
    tasks = [begin(gate, f"{id(gate)}-") for gate in gates[1:]]
    await until(lambda: len(small.calls) == 2)
    small.kv_usage, small.num_running = 0.9, 2
    await until(lambda: all(gate.metric("kv_observed_tokens") for gate in gates))
    tasks += [begin(gate, f"{id(gate)}+") for gate in gates]
    await until(lambda: booked(gates[0]) == (2, 3))
    if fault == "store":
        store.kill()
        await until(lambda: roles(gates) == ["alone"] * 3)
        assert [booked(gate) for gate in gates] == [(0, 1), (1, 1), (1, 1)]
        store.start()
    else:
        lost = gates[fault == "follower"]
        rest = [gate for gate in gates if gate is not lost]
        with cut_off(lost):
            expected = (1 + (fault == "decider"), 2)
            await until(lambda: sorted(roles(rest)) == ["decider", "follower"])
            await until(lambda: booked(rest[roles(rest).index("decider")]) == expected)
            await until(lambda: booked(lost) == (fault == "follower", 1))
    await until(lambda: sorted(roles(gates)) == ["decider", "follower", "follower"])
    await until(lambda: booked(gates[roles(gates).index("decider")]) == (2, 3))
    assert len(small.calls) == 2
    small.kv_usage, small.num_running = 0.0, 0
    small.release()
    assert [(await task).status for task in tasks] == [200] * 5
    await until(lambda: [booked(gate) for gate in gates] == [(0, 0)] * 3)
    assert not any(gate.proxy._bookings.listeners for gate in gates)


async def test_proxies_of_other_replicas_keep_apart(store, start_vllm, start_gate):
    gates = [await start_gate(await start_vllm(), store={"url": store.url}) for _ in range(2)]
    await until(lambda: roles(gates) == ["decider"] * 2)


async def test_a_replica_that_only_a_follower_has_found_failing_is_set_aside(
    start_fleet, start_vllm
):
    bad, good = await start_vllm(), await start_vllm()
    a, b = await start_fleet(bad, good)
    bad.behaviour = bad.probe_behaviour = do.status(500)
    for index in range(6):
        assert (await b.chat(f"hello {index}")).status == 200
    await until(lambda: a.states == ["down", "up"])


async def test_what_crosses_is_signed_and_tells_no_prompt(
    start_fleet, vllm, store, caplog, monkeypatch
):
    sent, rpush = [], mail.Mail._signature
    monkeypatch.setattr(mail.Mail, "_signature", lambda *args: sent.append(args[2]) or rpush(*args))
    a, b = await start_fleet(vllm, tenants=TENANTS)
    await b.chat(words(1600), key="batch")
    [booking] = {each for each in sent if b"Book" in each}
    assert len(booking) < 1600
    assert vllm.calls[0].body["cache_salt"].encode() not in booking
    for inbox in a.proxy.election.own, b.proxy.election.own:
        await asyncio.to_thread(store.client.rpush, f"kvgate:v1:inbox:{inbox}", b"x" * 16 + booking)
    await until(lambda: caplog.text.count("is not signed") == 2)
    assert booked(a) == (0, 0)


def test_veiled_prompts_share_just_the_blocks_that_the_real_ones_do():
    shared = text("shared", 40)
    one, other = (veiled(shared + text(name, 30), "secret") for name in "ab")
    assert (len(one), one[:128], len(packed(one)[1])) == (280, other[:128], 20)
    assert one[128:192] != other[128:192]
    assert veiled(shared, "another")[:4] != one[:4]


@pytest.mark.parametrize("step", ["written", "read", "taken"])
async def test_a_message_that_fails_costs_only_its_session(start_fleet, small, caplog, step):
    a, b = await start_fleet(small)
    task = begin(b, "a")
    await until(lambda: booked(a) == (1, 0))
    election, session = b.proxy.election, b.proxy.election._following
    news = mail.News(*{"written": ("\ud800", b""), "read": (1, b""), "taken": ("b", b"?")}[step])
    election._say(session, news)
    await until(lambda: election._following not in (session, None) and booked(a) == (1, 0))
    assert f"be {step}" in caplog.text
    caplog.clear()
    small.release()
    assert (await task).status == 200
    await until(lambda: booked(a) == (0, 0))


def test_a_request_may_be_refused_while_its_slice_is_out():
    admission, sent = Admission(tenants=Config(settings_for({"url": "h"})).policies), []
    core, request = SharedCore(admission, lambda: ""), Request("default", "m", [text("a", 9)], 1)
    core.follow(sent.append, 0)
    core.submit(request, 0)
    core.receive(say.SendSlice(0, "pool", 4), 0)
    core.receive(say.Refused(0, say.Wait(0, {}, Limit.NOTHING), Outcome.QUEUE_FULL, "", None), 1)
    assert [type(each) for each in core.poll(1)] == [Slice, Refuse]
    core.sliced(request, 2, None)
    core.requeue(request, 2, busy=False)
    assert [type(each) for each in sent] == [say.Book]
