import random

import numpy as np
import pytest

from kvgate.admission.lengths import PRIOR_MEDIAN_TOKENS, AnswerLengths, survival


def show(lengths, answers, ended=True):
    for length in answers:
        lengths.started()
        lengths.advanced(0, length)
        if ended:
            lengths.ended(length)
    lengths.update()


def log_normal(median, count):
    rng = random.Random(1)
    return [median * rng.lognormvariate(0, 0.5) for _ in range(count)]


def test_it_starts_from_the_prior_capped_by_the_limit():
    assert AnswerLengths().typical_tokens(10**6) == pytest.approx(PRIOR_MEDIAN_TOKENS, rel=0.02)
    assert AnswerLengths().typical_tokens(100) == 100


@pytest.mark.parametrize("median", [20, 300, 8000])
def test_it_learns_the_median(median):
    lengths = AnswerLengths()
    show(lengths, log_normal(median, 300))
    assert lengths.typical_tokens(10**6) == pytest.approx(median, rel=0.15)


def test_answers_that_are_still_running_keep_the_early_ones_from_misleading():
    lengths = AnswerLengths()
    show(lengths, [50] * 10)
    show(lengths, [400] * 40, ended=False)
    assert lengths.typical_tokens(10**6) > 400


def test_an_answer_that_has_outlived_the_short_ones_is_expected_to_be_a_long_one():
    lengths = AnswerLengths()
    show(lengths, ([20] * 9 + [2000]) * 20)
    new, old = survival([lengths] * 2, np.array([[0.0], [100.0]]), np.array([0, 500.0]))[:, 1]
    assert new < 0.25
    assert old > 0.9


def test_answers_that_stop_ending_show_a_change_before_any_has_ended():
    lengths = AnswerLengths()
    show(lengths, log_normal(100, 1000))
    show(lengths, [200] * 20, ended=False)
    assert lengths.typical_tokens(10**6) > 200


def test_it_follows_a_change_of_workload():
    lengths = AnswerLengths()
    show(lengths, log_normal(100, 1000))
    show(lengths, log_normal(1000, 200))
    assert lengths.typical_tokens(10**6) > 700
