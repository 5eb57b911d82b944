"""Keys with a name and an end, and the settings for people behind a shared one."""

from datetime import UTC, datetime

import pytest

from kvgate.settings import SettingsError
from kvgate.settings.changes import changes


@pytest.mark.parametrize(
    ("text", "end"),
    [
        ("2027-03-01", datetime(2027, 3, 2, tzinfo=UTC)),
        ("2027-03-01 09:30", datetime(2027, 3, 1, 9, 30, tzinfo=UTC)),
        ("2027-03-01T09:30:00+02:00", datetime(2027, 3, 1, 7, 30, tzinfo=UTC)),
    ],
)
def test_an_end_is_a_day_or_a_time(load, text, end):
    settings = load(f"tenants:\n  a:\n    api_keys:\n    - key: sk-1\n      expires: {text}")
    assert settings.tenants["a"].api_keys[0].expires == end


@pytest.mark.parametrize(
    ("tenant", "expected"),
    [
        ("api_keys: [{key: sk-1, expires: 01/03/2027}]", "api_keys[0].expires: must be a day"),
        ("api_keys: [{key: sk-1, expires: 2027-02-30}]", "api_keys[0].expires: must be a day"),
        ("api_keys: [{key: sk-1, expires: 9999-12-31}]", "api_keys[0].expires: must be a day"),
        ("api_keys: [{key: sk-1, expires: 30}]", "api_keys[0].expires: must be a day"),
        ("api_keys: [{key: sk-1, expires: }]", "api_keys[0].expires: has no value"),
        ("api_keys: [{key: sk-1, expire: 2027-03-01}]", "did you mean expires?"),
        ("api_keys: [{name: laptop}]", "api_keys[0].key: is required"),
        ("api_keys: [{sk-1: laptop}]", "unknown key under tenants.a.api_keys[0]"),
        ("api_keys: [sk-1, {key: sk-1, expires: 2027-03-01}]", "api_keys[1]: is listed twice"),
        ("api_keys: [sk-1], member_header: 'X-Name: a'", "member_header: must be a header's name"),
        ("api_keys: [sk-1], member_header: Authorization", "holds a secret"),
        ("api_keys: [sk-1], members: {m: {api_keys: }}", "members.m.api_keys: has no value"),
        ("members: {m: {api_keys: [sk-1]}, n: {weight: 2}}", "members.n: needs api_keys"),
    ],
)
def test_a_mistake_is_named_and_the_key_is_not(load, tenant, expected):
    with pytest.raises(SettingsError) as caught:
        load(f"tenants: {{a: {{{tenant}}}}}")
    assert expected in str(caught.value)
    assert "sk-1" not in str(caught.value)


def test_a_reload_reports_a_new_end_without_the_key(load):
    old, new = (
        load(f"tenants: {{a: {{api_keys: [{key}]}}}}")
        for key in ("sk-1", "{key: sk-1, expires: 2027-03-01}")
    )
    assert changes(old, new) == ["tenants.a.api_keys: 1 added, 1 removed"]
