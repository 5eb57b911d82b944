import json

import pytest

from kvgate.api.codec import MAX_CONTAINERS, MAX_DEPTH, dump_body, load_body
from kvgate.outcome import Outcome, Refusal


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
    assert load_body(b'\xef\xbb\xbf{"a":1}') == {"a": 1}
    assert dump_body(load_body(nested(MAX_DEPTH))) == nested(MAX_DEPTH)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,', "line 1 column 9"),
        (b'{"a": NaN}', "NaN is not a JSON number"),
        (b"[]", "must be a JSON object"),
        (b'{"a": "\xff"}', "not UTF-8"),
        ('{"a": 1}'.encode("utf-16"), "not UTF-8"),
        (b'{"a": "\\ud800"}', "lone surrogate"),
        (b'{"\\udc00": 1}', "lone surrogate"),
        (b'{"a": ' + b"9" * 5000 + b"}", "too many digits"),
        (nested(MAX_DEPTH + 1), "levels deep"),
        (nested(100_000), "levels deep"),
        (b'{"a":[' + b"[]," * MAX_CONTAINERS + b"1]}", "objects and arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_with_its_cause(raw, cause):
    with pytest.raises(Refusal, match=cause) as raised:
        load_body(raw)
    assert raised.value.outcome is Outcome.INVALID_REQUEST
