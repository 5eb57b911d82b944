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
    assert [key.get_secret_value() for key in settings.tenants[word].api_keys] == [key_digest(word)]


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
