import random
from array import array

import pytest

from kvgate_loadtest.sim.cost import H100_SPEED, answer_tokens, step_seconds
from kvgate_loadtest.sim.engine import Engine, EngineConfig, output_tokens


def prompt(first, count):
    return array("I", range(first, first + count)).tobytes()


def small(usable_blocks=8, **changes):
    """Blocks of four tokens, and a window as large as the cache."""
    sizes = {"num_blocks": usable_blocks + 1, "block_size": 4, "max_model_len": usable_blocks * 4}
    return Engine(EngineConfig(**sizes | changes))


def step(engine):
    engine.schedule()
    return engine.complete()


def finish(engine):
    """Each sequence's last output, in order of finishing."""
    last = {}
    while engine.has_work:
        last |= {output.request_id: output for output in step(engine) if output.finished}
    return last


def cached_tokens(engine, tokens, **options):
    engine.add("probe", tokens, 1, **options)
    return finish(engine)["probe"].num_cached_tokens


def test_a_step_is_its_matrix_products_and_then_its_attention():
    def on_an_h100(chunks):
        return step_seconds(chunks) / H100_SPEED

    assert on_an_h100([(1000, 1)] * 10) == pytest.approx(7.2e-3 + 10_000 * 52e-9)
    mixed = 2010 * 23.9e-6 + 10_000 * 52e-9 + 2000 * 2000 * 0.85e-9
    assert on_an_h100([(1000, 2000), *[(1000, 1)] * 10]) == pytest.approx(mixed)


def test_speed_divides_the_step_time():
    engine = small(speed=4)
    engine.add("a", prompt(0, 10), 1)
    assert engine.schedule() == pytest.approx(step_seconds([(0, 10)]) / 4)


def test_an_answer_ends_at_its_seed_or_at_a_draw_fixed_by_its_prompt():
    assert answer_tokens([1], seed=7, min_tokens=0) == 7
    assert answer_tokens([1], seed=7, min_tokens=9) == 9
    draws = [answer_tokens([token], seed=None, min_tokens=0) for token in range(1001)]
    assert draws[5] == answer_tokens([5], seed=None, min_tokens=0)
    assert 105 < sorted(draws)[500] < 135


def test_a_long_prompt_is_prefilled_in_chunks_beside_running_decodes():
    engine = small(max_num_batched_tokens=8)
    engine.add("old", prompt(0, 2), 9)
    step(engine)
    engine.add("new", prompt(100, 15), 1)
    served = [[output.request_id for output in step(engine)] for _ in range(3)]
    assert served == [["old"], ["old"], ["old", "new"]]  # 7 + 7 + 1 tokens


def test_a_queue_head_whose_whole_prompt_does_not_fit_blocks_all_behind_it():
    engine = small(max_num_batched_tokens=20)
    for name, first, length in (("a", 0, 17), ("large", 100, 16), ("tiny", 200, 1)):
        engine.add(name, prompt(first, length), 2)
    assert [output.request_id for output in step(engine)] == ["a"]
    assert engine.stats().num_waiting == 2


def test_the_sequence_cap_holds_with_blocks_to_spare():
    engine = small(max_num_seqs=2)
    for index in range(3):
        engine.add(index, prompt(index * 10, 1), 2)
    assert len(step(engine)) == 2


def test_sequences_admitted_in_one_step_share_their_prefix():
    engine = small()
    engine.add("a", prompt(0, 9), 2)
    engine.add("b", prompt(0, 9), 2)
    assert [output.num_cached_tokens for output in step(engine)] == [0, 8]
    assert engine.stats().kv_usage == 4 / 8


def test_the_last_prompt_token_is_always_computed():
    engine = small()
    assert [cached_tokens(engine, prompt(0, 12)) for _ in range(2)] == [0, 8]


def test_a_next_turn_hits_the_generated_tokens():
    engine = small()
    engine.add("turn", prompt(0, 6), 11)
    finish(engine)
    assert engine.stats().kv_usage == 0
    assert cached_tokens(engine, prompt(0, 6) + output_tokens(11) + prompt(50, 4)) == 16


def test_nothing_is_shared_across_salts_or_with_caching_off():
    salted, off = small(), small(prefix_caching=False)
    hits = [cached_tokens(salted, prompt(0, 9), cache_salt=salt) for salt in "aba"]
    assert hits == [0, 0, 8]
    assert [cached_tokens(off, prompt(0, 9)) for _ in range(2)] == [0, 0]


def test_eviction_takes_blank_blocks_then_the_tail_of_the_oldest_prompt():
    engine = small()
    cached_tokens(engine, prompt(0, 13))  # leaves three cached blocks
    cached_tokens(engine, prompt(100, 9))  # leaves two, and three blank ones
    cached_tokens(engine, prompt(200, 16))  # needs four
    assert cached_tokens(engine, prompt(0, 13)) == 8


def test_a_hit_on_idle_blocks_takes_capacity():
    engine = small()
    cached_tokens(engine, prompt(0, 17))
    engine.add("other", prompt(100, 13), 2)
    engine.add("again", prompt(0, 17), 2)
    assert [output.request_id for output in step(engine)] == ["other"]


def test_growth_preempts_the_newest_which_resumes_first_and_keeps_its_tokens():
    engine = small()
    engine.add("old", prompt(0, 12), 12)
    engine.add("new", prompt(100, 12), 12)
    outputs = step(engine)
    engine.add("late", prompt(200, 12), 12)
    while engine.has_work:
        outputs += step(engine)
    assert [output.request_id for output in outputs if output.finished] == ["old", "new", "late"]
    assert [o.num_output_tokens for o in outputs if o.request_id == "new"] == [*range(1, 13)]
    stats = engine.stats()
    assert stats.preemptions_total > 0
    assert (stats.prompt_tokens_total, stats.prefix_hits_total) == (36, 0)


def test_an_abort_during_a_step_frees_the_blocks_and_gives_no_output():
    engine = small()
    engine.add("a", prompt(0, 9), 5)
    engine.schedule()
    engine.abort("a")
    assert engine.complete() == []
    assert (engine.has_work, engine.stats().kv_usage) == (False, 0)


def test_an_answer_stops_at_the_window():
    engine = small()
    engine.add("a", prompt(0, 30), 100)
    assert finish(engine)["a"].num_output_tokens == 2


def test_impossible_requests_and_sizes_are_refused():
    engine = small()
    engine.add("a", prompt(0, 1), 1)
    with pytest.raises(ValueError, match="already"):
        engine.add("a", prompt(0, 1), 1)
    with pytest.raises(ValueError, match="1 to 31 tokens, not 32"):
        engine.add("b", prompt(0, 32), 1)
    with pytest.raises(ValueError, match="the cache's 32 tokens"):
        small(max_model_len=33)


@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_ends_with_whole_answers_and_an_empty_pool(seed):
    draws = random.Random(seed)
    block_size = draws.choice([1, 2, 4, 16])
    engine = Engine(
        EngineConfig(
            num_blocks=96 // block_size + 1,
            block_size=block_size,
            max_num_batched_tokens=draws.choice([3, 16, 64]),
            max_model_len=96,
        )
    )
    wanted, got = {}, {}
    for name in range(150):
        wanted[name] = draws.randint(1, 40)
        engine.add(name, prompt(draws.randrange(3) * 100, draws.randint(1, 50)), wanted[name])
        for _ in range(draws.randrange(12)):
            engine.schedule()
            if draws.random() < 0.05 and (leaver := draws.randint(0, name)) not in got:
                engine.abort(leaver)
                wanted.pop(leaver, None)
            got |= {output.request_id: output for output in engine.complete() if output.finished}
            assert 0 <= engine.stats().kv_usage <= 1
    got |= finish(engine)
    assert {name: output.num_output_tokens for name, output in got.items()} == wanted
    assert engine.stats().kv_usage == 0
