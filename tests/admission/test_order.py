"""Who is next, and where."""

from collections import Counter
from dataclasses import replace

import pytest

from kvgate.admission import Limit, PoolSpec, Priority, QueueLimits, TenantPolicy
from tests.admission.gate import Gate, text

CHAT = TenantPolicy("chat", Priority.INTERACTIVE, max_wait_seconds=1000)
BATCH = TenantPolicy("t", Priority.BATCH, max_wait_seconds=1000, standing_wait_seconds=1000)


def one_at_a_time(gate, count):
    """End each request as it starts, on a pool with one slot. Gives them in order."""
    for _ in range(count):
        gate.end(next(reversed(gate.started)))
    return list(gate.started)[:count]


def test_a_higher_class_goes_first_and_a_lower_one_keeps_a_floor():
    gate = Gate(CHAT, BATCH, max_num_seqs=1)
    for _ in range(200):
        gate.send(100, tenant="chat")
        gate.send(100)
    served = Counter(request.tenant for request in one_at_a_time(gate, 105))
    assert 4 <= served["t"] <= 6


def test_tenants_are_served_by_weight_in_tokens():
    gate = Gate(TenantPolicy("t", weight=3), TenantPolicy("u"), max_num_seqs=1)
    for _ in range(200):
        gate.send(100, tenant="t")
        gate.send(300, tenant="u")
    served = Counter(request.tenant for request in one_at_a_time(gate, 100))
    assert 89 <= served["t"] <= 91


def test_idling_earns_no_credit():
    gate = Gate(TenantPolicy("t"), TenantPolicy("u"), max_num_seqs=1)
    for _ in range(100):
        gate.end(gate.send(100))
    gate.started.clear()
    for tenant in "u" * 20 + "t" * 20:
        gate.send(100, tenant=tenant)
    assert Counter(request.tenant for request in one_at_a_time(gate, 20))["t"] >= 9


def test_a_tenant_moved_to_another_class_brings_no_debt_with_it():
    gate = Gate(BATCH, TenantPolicy("u"), max_num_seqs=1)
    for _ in range(100):
        gate.end(gate.send(100))
    gate.started.clear()
    for tenant in "u" * 20 + "t" * 20:
        gate.send(100, tenant=tenant)
    gate.core.configure([TenantPolicy("t"), TenantPolicy("u")], QueueLimits())
    assert Counter(request.tenant for request in one_at_a_time(gate, 20))["t"] >= 9


def test_shuffled_questions_run_with_their_document():
    gate = Gate(BATCH, capacity=1500, max_num_seqs=1)
    documents = {
        gate.send(text(document, 1000) + text(f"{document}{question}", 40)): document
        for question in range(4)
        for document in "abcdefghijklmnopqrst"
    }
    order = "".join(documents[request] for request in one_at_a_time(gate, 80))
    assert order == "".join(sorted(order))


def test_a_system_prompt_that_all_share_does_not_favour_short_requests():
    gate = Gate(BATCH, max_num_seqs=1)
    sizes = [10, 3000, 10, 2000, 10]
    requests = [gate.send(text("system", 1000) + text(i, n)) for i, n in enumerate(sizes)]
    assert one_at_a_time(gate, 5) == requests


def test_an_aged_request_gathers_room_under_a_flood_of_cached_ones():
    gate = Gate(TenantPolicy("t"))
    running = [gate.send(text("hot", 2000) + text(i, 20)) for i in range(5)]
    large = gate.send(9500)
    for number in range(5, 100):
        running.append(gate.send(text("hot", 2000) + text(number, 20)))
        gate.wait(0.1)
        gate.end(running.pop(0))
        if large in gate.started:
            break
    assert large in gate.started
    assert number > 10  # it was overtaken until then


def test_small_requests_use_the_room_that_a_large_one_gathers_until_it_is_aged():
    gate = Gate(TenantPolicy("t"), TenantPolicy("u", Priority.BATCH))
    gate.send(4000)
    gate.send(8000)
    assert gate.send(100) in gate.started
    assert gate.send(100, tenant="u") not in gate.started
    gate.wait(1.5)
    assert gate.send(100) not in gate.started


def test_room_is_kept_for_interactive_demand():
    gate = Gate(CHAT, BATCH)
    gate.end(gate.send(1500, tenant="chat"))
    gate.wait(1)
    for _ in range(100):
        gate.send(160)
    assert gate.status.limit is Limit.KV_CACHE
    assert gate.send(1200, tenant="chat") in gate.started


def test_a_slot_is_kept_for_interactive_demand_under_a_sequence_cap():
    gate = Gate(CHAT, BATCH, max_num_seqs=8)
    gate.end(gate.send(500, tenant="chat"))
    for _ in range(20):
        gate.send(10)
    assert gate.status.limit is Limit.SEQUENCES
    assert gate.send(10, tenant="chat") in gate.started


def test_an_interactive_request_does_not_wait_for_the_batch_prefill():
    gate = Gate(CHAT, BATCH, capacity=10**6)
    gate.send(10_000, stream=False)
    assert gate.send(100) not in gate.started
    assert gate.send(100, tenant="chat") in gate.started


def test_short_prompts_may_pass_a_long_one_in_vllm_and_one_that_waits_for_it():
    gate = Gate(BATCH, capacity=10**6)
    gate.send(50_000, stream=False)
    assert gate.send(50_000) not in gate.started
    assert gate.send(100) in gate.started
    gate.send(10_000, stream=False)
    assert gate.send(100) not in gate.started


def paused_conversation(*tenants):
    """A conversation between turns, in a cache with no room for it and another."""
    gate = Gate(BATCH, *tenants, capacity=100_000)
    gate.send(100)
    history = text("start", 60_000)
    for turn in range(5):
        gate.wait(0.25)
        history += text(turn, 100)
        gate.end(gate.send(history))
    return gate, history


def test_a_conversation_keeps_its_seat_between_turns():
    gate, history = paused_conversation()
    cold = gate.send(60_000)
    assert gate.status.limit is Limit.CONVERSATIONS
    gate.wait(0.25)
    assert gate.started[gate.send(history + text("next", 100))].num_cached_tokens > 60_000
    assert cold not in gate.started


def test_a_running_turn_does_not_lend_its_room_to_long_answers():
    gate, history = paused_conversation()
    gate.wait(0.25)
    gate.send(history + text("next", 100))
    gate.send(100, max_tokens=60_000, forced_output=True)
    assert gate.status.limit is Limit.CONVERSATIONS


def test_a_seat_lapses_when_the_conversation_does_not_return():
    gate, _ = paused_conversation()
    cold = gate.send(60_000)
    gate.wait(1)
    assert cold in gate.started


def test_a_seat_yields_to_a_higher_class():
    gate, _ = paused_conversation(CHAT)
    assert gate.send(60_000, tenant="chat") in gate.started


def test_requests_without_next_turns_get_no_seats():
    gate = Gate(BATCH, capacity=100_000)
    gate.teach(1)
    gate.send(100)
    gate.end(gate.send(60_000))
    assert gate.send(60_000) in gate.started


def test_a_request_follows_its_prefix_and_a_cold_one_goes_where_there_is_room():
    gate = Gate(pools="ab")
    home = gate.started[gate.send(text("doc", 3000))].pool
    assert gate.started[gate.send(text("doc", 3000) + text("q", 50))].pool == home
    assert gate.started[gate.send(500)].pool != home


def test_a_request_leaves_its_prefix_when_waiting_costs_more_than_recomputing():
    gate = Gate(pools="ab", max_num_seqs=1)
    home = gate.started[gate.send(text("doc", 3000))].pool
    follower = gate.send(text("doc", 3000) + text("q", 50))
    assert follower not in gate.started
    gate.wait(1)
    assert gate.started[follower].pool != home


def test_a_request_waiting_for_its_prefix_does_not_idle_the_other_pool():
    gate = Gate(pools="ab", max_num_seqs=1)
    gate.send(text("doc", 3000))
    gate.send(text("doc", 3000) + text("q", 50))
    assert gate.send(500) in gate.started


def test_one_prefix_shared_by_all_still_uses_every_pool():
    gate = Gate(capacity=10**6, pools="abcd")
    for number in range(100):
        gate.send(text("system", 8000) + text(number, 50))
    served = Counter(start.pool for start in gate.started.values())
    assert min(served[pool] for pool in "abcd") >= 15


def test_pools_fill_in_proportion_to_their_size():
    gate = Gate(capacity=30_000)
    gate.core.set_pool("m", "b", PoolSpec(10_000))
    for _ in range(40):
        gate.send(480)
    assert Counter(start.pool for start in gate.started.values()) == {"a": 30, "b": 10}


def test_a_request_goes_only_to_the_pools_that_it_names():
    gate = Gate(pools="ab")
    for _ in range(4):
        gate.send(100, pools=frozenset("b"))
    assert [start.pool for start in gate.started.values()] == ["b"] * 4


def test_a_tenant_at_its_own_limit_does_not_unbalance_the_others():
    waits = {"priority": Priority.BATCH, "max_wait_seconds": 1000, "standing_wait_seconds": 1000}
    capped = TenantPolicy("capped", max_concurrent=1, **waits)
    gate = Gate(capped, BATCH, TenantPolicy("new", **waits), max_num_seqs=2)
    for tenant in ["capped"] * 5 + ["t"] * 300:
        gate.send(100, tenant=tenant)
    one_at_a_time(gate, 200)
    for _ in range(100):
        gate.send(100, tenant="new")
    one_at_a_time(gate, 100)
    served = Counter(request.tenant for request in gate.started)
    assert 48 <= served["new"] <= 52


def test_a_class_cannot_save_up_its_floor():
    capped = TenantPolicy("capped", Priority.BATCH, max_wait_seconds=1000, max_concurrent=1)
    gate = Gate(CHAT, BATCH, capped, max_num_seqs=100)
    for _ in range(3):
        gate.send(100, tenant="capped")
    for _ in range(2000):
        gate.end(gate.send(100, tenant="chat"))
    gate.core.set_pool("m", "a", PoolSpec(10_000, max_num_seqs=2))
    gate.wait(200)
    gate.started.clear()
    for _ in range(200):
        gate.send(100, tenant="chat")
        gate.send(100)
    assert 3 <= Counter(request.tenant for request in one_at_a_time(gate, 100))["t"] <= 6


def test_a_forecast_that_proves_too_long_does_not_keep_a_newcomer_waiting():
    gate = Gate(TenantPolicy("t"), TenantPolicy("u"), capacity=10**6, max_num_seqs=4)
    first = [gate.send(20, max_tokens=4096) for _ in range(40)]
    for request in first[:4]:
        gate.end(request, output_tokens=10)
    newcomer = gate.send(20, max_tokens=4096, tenant="u")
    gate.end(first[4], output_tokens=10)
    assert newcomer in gate.started


def test_a_request_that_vllm_turned_away_has_cached_nothing_and_tries_another_replica():
    gate = Gate(pools="ab")
    request = gate.send(text("doc", 3000), stream=False)
    busy = gate.started[request].pool
    gate.core.requeue(request, gate.now, busy=True)
    gate.poll()
    assert gate.started[request].pool != busy
    assert gate.core.finish(request, gate.now).cached_tokens == 0
    gate.wait(1)
    assert gate.started[gate.send(text("doc", 3000))].num_cached_tokens == 0


def test_a_stream_that_was_broken_off_has_cached_its_prompt():
    gate = Gate()
    gate.core.finish(gate.send(text("doc", 3000)), gate.now)
    assert gate.started[gate.send(text("doc", 3000))].num_cached_tokens == 2992


def test_a_turn_that_has_grown_much_leaves_the_interactive_room():
    gate = Gate(CHAT, BATCH, capacity=50_000)
    gate.end(gate.send(8000, tenant="chat"))
    gate.send(10_000)
    gate.end(gate.send(text("start", 2000)))
    assert gate.send(text("start", 2000) + text("file", 35_000)) not in gate.started
    assert gate.send(7000, tenant="chat") in gate.started


def test_a_seat_yields_to_a_tenant_that_is_owed_service():
    other = TenantPolicy("u", Priority.BATCH, max_wait_seconds=1000, standing_wait_seconds=1000)
    gate, history = paused_conversation(other)
    cold = gate.send(60_000, tenant="u")
    assert cold not in gate.started
    gate.end(gate.send(history + text("long", 15_000)))
    assert cold in gate.started


def test_a_turn_whose_context_is_gone_waits_like_a_cold_request():
    gate = Gate(BATCH, max_num_seqs=1)
    gate.end(gate.send(text("history", 3000)))
    running, cold = gate.send(10), gate.send(10)
    gate.send(text("history", 3000) + text("next", 10))
    gate.core.forget_cache("a")
    gate.end(running)
    assert cold in gate.started


def test_a_request_near_its_deadline_is_overtaken_no_more():
    gate, history = paused_conversation()
    cold = gate.send(60_000, max_wait_seconds=2)
    for turn in range(7):
        gate.wait(0.25)
        history += text(f"more {turn}", 100)
        gate.end(gate.send(history))
    assert cold in gate.started


def test_in_a_large_fleet_a_request_still_follows_its_prefix_and_all_replicas_fill():
    gate = Gate(BATCH, pools=[f"r{number}" for number in range(40)], max_num_seqs=3)
    homes = [gate.started[gate.send(text(number, 2000))].pool for number in range(40)]
    followers = [gate.send(text(number, 2000) + text("q", 50)) for number in range(40)]
    assert [gate.started[request].pool for request in followers] == homes
    for _ in range(50):
        gate.send(100)
    gate.wait(0.1)
    assert len(gate.started) == 120


@pytest.mark.parametrize("num_tenants", [1, 20])
@pytest.mark.parametrize("is_up", [True, False])
def test_requests_for_a_full_or_dead_replica_hide_none_for_an_idle_one(num_tenants, is_up):
    tenants = [replace(BATCH, name=f"t{number}") for number in range(num_tenants)]
    gate = Gate(*tenants, pools="ab", max_num_seqs=1)
    gate.core.set_available("a", is_up)

    def send_for_adapter():
        for tenant in tenants * 40:
            gate.send(10, tenant=tenant.name, pools=frozenset("a"))

    gate.send(10, tenant="t0", pools=frozenset("b"))
    busy = next(iter(gate.started))
    send_for_adapter()
    base = gate.send(10, tenant=tenants[-1].name)
    send_for_adapter()
    gate.end(busy)
    assert gate.started[base].pool == "b"


def test_a_conversation_keeps_its_seat_when_its_template_drops_earlier_thinking():
    gate, history = paused_conversation()
    rewritten = history[: 60_200 * 4] + text("without thinking", 150)
    assert gate.started[gate.send(rewritten)].num_cached_tokens > 60_000


def test_the_seats_of_many_small_tenants_are_kept_too():
    tenants = [replace(BATCH, name=f"t{number}") for number in range(30)]
    gate = Gate(BATCH, *tenants, capacity=100_000)
    gate.send(100)
    for tenant in tenants:
        gate.end(gate.send(2000, tenant=tenant.name))
    assert gate.send(50_000) not in gate.started
    assert gate.status.limit is Limit.CONVERSATIONS
