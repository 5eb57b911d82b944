import pytest

from kvgate.api import Api, OutputLimit, check_window
from kvgate.outcome import Outcome, Refusal
from tests.api.helpers import demand_of


def check(prompt, asked=None, *, api=Api.CHAT, exact=True, clamp=False, cap=None):
    return check_window(
        demand_of(api, max_tokens=asked),
        longest_prompt_tokens=prompt,
        exact=exact,
        window=1000,
        clamp=clamp,
        max_output_tokens=cap,
    )


def overflow(*args, **options):
    with pytest.raises(Refusal) as raised:
        check(*args, **options)
    assert raised.value.outcome is Outcome.CONTEXT_LENGTH_EXCEEDED
    return raised.value.message


def test_an_exact_fit_passes_and_one_more_is_refused_with_every_figure():
    assert check(900, 100) == OutputLimit(100)
    assert overflow(900, 101) == (
        "This model's maximum context length is 1000 tokens. The request needs 1001 (900 prompt, "
        "101 output). Shorten the prompt, or set `max_tokens` to at most 100."
    )


def test_clamping_lowers_the_limit_but_cannot_save_a_full_window():
    assert check(900, 1000, clamp=True) == OutputLimit(100, lowered=True)
    assert "1000 prompt" in overflow(1000, 5, clamp=True)


def test_an_omitted_limit_fails_only_when_the_prompt_fills_the_window():
    assert check(999) == OutputLimit(1)
    assert check(990, api=Api.COMPLETIONS) == OutputLimit(10)
    assert "1000 tokens" in overflow(1000)


def test_the_cap_lowers_or_supplies_the_limit_before_the_window_is_checked():
    assert check(100, 5000, cap=50) == OutputLimit(50, lowered=True)
    assert check(100, 50, cap=50) == OutputLimit(50)
    assert check(100, cap=50) == OutputLimit(50, lowered=True)
    assert check(980, cap=50) == OutputLimit(20, lowered=True)


def test_the_cap_does_not_raise_the_default_of_text_completions():
    assert check(100, api=Api.COMPLETIONS, cap=50) == OutputLimit(16)
    assert check(100, api=Api.COMPLETIONS, cap=8) == OutputLimit(8, lowered=True)


def test_an_estimate_neither_refuses_nor_shortens():
    assert check(5000, 500, exact=False) == OutputLimit(1)
    assert check(900, 500, exact=False, clamp=True) == OutputLimit(100)
    assert check(900, 500, exact=False, cap=300) == OutputLimit(300, lowered=True)
    assert check(900, 9000, exact=False, clamp=True) == OutputLimit(999, lowered=True)


def test_an_embedding_may_fill_the_window():
    assert check(1000, api=Api.EMBEDDINGS, cap=50) == OutputLimit(0)
    assert "1001 tokens" in overflow(1001, api=Api.EMBEDDINGS)


def test_the_messages_api_overflows_in_anthropics_words():
    assert "exceed context limit: 900 + 200 > 1000" in overflow(900, 200, api=Api.MESSAGES)
    assert overflow(1200, 1, api=Api.MESSAGES).startswith("prompt is too long: 1200 tokens > ")
