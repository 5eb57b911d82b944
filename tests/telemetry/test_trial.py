"""What a trial concludes, how enforcing compares with it, and how it outlives a restart."""

import shutil
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from kvgate.outcome import Outcome
from kvgate.server import reports, trial_keeper
from kvgate.settings import Tenant
from kvgate.telemetry import harm
from kvgate.telemetry.harm import harms_of
from kvgate.telemetry.history.trial import KEPT_SECONDS, Trial, followed
from kvgate.telemetry.waits import Stage, Waiter
from tests.support import behaviours as do
from tests.support.gate import Gate, settings_for
from tests.support.waiting import until
from tests.telemetry.test_history import record
from tests.telemetry.test_metrics import STATUS
from tests.tenancy.redis_server import RedisServer

SAMPLE = Path(__file__).with_name("trial_v1.json")
BATCH = Tenant("t", standing_wait_seconds=540)
GOOD = {"stream": True, "first_token_ms": 100}
LATE = {"stream": True, "first_token_ms": 9000}
PLAIN = {}
STOPPED = {"stream": True, "outcome": Outcome.CLIENT_CLOSED}
SHED = {"outcome": Outcome.WAIT_TOO_LONG}


def feed(trial, *groups, tenant=None):
    for count, fields in groups:
        ended = record(shadow=trial.after is None, prompt_tokens=10, **fields)
        for _ in range(count):
            trial.add(ended, harms_of(ended, tenant), tenant)
    return trial


def tried(*groups, tenant=None):
    return feed(followed(None, {"t"}, 0), *groups, tenant=tenant)


@pytest.mark.parametrize(
    ("groups", "conclusion"),
    [
        ([(49, LATE)], "too_early"),
        ([(60, GOOD)], "coped"),
        ([(57, GOOD), (3, LATE)], "worth_trying"),
        ([(58, GOOD), (2, LATE)], "coped"),
        ([(50, GOOD), (10, STOPPED)], "coped"),
        ([(50, GOOD), (10, STOPPED | {"would_wait_for": "kv_cache"})], "worth_trying"),
        ([(999, GOOD), (1, {"outcome": Outcome.UPSTREAM_ERROR})], "failing"),
        *(
            ([(14, GOOD), (86, {"outcome": outcome})], "failing")
            for outcome in Outcome
            if outcome.startswith("upstream")
        ),
    ],
)
def test_it_is_worth_trying_only_on_evidence_and_has_not_coped_while_requests_failed(
    groups, conclusion
):
    assert tried(*groups).view()["conclusion"] == conclusion


def test_it_has_not_coped_while_late_streams_still_wait():
    trial = tried((60, GOOD))
    waiting = [Waiter("t", "", "m", seconds, Stage.VLLM) for seconds in (2, 40, 40, 40)]
    trial.sample(replace(STATUS, waiting=waiting), {}, 1)
    view = trial.view()
    assert (view["conclusion"], view["before"]["requests"]) == ("worth_trying", 63)


def test_a_batch_is_over_5_s_without_being_late():
    before = tried((16, GOOD), (44, LATE), tenant=BATCH).view()["before"]
    assert (before["slow"], before["late"], before["good"]) == (44, 0, 60)


@pytest.mark.parametrize(("tenant", "good"), [(None, 23), (BATCH, 100)])
def test_vllm_says_how_many_plain_requests_were_slow(tenant, good):
    trial = tried((100, PLAIN), tenant=tenant)
    trial.before.in_vllm["late_first_tokens"] = 77
    before = trial.view()["before"]
    assert (before["slow"], before["good"]) == (77, good)


@pytest.mark.parametrize(
    ("before", "after", "conclusion"),
    [
        ([(23, GOOD), (177, LATE)], [(60, GOOD), (140, SHED)], "better"),
        ([(23, GOOD), (177, LATE)], [(60, GOOD), (600, SHED)], "better"),  # with retries
        ([(23, GOOD), (177, LATE)], [(20, GOOD)], "too_early"),
        ([(200, GOOD)], [(900, GOOD)], "same"),
        ([(200, GOOD)], [(600, GOOD), (300, SHED)], "worse"),
    ],
)
def test_enforcing_is_compared_by_its_good_requests(before, after, conclusion):
    trial = feed(followed(tried(*before), set(), 100), *after)
    trial.before.busy_seconds = trial.after.busy_seconds = 60
    assert trial.view()["conclusion"] == conclusion


def test_a_trial_ends_a_week_after_the_switch_or_with_the_next():
    trial = followed(tried((1, GOOD)), set(), 100)
    trial.add(record("other", prompt_tokens=1), [], None)
    assert trial.view()["after"]["requests"] == 0
    assert followed(trial, set(), 99 + KEPT_SECONDS) is trial
    assert followed(trial, set(), 100 + KEPT_SECONDS) is None
    assert followed(trial, {"t"}, 200).view()["before"]["requests"] == 0


@pytest.fixture(params=["state_dir", "store"])
def place(request, tmp_path, monkeypatch):
    monkeypatch.setattr(trial_keeper, "_PATIENCE_SECONDS", 10)
    if request.param == "state_dir":
        yield {"state_dir": str(tmp_path)}
    else:
        with RedisServer() as server:
            yield {"store": {"url": server.url}}


async def harmed_trial(gate, monkeypatch):
    await gate.all_up()
    await until(lambda: gate.proxy.metrics.history.trial)
    for _ in range(23):
        await gate.chat(stream=True)
    await gate.records(23)
    with monkeypatch.context() as patch:
        patch.setattr(harm, "STALL_SECONDS", -1)
        for _ in range(37):
            await gate.chat(stream=True)
        await gate.records(60)


async def test_before_and_after_are_side_by_side_after_a_restart(
    tab, start_vllm, start_gate, place, monkeypatch
):
    vllm = await start_vllm()
    async with AsyncExitStack() as first:
        gate = await Gate.start(first, settings_for(vllm, mode="shadow", **place))
        await harmed_trial(gate, monkeypatch)
    gate = await start_gate(vllm, **place)
    await tab.emulate(width=320)
    await tab.go(gate.admin_url)
    await tab.shows("#trial", "Too early to compare.")
    for _ in range(60):
        await gate.chat(stream=True)
    await tab.shows("#trial", "Better with enforcing. 60 of 60 requests were good, against 23 of")
    assert (await tab.rows(".sides"))[1][1:] == ["23 (38%)", "60 (100%)"]
    assert await tab.each("html", "node.scrollWidth - node.clientWidth") == [0]


async def test_after_a_reload_the_banner_counts_only_what_was_enforced(
    tab, start_vllm, start_gate, monkeypatch
):
    vllm = await start_vllm()
    gate = await start_gate(vllm, mode="shadow")
    await harmed_trial(gate, monkeypatch)
    await tab.go(gate.admin_url)
    await tab.shows("#verdict", "37 slow")
    await tab.shows("#trial", "A restart would lose this trial. Set state_dir")
    gate.proxy.reconfigure(settings_for(vllm))
    await tab.shows("#verdict .good", "Healthy. Requests start")
    await gate.chat()
    await gate.chat(max_tokens=5000)
    await tab.shows("#verdict", "Of 2 requests since it was enforced at")


async def test_a_trial_with_failures_names_their_cause(tab, start_vllm, start_gate):
    gate = await start_gate(await start_vllm(behaviour=do.status(400)), mode="shadow")
    await tab.go(gate.admin_url)
    await tab.shows("#trial", "Too early to say.")
    for _ in range(3):
        await gate.chat()
    await tab.shows("#trial", "3 (100%) failed. The commonest cause: vLLM would not take it.")


async def test_a_stored_trial_of_version_1_opens_whole(
    start_vllm, start_gate, tmp_path, monkeypatch
):
    monkeypatch.setattr(reports, "time", lambda: 1_800_000_000)
    shutil.copy(SAMPLE, tmp_path / "trial.json")
    gate = await start_gate(await start_vllm(), state_dir=str(tmp_path))
    trial = (await gate.admin("/history")).json["trial"]
    assert (trial["before"]["good"], trial["after"]["good"]) == (23, 60)
    assert (trial["conclusion"], trial["would_wait_for"]) == ("better", {"prefill": 170})
    assert Trial.model_validate_json(SAMPLE.read_bytes()).before.in_vllm["preemptions"] == 12


@pytest.mark.parametrize("text", ["{", SAMPLE.read_text().replace('"version": 1', '"version": 2')])
async def test_a_trial_that_cannot_be_read_is_named_and_stops_nothing(
    start_vllm, start_gate, tmp_path, caplog, text
):
    (tmp_path / "trial.json").write_text(text)
    gate = await start_gate(await start_vllm(), state_dir=str(tmp_path))
    assert (await gate.admin("/history")).json["trial"] is None
    assert "trial.json is ignored" in caplog.text
