"""What the rig's model says, with a tokenizer whose tokens are characters."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

SOURCE = Path(__file__).parents[2] / "loadtest/rig/stand_in_model.py"
END = "\0"
TOKENIZER = SimpleNamespace(
    encode=lambda text, add_special_tokens: list(map(ord, text)),
    decode=lambda ids: "".join(map(chr, ids)),
    eos_token_id=ord(END),
)
MODEL = runpy.run_path(str(SOURCE))["StandInModel"](TOKENIZER)


def said(prompt, *, seed=None, ignore_eos=False, limit=2000):
    params = SimpleNamespace(seed=seed, ignore_eos=ignore_eos, min_tokens=0)
    answer = MODEL.answer(list(map(ord, prompt)), params)
    text = "".join(chr(answer.token_at(len(prompt) + index)) for index in range(limit))
    return "".join(text.partition(END)[:2])


def test_the_last_script_is_the_answer():
    assert said("Say §no§, then §<think>a\nb</think>c§.") == f"<think>a\nb</think>c{END}"


def test_the_seed_is_the_length_of_any_other_answer():
    assert said("One § alone.", seed=9) == f"Once the{END}"
    assert END not in said("Hello.", seed=9, ignore_eos=True)


@pytest.mark.parametrize("prompt", ["Once more, please: ", "Say §ababac§: "])
def test_a_prompt_that_ends_in_part_of_its_answer_gets_the_rest(prompt):
    whole = said(prompt)
    for cut in range(len(whole)):
        assert said(prompt + whole[:cut]) == whole[cut:]
