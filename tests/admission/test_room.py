"""What fits: the ledger, the forecast and vLLM's corrections."""

import pytest

from kvgate.admission import Limit, PoolSpec, Reading, Sizing, Usage
from tests.admission.gate import Gate, text


def test_a_burst_between_scrapes_cannot_overfill_the_cache():
    gate = Gate(capacity=100_000)
    gate.observe(Reading(kv_usage=0.0))
    for _ in range(50):
        gate.send(10_000)
    assert len(gate.started) == 9
    assert gate.status.limit is Limit.KV_CACHE


def test_a_shared_prefix_is_counted_once():
    gate = Gate()
    for question in range(20):
        gate.send(text("doc", 8000) + text(question, 16))
    assert len(gate.started) == 20
    assert gate.pool.reserved_tokens == 8000 + 20 * 16


@pytest.mark.parametrize(
    ("spec", "options"), [({"prefix_caching": False}, {}), ({}, {"reads_cache": False})]
)
def test_nothing_is_shared_where_vllm_shares_nothing(spec, options):
    gate = Gate(**spec)
    for _ in range(3):
        gate.send(text("doc", 6000), **options)
    assert len(gate.started) == 1


def test_an_idle_cached_prefix_takes_room_again():
    gate = Gate()
    gate.end(gate.send(text("doc", 4000)))
    gate.wait(10)
    gate.send(5990)
    again = gate.send(text("doc", 4000) + text("q", 100))
    assert again not in gate.started


def test_an_empty_pool_takes_any_request():
    gate = Gate()
    assert gate.send([text(i, 9000) for i in range(4)], max_tokens=1000, n=8) in gate.started


def test_a_huge_limit_does_not_idle_the_engine():
    gate = Gate(capacity=65_536)
    for _ in range(200):
        gate.send(500, max_tokens=128_000)
    assert 20 <= len(gate.started) <= 65  # half the cache is left for answers


def test_short_answers_once_learned_let_the_cache_fill():
    gate = Gate(capacity=65_536)
    gate.teach(50)
    for _ in range(200):
        gate.send(500, max_tokens=128_000)
    assert len(gate.started) >= 100


def test_forced_output_is_reserved_whole_whatever_was_learned():
    gate = Gate()
    gate.teach(5)
    for _ in range(10):
        gate.send(100, max_tokens=3000, forced_output=True)
    assert len(gate.started) == 3


def test_the_peak_and_not_the_sum_must_fit():
    gate = Gate()
    gate.send(100, max_tokens=8000, forced_output=True)
    assert gate.send(6000, max_tokens=100, forced_output=True) in gate.started


def test_choices_share_their_prompt_and_multiply_their_answers():
    gate = Gate()
    gate.send(4000, max_tokens=1000, n=4, forced_output=True)
    assert gate.send(500, max_tokens=1000, forced_output=True) in gate.started
    assert gate.send(500, max_tokens=1000, forced_output=True) not in gate.started


def test_a_stopped_stream_is_charged_its_own_tokens_once_its_prompt_is_computed():
    gate = Gate()
    begun, waiting = gate.send(100, max_tokens=5000), gate.send(100, max_tokens=5000, stream=False)
    begun.num_output_tokens = 532
    assert gate.core.finish(begun, gate.now) == Usage(100, 532, 0, is_estimate=True)
    assert gate.core.finish(waiting, gate.now) == Usage(0, 0, 0)


def test_a_plain_request_advances_by_the_token_counter():
    gate = Gate()
    gate.observe(Reading(num_running=2, generation_tokens_total=0, prompt_tokens_total=0))
    requests = [gate.send(100, max_tokens=5000, stream=False) for _ in range(2)]
    for second in range(1, 4):
        gate.wait(1)
        counters = {"generation_tokens_total": 200 * second, "prompt_tokens_total": 200}
        gate.observe(Reading(num_running=2, **counters))
    # The first tokens are dated to the middle of the first second.
    assert gate.core.finish(requests[0], gate.now).output_tokens == 250


def test_load_that_is_not_ours_is_subtracted_until_the_reading_is_stale():
    gate = Gate()
    gate.observe(Reading(kv_usage=0.9))
    request = gate.send(2000)
    assert request not in gate.started
    assert gate.pool.foreign_tokens == 9000
    gate.wait(6)
    assert request in gate.started


def test_a_lagging_gauge_does_not_count_our_own_load_twice():
    gate = Gate()
    gate.end(gate.send(8000))
    gate.observe(Reading(kv_usage=0.8))
    assert gate.pool.foreign_tokens == 0


def test_a_missing_gauge_is_unknown_and_not_zero():
    gate = Gate()
    gate.observe(Reading(num_running=0))
    assert gate.pool.observed_tokens is None


def test_preemptions_widen_the_margin_within_a_bound_and_calm_narrows_it():
    gate = Gate()
    gate.observe(Reading(preemptions_total=0))
    gate.observe(Reading(preemptions_total=1000))
    gate.send(4000)
    assert gate.send(2000) in gate.started
    last = gate.send(600)
    assert last not in gate.started
    gate.wait(15)
    gate.observe(Reading(preemptions_total=1000))
    assert last in gate.started


def observe_a_level(gate, seconds, tokens_per_second, kv_usage=0.05):
    for second in range(seconds):
        gate.wait(1)
        total = 4 * tokens_per_second * second
        reading = Reading(kv_usage, num_running=4, num_waiting=9, generation_tokens_total=total)
        gate.observe(reading)


def test_a_sequence_cap_is_learned_and_forgotten_when_it_proves_wrong():
    gate = Gate()
    observe_a_level(gate, 5, tokens_per_second=40)
    assert gate.pool.max_num_seqs == 4
    gate.observe(Reading(0.05, num_running=4, num_waiting=0))
    for _ in range(10):
        gate.send(10)
    assert len(gate.started) == 5
    assert gate.status.limit is Limit.SEQUENCES
    gate.observe(Reading(0.05, num_running=5, num_waiting=0))
    assert len(gate.started) == 10


def test_a_cap_that_is_not_seen_again_lapses():
    gate = Gate()
    observe_a_level(gate, 5, tokens_per_second=40)
    gate.wait(31)
    gate.observe(Reading(0.05, num_running=3, num_waiting=0))
    assert gate.pool.max_num_seqs is None


@pytest.mark.parametrize(("tokens_per_second", "kv_usage"), [(2, 0.05), (40, 0.99)])
def test_a_long_prefill_or_a_full_cache_is_not_taken_for_a_cap(tokens_per_second, kv_usage):
    gate = Gate()
    observe_a_level(gate, 5, tokens_per_second, kv_usage)
    assert gate.pool.max_num_seqs is None


def test_without_a_capacity_the_stated_cap_holds():
    gate = Gate(capacity=None, max_num_seqs=3)
    for _ in range(5):
        gate.send(50_000)
    assert len(gate.started) == 3


def test_long_prompts_are_fed_as_the_engine_takes_them():
    gate = Gate(capacity=10**6)
    requests = [gate.send(30_000, stream=False) for _ in range(3)]
    assert list(gate.started) == requests[:1]
    assert gate.status.limit is Limit.PREFILL
    gate.observe(Reading(prompt_tokens_total=0))
    gate.wait(0.2)
    gate.observe(Reading(prompt_tokens_total=30_000))
    assert requests[1] in gate.started


def test_feeding_stops_while_vllm_leaves_our_requests_waiting():
    gate = Gate(capacity=10**6)
    for _ in range(100):
        gate.send(2000, stream=False)
    for _ in range(25):
        gate.observe(Reading(num_running=1, num_waiting=len(gate.started) - 1))
        gate.wait(0.2)
    assert len(gate.started) < 10


def test_a_restart_clears_the_prefix_index():
    gate = Gate()
    gate.end(gate.send(text("doc", 1000)))
    gate.core.forget_cache("a")
    assert gate.started[gate.send(text("doc", 1000))].num_cached_tokens == 0


def test_a_release_goes_to_the_pool_that_was_removed_and_only_once():
    gate = Gate()
    old = gate.send(1600)
    gate.core.remove_pool("a")
    gate.core.set_pool("m", "a", PoolSpec(10_000))
    gate.send(320)
    assert gate.end(old).prompt_tokens == 1600
    assert gate.end(old) == Usage(0, 0, 0)
    assert gate.pool.reserved_tokens == 320


def test_one_huge_prompt_leaves_the_rest_of_the_cache_to_chats():
    gate = Gate(capacity=150_000)
    gate.send(100_000, max_tokens=31_000)
    for _ in range(10):
        gate.send(900, max_tokens=4096)
    assert len(gate.started) == 11


def test_a_huge_prompt_starts_beside_a_few_chats():
    gate = Gate(capacity=65_536)
    for _ in range(5):
        gate.send(700, max_tokens=4096)
    assert gate.send(40_000, max_tokens=25_000) in gate.started


@pytest.mark.parametrize("num_deferred", [2, None], ids=["told", "older vLLM"])
def test_requests_that_wait_for_a_lora_slot_are_not_taken_for_a_cap(num_deferred):
    gate = Gate(capacity=10**6)
    for stream in [False] * 2 + [True] * 9:
        gate.send(10, stream=stream)
    for second in range(10):
        gate.wait(1)
        gate.observe(Reading(0.001, 9, 2, 0, 360 * second, num_deferred=num_deferred))
    assert gate.pool.max_num_seqs is None
    assert gate.send(10) in gate.started


def test_answers_of_one_token_are_not_taken_for_a_cap_of_one():
    gate = Gate()
    for second in range(20):
        for _ in range(20):
            gate.end(gate.send(10))
        gate.wait(1)
        gate.observe(Reading(0.01, 1, 6, generation_tokens_total=20 * second))
    assert gate.pool.max_num_seqs is None


def test_more_is_sent_past_a_learned_cap_while_vllms_own_queue_runs_dry():
    gate = Gate()
    observe_a_level(gate, 5, tokens_per_second=40)
    gate.observe(Reading(0.05, num_running=4, num_waiting=0))
    for _ in range(30):
        gate.send(10)
    for _ in range(3):
        gate.observe(Reading(0.05, num_running=3, num_waiting=0))
    assert len(gate.started) == 12


def test_embeddings_show_how_fast_the_engine_is_so_that_batches_overlap():
    gate = Gate(capacity=None)
    for _ in range(10):
        batch = gate.send([text(i, 200) for i in range(100)], max_tokens=0, stream=False)
        gate.wait(0.04)
        gate.end(batch, output_tokens=0)
    for _ in range(3):
        gate.send([text(i, 200) for i in range(100)], max_tokens=0, stream=False)
    assert len(gate.started) == 13


@pytest.mark.parametrize(("sizing", "starts"), [(Sizing.EXACT, True), (Sizing.STATED, False)])
def test_room_that_the_gauge_shows_is_used_unless_the_size_was_stated(sizing, starts):
    gate = Gate(sizing=sizing)
    gate.send(8000)
    waiter = gate.send(4000)
    for _ in range(2):
        gate.observe(Reading(kv_usage=0.3, num_running=1, num_waiting=0))
    assert (waiter in gate.started) is starts


def test_what_our_own_requests_take_beyond_the_ledger_is_not_called_foreign_and_leaves_with_them():
    gate = Gate()
    request = gate.send(1600)
    gate.observe(Reading(kv_usage=0.9, num_running=1, num_waiting=0))
    assert (gate.pool.reserved_tokens, gate.pool.foreign_tokens) == (9000, 0)
    waiter = gate.send(2000)
    assert waiter not in gate.started
    gate.end(request)
    assert waiter in gate.started


def test_stating_the_size_on_a_reload_keeps_what_is_running_in_the_ledger():
    gate = Gate(sizing=Sizing.LEARNED, room_per_token=2.0)
    gate.send(1600)
    assert gate.pool.reserved_tokens == 3200
    gate.core.set_pool("m", "a", PoolSpec(20_000, sizing=Sizing.STATED))
    assert (gate.pool.capacity_tokens, gate.pool.reserved_tokens) == (20_000, 1600)


def test_nothing_starts_beside_a_disowned_request_until_the_gauge_can_show_it():
    gate = Gate()
    lost, waiter = gate.send(6000), gate.send(text("other", 6000))
    gate.core.disown(lost, gate.now)
    gate.core.finish(lost, gate.now)
    for _ in range(2):
        gate.wait(0.7)
        gate.observe(Reading(kv_usage=0.6, num_running=1, num_waiting=0))
    assert waiter not in gate.started
    gate.observe(Reading(kv_usage=0.0, num_running=0, num_waiting=0))
    assert waiter in gate.started
