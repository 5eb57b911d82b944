"""An opened tenant on the status page: its members, its budgets, and usage that is not saved."""

from kvgate.telemetry.history.tenants import MAX_MEMBERS_EACH
from kvgate.tenancy.usage import UsageError, meter
from tests.support.gate import words

MARKUP = "<img src=x onerror=alert(1)>"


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

    await tab.emulate(width=390)
    await tab.go(gate.admin_url)
    await tab.shows("#verdict .bad", "team: 1 of 4 requests refused: its budget, or a member's,")
    await tab.click("[data-tenant=team]")
    await tab.shows(".details", "Budget for the month\n9k of 10k tokens left, until")
    assert [row[:3] for row in await tab.rows(".members")] == [
        ["zed\n200 of 1k tokens left for the day", "2", "1"],
        [MARKUP, "1", "0"],
        ["ada\n900 of 1k tokens left for the day", "1", "0"],
        ["idle\n1k of 1k tokens left for the day", "0", "0"],
    ]
    assert await tab.each("html, .members", "node.scrollWidth - node.clientWidth") == [0, 0]


async def test_only_a_few_of_many_members_budgets_are_read(start_vllm, start_gate, tmp_path):
    tenants = team(*(f"m{number}" for number in range(500)))
    gate = await start_gate(await start_vllm(), tenants=tenants, state_dir=str(tmp_path))
    for name in ("m0", "m499"):
        await gate.chat(key=f"sk-{name}")
    await gate.records(2)

    async def holders(path):
        (tenant,) = (await gate.admin(path)).json["tenants"]
        return [budget["member"] for budget in tenant["quota"]["budgets"]]

    assert await holders("/history") == [None]
    opened = await holders("/history?tenant=team")
    assert (opened[:4], len(opened)) == ([None, "m0", "m499", "m1"], 1 + MAX_MEMBERS_EACH)


async def test_it_says_while_usage_is_not_saved(tab, start_vllm, start_gate, tmp_path, monkeypatch):
    async def fail(*_):
        raise UsageError("The disk is full")

    monkeypatch.setattr(meter, "SAVE_SECONDS", 0.02)
    gate = await start_gate(await start_vllm(), tenants=team("ada"), state_dir=str(tmp_path))
    await tab.go(gate.admin_url)
    with monkeypatch.context() as patch:
        patch.setattr(gate.proxy._meter._keeper, "save", fail)
        await gate.chat(key="sk-ada")
        await tab.shows("#verdict .warn", "Usage is not being saved. The disk is full")
        assert await tab.each("#verdict .good") == []
    await tab.shows("#verdict .good", "Nothing limits admission.")
