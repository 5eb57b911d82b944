"""The same bodies, valid and odd, go to vLLM directly and through kvgate."""

import json
import os
import random
import re

import pytest

from kvgate.api import Api
from tests.contract.oddities import made_odd
from tests.contract.traffic import Traffic

NUM_BODIES = int(os.environ.get("KVGATE_TEST_NUM_BODIES", "150"))
# Numbers and switches that kvgate reads as the Python front end does, and writes anew.
LOOSELY_READ = """stream min_tokens ignore_eos echo include_reasoning add_special_tokens best_of
    truncate_prompt_tokens add_generation_prompt continue_final_message stream_interval n max_tokens
    max_completion_tokens max_output_tokens""".split()  # noqa: SIM905
_PROMPT_TOKENS = re.compile(r'"(prompt_tokens|input_tokens|cache_\w+_input_tokens)": ?(\d+)')


def chat_batch(traffic):
    return {
        "messages": [[{"role": "user", "content": traffic.content()}] for _ in range(3)],
        "max_tokens": 2,
    }


def as_sent(request):
    """The SDKs merge `extra_body` into the body."""
    return {**request.pop("extra_body", {}), **request}


def verdict(server, path, body):
    """Whether it was served, and the prompt's tokens by the reply's last usage."""
    status, text = server.call(path, body)
    if status != 200 or re.search(r'"error": ?\{', text):
        return status if status != 200 else 400, None
    return status, sum(map(int, dict(_PROMPT_TOKENS.findall(text)).values())) or None


def is_known_difference(vllm, change, theirs, ours):
    """docs/api.md lists these."""
    path, value = change
    name = path[0]
    if theirs[0] == 500:  # a failure of vLLM's is a 502, unless kvgate has seen the fault first
        return ours[0] in (400, 502)
    if theirs[0] == 501:  # The Rust front end lacks the route, and kvgate judges the body first.
        return vllm.is_rust and ours[0] == 400
    if vllm.is_rust and theirs[0] == 200:  # It takes a number for the role that has this index.
        return path[-1] == "role" and isinstance(value, int) and ours[0] == 400
    if vllm.is_rust and name in LOOSELY_READ and isinstance(value, str | int | float):
        return (theirs[0], ours[0]) == (400, 200)
    # kvgate writes these fields anew, and takes a null for an absent field.
    is_rewritten = name in ("priority", "request_id", "n", "max_tokens")
    return ours[0] == 200 != theirs[0] and (is_rewritten or value is None)


@pytest.mark.parametrize(
    ("api", "make"),
    [
        (Api.CHAT, Traffic.chat),
        (Api.COMPLETIONS, Traffic.completion),
        (Api.RESPONSES, Traffic.response),
        (Api.MESSAGES, Traffic.message),
        (Api.CHAT_BATCH, chat_batch),
    ],
)
def test_kvgate_and_vllm_agree_in_status_and_count(own_gate, vllm, parses_tools, api, make):
    traffic, rng = Traffic(seed=3, parses_tools=parses_tools), random.Random(3)
    differences, statuses = [], set()
    for number in range(NUM_BODIES):
        body, change = as_sent(make(traffic)), (("nothing",), None)
        if number % 10:
            body, change = made_odd(body, rng)
        body.setdefault("seed", 2)  # the rig's answer then ends at once, whatever its limit
        theirs, ours = verdict(vllm, api, body), verdict(own_gate, api, body)
        statuses.add(theirs[0])
        if theirs != ours and not is_known_difference(vllm, change, theirs, ours):
            differences.append(
                json.dumps([change, theirs, ours, own_gate.call(api, body)[1][:150]])
            )
    assert not differences, "\n".join(differences)
    assert statuses >= ({501} if vllm.is_rust and api is Api.CHAT_BATCH else {200, 400})
