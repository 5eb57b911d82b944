"""What a request costs once thousands of tenants have come and gone, over what it cost before."""

import asyncio
from dataclasses import replace
from statistics import median

from kvgate_loadtest.bench.chats import Chat, Chats
from kvgate_loadtest.bench.measure import Meter
from kvgate_loadtest.bench.targets import start_crowded
from kvgate_loadtest.processes import Host

NUM_TENANTS = 2_000
_TOKENS = 1_000
_NUM_CHATS = 320  # in each round


async def after_a_crowd(host: Host, upstream: str, chats: Chats, num_rounds: int) -> str:
    """The crowd returns before each round, since what a tenant leaves behind fades with time."""
    keys = [f"sk-crowd-{index}" for index in range(NUM_TENANTS)]
    target = await start_crowded(host, upstream, keys)
    meter = Meter(host.http, target)

    async def unseen(count: int) -> list[Chat]:
        return await asyncio.to_thread(lambda: [chats.unseen(_TOKENS) for _ in range(count)])

    before, after = [], []
    for _ in range(num_rounds + 1):
        before.append(await meter.cpu_seconds_per_request(await unseen(_NUM_CHATS)))
    del before[0]  # it warms up
    # Each tenant has a cache of its own, so to each of them this chat is unseen.
    [shared] = await unseen(1)
    for _ in range(num_rounds):
        measured = await unseen(_NUM_CHATS)
        await meter.cpu_seconds_per_request([replace(shared, api_key=key) for key in keys])
        after.append(await meter.cpu_seconds_per_request(measured))
    await target.check_counting()
    return (
        f"After {NUM_TENANTS:,} tenants have each sent one request, an unseen 1k-token chat takes "
        f"{median(after) * 1e6:,.0f} µs, which is {median(after) / median(before):.2f}x what it "
        "took before."
    )
