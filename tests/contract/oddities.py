"""Seeded changes to valid bodies: a wrong type, a missing key, a field that few clients send."""

import copy

ODD_VALUES = [
    None,
    True,
    False,
    0,
    1,
    2,
    -1,
    1.0,
    1.5,
    "",
    "1",
    "yes",
    "text",
    [],
    {},
    [""],
    [[]],
    [1],
    ["a"],
    [{}],
]
ODD_VALUES += [{"a": 1}, {"type": "text", "text": "a"}, [{"type": "text", "text": "a"}]]
RARE_FIELDS = """n best_of stream stream_options max_tokens max_completion_tokens max_output_tokens
    min_tokens ignore_eos echo suffix tools tool_choice documents reasoning_effort reasoning
    add_generation_prompt continue_final_message add_special_tokens chat_template_kwargs cache_salt
    truncate_prompt_tokens truncation_side truncation stream_interval include_reasoning model system
    thinking instructions output_config user temperature stop priority request_id novel""".split()  # noqa: SIM905
RARE_KEYS = ["reasoning_content", "reasoning", "tool_calls", "content", "name", "refusal", "novel"]


def places(value, path=()):
    """Where each value is, without going into schemas and arguments, which nobody reads."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, each in items:
        yield (*path, key)
        if isinstance(each, dict | list) and key not in ("parameters", "input_schema"):
            yield from places(each, (*path, key))


def made_odd(body, rng):
    """The body with one change, and where that is."""
    body, paths = copy.deepcopy(body), list(places(body))
    messages = [path[:-1] for path in paths if path[-1] == "role"]
    kind = rng.random()
    if kind < 0.4:
        path = (rng.choice(RARE_FIELDS),)
    elif kind < 0.6 and messages:
        path = (*rng.choice(messages), rng.choice(RARE_KEYS))
    else:
        path = rng.choice(paths)
    holder = body
    for key in path[:-1]:
        holder = holder[key]
    if path in paths and rng.random() < 0.15:
        del holder[path[-1]]
        return body, (path, "removed")
    holder[path[-1]] = value = rng.choice(ODD_VALUES)
    return body, (path, value)
