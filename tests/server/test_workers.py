"""Several processes on one port, which act as one proxy."""

import asyncio
import os
import signal
from pathlib import Path
from time import monotonic

import aiohttp
import pytest

from kvgate.fleet.accounts import OwnAccounts
from kvgate.server.workers import pool
from tests.server.test_one_decider import booked, roles
from tests.support import behaviours as do
from tests.support.gate import settings_for, words
from tests.support.waiting import until

CLOSE = {"Connection": "close"}  # so that each request may come to another worker


def worker_ids():
    children = (each.read_text().split() for each in Path("/proc/self/task").glob("*/children"))
    ids = [int(each) for group in children for each in group]
    return [each for each in ids if b"server.workers" in Path(f"/proc/{each}/cmdline").read_bytes()]


@pytest.fixture
def start_workers(start_gate):
    async def start(*vllms, **settings):
        gate = await start_gate(*vllms, workers=2, **settings)
        await until(lambda: gate.proxy.problem is None)
        return gate

    return start


async def test_quotas_budgets_members_and_reloads_are_as_with_one(start_workers, vllm, tmp_path):
    key = {"key": "team", "name": "laptop"}
    tenants = {
        "rate": {"api_keys": ["rate"], "requests_per_minute": 20},
        "team": {"api_keys": [key], "member_defaults": {"tokens_per_day": 100}},
    }
    gate = await start_workers(vllm, tenants=tenants, state_dir=tmp_path)
    replies = await asyncio.gather(*(gate.chat(key="rate", headers=CLOSE) for _ in range(40)))
    num_served = sum(reply.status == 200 for reply in replies)
    assert 20 <= num_served <= 22
    assert {reply.headers["x-ratelimit-limit-requests"] for reply in replies} == {"20"}
    await gate.records(40)
    assert gate.metric("requests_total", outcome="rate_limit_exceeded") == 40 - num_served

    async def ask(name):
        return await gate.chat(words(40), key="team", headers=CLOSE, user=name, max_tokens=5)

    assert [(await ask(name)).status for name in "aaab"] == [200, 200, 429, 200]
    limits = await gate.send("/kvgate/limits", "GET", key="team", headers={"x-kvgate-user": "b"})
    assert limits.json["member"]["limits"]["tokens_per_day"]["remaining"] == 55
    assert limits.json["key"]["name"] == "laptop"

    assert (tmp_path / "usage.sqlite3").stat().st_mode & 0o007 == 0

    tenants["new"] = {"api_keys": ["new"]}
    gate.proxy.reconfigure(settings_for(vllm, workers=2, tenants=tenants, state_dir=tmp_path))
    async with asyncio.timeout(20):
        while {(await gate.chat(key="new", headers=CLOSE)).status for _ in range(10)} != {200}:
            pass


async def test_one_queue_outlives_a_worker_and_is_served_at_a_stop(start_workers, start_vllm):
    vllm = await start_vllm(capacity_tokens=1200, behaviour=do.held())
    gate = await start_workers(vllm)

    def burst(tag):
        options = {"stream": True, "max_tokens": 8, "headers": CLOSE}
        return [gate.begin(words(500, f"{tag}{index}-"), **options) for index in range(16)]

    first = burst("a")
    await until(lambda: booked(gate) == (2, 14))
    await until(lambda: len(gate.proxy.status().held) == 14)
    assert (gate.metric("requests_running"), gate.metric("requests_waiting")) == (2, 14)
    os.kill(victim := worker_ids()[0], signal.SIGKILL)
    await until(lambda: sum(booked(gate)) == sum(not task.done() for task in first) < 16)
    vllm.release()
    results = await asyncio.gather(*first, return_exceptions=True)
    assert all(isinstance(each, aiohttp.ClientError) or each.status == 200 for each in results)

    vllm.behaviour = do.held()
    second = burst("b")
    await until(lambda: booked(gate) == (2, 14))
    assert (len(worker_ids()), victim in worker_ids()) == (2, False)
    draining = asyncio.create_task(gate.proxy.drain(asyncio.Event(), gives_notice=False))
    await until(lambda: gate.proxy.problem == "shutting down")
    vllm.release()
    assert [(await task).status for task in second] == [200] * 16
    await draining
    await until(lambda: not worker_ids())
    assert booked(gate) == (0, 0)


async def test_workers_book_through_another_host_whose_page_shows_them(
    store,
    start_gate,
    start_workers,
    start_vllm,
):
    vllm = await start_vllm(capacity_tokens=1200, behaviour=do.held())
    decider = await start_gate(vllm, store={"url": store.url})
    await until(lambda: roles([decider]) == ["decider"])
    gates = [decider, await start_workers(vllm, store={"url": store.url})]
    await until(lambda: roles(gates) == ["decider", "follower"])
    options = {"stream": True, "max_tokens": 8, "headers": CLOSE}
    tasks = [gates[index > 0].begin(words(500, f"{index}-"), **options) for index in range(6)]
    await until(lambda: booked(decider) == (2, 4))

    def shown(gate):
        status = gate.proxy.status()
        return status.num_proxies, status.tenants[0].num_running, status.tenants[0].num_waiting

    await until(lambda: [*map(shown, gates)] == [(2, 2, 4)] * 2)
    sums = [sum(g.metric(f"requests_{name}") for g in gates) for name in ("running", "waiting")]
    assert sums == [2, 4]
    assert 1000 <= sum(gate.metric("kv_reserved_tokens") for gate in gates) <= 1100
    vllm.release()
    assert [(await task).status for task in tasks] == [200] * 6
    await until(lambda: [gate.metric("requests_total") for gate in gates] == [1, 5])
    histories = [gate.proxy.metrics.history.tenants for gate in gates]
    await until(
        lambda: [e.counts("default", 300, monotonic()).get("requests") for e in histories] == [6, 6]
    )


async def test_a_worker_that_hangs_is_replaced_and_a_failed_call_is_answered(
    start_workers, vllm, tmp_path, monkeypatch, caplog
):
    (tmp_path / "uvloop.py").write_text("raise SystemExit('a file of the current folder')")
    monkeypatch.chdir(tmp_path)
    gate = await start_workers(vllm, tenants={"a": {"api_keys": ["a"], "max_concurrent": 1}})
    with monkeypatch.context() as patch:
        patch.setattr(OwnAccounts, "reserve", None)
        assert (await gate.chat(key="a", headers=CLOSE)).outcome == "internal_error"
    assert "A worker's call failed" in caplog.text
    caplog.clear()

    before = worker_ids()
    for each in before:
        os.kill(each, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(pool, "SILENCE_SECONDS", 0.01)
        await until(lambda: not any(Path(f"/proc/{each}").exists() for each in before))
    assert (await gate.chat(key="a", headers=CLOSE)).status == 200
