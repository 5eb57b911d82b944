"""`kvgate check --offline`, as a settings repository's CI runs it."""

import json
import socket
from datetime import UTC, datetime

import pytest

from kvgate.settings import load_settings
from kvgate.sizing.settings_findings import expiring_keys
from tests.cli.test_commands import kvgate
from tests.sizing.test_check import command
from tests.support.mock_vllm import MockVllm

PRODUCTION = """
upstreams:
  - {url: "https://gpu-a.invalid", api_key: "env:VLLM_KEY", tls: {ca_file: /absent/ca.pem}}
  - {url: "http://gpu-b.invalid", discover: dns}
store: {url: "env:STORE_URL"}
state_dir: state
tenants:
  a: {api_keys: ["file:keys/a"], tokens_per_day: 5, cache_salt: "env:SALT"}
  b: {api_keys: [{key: "env:KEY_B", name: old, expires: 2020-01-01}]}
"""


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "kvgate.yaml").write_text(text)
        return tmp_path / "kvgate.yaml"

    return write


def test_it_contacts_nothing_writes_nothing_and_needs_no_secret(write, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("a socket was made"))
    monkeypatch.setattr("kvgate.cli.process.run", lambda _: pytest.fail("a loop was started"))
    done = kvgate("check", "--offline", "--json", "--config", write(PRODUCTION))
    result = json.loads(done.stdout)
    assert (done.exit_code, result["can_serve"]) == (0, None)
    unread, expired = result["findings"]
    assert (unread["code"], expired["code"]) == ("not_checked", "key_expired")
    for name in ("env:VLLM_KEY", "env:STORE_URL", "/absent/ca.pem", "keys/a", "env:KEY_B"):
        assert name in unread["evidence"]
    assert [path.name for path in tmp_path.iterdir()] == ["kvgate.yaml"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("tokens_per_day", "tokens_per_dai", "line 8: tenants.a.tokens_per_dai: unknown key"),
        ("env:KEY_B", "file:keys/a", "is also a key of the tenant a"),
        ("/absent/ca.pem", "ca.pem", "cannot read"),
        ("env:KEY_B", "env:sk-pasted", "the variable that it names is not set"),
    ],
)
def test_a_mistake_fails_it(write, old, new, expected):
    done = kvgate("check", "--offline", "--config", write(PRODUCTION.replace(old, new)))
    assert (done.exit_code, expected in done.stderr) == (2, True)


def test_otherwise_an_absent_secret_is_a_mistake(write):
    done = kvgate(
        "check", "--config", write('upstreams: "http://127.0.0.1:1"\nstore: {url: env:U}')
    )
    assert (done.exit_code, "the variable U is not set" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("day", "codes"),
    [
        ("01-30", []),
        ("01-31", ["key_expiring"]),
        ("03-01", ["key_expiring"]),
        ("03-02", ["key_expired"]),
    ],
)
def test_a_keys_end_is_announced_30_days_ahead(write, day, codes):
    key = "{key: sk-1, name: laptop, expires: 2027-03-01}"
    settings = load_settings(write(f"tenants: {{a: {{members: {{m: {{api_keys: [{key}]}}}}}}}}"))
    findings = list(
        expiring_keys(settings, datetime.fromisoformat(f"2027-{day}").replace(tzinfo=UTC))
    )
    assert [finding.code for finding in findings] == codes
    assert all("tenants.a.members.m.api_keys[0] (laptop)" in each.evidence for each in findings)


async def test_a_full_check_warns_of_keys_too_and_still_passes(write):
    vllm = await MockVllm().start()
    config = write("tenants: {a: {api_keys: [{key: sk-1, expires: 2020-01-01}]}}")
    done = await command("--config", str(config), "--upstream", vllm.url)
    await vllm.kill()
    assert (done.exit_code, "key_expired" in done.stdout) == (0, True)
