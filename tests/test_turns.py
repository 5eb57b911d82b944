import asyncio
import random

import pytest

from kvgate.admission.fair_tree import Place
from kvgate.outcome import Outcome, Refusal
from kvgate.timeouts import awake_timeout
from kvgate.turns import Caller, Turns


async def test_the_highest_class_goes_first_and_tenants_take_turns():
    turns, order = Turns(0, "Busy"), []

    async def work(tenant, rank):
        with await turns.take(Caller(Place(rank, tenant))):
            order.append(tenant)

    callers = [("flood", 1)] * 3 + [("low", 2), ("other", 1), ("high", 0)]
    tasks = [asyncio.create_task(work(*caller)) for caller in callers]
    await asyncio.sleep(0)
    turns.give_back()
    await asyncio.gather(*tasks)
    assert order == ["high", "flood", "other", "flood", "flood", "low"]


@pytest.mark.parametrize(
    ("favoured", "other", "cost", "share"),
    [
        (Place(tenant="a", weight=3), Place(tenant="b"), 1, 3 / 4),
        (Place(member="a", member_weight=3), Place(member="b"), 1, 3 / 4),
        (Place(tenant="a"), Place(tenant="b"), 4, 4 / 5),
        (Place(2, "a", floor=0.3), Place(0, "b"), 1, 0.3),
        (Place(2, "a"), Place(0, "b"), 1, 1 / 21),
    ],
    ids=["a tenant's weight", "a member's", "the other's cost", "a floor", "a lower class"],
)
async def test_turns_are_shared_by_weight_and_floor(favoured, other, cost, share):
    turns, order = Turns(0), []

    async def work(place, cost):
        with await turns.take(Caller(place), cost):
            order.append(place)

    tasks = [asyncio.create_task(work(*each)) for each in [(favoured, 1), (other, cost)] * 200]
    await asyncio.sleep(0)
    turns.give_back()
    await asyncio.gather(*tasks)
    assert order[:200].count(favoured) / 200 == pytest.approx(share, abs=0.02)


async def test_a_tenant_that_waits_takes_on_a_new_class():
    turns, order = Turns(0), []

    async def work(tenant, rank):
        with await turns.take(Caller(Place(rank, tenant))):
            order.append(tenant)

    tasks = [asyncio.create_task(work(*each)) for each in [("a", 1), ("b", 2), ("b", 0)]]
    await asyncio.sleep(0)
    turns.give_back()
    await asyncio.gather(*tasks)
    assert order == ["b", "b", "a"]


async def test_a_wait_ends_at_the_deadline_with_its_cause():
    with pytest.raises(Refusal, match="Busy") as raised:
        await Turns(0, "Busy").take(Caller(arrived_at=-9, deadline=0))
    assert raised.value.outcome is Outcome.QUEUE_TIMEOUT


@pytest.mark.parametrize("seed", range(20))
async def test_no_turn_is_lost_or_doubled_whenever_callers_leave(seed):
    rng, turns, inside, most = random.Random(seed), Turns(2, "Busy"), set(), []

    async def work(number):
        with await turns.take(Caller(rng.choice([Place(0, "a"), Place(1, "b"), Place(1, "c")]))):
            inside.add(number)
            most.append(len(inside))
            try:
                await asyncio.sleep(0)
            finally:
                inside.discard(number)

    tasks = []
    for number in range(200):
        tasks += [asyncio.create_task(work((number, copy))) for copy in range(2)]
        rng.choice(tasks[-6:]).cancel()
        await asyncio.sleep(0)
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    assert not any(isinstance(end, Exception) for end in ends)
    assert (max(most), turns._num_free) == (2, 2)


async def test_a_pause_of_our_own_is_not_a_timeout(monkeypatch):
    loop, now = asyncio.get_running_loop(), 0.0
    monkeypatch.setattr(loop, "time", lambda: now)

    async def pass_time(*steps):
        nonlocal now
        async with awake_timeout(5):
            for seconds in steps:
                now += seconds
                for _ in range(4):
                    await asyncio.sleep(0)

    await pass_time(6, 1)
    with pytest.raises(TimeoutError):
        await pass_time(*[0.25] * 22)
