"""Who gives up room for whom."""

import pytest

from kvgate.admission import Priority, QueueLimits, Reading, TenantPolicy
from kvgate.admission.engine.pausable import MAX_PAUSES
from kvgate.outcome import Outcome
from tests.admission.gate import Gate, text

CHAT = TenantPolicy("chat", Priority.INTERACTIVE, max_wait_seconds=4)
BATCH = TenantPolicy("batch", Priority.BATCH, max_wait_seconds=540, standing_wait_seconds=540)


def fill(gate, tenant, sizes, *, can_pause=True, max_tokens=100):
    requests = []
    for size in sizes:
        requests.append(gate.send(size, max_tokens, tenant))
        gate.wait(1)
        requests[-1].num_output_tokens, requests[-1].can_pause = 1, can_pause
    assert all(request in gate.started for request in requests)
    gate.wait(1)
    return requests


def stop(gate, request):
    gate.paused.remove(request)
    del gate.started[request]
    gate.core.paused(request, gate.now, text("answer", request.num_earlier_tokens + 1))
    gate.poll()


def test_a_chat_takes_the_room_of_as_little_batch_work_as_will_do():
    gate = Gate(CHAT, BATCH)
    huge, fitting, _ = fill(gate, "batch", [6300, 1300, 1000])
    chat = gate.send(2500, 10, "chat")
    gate.wait(0.5)
    assert (gate.paused, chat in gate.started) == ([fitting], False)
    stop(gate, fitting)
    assert (chat in gate.started, fitting in gate.started, gate.paused) == (True, False, [])
    gate.end(chat)
    gate.wait(1)
    assert (fitting.num_prompt_tokens, fitting.max_tokens) == (1301, 99)
    assert {huge, fitting} <= gate.started.keys()


@pytest.mark.parametrize(("holder", "can_pause"), [("batch", False), ("other chat", True)])
def test_some_answers_are_never_paused(holder, can_pause):
    gate = Gate(CHAT, BATCH, TenantPolicy("other chat", Priority.INTERACTIVE))
    fill(gate, holder, [2000] * 4, can_pause=can_pause)
    chat = gate.send(2500, 10, "chat")
    gate.wait(5)
    assert (gate.paused, gate.refused[chat].outcome) == ([], Outcome.QUEUE_TIMEOUT)


def test_nothing_is_paused_in_vain():
    gate = Gate(CHAT, BATCH)
    fill(gate, "batch", [7000], can_pause=False)
    fill(gate, "batch", [1000])
    gate.send(5000, 10, "chat")
    gate.wait(3)
    assert gate.paused == []


def test_equal_tenants_end_with_equal_room_and_then_leave_each_other_alone():
    gate = Gate(TenantPolicy("a", max_wait_seconds=500), TenantPolicy("b", max_wait_seconds=500))
    early = fill(gate, "a", [300] * 8, max_tokens=800)
    late = [gate.send(300, 800, "b") for _ in range(8)]
    num_pauses = 0
    for _ in range(100):
        gate.wait(0.2)
        for request in gate.started:
            request.can_pause = True
        while gate.paused:
            stop(gate, gate.paused[0])
            num_pauses += 1
    counts = [sum(each in gate.started for each in requests) for requests in (early, late)]
    assert sorted(counts) == [5, 6]
    assert num_pauses <= 3


def test_a_tenant_keeps_its_floor():
    gate = Gate(CHAT, TenantPolicy("batch", Priority.BATCH, min_share=0.7))
    fill(gate, "batch", [2000] * 4)
    gate.send(2500, 10, "chat")
    gate.wait(3)
    assert gate.paused == []


def test_a_sequence_slot_is_freed_too():
    gate = Gate(TenantPolicy("t"), BATCH, max_num_seqs=2)
    _, short = fill(gate, "batch", [900, 100])
    request = gate.send(50, 10)
    gate.wait(0.5)
    stop(gate, short)
    assert request in gate.started


def test_an_answer_is_paused_only_so_often():
    gate = Gate(CHAT, BATCH)
    [answer] = fill(gate, "batch", [8000])
    for _ in range(MAX_PAUSES + 1):
        chat = gate.send(3000, 10, "chat")
        gate.wait(1)
        if gate.paused:
            stop(gate, answer)
        gate.end(chat)
        gate.wait(60)
        answer.can_pause = True
    assert (answer.num_pauses, answer in gate.started) == (MAX_PAUSES, True)


def test_neither_time_nor_a_full_queue_refuses_a_paused_answer():
    gate = Gate(CHAT, BATCH, limits=QueueLimits(1))
    [answer] = fill(gate, "batch", [8000])
    chat = gate.send(3000, 10, "chat")
    gate.wait(1)
    stop(gate, answer)
    newcomer = gate.send(8000, 10, "batch")
    gate.wait(200)
    gate.end(chat)
    assert (list(gate.refused), answer in gate.started) == ([newcomer], True)


@pytest.mark.parametrize(("tenant", "num_paused"), [("batch", 1), ("t", 0)])
def test_batch_work_is_paused_before_vllm_would_preempt(tenant, num_paused):
    gate = Gate(TenantPolicy("t"), BATCH)
    fill(gate, tenant, [2000] * 4)
    gate.observe(Reading(0.9, 4, 0))
    assert gate.paused == []
    gate.wait(0.2)
    gate.observe(Reading(0.995, 4, 0))
    assert len(gate.paused) == num_paused
