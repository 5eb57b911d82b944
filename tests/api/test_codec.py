import json
import random

import pytest

from kvgate.api import codec
from kvgate.api.codec import MAX_DEPTH, MAX_FIELDS, MAX_ITEMS, load_body
from kvgate.outcome import Outcome, Refusal


def dump_body(body):
    return b"".join(body.pieces())


def nested(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    "value",
    [
        "123456789012345678901234567890",
        "-9223372036854775809",
        "18446744073709551615",
        "[" + "1," * 100 + "18446744073709551616]",
        "[1.0,-0.0,1e-7,5e-324,1e22,0.30000000000000004]",
        "[1e400,-1e400]",
        '{"z":1,"a":{"y":2,"b":3}}',
        '"\\ud83d\\ude00 \\u0000"',
    ],
)
def test_a_value_reads_the_same_after_the_round_trip(value):
    raw = f'{{"x":{value}}}'.encode()
    assert repr(json.loads(dump_body(load_body(raw)))) == repr(json.loads(raw))


def test_of_duplicate_keys_only_the_one_that_was_read_is_forwarded():
    assert dump_body(load_body(b'{"n":500,"n":1}')) == b'{"n":1}'


def test_a_byte_order_mark_and_the_deepest_allowed_nesting_pass():
    assert load_body(b'\xef\xbb\xbf{"a":1}')["a"] == 1
    assert dump_body(load_body(nested(MAX_DEPTH))) == nested(MAX_DEPTH)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,', "truncated"),
        (b'{"a": NaN}', r"invalid character \(byte 6\)"),
        (b"[]", "must be a JSON object"),
        (b'{"a": "\xff"}', "UTF-8"),
        ('{"a": 1}'.encode("utf-16"), "in UTF-8"),
        (b'{"a": "\\ud800 and more"}', "lone surrogate"),
        (b'{"\\udc00": 1}', "lone surrogate"),
        (b'{"a": ' + b"9" * 5000 + b"}", "too many digits"),
        (nested(MAX_DEPTH + 1), "levels deep"),
        (nested(100_000), "levels deep"),
        (b'{"a":[' + b"[]," * 200_000 + b"1]}", "objects and arrays"),
        (b'{"a":[' + b'"",' * 1_000_000 + b"1]}", "strings and keys"),
        (b'{"a":[' + b"1," * 3_000_001 + b"1]}", "values"),
        (json.dumps(dict.fromkeys(range(MAX_FIELDS + 1))).encode(), "fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_with_its_cause(raw, cause):
    with pytest.raises(Refusal, match=cause) as raised:
        load_body(raw).get("a")
    assert raised.value.outcome is Outcome.INVALID_REQUEST


@pytest.mark.parametrize("seed", range(40))
def test_marks_inside_strings_are_not_counted_wherever_the_scan_is_cut(monkeypatch, seed):
    rng = random.Random(seed)
    texts = ["".join(rng.choices('\\\\""[{,a', k=rng.randrange(30))) for _ in range(20)]
    raw = json.dumps({"a": [[text] for text in texts]}).encode()
    monkeypatch.setattr(codec, "_SCAN_BYTES", rng.randrange(2, 12))
    for kind, count in zip(MAX_ITEMS, (22, 21, 19), strict=True):
        marks = MAX_ITEMS[kind][0]
        monkeypatch.setattr(codec, "MAX_ITEMS", {kind: (marks, count)})
        assert load_body(raw)["a"] == [[text] for text in texts]
        monkeypatch.setattr(codec, "MAX_ITEMS", {kind: (marks, count - 1)})
        with pytest.raises(Refusal, match=kind):
            load_body(raw)


def test_a_large_field_is_passed_on_without_a_copy_and_in_its_place():
    raw = b'{"a":1,"image":"%b","b":2}' % (b"x" * 100_000)
    pieces = load_body(raw).pieces()
    assert b"".join(pieces) == raw
    assert max(len(piece) for piece in pieces if isinstance(piece, bytes)) < 20
