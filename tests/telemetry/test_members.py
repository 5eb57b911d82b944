"""An opened tenant on the status page: its members, its budgets, and usage that is not saved."""

from contextlib import AsyncExitStack

import pytest

from kvgate.server import member_table, spending
from kvgate.tenancy.usage import UsageError, meter
from tests.support.gate import Gate, settings_for, words

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(autouse=True)
def quick_usage(monkeypatch):
    monkeypatch.setattr(meter, "SAVE_SECONDS", 0.02)
    monkeypatch.setattr(spending, "FRESH_SECONDS", 0.02)


def team(*names):
    members = {name: {"api_keys": [f"sk-{name}"]} for name in names}
    budgets = {"tokens_per_month": 10_000, "member_defaults": {"tokens_per_day": 1000}}
    return {"team": {"api_keys": ["sk-team"], "members": members, **budgets}}


async def test_a_tenant_opens_to_its_members_and_budgets_on_a_phone(
    tab, start_vllm, start_gate, tmp_path
):
    tenants = team("ada", "idle", "zed")
    gate = await start_gate(await start_vllm(), tenants=tenants, state_dir=str(tmp_path))
    await gate.chat(words(95), key="sk-ada")
    await gate.chat(words(95), key="sk-team", user=MARKUP)
    outcomes = [(await gate.chat(words(795), key="sk-zed")).outcome for _ in range(2)]
    assert outcomes == ["ok", "budget_exceeded"]

    await tab.emulate(width=320)
    await tab.go(gate.admin_url)
    await tab.shows("#verdict .bad", "Of 4 requests in the last 5 min, 1 refused (its budget,")
    await tab.click("[data-tenant=team]")
    await tab.shows(".details", "Budget for the month\n9k of 10k tokens left, until")
    await tab.shows(".members", "8%")
    rows = await tab.rows(".members")
    assert (rows[0], rows[-1]) == (
        ["zed\n200 of 1k tokens left for the day", "8%\n800", "800", "2", "1"],
        ["idle\n1k of 1k tokens left for the day", "0%\n0", "0", "0", "0"],
    )
    assert {row[0].split("\n")[0] for row in rows[1:3]} == {MARKUP, "ada"}
    assert await tab.each("html, .members", "node.scrollWidth - node.clientWidth") == [0, 0]


async def test_who_spent_the_budget_is_first_also_after_a_restart_and_nobody_is_left_out(
    tab, start_vllm, start_gate, tmp_path
):
    vllm = await start_vllm()
    settings = {"tenant_defaults": {"tokens_per_month": 10_000}, "state_dir": str(tmp_path)}
    async with AsyncExitStack() as first:
        gate = await Gate.start(first, settings_for(vllm, **settings))
        await gate.all_up()
        for _ in range(4):
            await gate.chat(words(1970), user="zoe")
    gate = await start_gate(vllm, **settings)
    await gate.chat(words(495))
    for number in range(60):
        await gate.chat(words(5), user=f"a{number}")
    await tab.go(f"{gate.admin_url}/#tenant=default")
    await tab.shows(".members tbody tr:last-child", "12 or more others\t1%\n120\n\t120\t12")
    rows = await tab.rows(".members")
    assert [row[:2] for row in rows[:2]] == [["zoe", "79%\n7.9k"], ["No name given", "5%\n500"]]
    assert sum(int(row[3]) for row in rows) == 61

    # Nobody has been refused yet.
    await gate.chat(words(995), user="zoe")
    await tab.shows("#verdict .bad", "default has spent its budget for the month.")
    assert await tab.each("#verdict .good") == []


async def test_a_name_that_is_not_listed_has_its_own_budget_shown_after_a_restart(
    start_vllm, start_gate, tmp_path
):
    vllm, each = await start_vllm(), {"member_defaults": {"tokens_per_day": 1000}}
    settings = {"tenant_defaults": each, "state_dir": str(tmp_path)}
    async with AsyncExitStack() as first:
        gate = await Gate.start(first, settings_for(vllm, **settings))
        await gate.all_up()
        await gate.chat(words(785), user="zoe")
    gate = await start_gate(vllm, **settings)
    (row,) = (await gate.admin("/history?tenant=default")).json["members"]["rows"]
    assert (row["name"], row["budgets"][0]["left_tokens"]) == ("zoe", 210)


async def test_only_a_few_of_many_members_budgets_are_read(start_vllm, start_gate, tmp_path):
    tenants = team(*(f"m{number}" for number in range(500)))
    gate = await start_gate(await start_vllm(), tenants=tenants, state_dir=str(tmp_path))
    for name in ("m0", "m499"):
        await gate.chat(key=f"sk-{name}")
    await gate.records(2)

    (tenant,) = (await gate.admin("/history")).json["tenants"]
    assert [budget["member"] for budget in tenant["quota"]["budgets"]] == [None]
    members = (await gate.admin("/history?tenant=team")).json["members"]
    holders = [budget["member"] for row in members["rows"] for budget in row["budgets"]]
    assert (set(holders[:2]), len(holders)) == ({"m0", "m499"}, member_table.MAX_ROWS)
    assert members["num_more"] == 500 - member_table.MAX_ROWS


async def test_it_says_while_usage_is_not_saved(tab, start_vllm, start_gate, tmp_path, monkeypatch):
    async def fail(*_):
        raise UsageError("The disk is full")

    gate = await start_gate(await start_vllm(), tenants=team("ada"), state_dir=str(tmp_path))
    await tab.go(gate.admin_url)
    with monkeypatch.context() as patch:
        patch.setattr(gate.proxy._meter._keeper, "save", fail)
        await gate.chat(key="sk-ada")
        await tab.shows("#verdict .warn", "Usage is not being saved. The disk is full")
        assert await tab.each("#verdict .good") == []
    await tab.shows("#verdict .good", "Healthy.")
