"""Members and budgets, seen from outside."""

import json
from contextlib import AsyncExitStack
from datetime import date

import pytest

from kvgate.server.listener import StartupError
from kvgate.settings import SettingsError
from kvgate.tenancy.usage.in_sqlite import InSqlite
from tests.support import behaviours as do
from tests.support.gate import Gate, chat_body, settings_for, words
from tests.support.waiting import until

DEVICE = "ab" * 32


def team(ci=None, **tenant):
    members = {"ci": {"api_keys": ["sk-ci"], **(ci or {})}}
    return {"team": {"api_keys": ["sk-team"], "members": members, **tenant}}


async def test_a_caller_is_named_by_its_key_or_else_by_its_request(start_gate, vllm):
    gate = await start_gate(vllm, tenants=team())
    cases = [
        ("ci", {"key": "sk-ci", "user": "other", "headers": {"x-kvgate-user": "other"}}),
        ("header", {"user": "body", "headers": {"x-kvgate-user": "header"}}),
        ("body", {"user": " body ", "safety_identifier": "last"}),
        ("last", {"safety_identifier": "last"}),
        ("ci (shared key)", {"user": "ci"}),
        ("a?b?", {"user": "a\nb\x1b"}),
        (None, {"user": 7}),
        (None, {}),
    ]
    for _, options in cases:
        await gate.chat(**{"key": "sk-team"} | options)
    assert [line["member"] for line in await gate.records(len(cases))] == [n for n, _ in cases]


async def test_claude_codes_conversations_are_one_member(gate):
    ids = [json.dumps({"device_id": DEVICE, "session_id": s}) for s in "12"]
    for user_id in (*ids, f"user_{DEVICE}_account__session_3"):
        body = chat_body(max_tokens=9, metadata={"user_id": user_id})
        await gate.send("/v1/messages", json=body)
    assert {line["member"] for line in await gate.records(3)} == {f"device-{DEVICE[:16]}"}


async def test_long_names_stay_apart_and_none_becomes_a_label(gate):
    for end in "ab":
        await gate.chat(user="x" * 5000 + end)
    names = {line["member"] for line in await gate.records(2)}
    assert [len(name) for name in names] == [128, 128]
    assert b"xxxx" not in (await gate.admin("/metrics")).body


async def test_a_members_quota_is_inside_its_tenants_and_names_do_not_widen_it(start_gate, vllm):
    gate = await start_gate(vllm, tenants=team({"requests_per_minute": 1}, requests_per_minute=3))
    first, second = [await gate.chat(key="sk-ci") for _ in range(2)]
    assert (first.status, first.headers["x-ratelimit-limit-requests"]) == (200, "1")
    assert (second.status, "your key's quota" in second.message) == (429, True)
    replies = [await gate.chat(key="sk-team", user=name) for name in "abc"]
    assert [reply.status for reply in replies] == [200, 200, 429]


async def test_a_member_at_its_cap_holds_up_no_colleague(start_gate, vllm):
    gate = await start_gate(vllm, tenants=team({"max_concurrent": 1}))
    vllm.script.append(do.held())
    gate.begin(key="sk-ci")
    await until(lambda: vllm.calls)
    waiting = gate.begin(key="sk-ci")
    await until(lambda: gate.num_waiting)
    assert (await gate.chat(key="sk-team")).status == 200
    vllm.release()
    assert (await waiting).status == 200
    assert [line["member"] for line in await gate.records(3) if "cap" in line["held_ms"]] == ["ci"]


async def test_a_budget_holds_over_a_restart_and_usage_is_what_clients_saw(vllm, tmp_path):
    settings, seen = settings_for(vllm, state_dir=tmp_path, tenants=team(tokens_per_day=500)), []
    for _ in range(2):
        async with AsyncExitStack() as stack:
            gate = await Gate.start(stack, settings)
            await gate.all_up()
            while (reply := await gate.chat(words(100), key="sk-team")).status == 200:
                seen.append(sum(reply.json["usage"].values()))
            assert (reply.status, reply.outcome) == (429, "budget_exceeded")
            assert reply.headers["x-should-retry"] == "false"
            assert 0 < int(reply.headers["Retry-After"]) <= 86_400
            assert gate.metric("budget_left_tokens", period="day") == 500 - sum(seen)
    ((_, counts),) = [pair async for pair in InSqlite(tmp_path).rows(date.min, date.max)]
    assert (counts.requests, counts.prompt_tokens + counts.output_tokens) == (4, sum(seen))


async def test_in_shadow_mode_a_spent_budget_refuses_nothing(start_gate, vllm, tmp_path):
    gate = await start_gate(vllm, state_dir=tmp_path, mode="shadow", tenants=team(tokens_per_day=5))
    assert (await gate.chat(words(100), key="sk-team", stream=True)).status == 200
    assert (await gate.records(1))[0]["would_refuse"] == "budget_exceeded"


async def test_a_state_dir_that_cannot_be_made_stops_the_start(start_gate, vllm, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"Not a directory\. Check state_dir"):
        await start_gate(vllm, state_dir=tmp_path / "file" / "state")


async def test_a_reload_cannot_bring_a_budget_that_nothing_keeps(start_gate, vllm, tmp_path):
    gate = await start_gate(vllm, tenants=team())
    with pytest.raises(SettingsError, match="takes a restart"):
        gate.proxy.reconfigure(
            settings_for(vllm, state_dir=tmp_path, tenants=team(tokens_per_day=5))
        )
