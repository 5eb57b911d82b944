"""Long prompts that go to vLLM in slices."""

from dataclasses import replace
from itertools import pairwise

import pytest

from kvgate.admission import Priority, Sizing, TenantPolicy, Usage
from kvgate.admission.engine.slices import MAX_SLICES, PAUSE_SECONDS
from tests.admission.gate import Gate, text

CHAT = TenantPolicy("chat", Priority.INTERACTIVE, max_wait_seconds=1000)
AGENTS = TenantPolicy("t", max_wait_seconds=1000, standing_wait_seconds=1000)
LONG = text("long", 100_000)


def among_chats(chat=CHAT, capacity=10**7, **spec):
    gate = Gate(chat, AGENTS, capacity=capacity, **spec)
    for _ in range(3):
        gate.send(10, 1000, "chat")
    gate.learn_steps(0.0072)
    return gate


def send_long(gate, prompt=LONG, **options):
    return gate.send(prompt, **{"max_tokens": 100, "exact_ids": True, **options})


def answer_slice(gate, cached_tokens):
    piece = gate.slices[-1]
    gate.core.sliced(piece.request, gate.now, Usage(piece.num_tokens, 1, cached_tokens))
    gate.poll()
    gate.wait(0.5)


def feed(gate, request, already_cached=0):
    """Answer slices as vLLM would, until the request itself is sent."""
    while request not in gate.started:
        before = gate.slices[-2].num_tokens - 1 if len(gate.slices) > 1 else 0
        answer_slice(gate, min(max(before, already_cached), gate.slices[-1].num_tokens - 1))
    return gate.started[request]


def test_slices_end_after_a_block_and_shrink_as_attention_grows():
    gate = among_chats(block_size=64)
    feed(gate, send_long(gate))
    ends = [0, *(piece.num_tokens for piece in gate.slices)]
    sizes = [after - before for before, after in pairwise(ends)]
    assert all(end % 64 == 1 for end in ends[1:])
    assert sizes[0] > 2 * sizes[-1] >= 100_000 - ends[-1] > 0


def test_their_number_is_bounded():
    gate = among_chats()
    feed(gate, send_long(gate, text("huge", 10**6)))
    assert MAX_SLICES / 2 < len(gate.slices) <= 1.05 * MAX_SLICES


@pytest.mark.parametrize("already_cached", [0, 1600, 48_000])
def test_the_charge_is_for_what_was_cached_before_the_slices(already_cached):
    gate = among_chats()
    request = send_long(gate)
    assert feed(gate, request, already_cached).max_cached_tokens == already_cached
    charged = gate.core.finish(request, gate.now, Usage(100_000, 7, 99_000))
    assert charged == Usage(100_000, 7, already_cached)


def test_its_room_is_held_from_the_first_slice_until_its_client_leaves():
    gate = among_chats(capacity=150_000)
    request = send_long(gate)
    other = gate.send(60_000)
    for cached in (0, gate.slices[0].num_tokens - 1):
        answer_slice(gate, cached)
    assert gate.pool.reserved_tokens > 100_000
    assert other not in gate.started
    gate.core.finish(request, gate.now)
    count = len(gate.slices)
    answer_slice(gate, 0)
    assert other in gate.started
    assert len(gate.slices) == count


def test_short_requests_start_beside_it_and_a_second_long_one_waits():
    gate = among_chats()
    first, second = send_long(gate), send_long(gate, text("second", 100_000))
    short = gate.send(500)
    gate.wait(0.1)
    assert short in gate.started
    feed(gate, first)
    assert {piece.request for piece in gate.slices[:-1]} == {first}
    assert gate.slices[-1].request is second


@pytest.mark.parametrize("leaves", [False, True])
def test_a_question_on_the_same_document_waits_for_the_slices_or_takes_them_over(leaves):
    gate = among_chats()
    first, second = send_long(gate), send_long(gate, LONG + text("question", 50))
    answer_slice(gate, 0)
    assert second not in gate.started
    assert gate.send(500) in gate.started
    if leaves:
        gate.core.finish(first, gate.now)
        gate.wait(0.5)
        assert gate.slices[-1].request is second
        assert gate.slices[-1].num_tokens < 20_000
    else:
        feed(gate, first)
        assert second in gate.started


@pytest.mark.parametrize(
    "options", [{"exact_ids": False}, {"reads_cache": False}, {"max_tokens": 0}, {"shadow": True}]
)
def test_a_prompt_that_could_not_find_its_slices_goes_whole(options):
    gate = among_chats()
    assert send_long(gate, **options) in gate.started


def test_without_a_prefix_cache_it_goes_whole():
    gate = among_chats(prefix_caching=False)
    assert send_long(gate) in gate.started


def test_with_nobody_to_suffer_it_goes_whole():
    gate = among_chats()
    for request in list(gate.started):
        gate.end(request)
    gate.wait(60)
    assert send_long(gate) in gate.started


def test_a_backlog_ends_the_slices_unless_someone_has_a_promise():
    for priority, goes_whole in (Priority.STANDARD, True), (Priority.INTERACTIVE, False):
        gate = among_chats(replace(CHAT, priority=priority))
        request = send_long(gate)
        send_long(gate, text("second", 100_000))
        gate.wait(1.5)
        answer_slice(gate, 0)
        assert (request in gate.started) is goes_whole


@pytest.mark.parametrize("fault", ["error", "reported miss", "silent miss", "other ids"])
def test_after_a_fault_prompts_go_whole_for_a_while(fault):
    gate = among_chats()
    request = send_long(gate)
    if fault == "error":
        gate.core.sliced(request, gate.now, None)
        gate.poll()
    elif fault == "other ids":
        feed(gate, request)
    else:
        while request not in gate.started:
            answer_slice(gate, 0 if fault == "reported miss" else None)
        assert len(gate.slices) <= 12
    assert request in gate.started
    gate.core.finish(request, gate.now, Usage(100_000, 1, 0))
    gate.wait(10)
    assert send_long(gate, text("next", 100_000)) in gate.started
    gate.wait(PAUSE_SECONDS)
    assert send_long(gate, text("later", 100_000)) not in gate.started


def test_hits_that_only_the_counter_shows_keep_the_slices_going():
    gate = among_chats()
    request = send_long(gate)
    while request not in gate.started:
        gate.decode(5, 0.0072, hits=gate.slices[-2].num_tokens if gate.slices[1:] else 0)
        answer_slice(gate, None)
    assert gate.slices[-1].num_tokens > 90_000
    assert gate.started[request].max_cached_tokens == 0


@pytest.mark.parametrize("is_reported", [True, False])
def test_a_prompt_that_is_in_a_second_tier_takes_few_slices_and_no_pace(is_reported):
    gate = among_chats()
    request = send_long(gate)
    while request not in gate.started:
        piece = gate.slices[-1]
        cached = piece.num_tokens - 1 if is_reported else None
        gate.decode(4, 0.0072, hits=gate.slices[-2].num_tokens if gate.slices[1:] else 0)
        gate.core.sliced(request, gate.now, Usage(piece.num_tokens, 1, cached))
        gate.poll()
        while gate.slices[-1] is piece and request not in gate.started:
            gate.wait(0.01)
    assert gate.slices[-1].num_tokens > 80_000
    assert len(gate.slices) <= 15


def test_the_states_that_slices_leave_take_no_more_room_than_the_prompt():
    gate = among_chats(sizing=Sizing.LEARNED, state_room=10_000)
    feed(gate, send_long(gate))
    assert 5 <= len(gate.slices) <= 11
