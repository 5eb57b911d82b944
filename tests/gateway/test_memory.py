"""The memory budget's rules, without a proxy."""

import asyncio
import random

import pytest

from kvgate.admission.fair_tree import Place
from kvgate.gateway.memory import Memory
from kvgate.outcome import Refusal
from kvgate.turns import Caller

MIB = 1 << 20
PROMPT, LARGEST, UNREAD = 900_000, 96 * MIB, 100_000


class Callers:
    def __init__(self):
        self.memory, self.tasks, self.inside = Memory(256 * MIB, 14_000), [], {}

    async def send(self, place, num_bytes, count=1):
        """Each request holds its memory until its task is cancelled. Gives the last."""
        tasks = [asyncio.create_task(self._hold(place, num_bytes)) for _ in range(count)]
        self.tasks += tasks
        await self.settle()
        return tasks[-1]

    async def end(self, task):
        task.cancel()
        await self.settle()

    async def settle(self):
        for _ in range(3):
            await asyncio.sleep(0)

    async def _hold(self, place, num_bytes):
        holding, task = self.memory.open(Caller(place), 0), asyncio.current_task()
        try:
            if not holding.try_grow(num_bytes):
                await holding.grow(num_bytes, min(num_bytes, UNREAD))
            self.inside[task] = place
            await asyncio.Future()
        finally:
            self.inside.pop(task, None)
            self.memory.close(holding)


@pytest.fixture
async def callers():
    yield (callers := Callers())
    for task in callers.tasks:
        task.cancel()
    ends = await asyncio.gather(*callers.tasks, return_exceptions=True)
    assert all(isinstance(end, asyncio.CancelledError | Refusal) for end in ends)
    assert (callers.memory.num_bytes, callers.memory._all.parts) == (0, {})


@pytest.mark.parametrize("num_tenants", [1, 4, 12])
async def test_an_image_of_a_higher_class_never_waits(callers, num_tenants):
    callers.memory.ranks = {0, 2}
    for _ in range(20):
        for index in range(num_tenants):
            await callers.send(Place(2, f"b{index}"), PROMPT, 10)
    assert await callers.send(Place(0, "chat"), 18 * MIB) in callers.inside


@pytest.mark.parametrize(("num_members", "share"), [(1, 1 / 2), (400, 2 / 3)])
async def test_no_number_of_names_gives_a_tenant_more_than_two_thirds(callers, num_members, share):
    for index in range(400):
        await callers.send(Place(0, "a", member=str(index % num_members)), PROMPT)
    assert share - 0.1 < len(callers.inside) * PROMPT / callers.memory.max_bytes <= share
    assert await callers.send(Place(0, "b"), 18 * MIB) in callers.inside


@pytest.mark.parametrize(
    "place",
    [Place(1, "a"), Place(1, "a", member="other"), Place(1, "other"), Place(2, "low")],
    ids=["their own member's", "a colleague's", "another tenant's", "a lower class's"],
)
async def test_endless_small_requests_do_not_starve_the_largest(callers, place):
    floods = [Place(1, name) for name in "abc"]
    for _ in range(10):
        for each in floods:
            await callers.send(each, PROMPT, 10)
    largest = await callers.send(place, LARGEST)
    for _ in range(1500):
        if largest in callers.inside:
            return
        oldest, its_place = next(iter(callers.inside.items()))
        await callers.end(oldest)
        await callers.send(its_place, PROMPT)
    pytest.fail("It never had room.")


async def test_busy_higher_classes_do_not_shut_a_lower_one_out(callers):
    callers.memory.ranks = {0, 1, 2}
    for name in "abc":
        await callers.send(Place(1, name), PROMPT, 100)
    assert await callers.send(Place(2, "low"), PROMPT, 5) in callers.inside


async def test_chats_go_on_while_room_is_saved(callers):
    uploads = [await callers.send(Place(0, name), LARGEST) for name in "abc"]
    assert [task in callers.inside for task in uploads] == [True, True, False]
    for _ in range(100):
        chat = await callers.send(Place(1, "d"), PROMPT)
        assert chat in callers.inside
        await callers.end(chat)


async def test_one_that_has_its_fill_holds_up_no_lower_class(callers):
    assert await callers.send(Place(0, "a"), LARGEST, 2) not in callers.inside
    assert await callers.send(Place(2, "b"), 18 * MIB, 2) in callers.inside


@pytest.mark.parametrize("seed", range(5))
async def test_whatever_comes_and_goes_the_budget_holds_and_the_line_empties(callers, seed):
    rng, memory = random.Random(seed), callers.memory
    memory.ranks = {0, 1, 2}
    for _ in range(1000):
        index = rng.randrange(6)
        place = Place(index % 3, str(index), member=rng.choice("xyz"))
        await callers.send(place, min(int(10 ** rng.uniform(3, 8.2)), LARGEST))
        if rng.random() < 0.6:
            await callers.end(rng.choice(callers.tasks))
        assert memory.num_bytes <= memory.max_bytes
    while callers.inside:
        await callers.end(next(iter(callers.inside)))
    assert memory.num_requests == 0
