"""The history on a clock of the test's own: what it counts, how steady it is, and its bounds."""

import gc
import json
import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from kvgate.admission import Limit, ModelStatus
from kvgate.outcome import Outcome
from kvgate.reporting import Report
from kvgate.settings.tenants import TenantSettings
from kvgate.telemetry import Record
from kvgate.telemetry.harm import Harm, harms_of
from kvgate.telemetry.history import History, events
from kvgate.telemetry.history.members import MAX_MEMBERS_EACH
from kvgate.telemetry.history.tally import Tally, start_of
from kvgate.telemetry.status import ModelView, to_json
from tests.telemetry.test_metrics import STATUS

REFUSED = Outcome.RATE_LIMIT_EXCEEDED


def record(tenant="t", outcome=Outcome.OK, **fields):
    return Record(datetime.now(UTC), "id", tenant=tenant, outcome=outcome, **fields)


def add(history, now, *arguments, **fields):
    ended = record(*arguments, **fields)
    history.add(ended, harms_of(ended, None), None, now)


def limited_by(limit):
    admission = ModelStatus("m", limit, 0, {}, [], [])
    return replace(
        STATUS, models=[ModelView("m", None, None, [], [], admission, Report({}, 0, 0), None, {})]
    )


def test_a_tally_agrees_with_a_list_of_times():
    rng, tally, times, now = random.Random(1), Tally(), [], 1e6
    for _ in range(400):
        now += rng.choice((0.5, 7, 20, 70, 900, 5000))
        if rng.random() < 0.8:
            tally.add(now)
            times.append(now)
        for period in (60, 300, 3600):
            assert tally.last(period, now) == sum(at >= start_of(period, now) for at in times)


def test_the_total_the_rows_the_banner_and_the_charts_agree_at_every_moment():
    history, rng, now = History(0), random.Random(1), 0
    while (now := now + rng.choice((0.3, 3, 45))) < 4500:
        for _ in range(rng.choice((1, 1, 30))):
            add(history, now, rng.choice("ab"), REFUSED)
        for span, timeline in history.timelines.items():
            counts = history.tenants
            rows = {name: counts.counts(name, span, now) for name in "ab"}
            points = json.loads(to_json(timeline.points(now)))
            charted = sum(
                p["ended"].get(REFUSED, 0) for p in points if p["at"] >= start_of(span, now)
            )
            total = counts.counts(None, span, now)[REFUSED]
            assert total == charted == sum(row.get(REFUSED, 0) for row in rows.values())
            if rows["a"]:
                assert counts.troubles("a", span, now).counts == rows["a"]


def test_a_flood_of_names_is_bounded_and_does_not_push_out_a_heavy_member():
    history = History(0)
    add(history, 1, member="ada", prompt_tokens=79_000)
    for number in range(3 * MAX_MEMBERS_EACH):
        add(history, 2, member=f"m{number}", prompt_tokens=5)
    members = history.tenants.members.of("t")
    assert (len(members), members["ada"].tokens.last(300, 2)) == (MAX_MEMBERS_EACH, 79_000)


def test_a_batch_is_not_late_within_the_wait_that_it_has_agreed_to():
    def harms(priority):
        tenant = TenantSettings(priority=priority).resolve("t", on_context_overflow=None, mode=None)
        return harms_of(record(queue_ms=30_000), tenant)

    assert (harms("standard"), harms("batch")) == ([Harm.LATE], [])


def test_a_stray_error_is_no_trouble_and_a_spike_after_hours_of_them_is():
    history = History(0)
    for second in range(0, 7200, 30):
        for _ in range(100):
            add(history, second)
        add(history, second, "t", Outcome.INVALID_REQUEST if second % 120 else Outcome.OK)
    assert history.tenants.troubles("t", 300, 7200) is None
    for _ in range(20):
        add(history, 7200, "t", Outcome.INVALID_REQUEST)
    assert history.tenants.troubles("t", 300, 7200).last_at == {Outcome.INVALID_REQUEST: 7200}


def test_tenants_in_like_trouble_hold_still_and_new_trouble_passes_old():
    history, rng, orders = History(0), random.Random(1), []
    for second in range(600):
        for _ in range(4):
            add(history, second, rng.choice("ab"), REFUSED)
        orders.append(history.tenants.worst("abc", 3, second))
    assert sum(orders[at] != orders[at - 1] for at in range(60, 600)) <= 6
    add(history, 700, "c", REFUSED)
    assert history.tenants.worst("abc", 3, 700)[0] == "c"


def test_the_named_limit_does_not_flicker_with_the_cores():
    history, rng, named = History(0), random.Random(1), []
    busy = [
        rng.choice((Limit.KV_CACHE, Limit.KV_CACHE, Limit.PREFILL, Limit.NOTHING))
        for _ in range(60)
    ]
    for second, limit in enumerate(
        [Limit.PACE, *[Limit.NOTHING] * 10, *busy, *[Limit.NOTHING] * 10]
    ):
        history.sample(limited_by(limit), {}, second, 0)
        named.append(history.limits.by_model.get("m"))
    assert set(named[:11]) == {None}, "one sample is no limit"
    assert None not in named[16:71]
    assert sum(named[at] != named[at - 1] for at in range(17, 71)) <= 3
    assert named[-1] is None


def test_a_step_keeps_its_quantiles_and_its_peak():
    history = History(0)
    for milliseconds in range(1, 1001):
        add(history, 1, first_token_ms=milliseconds, token_gap_ms=20)
    for second, limit in enumerate((Limit.PACE, Limit.NOTHING), start=1):
        history.sample(limited_by(limit), {}, second, 0)
    point, under_way = json.loads(to_json(history.timelines[3600].points(25)))
    assert point["first_token"] == pytest.approx([0.5, 0.95], rel=0.03)
    assert point["token_gap"] == pytest.approx([0.02, 0.02], rel=0.03)
    assert (point["ended"], point["limits"]) == ({"ok": 1000}, {"pace": 0.5})
    assert (under_way["at"], under_way["first_token"]) == (20, [None, None])


def num_objects(root):
    seen, found = {id(root)}, [root]
    for each in found:
        for other in gc.get_referents(each):
            if id(other) not in seen and not callable(other):
                seen.add(id(other))
                found.append(other)
    return len(found)


def test_it_stops_growing_after_an_hour_and_forgets_tenants_that_have_gone():
    history, sizes = History(0), []
    for minute in range(240):
        for number in range(20 if minute < 178 else 0):
            add(history, 60 * minute, f"t{minute // 10}-{number}", REFUSED, first_token_ms=minute)
            history.events.note(60 * minute, events.Tone.PLAIN, "x", ["y"] * 50)
        history.sample(STATUS, {}, 60 * minute, 0)
        sizes.append(num_objects(history.tenants) if minute in (90, 170, 239) else None)
    assert sizes[170] <= 1.02 * sizes[90]
    assert sizes[239] < sizes[90] / 50
    assert len(history.timelines[300].points(1e5)) == 151
    assert len(history.events.latest) == events.MAX_EVENTS
    assert len(history.events.latest[0].details) == events.MAX_DETAILS + 1
