"""Each kind of store, as a real server: it works, or start-up and `kvgate check` name the cause."""

import asyncio
import contextlib
import json

import pytest
import redis

from kvgate.server import StartupError
from tests.cli.test_commands import kvgate
from tests.support.waiting import until
from tests.tenancy.redis_server import RedisServer, cluster_node

ENOUGH = "+@connection +@read +@write +@scripting +time ~kvgate:v1:*"  # as the message advises


@pytest.fixture
def servers():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def check(vllm, tmp_path):
    def check(settings, *flags):
        path = tmp_path / "kvgate.yaml"
        path.write_text(json.dumps({"upstreams": vllm.url, **settings}))
        return asyncio.to_thread(kvgate, "check", "--config", path, "--seconds", 0.01, *flags)

    return check


def with_acl(rules):
    async def store(servers):
        server = servers(RedisServer())
        server.client.execute_command(f"ACL SETUSER proxy on >SECRET {rules}")
        return f"{server.url}?username=proxy&password=SECRET"

    return store


def with_flags(*flags, query=""):
    async def store(servers):
        return servers(RedisServer(*flags)).url + query

    return store


def with_password(query):
    async def store(servers):
        server = servers(RedisServer())
        server.client.config_set("requirepass", "another")
        return server.url + query

    return store


def cluster(num_shards):
    async def store(servers):
        nodes = [servers(cluster_node()) for _ in range(num_shards)]
        first, ports = nodes[0].client, nodes[0].client.config_get("*port")
        for index, node in enumerate(nodes):
            node.client.execute_command("CLUSTER ADDSLOTS", *range(index, 16384, num_shards))
            if index:
                address = ("127.0.0.1", ports["port"], ports["cluster-port"])
                node.client.execute_command("CLUSTER MEET", *address)

        def is_ready():
            info = first.execute_command("CLUSTER INFO")
            if num_shards == 1:
                return info["cluster_state"] == "ok"
            return int(info["cluster_size"]) == num_shards

        await until(is_ready)
        return nodes[0].url

    return store


@pytest.mark.parametrize(
    ("store", "cause"),
    [
        (with_password("?password=SECRET"), "refuses the user or password"),
        (with_password(""), "refuses the user or password"),
        (with_acl("+@all -time ~*"), "ACL is too narrow. .*TIME"),
        (with_acl("+@all -@scripting ~*"), "ACL is too narrow. .*script"),
        (with_acl("+@all -scan ~*"), "ACL is too narrow. .*scan"),
        (with_acl("+@all ~other:*"), "ACL is too narrow. .*~kvgate:v1:"),
        (with_acl("+@all ~kvgate:v1:[^u]*"), "ACL is too narrow. .*kvgate:v1:usage"),
        (with_flags("--sentinel"), "is a Sentinel"),
        (with_flags("--replicaof", "127.0.0.1", "0"), "is a read-only replica"),
        (with_flags("--rename-command", "TIME", ""), "lacks a command. .*TIME"),
        (with_flags(query="?db=99"), "no such database"),
        (cluster(2), "cluster of several shards"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_store_that_cannot_save_is_named(servers, start_gate, vllm, check, store, cause):
    settings = {"store": {"url": await store(servers)}}
    with pytest.raises(StartupError, match=cause) as caught:
        await start_gate(vllm, **settings)
    done = await check(settings, "--json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["can_serve"], result["saves_usage"]) == (1, False, False)
    assert result["findings"][0]["evidence"] == str(caught.value)
    assert "SECRET" not in done.stdout


@pytest.mark.parametrize("store", [with_acl(ENOUGH), cluster(1)], ids=["acl", "one shard"])
async def test_a_store_that_passes_keeps_everything(servers, start_gate, vllm, check, store):
    limits = {"requests_per_minute": 2, "tokens_per_day": 1000, "max_concurrent": 5}
    settings = {"store": {"url": await store(servers)}, "tenant_defaults": limits}
    assert json.loads((await check(settings, "--json")).stdout)["saves_usage"] is True
    with redis.Redis.from_url(settings["store"]["url"]) as client:
        assert client.scan() == (0, [])
        a, b = await start_gate(vllm, **settings), await start_gate(vllm, **settings)
        assert [(await gate.chat()).status for gate in (a, b, a)] == [200, 200, 429]

        def num_requests():
            rows = (row for key in client.scan_iter("*:usage:*") for row in client.hvals(key))
            return sum(json.loads(row)[0] for row in rows)

        await until(lambda: num_requests() == 2)
    assert all(gate.metric("store_up") and gate.metric("usage_saved") for gate in (a, b))


async def test_a_store_that_is_away_is_reported_and_stops_nothing(start_gate, vllm, check, caplog):
    with RedisServer() as server:
        settings = {"store": {"url": server.url}}
    gate = await start_gate(vllm, **settings)
    assert (await gate.chat()).status == 200
    assert "Usage cannot be saved in the store: Error 2 connecting" in caplog.text
    done = await check(settings)
    assert (done.exit_code, "usage_not_saved" in done.stdout) == (0, True)


async def test_check_tries_state_dir_and_leaves_it_as_it_is(check, tmp_path):
    assert (await check({"state_dir": "new/folder"})).exit_code == 0
    assert not (tmp_path / "new").exists()
    (tmp_path / "usage.sqlite3").write_text("notes " * 100)
    for folder, cause in ((".", "not a database"), ("usage.sqlite3/below", "Not a directory")):
        done = await check({"state_dir": folder})
        assert (done.exit_code, cause in " ".join(done.stdout.split())) == (1, True)
