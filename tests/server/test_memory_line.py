"""Nobody waits for memory beside room. The budget here is a tenth of the default."""

import asyncio
import json

import pytest

from kvgate.server import listener
from tests.server.test_bounds import MIB, head, opened  # noqa: F401
from tests.support import behaviours as do
from tests.support.gate import chat_body
from tests.support.waiting import until

LIMITS = {"max_body_bytes": 3 * MIB, "max_memory_bytes": 25 * MIB}
IMPATIENT = {"x-kvgate-max-wait-ms": "0"}


def body_of(num_bytes):
    return json.dumps(chat_body(padding="x" * num_bytes)).encode()


@pytest.fixture
def flood(opened):  # noqa: F811
    """Sends whole requests, each once the proxy has taken in the one before."""

    async def flood(gate, key, count, num_bytes):
        body, memory, writers = body_of(num_bytes), gate.proxy.front.memory, []
        for _ in range(count):
            seen = memory.num_requests + gate.log_text.count("\n")
            opened.append(await gate.raw(head(len(body), key) + body))
            writers.append(opened[-1][1])
            await until(lambda n=seen: memory.num_requests + gate.log_text.count("\n") > n)
        return writers

    return flood


async def test_a_higher_class_finds_room_beside_many_batch_tenants(start_gate, vllm, flood):
    batch = {f"b{i}": {"api_keys": [f"b{i}"], "priority": "batch"} for i in range(4)}
    tenants = batch | {"chat": {"api_keys": ["chat"], "priority": "interactive"}}
    gate = await start_gate(vllm, tenants=tenants, limits=LIMITS)
    vllm.behaviour = do.held()
    for key in [*batch] * 25:
        await flood(gate, key, 1, 250_000)
    vllm.behaviour = do.answer()
    assert (await gate.send(data=body_of(900_000), key="chat", headers=IMPATIENT)).status == 200


async def test_a_member_at_its_cap_leaves_memory_to_a_colleague(start_gate, vllm, flood):
    members = {"ci": {"api_keys": ["ci"], "max_concurrent": 2}}
    tenants = {"team": {"api_keys": ["team"], "members": members}}
    gate = await start_gate(vllm, tenants=tenants, limits=LIMITS)
    vllm.script.extend([do.held()] * 2)
    await flood(gate, "ci", 60, 300_000)
    assert (await gate.send(data=body_of(300_000), key="team", headers=IMPATIENT)).status == 200
    assert len(vllm.calls) == 3


async def test_callers_that_hang_up_are_seen_though_their_bodies_are_not_read(
    start_gate, vllm, flood, monkeypatch
):
    monkeypatch.setattr(listener, "SWEEP_SECONDS", 0.01)
    gate = await start_gate(vllm, limits=LIMITS)
    vllm.behaviour = do.held()
    await flood(gate, "", 6, 2 * MIB)
    num_before = gate.proxy.front.memory.num_requests
    for _ in range(10):
        _, writer = await gate.raw(head(2 * MIB) + b"x" * 70_000)
        await until(lambda: gate.proxy.front.memory.num_requests > num_before)
        writer.close()
        await until(lambda: gate.proxy.front.memory.num_requests == num_before)
    assert {record["outcome"] for record in await gate.records(10)} == {"client_closed"}


async def test_callers_whose_hang_up_is_stuck_behind_their_bodies_give_way(start_gate, vllm, flood):
    gate = await start_gate(vllm, limits={"max_body_bytes": 2 * MIB, "max_memory_bytes": 8 * MIB})
    vllm.behaviour = do.held()
    await flood(gate, "", 1, 1_500_000)
    for writer in await flood(gate, "", 60, 1_500_000):
        writer.transport.abort()
    num_ended = len(await gate.records(1))
    live = [asyncio.create_task(gate.send(data=body_of(1_500_000))) for _ in range(5)]
    await gate.records(num_ended + 5)
    vllm.behaviour = do.answer()
    vllm.release()
    assert {reply.status for reply in await asyncio.gather(*live)} == {200}


async def test_a_body_that_waits_holds_only_its_first_read(start_gate, vllm, flood):
    gate = await start_gate(vllm, limits=LIMITS)
    vllm.behaviour = do.held()
    await flood(gate, "", 2, 2_900_000)
    await until(lambda: len(vllm.calls) == 2)
    held_bytes = gate.proxy.front.memory.num_bytes
    await flood(gate, "", 10, 2_900_000)
    assert gate.proxy.front.memory.num_bytes - held_bytes == 10 * (64 << 10)
