"""People behind a shared key, and what a caller can do for itself, seen from outside."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, date, datetime
from importlib.metadata import version

import pytest

from kvgate.gateway import identity
from kvgate.tenancy.usage import keeper_for
from tests.support import behaviours as do
from tests.support.gate import Gate, chat_body, settings_for, words
from tests.support.waiting import until
from tests.tenancy.redis_server import RedisServer

KEY = "sk-ui"
EMAIL = "X-OpenWebUI-User-Email"


def ui(each=None, **tenant):
    return {"ui": {"api_keys": [KEY], "member_defaults": each or {}, **tenant}}


def named(name):
    return {"key": KEY, "headers": {"x-kvgate-user": name}}


async def limits(gate, **caller):
    reply = await gate.send("/kvgate/limits", "GET", **caller)
    assert (reply.status, reply.headers["Cache-Control"]) == (200, "no-store")
    return reply.json


@pytest.fixture
def store():
    with RedisServer() as server:
        yield {"url": server.url}


@pytest.mark.parametrize(
    ("caller", "whose"),
    [
        (named("ann"), "your personal budget for the day"),
        ({"key": KEY, "user": "ann"}, "your personal budget for the day"),
        ({"key": KEY}, "the unnamed callers' shared budget for the day"),
    ],
)
async def test_one_person_spends_their_own_budget_for_good(vllm, tmp_path, caller, whose):
    settings = settings_for(vllm, state_dir=tmp_path, tenants=ui({"tokens_per_day": 250}))
    for num_served, colleague in ((2, "bob"), (0, "cat")):  # the second is after a restart
        async with AsyncExitStack() as stack:
            gate = await Gate.start(stack, settings)
            await gate.all_up()
            *served, refused = [
                await gate.chat(words(100), **caller) for _ in range(num_served + 1)
            ]
            assert [reply.status for reply in served] == [200] * num_served
            assert (refused.status, refused.outcome) == (429, "budget_exceeded")
            assert whose in refused.message
            assert "`tokens_per_day`" in refused.message
            assert (await gate.chat(words(100), **named(colleague))).status == 200
            assert colleague.encode() + b'"' not in (await gate.admin("/metrics")).body


async def test_a_persons_limits_hold_across_proxies(start_gate, vllm, store):
    tenants = ui({"tokens_per_month": 150, "requests_per_minute": 2})
    one, two = [await start_gate(vllm, store=store, tenants=tenants) for _ in range(2)]
    spent = sum((await one.chat(words(100), **named("ann"))).json["usage"].values())
    await limits(one, **named("ann"))  # which saves what is spent, as the next second would
    own = (await limits(two, **named("ann")))["member"]["limits"]
    assert own["tokens_per_month"]["remaining"] == 150 - spent
    assert own["requests_per_minute"]["remaining"] == 1
    assert (await two.chat(words(100), **named("ann"))).outcome == "budget_exceeded"
    replies = [await gate.chat(key=KEY, user="bob") for gate in (one, two, one)]
    assert [reply.status for reply in replies] == [200, 200, 429]
    assert "your personal quota of 2 requests a minute" in replies[-1].message


async def test_a_person_at_their_cap_holds_up_no_colleague(start_gate, vllm):
    gate = await start_gate(vllm, tenants=ui({"max_concurrent": 1}))
    vllm.script.append(do.held())
    gate.begin(**named("ann"))
    await until(lambda: vllm.calls)
    waiting = gate.begin(key=KEY, user="ann")
    await until(lambda: gate.num_waiting)
    assert (await gate.chat(**named("bob"))).status == 200
    assert not waiting.done()
    vllm.release()
    assert (await waiting).status == 200


async def test_member_header_takes_the_place_of_ours(start_gate, vllm):
    gate = await start_gate(vllm, tenants=ui(member_header=EMAIL))
    await gate.chat(key=KEY, user="body", headers={EMAIL.lower(): "a@b.c", "x-kvgate-user": "no"})
    await gate.chat(**named("no"), user="body")
    await gate.chat(**named("no"))
    assert [line["member"] for line in await gate.records(3)] == ["a@b.c", "body", None]


async def test_a_listed_name_with_no_key_of_its_own_is_an_exception(start_gate, vllm):
    members = {"ann": {"requests_per_minute": 3}, "ci": {"api_keys": ["sk-ci"]}}
    gate = await start_gate(vllm, tenants=ui({"requests_per_minute": 1}, members=members))
    callers = [named("ann")] * 2 + [named("ci")] * 2 + [{"key": "sk-ci"}]
    assert [(await gate.chat(**each)).status for each in callers] == [200, 200, 200, 429, 200]


async def test_limits_apply_to_names_where_there_are_no_tenants(start_gate, vllm):
    gate = await start_gate(vllm, tenant_defaults={"member_defaults": {"requests_per_minute": 1}})
    replies = [await gate.chat(user=name) for name in ("ann", "ann", "bob")]
    assert [reply.status for reply in replies] == [200, 429, 200]


async def test_routes_that_pass_the_queue_count_against_the_unnamed_too(start_gate, vllm):
    gate = await start_gate(vllm, tenants=ui({"requests_per_minute": 1}))
    replies = [await gate.send("/tokenize", json=chat_body(), key=KEY) for _ in range(2)]
    assert [reply.status for reply in replies] == [200, 429]


async def test_a_trial_says_whose_budget_would_have_refused(start_gate, vllm, tmp_path):
    tenants = ui({"tokens_per_day": 150})
    gate = await start_gate(vllm, state_dir=tmp_path, mode="shadow", tenants=tenants)
    for count, name in enumerate(("ann", "ann", "bob"), 1):
        assert (await gate.chat(words(100), key=KEY, user=name)).status == 200
        lines = await gate.records(count)
    assert [line["would_refuse"] for line in lines] == [None, "budget_exceeded", None]


async def test_a_caller_sees_its_own_limits_and_nobody_elses(start_gate, vllm, tmp_path):
    tenants = ui(
        {"tokens_per_day": 500, "requests_per_minute": 1, "max_concurrent": 2},
        api_keys=[{"key": KEY, "name": "chat", "expires": "2999-03-01"}, "sk-second"],
        tokens_per_month=9000,
        members={"colleague": {"api_keys": ["sk-c"], "tokens_per_day": 777}},
    ) | {"rival": {"api_keys": ["sk-rival"]}}
    gate = await start_gate(vllm, state_dir=tmp_path, tenants=tenants, root_path="/llm")
    spent = sum((await gate.chat(words(100), **named("ann"))).json["usage"].values())
    await gate.chat(words(100), **named("bob"))
    seen = await limits(gate, **named("ann"))  # although her quota of requests is in use
    assert (seen["tenant"]["name"], seen["member"]["name"]) == ("ui", "ann")
    assert seen["key"] == {"name": "chat", "expires_at": "2999-03-02T00:00:00Z"}
    assert seen["tenant"]["limits"]["tokens_per_month"]["remaining"] == 9000 - 2 * spent
    assert {n: (e["limit"], e.get("remaining")) for n, e in seen["member"]["limits"].items()} == {
        "requests_per_minute": (1, 0),
        "tokens_per_day": (500, 500 - spent),
        "max_concurrent": (2, None),
    }
    assert not [word for word in ("bob", "colleague", "rival", "sk-") if word in str(seen)]
    posing = (await limits(gate, **named("colleague")))["member"]
    assert posing["limits"]["tokens_per_day"]["limit"] == 500
    assert (await limits(gate, key="sk-rival"))["member"] == {"name": None, "limits": {}}
    assert (await gate.send("/llm/kvgate/limits", "GET")).status == 401
    assert (await gate.send("/kvgate/limits", "POST", key=KEY)).status == 405


@pytest.mark.parametrize(
    ("priority", "tier", "rank"),
    [
        ("interactive", "flex", 2),
        ("standard", "flex", 2),
        ("batch", "flex", 2),
        ("standard", "priority", 1),
        ("batch", "priority", 2),
        ("batch", "interactive", 2),
        ("standard", ["flex"], 1),
    ],
)
async def test_flex_lowers_a_class_and_nothing_raises_one(start_gate, vllm, priority, tier, rank):
    gate = await start_gate(vllm, tenants=ui(priority=priority))
    assert (await gate.chat(key=KEY, service_tier=tier)).status == 200
    assert vllm.calls[-1].body["priority"] == rank
    (line,) = await gate.records(1)
    assert (line["tenant"], line["flex"]) == ("ui", rank == 2 and priority != "batch")


@pytest.mark.parametrize("has_store", [False, True])
async def test_flex_waits_as_batch_does_under_its_tenants_cap(start_gate, vllm, request, has_store):
    store = request.getfixturevalue("store") if has_store else None
    tenants = ui(priority="interactive", max_wait_seconds=0.01, max_concurrent=1)
    gate = await start_gate(vllm, tenants=tenants, store=store)
    vllm.script.append(do.held())
    gate.begin(key=KEY, service_tier="flex")
    await until(lambda: vllm.calls)
    flex = gate.begin(key=KEY, service_tier="flex")
    await until(lambda: gate.metric("requests_waiting", tenant="ui"))
    assert (await gate.chat(key=KEY)).outcome == "queue_timeout"
    assert b"flex" not in (await gate.admin("/metrics")).body
    vllm.release()
    assert (await flex).status == 200


async def test_flex_spends_its_tenants_quota_and_does_not_queue_for_it(start_gate, vllm):
    gate = await start_gate(vllm, tenants=ui(requests_per_minute=2))
    async with asyncio.timeout(20):
        replies = [await gate.chat(key=KEY, service_tier=t) for t in ("flex", "auto", "flex")]
    assert [reply.status for reply in replies] == [200, 200, 429]


async def test_a_key_works_through_its_last_day_and_then_says_why_not(
    start_gate, vllm, monkeypatch
):
    keys = [{"key": KEY, "name": "laptop", "expires": "2027-03-01"}, "sk-new"]
    gate = await start_gate(vllm, tenants=ui(api_keys=keys))
    now = datetime(2027, 3, 1, 23, 59, 59, tzinfo=UTC).timestamp()
    monkeypatch.setattr(identity, "time", lambda: now)
    assert (await gate.chat(key=KEY)).status == 200
    now += 1
    for reply in await gate.chat(key=KEY), await gate.send("/kvgate/limits", "GET", key=KEY):
        assert (reply.status, reply.outcome) == (401, "invalid_api_key")
        assert "expired at 2027-03-02 00:00 UTC" in reply.message
    assert (await gate.chat(key="sk-new")).status == 200
    lines = await gate.records(4)
    assert [(e["tenant"], e["key"]) for e in lines] == [("ui", "laptop")] * 3 + [("ui", None)]


@pytest.mark.parametrize("has_store", [False, True])
async def test_usage_is_kept_by_the_name_of_the_key(vllm, tmp_path, request, has_store):
    store = request.getfixturevalue("store") if has_store else None
    members = {"ci": {"api_keys": [{"key": "sk-ci", "name": "runner"}]}}
    tenants = ui(api_keys=[{"key": KEY, "name": "chat"}, "sk-plain"], members=members)
    settings = settings_for(vllm, state_dir=tmp_path, store=store, tenants=tenants)
    async with AsyncExitStack() as stack:
        gate = await Gate.start(stack, settings)
        await gate.all_up()
        for key in (KEY, KEY, "sk-plain", "sk-ci"):
            await gate.chat(key=key, user="ann")
    keeper = keeper_for(settings)
    rows = {(r.member, r.key): c.requests async for r, c in keeper.rows(date.min, date.max)}
    await keeper.close()
    assert rows == {("ann", "chat"): 2, ("ann", ""): 1, ("ci", "runner"): 1}


async def test_the_metrics_name_the_release(gate):
    assert gate.metric("build_info", version=version("kvgate")) == 1
