"""Fairness inside a tenant, guaranteed shares, and what a request is said to have waited for."""

from collections import Counter
from dataclasses import replace

import pytest

from kvgate.admission import Limit, Priority, QueueLimits, TenantPolicy
from kvgate.outcome import Outcome, Refusal
from tests.admission.gate import Gate, text
from tests.admission.test_order import BATCH, CHAT, one_at_a_time


def served(gate, count, field="member"):
    return Counter(getattr(request, field) for request in one_at_a_time(gate, count))


def test_members_are_served_by_weight_in_tokens():
    gate = Gate(BATCH, max_num_seqs=1)
    for _ in range(150):
        gate.send(100, member="ann", member_weight=3)
        gate.send(300, member="bob")
    assert 88 <= served(gate, 100)["ann"] <= 92


def test_a_person_does_not_wait_behind_a_colleagues_script():
    gate = Gate(BATCH, max_num_seqs=1)
    for _ in range(100):
        gate.send(100, member="script")
    one_at_a_time(gate, 20)
    person = gate.send(100, member="ann")
    assert person in one_at_a_time(gate, 24)[20:]


def test_callers_with_one_request_each_are_served_in_order_of_arrival():
    gate, sent = Gate(BATCH, max_num_seqs=1), []
    for number in range(120):
        sent.append(gate.send(20 + number * 37 % 900, member=f"m{number}"))
        if number >= 30:
            one_at_a_time(gate, 1)
    assert list(gate.started) == sent[: len(gate.started)]


def test_a_stream_of_new_names_does_not_starve_a_member():
    gate = Gate(BATCH, max_num_seqs=1)
    for _ in range(50):
        gate.send(100, member="ann")
    for number in range(110):
        gate.send(100, member=f"m{number}")
        if number >= 10:
            one_at_a_time(gate, 1)
    assert Counter(request.member for request in gate.started)["ann"] >= 6  # of 14 who wait


def test_names_gain_nothing_against_another_tenant():
    gate = Gate(BATCH, replace(BATCH, name="u"), max_num_seqs=1)
    for number in range(100):
        gate.send(100, member=f"m{number}", member_weight=50)
        gate.send(100, tenant="u")
    assert 49 <= served(gate, 100, "tenant")["t"] <= 51


def test_questions_of_different_members_run_with_their_document():
    gate = Gate(BATCH, capacity=8000, max_num_seqs=1)
    gate.send(10)
    for number in range(40):
        prompt = text(f"document {number % 10}", 2000) + text(number, 10)
        gate.send(prompt, member=f"m{number % 7}")
    one_at_a_time(gate, 41)
    assert sum(start.num_cached_tokens < 1900 for start in gate.started.values()) <= 1 + 12


def test_a_cached_prefix_does_not_keep_a_colleague_waiting():
    gate = Gate(BATCH, capacity=4000, max_num_seqs=1)
    for number in range(300):
        gate.send(text("document", 1000) + text(number, 50), member="script")
    person = gate.send(100, member="ann")
    assert person in one_at_a_time(gate, 15)


def test_a_full_queue_sheds_its_heaviest_member():
    gate = Gate(BATCH, max_num_seqs=1, limits=QueueLimits(max_requests=10))
    script = [gate.send(100, member="script") for _ in range(11)]
    with pytest.raises(Refusal):
        gate.core.check_room("t", "m", "script")
    gate.core.check_room("t", "m", "ann")
    gate.send(100, member="ann")
    assert list(gate.refused) == script[-1:]


def test_among_equal_members_the_newest_request_is_shed():
    gate = Gate(BATCH, max_num_seqs=1, limits=QueueLimits(max_requests=3))
    sent = [gate.send(100, member=f"m{number}") for number in range(5)]
    assert list(gate.refused) == sent[-1:]


def test_a_wait_that_is_too_long_for_the_script_is_short_for_a_person():
    gate = Gate(TenantPolicy("t", max_wait_seconds=20), max_num_seqs=1)
    for _ in range(200):
        gate.send(100, member="script")
    for _ in range(6):
        gate.wait(0.5)
        one_at_a_time(gate, 1)
    with pytest.raises(Refusal) as refused:
        gate.send(100, member="script")
    assert refused.value.outcome is Outcome.WAIT_TOO_LONG
    assert 0 < gate.send(100, member="ann").predicted_wait_seconds < 1.5


def test_a_guaranteed_share_holds_across_classes_and_leaves_the_class_its_floor():
    gate = Gate(CHAT, replace(BATCH, min_share=0.2), replace(BATCH, name="u"), max_num_seqs=1)
    for _ in range(200):
        for tenant in "chat", "t", "u":
            gate.send(100, tenant=tenant)
    counts = served(gate, 200, "tenant")
    assert 39 <= counts["t"] <= 44
    assert counts["u"] >= 6


def test_an_unused_share_is_lent_out_and_not_saved_up():
    gate = Gate(CHAT, replace(BATCH, min_share=0.5), max_num_seqs=1)
    for _ in range(100):
        gate.send(100, tenant="chat")
    assert served(gate, 50, "tenant") == {"chat": 50}
    for _ in range(50):
        gate.send(100)
    later = one_at_a_time(gate, 71)[51:71]
    assert 9 <= Counter(request.tenant for request in later)["t"] <= 11


def test_what_a_tenant_borrowed_does_not_count_against_its_share():
    gate = Gate(CHAT, replace(BATCH, min_share=0.5), max_num_seqs=1)
    for _ in range(100):
        gate.send(100)
    one_at_a_time(gate, 50)
    for _ in range(50):
        gate.send(100, tenant="chat")
    assert Counter(request.tenant for request in one_at_a_time(gate, 71)[51:71])["t"] >= 7


def test_a_reload_takes_a_guaranteed_share_away():
    gate = Gate(CHAT, replace(BATCH, min_share=0.5), max_num_seqs=1)
    for _ in range(50):
        gate.send(100, tenant="chat")
        gate.send(100)
    gate.core.configure([CHAT, BATCH], QueueLimits())
    assert served(gate, 40, "tenant")["t"] <= 3


def test_a_guaranteed_tenant_keeps_its_share_of_a_full_queue():
    floor = replace(BATCH, min_share=0.25)
    gate = Gate(CHAT, floor, max_num_seqs=1, limits=QueueLimits(max_requests=20))
    for tenant in ["t"] * 15 + ["chat"] * 40:
        gate.send(100, tenant=tenant)
    assert {each.name: each.num_waiting for each in gate.status.tenants}["t"] == 5


def test_the_first_in_the_queue_is_held_by_the_engine_and_the_rest_by_those_ahead():
    gate = Gate(BATCH, capacity=1000)
    running, first, second = (gate.send(700) for _ in range(3))
    gate.wait(2)
    gate.end(running)
    gate.wait(3)
    gate.end(first)
    assert running.held_seconds == {}
    assert first.held_seconds == {Limit.KV_CACHE: pytest.approx(2)}
    assert second.held_seconds == {Limit.KV_CACHE: pytest.approx(3)}


def test_time_at_a_tenants_cap_and_without_a_replica_is_told_apart():
    gate = Gate(TenantPolicy("t", Priority.STANDARD, max_concurrent=1))
    running, capped = gate.send(10), gate.send(10)
    gate.wait(2)
    gate.core.set_available("a", False)
    gate.end(running)
    gate.wait(3)
    gate.core.set_available("a", True)
    gate.poll()
    assert capped in gate.started
    assert capped.held_seconds == pytest.approx({Limit.TENANT: 2, Limit.NO_REPLICA: 3})
