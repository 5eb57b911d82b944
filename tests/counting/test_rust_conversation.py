"""The Rust front end's prompts. The contract tests compare the same rules with the real thing."""

import json
import shutil
from array import array

import pytest
from tokenizers import Tokenizer, normalizers

from kvgate.api import Api
from kvgate.counting.local import load_tokenizer
from kvgate.counting.rust_conversation import AskVllm
from kvgate.counting.template import ChatTemplate
from kvgate.upstream import FrontEnd
from tests.api.helpers import HELLO, demand_of

ANY_ORDER = "{{ messages | tojson }}"
SYSTEM_FIRST = (
    "{% if 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('No.') }}"
    "{% endif %}" + ANY_ORDER
)
AS_PARTS = ANY_ORDER + "{% for m in messages %}{% for p in m.content %}{% endfor %}{% endfor %}"
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}


@pytest.fixture
def render(tokenizer):
    def render(source, api=Api.CHAT, **fields):
        (chat,) = demand_of(api, **fields).prompts
        return json.loads(ChatTemplate(tokenizer, source, FrontEnd.RUST).render(chat))

    return render


@pytest.mark.parametrize(
    ("source", "roles", "expected"),
    [
        (ANY_ORDER, "sdu", "system:0+1 user:2"),
        (ANY_ORDER, "uadu", "user:0 assistant:1 system:2 user:3"),
        (SYSTEM_FIRST, "uaddu", "user:0 assistant:1 user:2+3+4"),
        (SYSTEM_FIRST, "udau", "user:0+1 assistant:2 user:3"),
        (SYSTEM_FIRST, "uad", "user:0 assistant:1 user:2"),
    ],
)
def test_a_developer_message_keeps_its_place(render, source, roles, expected):
    messages = [{"role": ROLES[role], "content": str(i)} for i, role in enumerate(roles)]
    turns = (f"{each['role']}:{each['content']}" for each in render(source, messages=messages))
    assert " ".join(turns).replace("\n\n", "+") == expected


def test_parts_are_bare_and_become_strings_beside_an_unusual_role(render):
    part = {"type": "text", "text": "a"}
    message = {"role": "user", "name": "al", "content": [{**part, "mood": 1}]}
    assert render(AS_PARTS, messages=[message]) == [{"role": "user", "content": [part]}]
    critic = {"role": "critic", "content": "b"}
    assert render(AS_PARTS, messages=[critic, message])[1] == {"role": "user", "content": "a"}


@pytest.mark.parametrize("number", [1e-5, -1e-7, 10**25])
def test_a_number_that_rust_writes_otherwise_is_left_to_vllm(render, number):
    def tools(number):
        return [{"type": "function", "function": {"name": "f", "parameters": {"enum": [number]}}}]

    assert render(ANY_ORDER, tools=tools(0)) == render(ANY_ORDER, tools=tools(0.001)) == HELLO
    with pytest.raises(AskVllm):
        render(ANY_ORDER, tools=tools(number))


def test_the_tokenizers_file_is_taken_as_it_is(folder, tmp_path):
    """GPT-2's class in transformers builds the tokenizer anew, without the file's normalizer."""
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    raw = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    raw.normalizer = normalizers.Lowercase()
    raw.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')

    def ids(front_end):
        ours = load_tokenizer(str(tmp_path), None, front_end)
        return list(array("I", ours.encode("HELLO", False, quickly=False)))

    assert ids(FrontEnd.RUST) == raw.encode("HELLO", add_special_tokens=False).ids
    assert ids(FrontEnd.RUST) != ids(FrontEnd.PYTHON)


def test_where_two_messages_of_parts_meet_their_texts_become_one(render):
    def says(role, *texts):
        return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}

    messages = [says("system", "a", "b"), says("developer", "c", "d")]
    assert render(AS_PARTS, messages=messages) == [says("system", "a", "b\n\nc", "d")]


async def test_tokenize_is_asked_again_with_the_system_text_first(start, remote):
    counter, system = await start(tokenizer=None), {"role": "system", "content": "Late."}
    counted = await counter.count(demand_of(Api.MESSAGES, messages=[*HELLO, system]))
    assert counted.num_tokens == len(remote.ids({"messages": [system, *HELLO]}))
    assert not counted.exact
