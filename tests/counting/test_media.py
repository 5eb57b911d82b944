"""Media in a count: where they stand, and what is learned from vLLM's usage."""

from itertools import takewhile

import pytest

from kvgate.admission import TOKEN_BYTES
from kvgate.api import Api, FieldPolicy
from kvgate.counting.estimate import MEDIA_TOKENS
from tests.api.helpers import demand_of, user_says
from tests.api.media_files import picture

QUESTION = {"type": "text", "text": "what is this " * 50}
# Like those of vision models, it takes content parts, and has the others' output for plain text.
IN_PARTS = """{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}
{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}<|im_end|>{% endfor %}"""


def num_shared_tokens(first, second):
    pairs = zip(*first.prompts, *second.prompts, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) // TOKEN_BYTES


@pytest.fixture(params=["local", "remote", "estimate"])
async def counter(request, start, remote, folder):
    remote.is_missing = request.param == "estimate"
    return await start(tokenizer=folder if request.param == "local" else None)


async def count(counter, *parts, **fields):
    return await counter.count(demand_of(messages=user_says(*parts), **fields))


async def charge(counter, tokens, *parts, **fields):
    """vLLM reports this much for the media."""
    demand = demand_of(messages=user_says(*parts), **fields)
    counted = await counter.count(demand)
    assert counter.verify(demand, counted, counted.text_tokens + tokens)


async def test_a_first_medium_is_a_guess_and_the_next_is_priced(counter):
    text = await count(counter, QUESTION)
    cat = await count(counter, QUESTION, picture(64, 64, "cat"))
    assert (cat.exact, cat.is_unpriced, text.is_unpriced) == (False, True, False)
    assert 0 <= cat.num_tokens - text.num_tokens - MEDIA_TOKENS < 16
    assert text.least_tokens - 16 <= cat.least_tokens <= text.least_tokens

    await charge(counter, 66, QUESTION, picture(64, 64, "cat"))
    dog = await count(counter, QUESTION, picture(64, 64, "dog"))
    assert (dog.num_tokens, dog.is_unpriced) == (cat.text_tokens + 66, False)
    assert (await count(counter, *[picture(64, 64)] * 500)).num_tokens == 3999


async def test_each_turn_of_a_chat_continues_the_last(counter):
    await charge(counter, 300, picture(640, 480))
    messages, last = user_says(picture(640, 480, "cat"), QUESTION), None
    for turn in range(10):
        demand = demand_of(messages=messages)
        counted = await counter.count(demand)
        counter.verify(demand, counted, counted.text_tokens + 300 + turn)
        assert last is None or num_shared_tokens(last, counted) >= last.num_tokens - 1
        answer = {"role": "assistant", "content": "A cat."}
        messages, last = [*messages, answer, {"role": "user", "content": "More."}], counted


async def test_only_equal_media_are_shared(counter):
    pages = [picture(64, 64, page) for page in range(3)]
    first = await count(counter, *pages, {"type": "text", "text": "Why?"})
    assert num_shared_tokens(first, await count(counter, *pages, QUESTION)) > 3 * MEDIA_TOKENS
    other = await count(counter, *pages[:2], picture(64, 64, "other"), QUESTION)
    assert 2 * MEDIA_TOKENS < num_shared_tokens(first, other) < 2 * MEDIA_TOKENS + 48


async def test_text_before_a_medium_is_shared_only_if_vllm_leaves_it_there(start, remote, tmp_path):
    async def num_shared(counter):
        cat, dog = [await count(counter, QUESTION, picture(9, 9, tag)) for tag in ("cat", "dog")]
        return num_shared_tokens(cat, dog)

    assert await num_shared(await start()) < 16
    remote.is_missing = True
    (template := tmp_path / "parts.jinja").write_text(IN_PARTS)
    assert await num_shared(await start(chat_template=template)) > 150


async def test_a_bare_id_is_the_medium_that_it_named(start):
    counter, whole = await start(), picture(640, 480, uuid="page-1")
    bare = {**whole, "image_url": None}
    await charge(counter, 300, whole, namespace="a")
    own = await count(counter, bare, namespace="a")
    assert own.prompts == (await count(counter, whole, namespace="a")).prompts
    assert not own.is_unpriced
    assert (await count(counter, bare, namespace="b")).is_unpriced


async def test_a_cut_prompt_and_other_processor_options_set_no_price(start):
    counter, policy = await start(), FieldPolicy(allowed_fields=frozenset({"mm_processor_kwargs"}))
    await charge(counter, 50, picture(640, 480), truncate_prompt_tokens=50)
    await charge(counter, 50, picture(640, 480), policy=policy, mm_processor_kwargs={"a": 1})
    assert (await count(counter, picture(640, 480))).is_unpriced


async def test_the_pages_of_a_rerank_are_priced_too(start):
    counter = await start()
    demand = demand_of(Api.RERANK, documents=[{"content": [picture(64, 64, n)]} for n in range(3)])
    counted = await counter.count(demand)
    counter.verify(demand, counted, 6000)
    assert (await counter.count(demand)).num_tokens == pytest.approx(6000, abs=3)
