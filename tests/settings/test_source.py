"""A file as editors save it and as people type it: it works, or the error names line and cause."""

import codecs
import contextlib
import random

import pytest

from kvgate.settings import SettingsError, key_digest, load_settings

FILE = """\
upstreams:
  - url: http://127.0.0.1:8000
    name: café
tenants:
  support:
    api_keys: [sk-SECRET]
    priority: interactive
    tokens_per_minute: 100000
"""


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.encode("utf-16"),
        FILE.encode("utf-16-le"),
        FILE.encode("utf-16-be"),
        FILE.encode("utf-32"),
        FILE.replace("\n", "\r\n"),
        FILE.replace("\n", "\r"),
        FILE.replace("  ", "\t"),
        FILE.replace(": ", ":\t").replace("\n", "\t\n"),
        FILE.replace(" ", "\N{NO-BREAK SPACE}"),
        FILE.replace("interactive", "Interactive").replace("http:", "HTTP:"),
        FILE.replace("100000", "100_000"),
        FILE.replace("100000", "100,000"),
        FILE.replace("100000", "1e5"),
        FILE.replace("100000", "'100000'"),
        FILE.replace("100000", "0100000"),
        FILE.replace("[sk-SECRET]", "sk-SECRET"),
        f"---\nversion: 1\nlisten:\nstore:\nexperimental: {{}}\n{FILE}...\n",
    ],
)
def test_other_spellings_mean_the_same(load, content):
    expected = load(FILE)
    assert expected.tenants["support"].tokens_per_minute == 100_000
    assert load(content).model_dump() == expected.model_dump()


@pytest.mark.parametrize("word", ["no", "on", "0123", "1e3", "12:30", "2025-01-01", "0x1F", "1_0"])
def test_names_and_keys_stay_as_written(load, word):
    settings = load(f"tenants:\n  {word}:\n    api_keys:\n      - {word}\n")
    assert [e.key.get_secret_value() for e in settings.tenants[word].api_keys] == [key_digest(word)]


def test_anchors_and_merges_work(load):
    tenants = load(
        "tenants:\n"
        "  a: &shared {api_keys: [sk-a], weight: 3, priority: batch}\n"
        "  b: {api_keys: [sk-b], <<: *shared, weight: 2}\n"
    ).tenants
    assert (tenants["b"].weight, tenants["b"].priority) == (2, "batch")


def test_a_file_of_comments_gives_the_defaults(load):
    assert load("# nothing yet\n") == load_settings(None)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (" \n", "kvgate.yaml: the file is empty"),
        (f"```yaml\n{FILE}```\n", "remove the Markdown fence"),
        ("- a\n", "kvgate.yaml: must hold `key: value` entries"),
        (FILE.encode("latin-1"), "line 3: not UTF-8"),
        (FILE.replace("    priority", "\tpriority"), "line 7: indented with a tab"),
        (FILE + "    priority: batch\n", "line 9: tenants.support.priority is already on line 7"),
        (FILE + "  support: {}\n", "line 9: tenants.support is already on line 5"),
        (FILE.replace("SECRET]", "SECRET"), "line 7: not valid YAML"),
        (FILE.replace("sk-SECRET", "*SECRET"), "line 6: not valid YAML: put quotes"),
        (FILE.replace("[sk-SECRET]", "!SECRET"), "line 6: YAML tags are not read"),
        (FILE.replace("sk-SECRET", "{{ SECRET }}"), "line 6: a key must be plain text"),
        (FILE + "\0", "line 9: holds a control character"),
        (FILE + "---\n" + FILE, "line 9: not valid YAML"),
        ("tenants: &a {b: *a}", "nested too deeply"),
        ("tenants: " + "\n [" * 2000, "nested too deeply"),
        ("tenants: {<<: a}", "<< must name"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_unreadable_files_name_the_line_and_cause(refusal, content, expected):
    message = refusal(content)
    assert message.startswith("kvgate.yaml")
    assert expected in message
    assert "SECRET" not in message


@pytest.mark.parametrize(("name", "cause"), [("absent.yaml", "No such file"), ("", "directory")])
def test_a_file_that_cannot_be_opened_is_named(tmp_path, name, cause):
    with pytest.raises(SettingsError, match=cause) as caught:
        load_settings(tmp_path / name)
    assert str(tmp_path / name) in str(caught.value)


def test_damaged_files_raise_nothing_but_settings_errors(load):
    rng = random.Random(1)
    pieces = [*":-[]{},#&*!|>'\"\t\n ~", "<<: ", "? ", "\\ud800", "null", "\n    ", "file:", "env:"]
    text = FILE + 'models: {m: {tokenizer: "a/b", aliases: [x]}}\nstore: {url: "redis://h"}\n'
    num_loaded = 0
    for _ in range(400):
        at = rng.randrange(len(text))
        with contextlib.suppress(SettingsError):
            load(text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 1, 8, 1000]) :])
            num_loaded += 1
    assert 0 < num_loaded < 400


@pytest.mark.parametrize(
    "path",
    [
        "tenant_defaults.tokens_per_minute",
        "tenant_defaults.max_output_tokens",
        "tenant_defaults.member_defaults.max_concurrent",
        "tenants.a.tokens_per_month",
        "tenants.a.models",
        "tenants.a.max_kv_share",
        "tenants.a.members.ci.requests_per_minute",
        "tenants",
        "admin.api_keys",
        "limits.max_connections",
        "state_dir",
    ],
)
def test_a_blank_does_not_lift_a_limit_or_a_guard(refusal, path):
    keys = path.split(".")
    text = "".join(f"{'  ' * depth}{key}:  # to do\n" for depth, key in enumerate(keys))
    assert f"kvgate.yaml, line {len(keys)}: {path}: has no value" in refusal(text)


def test_a_blank_is_found_through_a_merge(refusal):
    text = "tenants:\n  a: {api_keys: ka, <<: {max_concurrent: }}\n"
    assert "line 2: tenants.a.max_concurrent: has no value" in refusal(text)


@pytest.mark.parametrize("null", ["null", "~", "NULL"])
def test_null_lifts_a_limit(load, null):
    text = "tenant_defaults: {max_concurrent: 2}\ntenants: {a: {api_keys: k, max_concurrent: %s}}"
    assert load(text % null).resolved_tenants()["a"].max_concurrent is None


def test_a_blank_that_lifts_nothing_is_its_default(load):
    text = "tenant_defaults:\nallowed_origins:\nmodels:\nmode:\nlimits: {max_body_bytes: }"
    assert load(text).model_dump() == load_settings(None).model_dump()


@pytest.mark.parametrize("value", ["", " "])
@pytest.mark.parametrize("name", ["TENANTS", "TENANTS__A", "TENANTS__A__MODELS", "TENANT_DEFAULTS"])
def test_a_blank_variable_leaves_what_the_file_says(load, monkeypatch, caplog, name, value):
    monkeypatch.setenv(f"KVGATE_{name}", value)
    settings = load("tenant_defaults: {max_concurrent: 2}\ntenants: {a: {api_keys: k, models: m}}")
    tenant = settings.resolved_tenants()["a"]
    assert (tenant.max_concurrent, tenant.models) == (2, {"m"})
    assert value or f"KVGATE_{name} is empty" in caplog.text


def test_a_variable_fills_a_blank(load, monkeypatch):
    monkeypatch.setenv("KVGATE_TENANT_DEFAULTS__TOKENS_PER_MINUTE", "5")
    assert load("tenant_defaults:\n  tokens_per_minute:\n").tenant_defaults.tokens_per_minute == 5


@pytest.mark.parametrize("quote", "'\"")
@pytest.mark.parametrize("secret", ["a\xa0b", "a\tb", "\xa0a \t\tb\t"])
@pytest.mark.parametrize("space", ["  ", "\t", "\xa0\xa0"])
def test_a_quoted_secret_stays_as_written(load, quote, secret, space):
    text = (
        f"tenant_defaults:{space}# it's\n{space}cache_salt:{space}{quote}{secret}{quote}{space}\n"
    )
    assert load(text).tenant_defaults.cache_salt.get_secret_value() == secret


def test_a_no_break_space_in_a_quoted_name_or_number_is_a_space(load):
    settings = load(
        "limits: {max_body_bytes: '1\xa0MiB'}\n"
        "tenants: {'my\xa0team': {api_keys: k, tokens_per_minute: '100\xa0000'}}"
    )
    assert settings.tenants["my team"].tokens_per_minute == 100_000
    assert settings.limits.max_body_bytes == 1 << 20
