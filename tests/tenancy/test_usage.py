"""Usage and budgets, in a real SQLite file and in a real store, by a clock that the tests set."""

import asyncio
import contextlib
import json
import sqlite3
import time
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest

from kvgate.admission.messages import Usage
from kvgate.outcome import Outcome
from kvgate.settings import Member, StoreSettings, Tenant
from kvgate.tenancy import Budgets, Quotas
from kvgate.tenancy.usage import Meter, UsageError, in_sqlite, totals
from kvgate.tenancy.usage import meter as meter_module
from kvgate.tenancy.usage.in_sqlite import FILE_NAME, InSqlite
from kvgate.tenancy.usage.in_store import InStore
from kvgate.tenancy.usage.totals import Counts, Period
from tests.support.waiting import until
from tests.tenancy.helpers import refused, reserve
from tests.tenancy.redis_server import RedisServer

SAMPLES = Path(__file__).parent
DAILY = Tenant("team", tokens_per_day=1000)
FIRST = date(2026, 3, 1)


class Clock:
    """True time, a steady clock that follows it, and a wall clock that is off by `error`."""

    def __init__(self):
        self.error = 0
        self.go_to(FIRST)

    def go_to(self, day):
        self.now = datetime(day.year, day.month, day.day, 18, tzinfo=UTC).timestamp()

    def wall(self):
        return self.now + self.error

    def steady(self):
        return self.now


def meter_for(keeper, clock):
    """A real store's clock cannot be set, so the test's is put in its replies."""
    save = keeper.save

    async def save_by_our_clock(report):
        return replace(await save(report), clock=clock.wall())

    if keeper.is_shared:
        keeper.save = save_by_our_clock
    return Meter(keeper, clock.wall, clock.steady)


class Proxy:
    def __init__(self, keeper, clock, tenant):
        self.keeper, self.tenant, self.meter = keeper, tenant, meter_for(keeper, clock)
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


async def test_a_member_that_waits_at_its_cap_holds_none_of_its_tenants_budget(start):
    member = Member("team", "ci", max_concurrent=1)
    proxy = await start(replace(DAILY, members={"ci": member}))
    on_own_key = replace(proxy.tenant, member=member)
    await reserve(proxy.quotas, on_own_key, 200)
    waiting = [reserve(proxy.quotas, on_own_key, 200, wait=20) for _ in range(4)]
    await until(lambda: proxy.quotas._lines[member.account].num_requests == 4)
    await reserve(proxy.quotas, proxy.tenant, 700)
    for task in waiting:
        task.cancel()


async def test_colleagues_on_their_own_keys_do_not_starve_a_large_request_of_budget(start):
    member = Member("team", "ci")
    proxy = await start(replace(DAILY, members={"ci": member}))
    running = await reserve(proxy.quotas, proxy.tenant, 500)
    large = reserve(proxy.quotas, proxy.tenant, 900, wait=20)
    await asyncio.sleep(0)
    await refused(reserve(proxy.quotas, replace(proxy.tenant, member=member), 100))
    running.settle(Usage(0, 0))
    await large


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


async def test_closing_saves_more_rows_than_fit_one_batch(new_keeper, clock, monkeypatch):
    monkeypatch.setattr(meter_module, "MAX_NAMES", 1000)
    meter = meter_for(new_keeper(), clock)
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


async def test_the_oldest_days_with_usage_are_dropped(start, clock, monkeypatch):
    monkeypatch.setattr(totals, "KEPT_DAYS", 2)
    proxy = await start()
    for days in (0, 1, 500, 501):
        clock.go_to(FIRST + timedelta(days))
        await proxy.spend(1)
        await proxy.save()
        await until(lambda: not getattr(proxy.keeper, "_pruning", None))
    days = [row.day for row in await rows(proxy.keeper)]
    assert days == [str(FIRST + timedelta(days)) for days in (1, 500, 501)]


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
    keeper, day = new_keeper(), date(2026, 3, 9)
    if keeper.is_shared:
        client = request.getfixturevalue("server").client
        for key, fields in json.loads((SAMPLES / "usage_v1.json").read_text()).items():
            client.hset(key, mapping=fields)
    else:
        with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
            database.executescript((SAMPLES / "usage_v1.sql").read_text())
    assert {row: counts async for row, counts in reader(keeper)} == {
        (str(day), "team", "", "m", ""): (2, 300, 100, 20, 0),
        (str(day), "team", "ci", "m", ""): (1, 50, 0, 5, 0),
    }
    clock.go_to(day)
    members = {"ci": Member("team", "ci", tokens_per_month=100)}
    assert (await start(replace(DAILY, members=members))).left == [625, 45]


# Wrong clocks

HOUR, DAY = 3600, 86_400
BOTH = replace(DAILY, tokens_per_month=1500)
JUMPS = [730 * DAY, 365 * DAY, 40 * DAY, DAY, 7 * HOUR, -DAY, -40 * DAY, -56 * 365 * DAY]


async def let_pass(clock, seconds, *proxies):
    """The clocks are read before and after, and what follows from that is saved and read."""
    for step in (0, seconds, 0, 0):
        clock.now += step
        for proxy in proxies:
            await proxy.meter.catch_up([b.total for b in proxy.budgets._budgets((proxy.tenant,))])


async def tokens_by_day(proxy):
    return {row.day: counts.prompt_tokens for row, counts in (await rows(proxy.keeper)).items()}


@pytest.fixture
def restart(start):
    async def restart(proxy, clock, *, error, stopped_seconds=1):
        await proxy.meter.close()
        clock.now += stopped_seconds
        clock.error = error
        return await start(BOTH)

    return restart


@pytest.mark.parametrize("jump", JUMPS)
async def test_a_jump_of_the_clock_loses_and_renews_nothing(start, clock, jump, caplog):
    clock.go_to(FIRST - timedelta(90))
    proxy = await start(BOTH)
    await proxy.spend(5)
    clock.go_to(FIRST)
    await proxy.spend(600)
    await proxy.save()
    for error, tokens in ((jump, 300), (0, 100)):
        clock.error = error
        await let_pass(clock, 120, proxy)
        refusal = await refused(proxy.spend(401))
        assert refusal.retry_after_seconds == 6 * HOUR - (120 if error else 240)
        await proxy.spend(tokens)
    await proxy.save()
    assert await tokens_by_day(proxy) == {"2025-12-01": 5, "2026-03-01": 1000}
    assert proxy.left == [0, 500]
    assert caplog.text.count(f"clock is off by {jump:+} s") == 1


@pytest.mark.parametrize("jump", [730 * DAY, 365 * DAY, -DAY, -730 * DAY])
async def test_a_restart_with_a_wrong_clock_loses_and_renews_nothing(start, restart, clock, jump):
    proxy = await start(BOTH)
    await proxy.spend(600)
    proxy = await restart(proxy, clock, error=jump)
    await let_pass(clock, 600, proxy)
    assert proxy.left == [400, 900]
    await proxy.spend(300)
    proxy = await restart(proxy, clock, error=0)
    assert (proxy.left, await tokens_by_day(proxy)) == ([100, 600], {"2026-03-01": 900})


async def test_a_restart_does_not_make_a_doubted_clock_right(start, restart, clock):
    proxy = await start(BOTH)
    await proxy.spend(600)
    clock.error = 40 * DAY
    await let_pass(clock, 5, proxy)
    assert (await restart(proxy, clock, error=40 * DAY)).left == [400, 900]


@pytest.mark.parametrize(("days", "left"), [(1, [1000, 900]), (200, [1000, 1500])])
async def test_a_proxy_that_was_stopped_starts_on_the_right_day(start, restart, clock, days, left):
    proxy = await start(BOTH)
    await proxy.spend(600)
    proxy = await restart(proxy, clock, error=0, stopped_seconds=days * DAY)
    assert (proxy.meter.today, proxy.left) == (str(FIRST + timedelta(days)), left)


@pytest.mark.parametrize("jump", [3 * DAY, 40 * DAY])
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_wrong_clock_that_passed_for_a_stop_is_undone(
    start, restart, clock, jump, restarts
):
    proxy = await start(BOTH)
    await proxy.spend(600)
    proxy = await restart(proxy, clock, error=jump)
    await proxy.spend(300)
    if restarts:
        proxy = await restart(proxy, clock, error=0)
    else:
        clock.error = 0
        await let_pass(clock, 0, proxy)
    assert (proxy.meter.today, proxy.left) == ("2026-03-01", [100, 600])
    assert sum((await tokens_by_day(proxy)).values()) == 900
    clock.now += jump  # when that day really comes, none of its budget is spent
    await proxy.spend(600)
    assert proxy.left[0] == 400


async def test_a_machine_that_was_paused_reaches_the_right_day(start, clock):
    proxy = await start(BOTH)
    await proxy.spend(600)
    clock.error = 3 * DAY  # the steady clock has missed it
    await let_pass(clock, HOUR, proxy)
    assert (proxy.meter.today, proxy.left) == ("2026-03-04", [1000, 900])


@pytest.mark.parametrize("error", [730 * DAY, 40 * DAY, -56 * 365 * DAY])
async def test_a_wrong_first_date_is_corrected_with_what_was_spent(start, clock, error):
    clock.error = error
    proxy = await start(BOTH)
    await proxy.spend(600)
    clock.error = 0
    await let_pass(clock, HOUR, proxy)
    assert (proxy.meter.today, proxy.left) == ("2026-03-01", [400, 900])


@pytest.mark.parametrize("jump", [730 * DAY, -40 * DAY])
async def test_a_wrong_clock_that_is_followed_renews_nothing(
    start, clock, new_keeper, jump, caplog
):
    proxies = [await start(BOTH) for _ in range(1 + new_keeper().is_shared)]
    await proxies[0].spend(600)
    clock.error = jump
    await let_pass(clock, HOUR, *proxies)
    assert {proxy.meter.today for proxy in proxies} == {str(FIRST + timedelta(seconds=jump))}
    assert all(proxy.left == [400, 900] for proxy in proxies)
    await proxies[-1].spend(300)
    await proxies[-1].save()
    clock.error = 0
    await let_pass(clock, 0, *proxies)
    assert all(proxy.left == [100, 600] for proxy in proxies)
    assert sum((await tokens_by_day(proxies[0])).values()) == 900
    assert "was lost" not in caplog.text


@only_sqlite
async def test_a_file_of_format_1_is_safe_from_a_wrong_clock(start, clock, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        database.executescript((SAMPLES / "usage_v1.sql").read_text())
    clock.error = 730 * DAY
    proxy = await start(BOTH)
    assert (proxy.meter.today, proxy.left) == ("2026-03-09", [625, 1125])


async def test_proxies_whose_clocks_disagree_go_by_the_stores(server):
    keeper = InStore(StoreSettings(url=server.url))
    meters = [
        Meter(InStore(StoreSettings(url=server.url)), lambda error=error: time.time() + error)
        for error in (730 * DAY, -3 * DAY)
    ]
    server.kill()
    for meter in meters:
        await meter.start()
        meter.add(DAILY, "", "m", Usage(100, 0))
    server.start()
    await until(lambda: all(meter.secret for meter in meters))
    for meter in meters:
        await meter.close()
        assert meter.clock() == pytest.approx(server.client.time()[0], abs=30)
    saved = {row.day: counts async for row, counts in reader(keeper)}
    assert saved == {meters[0].today: Counts(2, 200)}


@only_store
async def test_no_usage_is_left_to_expire_by_the_stores_clock(start, server):
    for key in ("kvgate:v1:usage:2026-01-05", "kvgate:v1:spent:2026-01"):
        server.client.hset(key, "name", "[1]")
        server.client.expire(key, 400 * DAY)  # as the first release left them
    await (await start()).spend(1)
    await until(lambda: len(server.client.keys()) == 7)
    await until(lambda: not server.client.info("keyspace")["db0"]["expires"])
