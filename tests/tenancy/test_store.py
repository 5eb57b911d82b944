"""Several proxies' quotas over one real store."""

import asyncio
import contextlib
import json
from dataclasses import replace

import pytest

from kvgate.admission.messages import Priority, Usage
from kvgate.outcome import Outcome
from kvgate.settings import StoreSettings, Tenant
from kvgate.tenancy import Quotas, Store
from kvgate.tenancy import store as store_module
from tests.support.waiting import until
from tests.tenancy.helpers import granted, refused, remaining, reserve
from tests.tenancy.redis_server import RedisServer

# The store refills by its own clock: at 60 a minute, too slowly to matter here.
METERED = Tenant("metered", tokens_per_minute=60)
SINGLE = Tenant("single", max_concurrent=1)
NOTHING = Usage(0, 0)


@pytest.fixture(autouse=True)
def _patient_calls(monkeypatch):
    """A busy test machine must not look like a hung store."""
    monkeypatch.setattr(store_module, "_CALL_SECONDS", 10)


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def proxy(server):
    """Starts a proxy's store and quotas."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(lease_seconds=10, **settings):
            store = Store(StoreSettings(url=server.url, **settings), lease_seconds=lease_seconds)
            await store.start()
            stack.push_async_callback(store.close)
            return store, Quotas(store)

        yield start


async def die(store):
    """As `kill -9`: the proxy says nothing more."""
    task, store._task, store.up = store._task, None, False
    task.cancel()
    await asyncio.wait([task])


def stored_tokens(server):
    return float(server.client.hget("kvgate:v1:tenant:metered", "tokens") or 0)


def num_waiting(server):
    return sum("waiting" in v for v in server.client.hvals("kvgate:v1:tenant:single"))


@pytest.mark.parametrize("tenant", [METERED, Tenant("counted", requests_per_minute=2)])
async def test_two_proxies_share_one_quota(proxy, tenant):
    (_, a), (_, b) = await proxy(), await proxy()
    assert len(await granted([reserve(q, tenant, 25) for q in (a, b) * 10])) == 2
    refusal = await refused(reserve(b, tenant, 25))
    assert refusal.outcome is Outcome.RATE_LIMIT_EXCEEDED
    assert 5 < refusal.retry_after_seconds <= 30


async def test_another_prefix_shares_nothing(proxy, server):
    (_, a), (_, b) = await proxy(), await proxy(key_prefix="other")
    await reserve(a, METERED, 60)
    await reserve(b, METERED, 60)
    keys = sorted(server.client.keys())
    assert keys == ["kvgate:v1:tenant:metered", "other:v1:tenant:metered"]
    assert all(60 < server.client.ttl(key) <= 180 for key in keys)


async def test_a_tenant_without_limits_never_touches_the_store(proxy, server):
    store, a = await proxy()
    (await reserve(a, Tenant("free"), 100)).settle(Usage(100, 5))
    await store.close()
    assert server.client.keys() == []


async def test_a_refund_at_one_proxy_serves_a_waiter_at_another(proxy):
    (_, a), (_, b) = await proxy(), await proxy()
    tenant = replace(METERED, priority=Priority.BATCH)
    grant = await reserve(a, tenant, 5, 55)
    waiting = reserve(b, tenant, 50, wait=100)
    await until(lambda: remaining(b, tenant) < 30)
    grant.settle(Usage(5, 1))
    await asyncio.wait_for(waiting, 20)


async def test_the_store_refills_evenly(proxy, server):
    _, a = await proxy()
    seconds, _ = server.client.time()
    state = {"at": seconds - 30, "requests": 0, "tokens": 60}
    server.client.hset("kvgate:v1:tenant:metered", mapping=state)
    assert len(await granted([reserve(a, METERED, 15) for _ in range(4)])) == 2


async def test_concurrency_is_shared_and_makes_a_request_wait(proxy, server):
    (_, a), (_, b) = await proxy(), await proxy()
    grant = await reserve(a, SINGLE)
    assert (await refused(reserve(b, SINGLE, wait=0.01))).outcome is Outcome.QUEUE_TIMEOUT
    waiting = reserve(b, SINGLE, wait=20)
    await until(lambda: num_waiting(server))
    assert not waiting.done()
    grant.settle(NOTHING)
    await waiting


async def test_a_backlog_at_one_proxy_does_not_starve_another(proxy, server):
    (_, a), (_, b) = await proxy(), await proxy()
    grant = await reserve(a, SINGLE)
    older = reserve(b, SINGLE, wait=20)
    await until(lambda: num_waiting(server) == 1)
    newer = reserve(a, SINGLE, wait=20)
    await until(lambda: num_waiting(server) == 2)
    grant.settle(NOTHING)
    done, _ = await asyncio.wait([older, newer], return_when=asyncio.FIRST_COMPLETED)
    assert done == {older}
    older.result().settle(NOTHING)
    await newer


async def test_concurrency_holds_under_a_crowd(proxy):
    (_, a), (_, b) = await proxy(), await proxy()
    tenant = Tenant("few", max_concurrent=6)
    running, peaks = [], []

    async def request(quotas, sequences):
        grant = await reserve(quotas, tenant, wait=60, sequences=sequences)
        running.append(sequences)
        peaks.append(sum(running))
        await asyncio.sleep(0.005)
        running.remove(sequences)
        grant.settle(NOTHING)

    await asyncio.gather(*(request((a, b)[i % 2], 1 + i % 3) for i in range(40)))
    assert 3 <= max(peaks) <= 6


async def test_cancelling_at_any_step_leaks_nothing(proxy):
    (_, a), (_, b) = await proxy(), await proxy()
    tenant = replace(METERED, max_concurrent=1)
    for steps in range(60):
        task = reserve(a, tenant, 10, wait=20)
        for _ in range(steps):
            await asyncio.sleep(0)
        if not task.cancel():
            task.result().settle(NOTHING)
    await until(lambda: remaining(a, tenant) == 60)
    (await reserve(a, tenant, 0, wait=20)).settle(NOTHING)
    await reserve(b, tenant, 0, wait=20)


async def test_a_lease_lasts_while_its_proxy_lives_and_ends_when_it_dies(proxy):
    (store, a), (_, b) = await proxy(lease_seconds=1), await proxy()
    await reserve(a, SINGLE)
    await refused(reserve(b, SINGLE, wait=1.5))
    await die(store)
    await reserve(b, SINGLE, wait=20)


async def test_leases_from_before_the_stores_clock_went_back_have_lapsed(proxy, server):
    store, quotas = await proxy()
    lease = {"sequences": 1, "expires": server.client.time()[0] + 730 * 86_400}
    server.client.hset("kvgate:v1:tenant:single", "proxy:dead", json.dumps(lease))
    await reserve(quotas, SINGLE)
    assert store.up


async def test_a_proxy_that_stops_sends_its_charges_and_hands_back_its_leases(proxy, server):
    (store, a), (_, b) = await proxy(), await proxy()
    await reserve(a, SINGLE)
    (await reserve(a, METERED, 1)).settle(Usage(1, 499))
    await store.close()
    assert stored_tokens(server) == pytest.approx(500, abs=20)
    await reserve(b, SINGLE)


async def test_a_hung_store_delays_only_the_calls_that_find_it_out(proxy, server, monkeypatch):
    store, a = await proxy()
    await reserve(a, METERED, 25)
    server.freeze()
    monkeypatch.setattr(store_module, "_CALL_SECONDS", 0.05)
    assert len(await granted([reserve(a, METERED, 25) for _ in range(3)])) == 1
    assert not store.up

    task = reserve(a, METERED, 1)
    await asyncio.sleep(0)
    assert task.done()

    monkeypatch.setattr(store_module, "_CALL_SECONDS", 10)
    server.thaw()
    await until(lambda: store.up)
    assert 35 < stored_tokens(server) <= 51  # the call that timed out is not charged twice


async def test_a_restarted_store_gets_its_state_back(proxy, server, caplog):
    store, a = await proxy(lease_seconds=1)
    await reserve(a, SINGLE)
    await reserve(a, METERED, 30)
    server.kill()
    await until(lambda: not store.up)
    await reserve(a, METERED, 30)
    server.start()
    await until(lambda: stored_tokens(server) > 40)
    _, b = await proxy()
    await refused(reserve(b, METERED, 30))
    await refused(reserve(b, SINGLE))
    assert caplog.text.count("The store is down") == 1


async def test_a_proxy_can_start_before_its_store(proxy, server):
    server.kill()
    store, a = await proxy(lease_seconds=1)
    assert not store.up
    assert len(await granted([reserve(a, METERED, 25) for _ in range(3)])) == 2
    server.start()
    await until(lambda: store.up and stored_tokens(server) > 30)


async def test_a_wrong_password_is_reported_and_not_shown(server, caplog):
    server.client.config_set("requirepass", "another")
    store = Store(StoreSettings(url=f"{server.url}?password=SECRET"))
    await store.start()
    assert not store.up
    await store.close()
    assert "The store is down" in caplog.text
    assert "SECRET" not in caplog.text


async def test_a_request_that_outlives_its_tenants_limit_is_released_in_the_store(proxy, server):
    _, a = await proxy(lease_seconds=1)
    grant = await reserve(a, SINGLE)
    (await reserve(a, replace(SINGLE, max_concurrent=None))).settle(NOTHING)
    grant.settle(NOTHING)
    await until(lambda: "sequences" not in str(server.client.hvals("kvgate:v1:tenant:single")))


async def test_a_store_that_takes_no_writes_stays_down_and_is_dialled_again(server, proxy):
    store, quotas = await proxy(lease_seconds=0.2)
    server.client.execute_command("REPLICAOF", "127.0.0.1", "0")  # as after a failover
    (await reserve(quotas, METERED, 10)).settle(NOTHING)
    dialled = server.client.info()["total_connections_received"]

    def has_tried_again():
        assert not store.up
        return server.client.info()["total_connections_received"] >= dialled + 3

    await until(has_tried_again)
    server.client.execute_command("REPLICAOF", "NO", "ONE")
    await until(lambda: store.up)
