from pathlib import Path

import pytest

from kvgate.settings import Settings, key_digest, load_settings


def test_flags_beat_variables_which_beat_the_file(load, monkeypatch):
    monkeypatch.setenv("KVGATE_LISTEN__PORT", "2")
    monkeypatch.setenv("KVGATE_ADMIN__PORT", "4")
    file = "listen: {host: localhost, port: 1}\nadmin: {port: 3}"
    settings = load(file, {"admin": {"port": 5}})
    assert (settings.listen.host, settings.listen.port, settings.admin.port) == ("localhost", 2, 5)


def test_upstream_flags_replace_the_files_list(load):
    settings = load("upstreams: [{url: 'a:1', api_key: k}, 'b:2']", {"upstreams": ["c:3"]})
    assert [(u.url, u.api_key) for u in settings.upstreams] == [("http://c:3", None)]


@pytest.mark.parametrize("value", ["http://h:1", "['http://h:1']", '[{"url":"http://h:1"}]'])
def test_a_list_in_a_variable_is_json_yaml_or_one_item(monkeypatch, value):
    monkeypatch.setenv("KVGATE_UPSTREAMS", value)
    assert [upstream.url for upstream in load_settings(None).upstreams] == ["http://h:1"]


def test_variables_reach_into_a_tenant_whatever_its_letter_case(load, monkeypatch):
    monkeypatch.setenv("KVGATE_TENANTS__SUPPORT__API_KEYS", "0123")
    monkeypatch.setenv("KVGATE_TENANTS__SUPPORT__TOKENS_PER_MINUTE", "1_000")
    monkeypatch.setenv("KVGATE_TENANTS__SUPPORT__MODELS", "[a, b]")
    monkeypatch.setenv("KVGATE_STORE__URL", "redis://:p%23@h:1/2")
    settings = load("tenants: {Support: {weight: 2}}")
    ((name, tenant),) = settings.tenants.items()
    assert (name, tenant.weight, tenant.tokens_per_minute) == ("Support", 2, 1000)
    assert tenant.models == {"a", "b"}
    assert tenant.api_keys[0].key.get_secret_value() == key_digest("0123")
    assert settings.store.url.get_secret_value() == "redis://:p%23@h:1/2"


def test_variables_that_are_not_settings_are_ignored(monkeypatch, caplog):
    for name in ("PORT", "ADMIN_PORT", "STORE_PORT", "PORT_8080_TCP", "SERVICE_HOST", "VERSION"):
        monkeypatch.setenv(f"KVGATE_{name}", "tcp://10.0.0.1:8080")
    monkeypatch.setenv("KVGATE_TEST_VLLM_URL", "http://127.0.0.1:8000")
    monkeypatch.setenv("KVGATE_MODE", "")
    assert load_settings(None) == Settings()
    assert not caplog.records


def test_a_misspelt_variable_draws_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("KVGATE_TENANT__A__API_KEYS", "SECRET")
    load_settings(None)
    assert "did you mean KVGATE_TENANTS?" in caplog.text
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("KVGATE_LISTEN__PORT", "SECRET", "KVGATE_LISTEN__PORT: listen.port: must be a whole"),
        ("KVGATE_LISTEN__PROT", "1", "KVGATE_LISTEN__PROT: listen.prot: unknown key; did you"),
        ("KVGATE_LISTEN", "{port: x}", "KVGATE_LISTEN: listen.port: must be a whole"),
        ("KVGATE_UPSTREAMS", "[SECRET", "the KVGATE_ variable for upstreams, line 1: not valid"),
        ("KVGATE_UPSTREAMS", "ftp://h", "KVGATE_UPSTREAMS: upstreams[0].url: must start"),
        ("KVGATE_UPSTREAMS__0__URL", "h:1", "KVGATE_UPSTREAMS__*: upstreams: must be a list"),
    ],
)
def test_a_bad_variable_is_named_and_the_file_is_not(refusal, monkeypatch, name, value, expected):
    monkeypatch.setenv(name, value)
    message = refusal("listen: {port: 1}")
    assert message.startswith(expected)
    assert "SECRET" not in message


def test_a_bad_flag_is_blamed_on_the_command_line(refusal):
    assert refusal("listen: {port: 1}", {"listen": {"port": -1}}).startswith("command line: listen")


def test_a_model_made_in_code_reads_no_variables(monkeypatch):
    monkeypatch.setenv("KVGATE_MODE", "shadow")
    assert Settings.model_validate({}).mode == "enforce"


def test_a_file_of_format_1_opens_whole():
    settings = load_settings(Path(__file__).parent / "settings_v1.yaml")
    support, coding, nightly = settings.resolved_tenants().values()
    assert (support.requests_per_minute, support.max_output_tokens) == (600, 8192)
    assert (coding.max_wait_seconds, coding.cached_token_weight) == (60, 0.1)
    assert (nightly.priority, settings.upstreams[0].url) == ("batch", "http://127.0.0.1:8000")
