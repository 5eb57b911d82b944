"""The soak's tenants, and the requests that a seed gives them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import orjson

from kvgate_loadtest.soak.cluster import key_of
from kvgate_loadtest.soak.replica import WINDOW
from kvgate_loadtest.words import WORDS, filler

GUEST = "guest"  # reloads remove it and bring it back
SHADOW = "shadow"
_MEMBER = "script"
TENANTS: dict[str, dict[str, Any]] = {
    "chat": {"priority": "interactive", "max_wait_seconds": 0.5, "tokens_per_minute": 10**9},
    "agents": {
        "max_wait_seconds": 2,
        "weight": 3,
        "cache_salt": True,
        "max_kv_share": 0.5,
        "tokens_per_day": 10**10,
        "members": {_MEMBER: {"api_keys": [key_of(_MEMBER)], "max_concurrent": 6}},
    },
    "batch": {"priority": "batch", "max_wait_seconds": 2, "max_concurrent": 8, "min_share": 0.1},
    "metered": {"max_wait_seconds": 1, "requests_per_minute": 60, "tokens_per_minute": 10_000},
    SHADOW: {"mode": "shadow"},
    GUEST: {"max_wait_seconds": 1, "max_concurrent": 4},
}
_KEY_HOLDERS = (*TENANTS, _MEMBER)
_KEY_WEIGHTS = (35, 22, 15, 8, 6, 6, 8)


class Leave(StrEnum):
    """When the client hangs up."""

    NEVER = "never"
    IN_HEADERS = "in its headers"
    IN_BODY = "in its body"
    WAITING = "while waiting"  # for the count, quota, room, prefill or a plain answer
    MID_STREAM = "mid-stream"
    AT_DONE = "at [DONE]"  # before the end of the HTTP message


_LEAVE_WEIGHTS = (80, 1, 2, 10, 5, 2)

# Some clients cost the proxy memory or time before any limit of theirs applies.
_COSTLY_SHARE = 0.004
_COSTLY_FIELDS: tuple[dict[str, Any], ...] = (
    {"padding": "x" * 2_000_000},
    {"padding": orjson.Fragment(b"[%b0]" % (b"[]," * 300_000))},
    {"tools": [{"function": {"name": "f", "parameters": {"a": [0] * 600_000}}}], "n": 0},
    dict.fromkeys(map(str, range(2000))),
)


@dataclass(frozen=True, slots=True)
class Call:
    key: str
    path: str
    body: bytes
    num_sequences: int = 1
    num_output_tokens: int = 0
    leave: Leave = Leave.NEVER
    wait_seconds: float = 0.0  # before it leaves while waiting
    resets: bool = False  # it leaves with a reset, not an orderly close
    header_bytes: int = 0  # of padding


def calls(seed: int) -> Iterator[Call]:
    draw = random.Random(f"traffic {seed}")
    prefixes = [filler(f"{seed} {index}", 40 * index) for index in range(8)]
    while True:
        [holder] = draw.choices(_KEY_HOLDERS, _KEY_WEIGHTS)
        [leave] = draw.choices(list(Leave), _LEAVE_WEIGHTS)
        [num_words] = draw.choices([20, 100, 1500, WINDOW], [70, 28, 1.8, 0.2])
        text = draw.choice(prefixes) + "".join(draw.choices(WORDS, k=num_words))
        streams = leave in (Leave.MID_STREAM, Leave.AT_DONE) or draw.random() < 0.6
        path, body = _request(draw, text, streams)
        # No name, one of a few that come back, or one that is never seen again.
        body["user"] = draw.choice([None, f"caller {draw.randrange(8)}", f"{draw.random()}"])
        is_costly = draw.random() < _COSTLY_SHARE
        raw = orjson.dumps(body | draw.choice(_COSTLY_FIELDS) if is_costly else body)
        yield Call(
            key=key_of(holder if draw.random() > 0.005 else "stranger"),
            path=path,
            body=raw if draw.random() > 0.005 else raw[:-1],
            num_sequences=body.get("n", 0),
            num_output_tokens=body.get("max_tokens", 0),
            leave=leave,
            wait_seconds=10 ** draw.uniform(-3.5, -0.5),
            resets=draw.random() < 0.5,
            header_bytes=30_000 * (draw.random() < _COSTLY_SHARE),
        )


def _request(draw: random.Random, text: str, streams: bool) -> tuple[str, dict[str, Any]]:
    if not streams and draw.random() < 0.1:
        return draw.choice([("/v1/embeddings", {"input": text}), ("/tokenize", {"prompt": text})])
    num_tokens = draw.randint(1, 12) if draw.random() < 0.97 else draw.randint(50, 200)
    fields = {"stream": streams, "n": 1 if draw.random() < 0.95 else 3, "max_tokens": num_tokens}
    fields["ignore_eos"] = draw.random() < 0.3
    fields["min_tokens"] = num_tokens
    if draw.random() < 0.2:
        return "/v1/completions", {"prompt": text, **fields}
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **fields}
