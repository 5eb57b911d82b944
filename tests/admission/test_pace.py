"""The gap between a protected stream's tokens."""

import math
from dataclasses import replace

import pytest

from kvgate.admission import Limit, Priority, TenantPolicy
from kvgate.admission.engine import pace
from tests.admission.gate import Gate, text

CHAT = TenantPolicy("chat", Priority.INTERACTIVE, max_wait_seconds=1000, standing_wait_seconds=1000)
BATCH = TenantPolicy("t", Priority.BATCH, max_wait_seconds=1000, standing_wait_seconds=1000)
H100_STEP = 0.0072
H100_TOKENS_PER_SECOND = 40_000


def streaming(chat=CHAT, step=H100_STEP, **options):
    """One chat runs on an engine whose speed has been learned."""
    gate = Gate(chat, BATCH, capacity=10**8)
    stream = gate.send(10, 1000, "chat", **options)
    gate.learn_steps(step)
    return gate, stream


def flood(gate, tenant="t", count=300):
    """Prompts that hold nothing once they are read. Gives them."""
    return [gate.send(2000, 1, tenant) for _ in range(count)]


def serve(gate, requests, seconds):
    """Gives how many have started."""
    for _ in range(round(seconds / 0.02)):
        for request in gate.started.keys() & set(requests):
            gate.end(request)
        gate.wait(0.02)
    return sum(request in gate.started for request in requests)


@pytest.mark.parametrize(
    ("gap", "step", "expected", "unreachable"),
    [
        (None, H100_STEP, 0.05, False),
        (None, 0.04, 0.12, False),
        (0.07, 0.04, 0.07, False),
        (0.005, 0.04, 0.06, True),
    ],
)
def test_the_target_is_the_tenants_unless_the_engine_is_too_slow(gap, step, expected, unreachable):
    gate, stream = streaming(replace(CHAT, max_token_gap_seconds=gap), step)
    assert gate.pool.token_gap_seconds == pytest.approx(expected, rel=0.03)
    assert gate.pool.token_gap_unreachable is unreachable
    gate.end(stream)
    assert (gate.pool.token_gap_seconds, gate.pool.token_gap_unreachable) == (None, False)


@pytest.mark.parametrize(("catch_up_seconds", "share"), [(math.inf, 0.5), (1, 0.75)])
def test_prefill_gets_what_decoding_leaves_of_the_gap_and_what_streams_have_gained(
    monkeypatch, catch_up_seconds, share
):
    monkeypatch.setattr(pace, "CATCH_UP_SECONDS", catch_up_seconds)
    gate, _ = streaming(replace(CHAT, max_token_gap_seconds=2 * H100_STEP))
    requests = flood(gate)
    at_once = serve(gate, requests, 1)
    tokens_per_second = 2000 * (serve(gate, requests, 5) - at_once) / 5
    assert gate.status.limit is Limit.PACE
    assert tokens_per_second == pytest.approx(H100_TOKENS_PER_SECOND * share, rel=0.2)


@pytest.mark.parametrize(
    ("chat", "options"),
    [
        (replace(CHAT, max_token_gap_seconds=0), {}),
        (replace(CHAT, priority=Priority.STANDARD), {}),
        (CHAT, {"stream": False}),
        (CHAT, {"shadow": True}),
    ],
)
def test_with_no_protected_stream_nothing_is_held(chat, options):
    gate, _ = streaming(chat, **options)
    assert all(request in gate.started for request in flood(gate))


def test_the_hold_ends_with_the_last_protected_stream():
    gate, stream = streaming()
    requests = flood(gate)
    assert requests[-1] not in gate.started
    gate.end(stream)
    assert requests[-1] in gate.started


def test_a_chat_does_not_wait_for_what_a_batch_has_booked_or_holds():
    gate, _ = streaming()
    document = text("document", 12_000)
    for number in range(200):
        gate.send(document + text(number, 10), 100)
    gate.wait(5)
    assert gate.status.limit is Limit.PACE
    assert gate.send(2000, 100, "chat") in gate.started


def test_cached_prompts_wait_once_reading_their_contexts_would_fill_the_gap():
    gate, _ = streaming()
    document = text("document", 12_000)
    requests = [gate.send(document + text(number, 10), 100) for number in range(200)]
    gate.wait(5)
    context_tokens = 12_000 * sum(request in gate.started for request in requests)
    assert H100_STEP + 52e-9 * context_tokens == pytest.approx(0.05, rel=0.1)


def test_a_target_out_of_reach_stops_no_class():
    gate = Gate(replace(CHAT, max_token_gap_seconds=0.001), BATCH, capacity=10**8)
    gate.send(10**6, 1000, "chat")
    gate.learn_steps(0.06)
    assert serve(gate, flood(gate), 10) >= 10


def test_a_batch_gets_its_floor_while_chats_take_all_the_pace():
    gate, _ = streaming()
    chats, batch = flood(gate, "chat", 600), flood(gate)
    num_chats = serve(gate, chats + batch, 4) - serve(gate, batch, 0)
    assert num_chats < len(chats)
    assert serve(gate, batch, 0) == pytest.approx(0.05 * num_chats, abs=2)


def test_measured_gaps_over_the_target_slow_the_prefill_down():
    counts = []
    for step in (H100_STEP, 0.1):
        gate, _ = streaming()
        requests = flood(gate)
        for _ in range(10):
            serve(gate, requests, 0.02)
            gate.decode(round(0.2 / step), step)
        counts.append(serve(gate, requests, 0))
    assert counts[1] < 0.7 * counts[0]


def test_batch_work_and_protected_streams_keep_to_different_replicas():
    gate = Gate(CHAT, BATCH, capacity=10**6, pools="ab")
    home = gate.started[gate.send(100, 100, "chat")].pool
    batch = {gate.started[gate.send(1000, 100)].pool for _ in range(3)}
    chats = {gate.started[gate.send(5000, 100, "chat")].pool for _ in range(3)}
    assert (chats, batch) == ({home}, {"a", "b"} - {home})


def test_chats_alone_are_spread_over_the_replicas():
    gate = Gate(CHAT, capacity=10**6, pools="ab")
    assert {gate.started[gate.send(100, 100, "chat")].pool for _ in range(2)} == {"a", "b"}
