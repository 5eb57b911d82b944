"""Members, shares and budgets in a settings file, and what a reload says of a change."""

import pytest

from kvgate.settings.changes import MAX_LINES, changes

TEAM = """
state_dir: state
tenant_defaults:
  member_defaults: {max_concurrent: 4, tokens_per_day: 100}
tenants:
  team:
    member_defaults: {tokens_per_day: 200}
    members:
      ci: {api_keys: sk-ci, weight: 0.5, max_concurrent: null}
      bot: {api_keys: sk-bot}
"""


def test_a_member_takes_what_it_does_not_set_from_both_defaults(load):
    members = load(TEAM).resolved_tenants()["team"].members
    assert {
        name: (m.weight, m.max_concurrent, m.tokens_per_day) for name, m in members.items()
    } == {
        "ci": (0.5, None, 200),
        "bot": (1, 4, 200),
    }


def test_a_relative_state_dir_starts_at_the_file(load, tmp_path):
    assert load(TEAM).state_dir == tmp_path / "state"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tenant_defaults: {tokens_per_day: 5}", "tenant_defaults.tokens_per_day: needs state_dir"),
        (
            "tenants: {a: {members: {m: {api_keys: k, tokens_per_month: 5}}}}",
            "tenants.a.members.m.tokens_per_month: needs state_dir",
        ),
        (
            "tenants: {a: {api_keys: j, min_share: 0.6}, b: {api_keys: k, min_share: 0.5}}",
            "tenants.b.min_share: brings the tenants' shares to 1.1",
        ),
        (
            "tenant_defaults: {min_share: 0.6}\ntenants: {a: {api_keys: j}, b: {api_keys: k}}",
            "brings the tenants' shares to 1.2",
        ),
        (
            "tenants: {a: {api_keys: k, members: {m: {api_keys: k}}}}",
            "is also a key of the tenant a",
        ),
        ("tenants: {a: {members: {m: {api_keys: []}}}}", "tenants.a.members.m.api_keys"),
        ("tenants: {a: {members: {m: {api_keys: k, wieght: 2}}}}", "weight"),
    ],
)
def test_a_mistake_is_named(refusal, text, expected):
    assert expected in refusal(text)


def test_shares_may_add_up_to_one_despite_rounding(load):
    tenants = ", ".join(f"t{n}: {{api_keys: k{n}, min_share: 0.05}}" for n in range(20))
    assert len(load(f"tenants: {{{tenants}}}").tenants) == 20


def test_changes_name_each_setting_and_no_secret(load):
    old = load("""
upstreams: [{url: "http://a:1", api_key: first-secret}]
tenants: {a: {api_keys: sk-old}, gone: {api_keys: sk-gone}}
""")
    new = load("""
upstreams: [{url: "http://a:1", api_key: second-secret}, "http://b:1"]
store: {url: "redis://:password@store"}
tenants: {a: {api_keys: sk-new, weight: 2, tokens_per_minute: 9, cache_salt: salt-secret}}
""")
    lines = changes(old, new)
    assert {
        "tenants.gone: removed",
        "tenants.a.weight: 1.0 -> 2.0",
        "tenants.a.tokens_per_minute: not set -> 9",
        "tenants.a.api_keys: 1 added, 1 removed",
        "tenants.a.cache_salt: changed",
        "store: changed",
    } <= set(lines)
    assert len(lines) == 8
    assert [word for word in ("secret", "password", "sk-", "sha256") if word in str(lines)] == []
    assert changes(new, new) == []


def test_a_long_list_of_changes_is_cut(load):
    many = ", ".join(f"t{n}: {{api_keys: k{n}}}" for n in range(MAX_LINES + 8))
    lines = changes(load("tenants: {t0: {api_keys: k0}}"), load(f"tenants: {{{many}}}"))
    assert lines[MAX_LINES:] == ["and 7 more"]
