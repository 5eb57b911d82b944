"""Whatever a body holds, it is either counted and forwarded or refused."""

import collections
import copy
import json
import random

from kvgate.api import Api, FieldPolicy, check_window, error_body, parse_request, upstream_body
from kvgate.outcome import Refusal
from tests.api.helpers import MINIMAL, image
from tests.contract.traffic import Traffic
from tests.counting.tiny import TEMPLATES

ODD_VALUES = [
    *(None, True, False, 0, -1, 1.5, 1e300, 10**30, float("inf"), "", "7", "auto", "\ud800"),
    *("system", "developer", "assistant", "tool", "text", "image", "reasoning", "tool_result"),
    *([], [None], [[]], [1], ["a"], [{}], {}, {"type": []}, {"type": "text"}, {"role": {}}),
    *('{"a": "\\ud800"}', "9" * 5000, image("data:,"), [image("data:,")], {"messages": 1}),
]
ODD_KEYS = [
    *(
        "type",
        "role",
        "content",
        "text",
        "uuid",
        "name",
        "tools",
        "tool_calls",
        "refusal",
        "source",
    ),
    *("reasoning", "thinking", "messages", "n", "stream", "stream_options", "min_tokens", "suffix"),
    *(
        "chat_template_kwargs",
        "documents",
        "cache_salt",
        "prompt_embeds",
        "truncation_side",
        "echo",
    ),
]


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers(child)


def damage(body, rng):
    container = rng.choice(list(containers(body)))
    value = copy.deepcopy(rng.choice(ODD_VALUES))
    if isinstance(container, list):
        container.insert(rng.randint(0, len(container)), value)
    elif container and rng.random() < 0.2:
        del container[rng.choice(list(container))]
    else:
        container[rng.choice([*container, *rng.sample(ODD_KEYS, 3)])] = value


def damaged_request(traffic, rng):
    api, make = rng.choice(
        [
            *[(Api.CHAT, traffic.chat), (Api.MESSAGES, traffic.message)] * 2,
            *[(Api.RESPONSES, traffic.response)] * 2,
            (Api.COMPLETIONS, traffic.completion),
            rng.choice([(api, body.copy) for api, body in MINIMAL.items()]),
        ]
    )
    body = copy.deepcopy(make())
    body.update(body.pop("extra_body", {}))
    for _ in range(rng.randint(1, 3)):
        damage(body, rng)
    raw = json.dumps(body).encode()
    return api, raw[: rng.randrange(len(raw))] if rng.random() < 0.02 else raw


async def test_a_damaged_request_is_served_or_refused_with_a_400(start, remote):
    local = await start()
    remote.is_missing = True
    counters = [local, await start(chat_template=TEMPLATES / "tools.jinja"), await start(None)]
    rng, traffic = random.Random(1), Traffic(1, parses_tools=True)
    policies = [FieldPolicy(), FieldPolicy(allowed_fields=frozenset({"prompt_embeds"}))]
    tally = collections.Counter()
    for _ in range(4000):
        api, raw = damaged_request(traffic, rng)
        try:
            demand = parse_request(api, raw, rng.choice(policies))
            counted = await rng.choice(counters).count(demand)
            limit = check_window(
                demand,
                longest_prompt_tokens=counted.longest_tokens,
                exact=counted.exact,
                window=4000,
                clamp=rng.random() < 0.5,
                max_output_tokens=rng.choice([None, 1]),
            )
        except Refusal as refusal:
            tally[refusal.outcome.status()] += 1
            json.loads(error_body(api, refusal, 400))
        else:
            tally[200] += 1
            assert all(counted.prompts)
            sent = upstream_body(
                demand, model="m", limit=limit, priority=1, request_id="r", cache_salt="a"
            )
            assert json.loads(b"".join(sent))["model"] == "m"
    assert tally.keys() == {200, 400}
    assert min(tally.values()) > 1000
