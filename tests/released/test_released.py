"""What release 0.1.0 stored opens whole.

That release wrote the samples, and they are never edited. `usage.sql` and `store.json` are dumps
after four requests, each `.csv` is what its `kvgate usage` then printed, and `settings.json` is how
it read `kvgate.yaml`.
"""

import asyncio
import contextlib
import json
import sqlite3
from datetime import date
from pathlib import Path

import pytest
from pydantic import SecretStr

from kvgate.admission.messages import Usage
from kvgate.settings import Member, StoreSettings, Tenant, load_settings
from kvgate.tenancy import Quotas, Store
from kvgate.tenancy import store as store_module
from kvgate.tenancy.usage.in_sqlite import FILE_NAME, FORMAT_VERSION, InSqlite
from kvgate.tenancy.usage.in_store import InStore
from kvgate_loadtest.load.record import read_record
from tests.cli.test_commands import kvgate
from tests.tenancy.helpers import refused, reserve
from tests.tenancy.redis_server import RedisServer
from tests.tenancy.test_usage import Clock, Proxy

SAMPLES = Path(__file__).parent
DAY = date(2026, 12, 30)
TEAM = Tenant(
    "team", tokens_per_month=1000, members={"ci": Member("team", "ci", tokens_per_day=100)}
)


def sample(name):
    return (SAMPLES / name).read_text(encoding="utf-8")


def assert_holds(opened, stored):
    """Later releases may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(opened[key], value)
    elif isinstance(stored, list):
        for pair in zip(opened, stored, strict=True):
            assert_holds(*pair)
    elif isinstance(opened, dict):  # a key, which may now have a name and an end
        assert opened == {"key": SecretStr(stored), "name": None, "expires": None}
    elif isinstance(opened, SecretStr):
        assert opened.get_secret_value() == stored
    else:
        assert (str(opened) if isinstance(opened, Path) else opened) == stored


@pytest.fixture
def server():
    with RedisServer() as server:
        for key, fields in json.loads(sample("store.json")).items():
            server.client.hset(key, mapping=fields)
        yield server


def test_settings():
    opened = load_settings(SAMPLES / "kvgate.yaml").model_dump()
    stored = json.loads(sample("settings.json"))
    del stored["queue"]["max_bytes"]  # it is now part of `limits.max_memory_bytes`
    assert_holds(opened, stored)


def test_a_load_record():
    opened = read_record(SAMPLES / "record.json").model_dump(mode="json")
    assert_holds(opened, json.loads(sample("record.json")))


async def assert_usage_carries_on(keeper, config, printed):
    async def report():
        flags = ("--config", config, "--by", "day,tenant,member,model", "--csv")
        return (await asyncio.to_thread(kvgate, "usage", *flags)).stdout.splitlines()[1:]

    rows = [f"{row},0" for row in printed.splitlines()[1:]]
    assert await report() == rows
    clock = Clock()
    clock.go_to(DAY)
    proxy = Proxy(keeper, clock, TEAM)
    await proxy.meter.start()
    assert proxy.left == [1000 - 438, 100 - 72]
    proxy.meter.add(TEAM, "ci", "simulated", Usage(8, 5, is_estimate=True))
    await proxy.meter.close()
    assert await report() == [*rows[:2], f"{DAY},team,ci,simulated,2,70,48,15,1"]


async def test_a_usage_file(tmp_path):
    (config := tmp_path / "kvgate.yaml").write_text("state_dir: .")
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        database.executescript(sample("usage.sql"))
        await assert_usage_carries_on(InSqlite(tmp_path), config, sample("usage.csv"))
        assert database.execute("PRAGMA user_version").fetchone() == (FORMAT_VERSION,)


async def test_usage_in_a_store(server, tmp_path):
    (config := tmp_path / "kvgate.yaml").write_text(f"store: {{url: '{server.url}'}}")
    keeper = InStore(StoreSettings(url=server.url))
    await assert_usage_carries_on(keeper, config, sample("store.csv"))
    # That release, if it still runs beside this one, reads exactly four counts.
    assert {len(json.loads(row)) for row in server.client.hvals(f"kvgate:v1:usage:{DAY}")} == {4}


async def test_a_quota_in_a_store(server, monkeypatch):
    monkeypatch.setattr(store_module, "_CALL_SECONDS", 10)
    server.client.hset("kvgate:v1:tenant:team", "at", server.client.time()[0])
    store = Store(StoreSettings(url=server.url))
    await store.start()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(store.close)
        quotas, tenant = Quotas(store), Tenant("team", tokens_per_minute=500)
        await refused(reserve(quotas, tenant, 400))  # over 400 are in use
        await reserve(quotas, tenant, 50)
