import pytest

from kvgate_loadtest.words import filler
from kvgate_loadtest.workloads import (
    WORKLOADS,
    Conversation,
    Sizes,
    Span,
    Turn,
    build,
    shape_of,
)


def totals(conversations):
    turns = [turn for conversation in conversations for turn in conversation.turns]
    prompt_tokens = sum(span.num_tokens for turn in turns for span in turn.spans)
    return len(turns), prompt_tokens, sum(turn.num_output_tokens for turn in turns)


# Published figures rest on these draws: (requests, new prompt tokens, output tokens) at seed 1.
PUBLISHED = {
    "light": (102, 98353, 15423),
    "overload": (944, 945368, 138117),
    "shifting": (617, 887605, 157769),
    "neighbour": (255, 375054, 62135),
    "reasoning": (150, 83906, 153084),
    "documents": (320, 1612800, 10856),
    "agents": (288, 202323, 9963),
    "platform": (350, 317624, 83238),
    **dict.fromkeys(("closed", "ramped", "gather"), (400, 395038, 56130)),
    "colleagues": (440, 423768, 60649),
    "long_prompts": (78, 175683, 8754),
    "summaries": (60, 177688, 33317),
    "surge": (102, 94865, 113691),
    "latecomers": (82, 78087, 111389),
    "h100_light": (105, 102582, 15743),
    "h100_overload": (1639, 1636341, 237047),
    "h100_closed": (520, 510062, 114273),
    "h100_reasoning": (600, 330388, 587549),
    "h100_documents": (360, 3614400, 12454),
    "h100_agents": (220, 742083, 14954),
    "h100_neighbour": (151, 680613, 22746),
    "h100_platform": (821, 1246291, 298517),
    "h100_long_prompts": (124, 318019, 27882),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_draws_behind_published_figures_do_not_change(name):
    assert totals(build(name)) == PUBLISHED[name]
    assert totals(build(name, seed=2)) != PUBLISHED[name]


@pytest.mark.parametrize("name", WORKLOADS)
def test_length_multipliers_scale_lengths_and_keep_answers_under_their_limits(name):
    count, prompt_tokens, output_tokens = PUBLISHED[name]
    scaled = build(name, sizes=Sizes(prompt=2, answer=4))
    assert totals(scaled) == (count, 2 * prompt_tokens, 4 * output_tokens)
    turns = [turn for conversation in scaled for turn in conversation.turns if turn.max_tokens]
    assert all(turn.num_output_tokens <= turn.max_tokens for turn in turns)


def test_load_duration_and_pause_scale_rates_counts_and_times():
    chats = build("overload", sizes=Sizes(load=4, duration=0.5))
    assert len(chats) == pytest.approx(16 * 4 * 30, rel=0.05)
    assert 29 < max(chat.start_seconds for chat in chats) < 30
    agents = build("agents", sizes=Sizes(load=0.5, pause=100))
    assert len(agents) == 18
    assert all(10 <= turn.pause_seconds <= 60 for agent in agents for turn in agent.turns)


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf")])
def test_a_multiplier_must_be_a_positive_number(value):
    with pytest.raises(ValueError, match="load multiplier"):
        Sizes(load=value)


def test_the_shape_counts_history_and_what_repeats_from_the_first_token():
    system, shared = Span(0, 100), Span(1, 50)
    turns = (Turn((shared,), 10, None), Turn((Span(2, 40),), 30, None))
    moved = Turn((Span(3, 50), shared), 5, None)  # the same text later in a prompt is no prefix
    shape = shape_of([Conversation("a", 0, turns, system), Conversation("a", 0, (moved,), system)])
    assert (shape.prompt_tokens.longest, shape.longest_request_tokens) == (200, 230)
    assert shape.shared_share == round((160 + 100) / (150 + 200 + 200), 3)


def test_a_shorter_filler_is_a_prefix_of_a_longer_one_with_the_same_seed():
    assert filler("a", 50).startswith(filler("a", 20))
    assert not filler("b", 50).startswith(filler("a", 20))
