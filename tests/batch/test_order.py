import json
import random
from itertools import groupby

import pytest

from kvgate.batch.lines import parse_line
from kvgate.batch.order import BLOCK_BYTES, by_shared_prefix
from tests.batch.helpers import line


def ordered(prompts):
    reads = []
    order = by_shared_prefix(list(range(len(prompts))), lambda i: reads.append(i) or prompts[i])
    assert sorted(order) == list(range(len(prompts)))
    return [prompts[index] for index in order], len(reads)


@pytest.mark.parametrize("seed", range(20))
def test_every_shared_prefix_is_one_run(seed):
    draw = random.Random(seed)
    prompts = [b""]
    for _ in range(150):
        stem = draw.choice(prompts)
        prompts.append(stem[: draw.randint(0, 2 * len(stem))] + draw.randbytes(draw.randrange(200)))
    draw.shuffle(prompts)
    result, _ = ordered(prompts)
    for size in range(BLOCK_BYTES, max(map(len, prompts)), BLOCK_BYTES):
        runs = [key for key, _ in groupby(each[:size] for each in result) if len(key) == size]
        assert len(runs) == len(set(runs))


def test_a_long_conversation_runs_from_its_first_turn_and_is_read_few_times():
    whole = random.Random(1).randbytes(100_000)
    turns = [whole[:size] for size in range(100, len(whole), 100)]
    for prompts in (turns, turns[::-1]):
        result, num_reads = ordered(prompts)
        assert result == turns
        assert num_reads < 15 * len(turns)


def test_unrelated_or_equal_prompts_are_read_once():
    draw = random.Random(1)
    assert ordered([draw.randbytes(200) for _ in range(500)])[1] == 501
    assert ordered([b"same" * 100] * 500)[1] == 501


@pytest.mark.parametrize("field", ["messages", "prompt", "input"])
def test_documents_are_found_behind_a_long_preamble_whatever_else_differs(field):
    draw = random.Random(1)
    preamble, documents = "rules " * 5000, [draw.randbytes(100).hex() for _ in range(5)]
    prompts = []
    for number in range(40):
        text = f"{preamble}{documents[number % 5]} question {number}"
        message = dict(draw.sample([("role", "user"), ("content", text)], 2))
        body = {"max_tokens": number, field: [message] if field == "messages" else text}
        prompts.append(parse_line(json.dumps(line(number) | {"body": body}).encode()).prompt())
    found = [[each.encode() in prompt for each in documents] for prompt in ordered(prompts)[0]]
    assert len(list(groupby(found))) == 5
