"""However many names callers give, memory is bounded and nothing that is spent is forgotten."""

import asyncio
import contextlib
import json
import sqlite3
from dataclasses import replace
from datetime import timedelta

import pytest

from kvgate.admission.messages import Usage
from kvgate.outcome import Outcome
from kvgate.settings import Mode, StoreSettings, Tenant
from kvgate.settings.members import MemberDefaults
from kvgate.tenancy import Quotas, Store
from kvgate.tenancy import quotas as quotas_module
from kvgate.tenancy.usage import UsageError
from kvgate.tenancy.usage import meter as meter_module
from kvgate.tenancy.usage.in_sqlite import FILE_NAME
from tests.support.waiting import until
from tests.tenancy import test_usage as usage
from tests.tenancy.helpers import refused, reserve

_patient_saves, clock, server = usage._patient_saves, usage.clock, usage.server
new_keeper, start = usage.new_keeper, usage.start


def team(name="team", **each):
    return Tenant(name, member_defaults=MemberDefaults(**each).for_unlisted(name))


TEAM = team(tokens_per_day=100)


async def spend(proxy, name, tokens):
    await proxy.spend(tokens, proxy.tenant.for_member(name), name)


async def refusal_of(proxy, name, tokens=20):
    return await refused(reserve(proxy.quotas, proxy.tenant.for_member(name), tokens))


async def test_names_beyond_the_cache_and_the_rows_keep_their_budgets(start, monkeypatch):
    monkeypatch.setattr(meter_module, "MAX_CACHED_TOTALS", 10)
    monkeypatch.setattr(meter_module, "MAX_NAMES", 5)
    proxy, names = await start(TEAM), [f"person {number}" for number in range(40)]
    for name in names:
        await spend(proxy, name, 90)
    await proxy.save()
    assert {(await refusal_of(proxy, name)).outcome for name in names} == {Outcome.BUDGET_EXCEEDED}
    assert (len(proxy.meter._saved), len(proxy.budgets._heads)) == (10, 0)
    assert list(proxy.quotas._lines) == ["team"]
    assert {row.member for row in await usage.rows(proxy.keeper)} == {*names[:5], "(other)"}


async def test_a_budget_that_is_set_later_counts_what_a_name_has_used(start):
    proxy = await start(Tenant("team"))
    await spend(proxy, "ann", 90)
    await proxy.save()
    assert (await refusal_of(await start(TEAM), "ann")).outcome is Outcome.BUDGET_EXCEEDED


@usage.only_store
async def test_what_another_proxy_has_spent_since_is_read_again(start, clock):
    large = team(tokens_per_day=1_000_000)  # so a small request need not ask for its own sake
    one, two = await start(large), await start(large)
    await spend(one, "ann", 10)
    await one.save()
    await spend(two, "ann", 999_980)
    await two.save()
    clock.now += 1
    assert (await refusal_of(one, "ann")).outcome is Outcome.BUDGET_EXCEEDED


async def test_simultaneous_first_requests_of_one_name_cannot_overspend(start):
    proxy = await start(TEAM)
    asked = [reserve(proxy.quotas, TEAM.for_member("ann"), 40) for _ in range(5)]
    results = await asyncio.gather(*asked, return_exceptions=True)
    assert sum(not isinstance(each, Exception) for each in results) == 2


async def test_past_a_days_bound_new_names_are_refused_and_known_ones_served(
    start, clock, monkeypatch
):
    monkeypatch.setattr(meter_module, "MAX_NEW_BUDGETS", 2)
    proxy = await start(TEAM)
    for name in ("ann", "ann", "ann", "bob", "ann"):
        await spend(proxy, name, 10)
    assert "more new names" in (await refusal_of(proxy, "cat")).message
    await proxy.spend(10, team("other", tokens_per_day=100).for_member("cat"))
    clock.go_to(usage.FIRST + timedelta(1))
    await spend(proxy, "cat", 10)


@usage.only_sqlite
@pytest.mark.parametrize("mode", Mode)
async def test_while_nothing_can_be_saved_the_names_in_memory_are_bounded(start, monkeypatch, mode):
    async def fail(_):
        raise UsageError("The disk is full")

    monkeypatch.setattr(meter_module, "MAX_UNSAVED_BUDGETS", 3)
    monkeypatch.setattr(meter_module, "MAX_NAMES", 1)
    proxy = await start(tenant := replace(TEAM, mode=mode))
    proxy.keeper.save = fail
    await until(lambda: proxy.meter.problem)
    for name in "abc":
        await spend(proxy, name, 90)
    assert "more new names" in (await refusal_of(proxy, "d")).message
    assert (await refusal_of(proxy, "a")).outcome is Outcome.BUDGET_EXCEEDED
    proxy.meter.add(tenant.for_member("d"), "d", "m", Usage(10, 0))
    assert len(proxy.meter._rows) == 4  # a trial serves the fourth, but opens no budget for it
    assert (("2026-03-01", "team\td") in proxy.meter._unsaved) == (mode is Mode.ENFORCE)


async def use(quotas, tenant, name):
    (await reserve(quotas, tenant.for_member(name))).settle(Usage(0, 0))


async def test_a_names_quota_is_kept_until_it_is_whole_again(clock, monkeypatch):
    monkeypatch.setattr(quotas_module, "MAX_NAMES_IN_USE", 10)
    quotas, tenant = Quotas(clock=clock.steady), team(requests_per_minute=1)
    for number in range(10):
        await use(quotas, tenant, str(number))
    assert "more new names" in (await refused(use(quotas, tenant, "new"))).message
    for number in range(10):
        assert "quota of 1" in (await refused(use(quotas, tenant, str(number)))).message
    await use(quotas, team("other", requests_per_minute=1), "new")
    for number in range(100):
        clock.now += 60
        await use(quotas, tenant, f"later {number}")
    assert set(quotas._lines) == {"team", "team\tlater 99", "other", "other\tnew"}


async def test_a_name_that_is_being_read_or_runs_is_not_forgotten(clock):
    quotas, tenant = Quotas(clock=clock.steady), team(max_concurrent=1, requests_per_minute=60)
    await reserve(quotas, tenant.for_member("runs"))
    with quotas.charge_early(tenant.for_member("is read")):
        clock.now += 60
        for number in range(10):
            await use(quotas, tenant, str(number))
        assert "team\tis read" in quotas._lines
    second = await refused(reserve(quotas, tenant.for_member("runs")))
    assert second.outcome is Outcome.QUEUE_TIMEOUT


async def test_the_stores_links_go_with_the_names(server):
    store = Store(StoreSettings(url=server.url))
    await store.start()
    quotas, tenant = Quotas(store), team(max_concurrent=1)
    for number in range(50):
        await use(quotas, tenant, str(number))
    assert list(store._links) == ["team\t49"]
    await store.close()


async def test_usage_with_named_keys_opens_whole(new_keeper, start, tmp_path, request):
    if new_keeper().is_shared:
        client = request.getfixturevalue("server").client
        for key, fields in json.loads(
            (usage.SAMPLES / "usage_named_keys.json").read_text()
        ).items():
            client.hset(key, mapping=fields)
    else:
        with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
            database.executescript((usage.SAMPLES / "usage_v3.sql").read_text())
    proxy = await start(TEAM)
    assert await usage.rows(proxy.keeper) == {
        ("2026-03-01", "team", "", "m", ""): (2, 30, 10, 20, 0),
        ("2026-03-01", "team", "ann", "m", "chat"): (1, 90, 0, 5, 1),
    }
    assert "has 5 left" in (await refusal_of(proxy, "ann")).message
    assert "has 50 left" in (await refusal_of(proxy, "", 60)).message
