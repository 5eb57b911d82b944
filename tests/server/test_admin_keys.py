"""Who may read the admin port's pages."""

import re

import pytest

from kvgate.settings import key_digest
from tests.support.gate import Reply, settings_for, words

PRIVATE = ("/", "/status", "/history")
OPEN = ("/health", "/ready", "/metrics")
EVERYWHERE = {"host": "0.0.0.0", "port": 0}

pytestmark = pytest.mark.usefixtures("only_loopback")


async def get(gate, path, key=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    return await Reply.read(await gate.session.get(gate.admin_url + path, headers=headers))


async def statuses(gate, key=None, paths=PRIVATE, **headers):
    return {(await get(gate, path, key, **headers)).status for path in paths}


def tokens(caplog):
    return re.findall(r"http://127\.0\.0\.1:\d+/\?token=(\w+)", caplog.text)


async def test_pages_need_a_key_and_probes_do_not(start_gate, vllm, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ADMIN_KEY", "from-env")
    (tmp_path / "key").write_text("from-file\n")
    keys = ["plain", "env:ADMIN_KEY", f"file:{tmp_path}/key", f"sha256:{key_digest('hashed')}"]
    tenants = {"team": {"api_keys": "sk-team"}}
    gate = await start_gate(vllm, admin=EVERYWHERE | {"api_keys": keys}, tenants=tenants)
    await gate.chat(key="sk-team", user="ann@example.com")
    for key in ("plain", "from-env", "from-file", "hashed"):
        assert await statuses(gate, key) == {200}
    for key in (None, "plai", "sk-team", keys[-1], "café"):
        assert await statuses(gate, key) == {401}
    assert await statuses(gate, Host="localhost") == {401}
    assert await statuses(gate, paths=OPEN) == {200}
    for path in (*PRIVATE, *OPEN, "/history?tenant=team", "/status/", "//status"):
        assert b"ann@" not in (await get(gate, path)).body
    assert (await gate.chat(key="plain")).status == 401
    assert tokens(caplog) == []


async def test_metrics_name_members_only_to_the_holder_of_a_key(start_gate, vllm, tmp_path):
    members = {f"{name}@example.com": {"api_keys": name} for name in ("ann", "bob", "cy")}
    budgets = {"tokens_per_day": 9000, "member_defaults": {"tokens_per_day": 1000}}
    tenants = {"team": {"members": members, **budgets}}
    admin = EVERYWHERE | {"api_keys": "key"}
    gate = await start_gate(vllm, admin=admin, tenants=tenants, state_dir=tmp_path)
    await gate.chat(words(95), key="bob")
    await gate.records(1)

    async def left(key):
        page = (await get(gate, "/metrics", key)).body.decode()
        assert key or "@example" not in page
        return dict(re.findall(r'budget_left_tokens{member="(.*?)".* (\d+)', page))

    assert await left(None) == {"": "8900", "a member": "900"}
    assert (await left("key"))["bob@example.com"] == "900"


async def test_with_no_key_set_each_start_prints_a_link_of_its_own(start_gate, vllm, caplog):
    gate, _ = [await start_gate(vllm, admin=EVERYWHERE) for _ in range(2)]
    token, other = tokens(caplog)
    assert (await get(gate, f"/?token={token}")).status == 200
    assert await statuses(gate, token) == {200}
    assert await statuses(gate) == await statuses(gate, other) == {401}
    assert (await get(gate, "/?token=")).status == 401
    assert caplog.text.count(token) == 1


async def test_keys_change_on_a_reload_and_the_address_does_not(start_gate, vllm, caplog):
    gate = await start_gate(vllm, admin=EVERYWHERE)

    async def reload(*tried, **admin):
        gate.proxy.reconfigure(settings_for(vllm, admin=EVERYWHERE | admin))
        return [(await get(gate, "/status", key)).status for key in tried]

    (token,) = tokens(caplog)
    assert await reload(token) == [200]
    assert await reload(token, "one", api_keys="one") == [401, 200]
    assert await reload("one", "two", api_keys="two") == [401, 200]
    assert "next restart" not in caplog.text
    # The port is still bound to every address, so loopback in the file must not open it.
    assert await reload(None, "two", token, host="127.0.0.1") == [401, 401, 401]
    assert await statuses(gate, tokens(caplog)[1]) == {200}


@pytest.mark.parametrize("host", ["localhost", "LocalHost.:9000", "127.0.0.2:1", "[::1]:8081"])
async def test_on_loopback_a_local_caller_needs_no_key(gate, caplog, host):
    assert await statuses(gate, Host=host) == {200}
    assert tokens(caplog) == []


@pytest.mark.parametrize(
    "headers",
    [
        *({"Host": host} for host in ("other.example:8081", "localhost.example", "127.0.0.1.io")),
        {"Host": "localhost:no-port"},
        {"X_Forwarded_For": "192.0.2.1"},
    ],
)
async def test_on_loopback_another_name_or_a_relayed_call_needs_a_key(gate, vllm, headers):
    assert await statuses(gate, **headers) == {403}
    assert await statuses(gate, paths=OPEN, **headers) == {200}
    gate.proxy.reconfigure(settings_for(vllm, admin={"port": 0, "api_keys": "key"}))
    assert await statuses(gate, **headers) == {401}
    assert await statuses(gate, "key", **headers) == {200}
