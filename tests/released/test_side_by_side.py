"""A proxy of 0.1.0 and one of today's share a store, as they do during an upgrade.

The two `.lua` files are that release's scripts, and are never edited. `OldProxy` sends them what
that release sent.
"""

import json
from datetime import date
from pathlib import Path

import pytest

from kvgate.admission.messages import Usage
from kvgate.settings import StoreSettings, Tenant
from kvgate.tenancy import Budgets, Quotas, Store
from kvgate.tenancy.usage import Meter
from kvgate.tenancy.usage.in_store import InStore
from kvgate.tenancy.usage.totals import Counts, Total
from tests.tenancy.helpers import granted, refused, reserve


class OldProxy:
    def __init__(self, server):
        self._client, self._num_batches = server.client, 0

    def _run(self, name, keys, *arguments):
        script = (Path(__file__).parent / name).read_text()
        return json.loads(self._client.eval(script, len(keys), *keys, *arguments))

    def claim(self, tenant, count):
        """What each of `count` requests is short of, or False."""
        unused = {"used": 0, "change": 0}
        report = {
            "requests": {"per_minute": tenant.requests_per_minute or 0, **unused},
            "tokens": {"per_minute": 0, **unused},
            "restore": False,
            "max_concurrent": tenant.max_concurrent or 0,
            "sequences": 0,
            "claims": [{"tokens": 0, "sequences": 1, "waited": 0, "waits_for_quota": False}]
            * count,
        }
        keys = [f"kvgate:v1:tenant:{tenant.name}"]
        return self._run("accounts.lua", keys, "old", 30, json.dumps([report]))[0]["shortages"]

    def save(self, day, tokens, held):
        """Adds one request of the tenant `team`, and gives the store's answer."""
        self._num_batches += 1
        names = ("meters", f"usage:{day}", f"spent:{day}", f"spent:{day[:7]}")
        row = [2, '["team","","m"]', [1, tokens, 0, 0]]
        report = {
            "proxy": "old",
            "batch": self._num_batches,
            "additions": [row, [3, "team", [tokens, 0]], [4, "team", [tokens, 0]]],
            "known": [[3, "team", [0, 0]]],
            "held": {"team": held},
            "kept_days": 400,
        }
        return self._run("usage.lua", [f"kvgate:v1:{name}" for name in names], json.dumps(report))


@pytest.fixture
def server(store):
    return store


@pytest.fixture
async def quotas(server):
    store = Store(StoreSettings(url=server.url))
    await store.start()
    yield Quotas(store)
    await store.close()


@pytest.mark.parametrize(
    ("limit", "shortage"), [("requests_per_minute", "requests"), ("max_concurrent", "sequences")]
)
async def test_each_counts_what_the_other_has_taken_of_a_quota(server, quotas, limit, shortage):
    old = OldProxy(server)
    first, second = Tenant("first", **{limit: 3}), Tenant("second", **{limit: 3})
    assert old.claim(first, 2) == [False, False]
    assert len(await granted([reserve(quotas, first) for _ in range(3)])) == 1
    assert len(await granted([reserve(quotas, second) for _ in range(2)])) == 2
    assert old.claim(second, 2) == [False, shortage]


async def test_they_spend_one_budget_and_keep_all_usage(server):
    old, team = OldProxy(server), Tenant("team", tokens_per_day=1000)
    keeper = InStore(StoreSettings(url=server.url))
    budgets = Budgets(meter := Meter(keeper))
    budgets.configure([team])
    day = meter.today
    old.save(day, 300, held=50)
    await meter.start()
    try:
        assert (meter.spent(Total(day, "team")).tokens, meter.held_tokens("team")) == (300, 50)
        meter.add(team, "", "m", Usage(200, 0, is_estimate=True))
        meter.hold("team", 70, is_new=True)
        await meter.catch_up([])
        reply = old.save(day, 500, held=0)
        assert (reply["totals"], reply["held"]) == ([[1000, 0]], {"team": 70})
        await meter.catch_up([Total(day, "team")])
        assert (await refused(reserve(Quotas(budgets=budgets), team, 1))).is_final
        rows = [counts async for _, counts in keeper.rows(date.min, date.max)]
        assert rows == [Counts(3, 1000, 0, 0, 1)]
    finally:
        await meter.close()
