"""Usage and budgets, in a real SQLite file and in a real store, by a clock that the tests set."""

import asyncio
import contextlib
import json
import sqlite3
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest

from kvgate.admission.messages import Usage
from kvgate.outcome import Outcome
from kvgate.settings import Member, StoreSettings, Tenant
from kvgate.tenancy import Budgets, Quotas
from kvgate.tenancy.usage import Meter, UsageError, in_sqlite
from kvgate.tenancy.usage import meter as meter_module
from kvgate.tenancy.usage.in_sqlite import FILE_NAME, InSqlite
from kvgate.tenancy.usage.in_store import InStore
from kvgate.tenancy.usage.totals import KEPT_DAYS, Counts, Period
from tests.support.waiting import until
from tests.tenancy.helpers import refused, reserve
from tests.tenancy.redis_server import RedisServer

SAMPLES = Path(__file__).parent
DAILY = Tenant("team", tokens_per_day=1000)
# The store is read back only as far as it keeps, so these days follow the calendar.
FIRST = (datetime.now(UTC).date() - timedelta(70)).replace(day=1)


class Clock:
    def __init__(self):
        self.go_to(FIRST)

    def go_to(self, day):
        self.now = datetime(day.year, day.month, day.day, 18, tzinfo=UTC).timestamp()

    def __call__(self):
        return self.now


class Proxy:
    def __init__(self, keeper, clock, tenant):
        self.keeper, self.tenant, self.meter = keeper, tenant, Meter(keeper, clock)
        self.budgets = Budgets(self.meter)
        self.budgets.configure([tenant])
        self.quotas = Quotas(budgets=self.budgets)

    async def spend(self, tokens, tenant=None, member="", cached=0):
        tenant, usage = tenant or self.tenant, Usage(tokens, 0, cached_tokens=cached)
        (await reserve(self.quotas, tenant, tokens)).settle(usage)
        self.meter.add(tenant, member, "m", usage)

    async def save(self):
        await self.meter.catch_up([])

    @property
    def left(self):
        return [budget.left_tokens for budget in self.budgets.status(self.tenant)]


async def rows(keeper):
    return {row: counts async for row, counts in keeper.rows(date.min, date.max)}


@pytest.fixture(autouse=True)
def _patient_saves(monkeypatch):
    """A busy test machine must not look like a slow disk."""
    monkeypatch.setattr(meter_module, "_CATCH_UP_SECONDS", 10)
    monkeypatch.setattr(meter_module, "SAVE_SECONDS", 0.02)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "store"])
def new_keeper(request, tmp_path):
    if request.param == "sqlite":
        return lambda: InSqlite(tmp_path)
    url = request.getfixturevalue("server").url
    return lambda: InStore(StoreSettings(url=url))


only_sqlite = pytest.mark.parametrize("new_keeper", ["sqlite"], indirect=True)
only_store = pytest.mark.parametrize("new_keeper", ["store"], indirect=True)


@pytest.fixture
async def start(new_keeper, clock):
    async with contextlib.AsyncExitStack() as stack:

        async def start(tenant=DAILY):
            proxy = Proxy(new_keeper(), clock, tenant)
            await proxy.meter.start()
            stack.push_async_callback(proxy.meter.close)
            return proxy

        yield start


async def test_a_spent_budget_is_refused_for_good_until_midnight(start, clock):
    proxy = await start()
    await proxy.spend(900)
    refusal = await refused(proxy.spend(101))
    assert (refusal.outcome, refusal.is_final) == (Outcome.BUDGET_EXCEEDED, True)
    assert refusal.retry_after_seconds == 6 * 3600
    assert f"has 100 left. It is renewed at {FIRST + timedelta(1)} 00:00 UTC" in refusal.message
    await proxy.spend(100)
    clock.now += 6 * 3600
    await proxy.spend(1000)


async def test_a_months_budget_outlasts_the_day(start, clock):
    proxy = await start(replace(DAILY, tokens_per_month=1500))
    await proxy.spend(1000)
    clock.go_to(FIRST + timedelta(27))
    assert "budget for the month has 500 left" in (await refused(proxy.spend(1001))).message
    clock.go_to(FIRST + timedelta(31))
    await proxy.spend(1000)


@pytest.mark.parametrize(
    ("day", "end"),
    [("2028-02-29", "2028-03-01"), ("2027-01-31", "2027-02-01"), ("2027-12-01", "2028-01-01")],
)
def test_a_month_ends_on_the_first_of_the_next(day, end):
    assert str(Period.MONTH.end(day).date()) == end


async def test_a_members_budget_is_inside_its_tenants(start):
    member = Member("team", "ci", tokens_per_day=300)
    proxy = await start(replace(DAILY, members={"ci": member}))
    on_own_key = replace(proxy.tenant, member=member)
    await proxy.spend(200, on_own_key, "ci")
    assert "your key's budget" in (await refused(proxy.spend(101, on_own_key, "ci"))).message
    await proxy.spend(750)
    assert "your budget" in (await refused(proxy.spend(51, on_own_key, "ci"))).message
    assert proxy.left == [50, 100]


async def test_cached_tokens_cost_their_weight(start):
    proxy = await start(replace(DAILY, cached_token_weight=0.1))
    await proxy.spend(900, cached=800)
    assert proxy.left == [1000 - 100 - 80]


async def test_a_request_waits_for_what_running_ones_have_reserved(start):
    proxy = await start()
    running = await reserve(proxy.quotas, DAILY, 100, 800)
    impatient = await refused(reserve(proxy.quotas, DAILY, 500))
    assert (impatient.outcome, impatient.is_final) == (Outcome.RATE_LIMIT_EXCEEDED, False)
    patient = reserve(proxy.quotas, DAILY, 500, wait=20)
    await asyncio.sleep(0)
    running.settle(Usage(100, 1))
    await patient


async def test_a_budget_is_not_held_by_a_request_that_its_quota_refused(start):
    proxy = await start(replace(DAILY, requests_per_minute=1))
    await proxy.spend(1)
    await refused(proxy.spend(500))
    assert proxy.meter.held_tokens("team") == 0


async def test_what_was_saved_is_known_to_a_proxy_that_starts_later(start):
    first = await start(Tenant("team"))  # the budget is set only afterwards
    await first.spend(700)
    await first.save()
    assert (await start()).left == [300]


async def test_closing_saves_more_rows_than_fit_one_batch(new_keeper, clock):
    meter = Meter(new_keeper(), clock)
    await meter.start()
    for number in range(1200):
        meter.add(DAILY, f"caller {number}", "m", Usage(10, 2, cached_tokens=3))
    await meter.close()
    async with contextlib.aclosing(reader(new_keeper())) as saved:
        by_member = {row.member: counts async for row, counts in saved}
    assert len(by_member) == 1001
    assert by_member["caller 7"] == Counts(1, 10, 3, 2)
    assert by_member["(other)"] == Counts(200, 2000, 600, 400)


async def test_estimates_are_marked_and_a_request_without_tokens_counts(start):
    proxy = await start()
    for usage in (Usage(10, 2), Usage(20, 3, is_estimate=True), Usage(0, 0)):
        proxy.meter.add(DAILY, "", "m", usage)
        await proxy.save()
    assert list((await rows(proxy.keeper)).values()) == [Counts(3, 30, 0, 5, 1)]
    assert proxy.left == [965]


async def test_the_secret_is_made_once_and_outlives_its_proxy(start, tmp_path):
    first, second = await start(), await start()
    assert len(first.meter.secret) == 64
    assert second.meter.secret == first.meter.secret
    stranger = Meter(InSqlite(tmp_path / "elsewhere"))
    assert stranger.secret == ""
    await stranger.start()
    await stranger.close()
    assert stranger.secret not in ("", first.meter.secret)


@only_store
async def test_proxies_take_the_secret_that_is_stored(start, server):
    proxy = await start()
    server.client.hset("kvgate:v1:deployment", "secret", "another")
    await until(lambda: proxy.meter.secret == "another")


async def reader(keeper):
    try:
        async for pair in keeper.rows(date.min, date.max):
            yield pair
    finally:
        await keeper.close()


@only_sqlite
async def test_a_full_disk_is_reported_and_loses_nothing(start, monkeypatch, caplog):
    proxy, connect = await start(), sqlite3.connect

    def connect_to_full_disk(path):
        database = connect(path)
        database.execute("PRAGMA max_page_count = 1")  # it stays at the file's present size
        return database

    with monkeypatch.context() as patch:
        patch.setattr(in_sqlite.sqlite3, "connect", connect_to_full_disk)
        for number in range(100):
            await proxy.spend(9, member=f"{number:>100}")
        await until(lambda: proxy.meter.problem)
        assert "disk is full" in caplog.text
        await proxy.spend(50)
        await refused(proxy.spend(51))
    await until(lambda: proxy.meter.problem is None)
    await proxy.save()
    assert sum(counts.prompt_tokens for counts in (await rows(proxy.keeper)).values()) == 950


@only_sqlite
async def test_a_deleted_file_does_not_renew_the_budget(start, tmp_path, caplog):
    proxy = await start()
    secret = proxy.meter.secret
    await proxy.spend(700)
    await proxy.save()
    await asyncio.get_running_loop().run_in_executor(
        proxy.keeper._thread, (tmp_path / FILE_NAME).unlink
    )
    await until(lambda: "Saved usage was lost" in caplog.text)
    later = await start()
    assert (later.left, later.meter.secret) == ([300], secret)


@only_sqlite
async def test_old_days_are_dropped(start, clock):
    proxy = await start()
    for days in (0, 1, KEPT_DAYS + 1):
        clock.go_to(FIRST + timedelta(days))
        await proxy.spend(1)
        await proxy.save()
    assert min(await rows(proxy.keeper)).day == str(FIRST + timedelta(1))


@only_sqlite
async def test_a_file_that_is_not_ours_stops_the_start_and_is_left_alone(start, tmp_path):
    path = tmp_path / FILE_NAME
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(UsageError, match="needs a newer release"):
        await start()
    path.write_text("notes " * 100)
    with pytest.raises(UsageError, match="not a database"):
        await start()
    assert path.read_text() == "notes " * 100


@only_store
async def test_proxies_that_race_do_not_overspend(start):
    proxies = [await start(), await start()]
    tasks = [reserve(proxy.quotas, DAILY, 100) for _ in range(12) for proxy in proxies]
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert 1 <= sum(not isinstance(result, Exception) for result in results) <= 10


@only_store
async def test_a_batch_whose_reply_was_lost_is_added_once(start, monkeypatch):
    proxy = await start()
    save, lost = proxy.keeper.save, []

    async def lose_first_reply(report):
        reply = await save(report)
        if report.batch.rows and not lost:
            lost.append(report)
            raise UsageError("no answer in time")
        return reply

    monkeypatch.setattr(proxy.keeper, "save", lose_first_reply)
    await proxy.spend(400)
    await until(lambda: lost and proxy.meter.problem is None)
    assert (proxy.left, list((await rows(proxy.keeper)).values())) == ([600], [Counts(1, 400)])


@only_store
async def test_a_lost_store_stops_nothing_and_is_refilled(start, server):
    proxy = await start()
    await proxy.spend(400)
    await proxy.save()
    secret = proxy.meter.secret
    server.kill()
    await until(lambda: proxy.meter.problem)
    await proxy.spend(500)
    await refused(proxy.spend(101))
    server.start()
    await until(lambda: proxy.meter.problem is None)
    await proxy.save()
    later = await start()
    assert (later.left, later.meter.secret) == ([100], secret)


async def test_usage_in_format_1_opens_whole(new_keeper, start, clock, tmp_path, request):
    keeper = new_keeper()
    if keeper.is_shared:
        day, client = FIRST, request.getfixturevalue("server").client
        text = (SAMPLES / "usage_v1.json").read_text().replace("2026-03-09", str(day))
        for key, fields in json.loads(text.replace('2026-03"', f'{day:%Y-%m}"')).items():
            client.hset(key, mapping=fields)
    else:
        day = date(2026, 3, 9)
        with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
            database.executescript((SAMPLES / "usage_v1.sql").read_text())
    assert {row: counts async for row, counts in reader(keeper)} == {
        (str(day), "team", "", "m"): (2, 300, 100, 20, 0),
        (str(day), "team", "ci", "m"): (1, 50, 0, 5, 0),
    }
    clock.go_to(day)
    members = {"ci": Member("team", "ci", tokens_per_month=100)}
    assert (await start(replace(DAILY, members=members))).left == [625, 45]
