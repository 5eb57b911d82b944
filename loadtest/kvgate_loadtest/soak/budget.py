"""Measures how closely a daily budget holds: over two proxies, and over `kill -9` of one."""

import argparse
import asyncio
import random
import subprocess
import sys
from collections.abc import Sequence

import orjson

from kvgate.tenancy.usage.meter import SAVE_SECONDS
from kvgate_loadtest.processes import Kvgate, open_host, run_command
from kvgate_loadtest.soak.callers import complete
from kvgate_loadtest.soak.cluster import Cluster

TOLERANCE = 0.02
_TENANT = "team"
_NUM_CALLERS = 32  # for each proxy
_MAX_REFUSALS = 5  # in a row, before a caller takes the budget for spent


async def _spend(cluster: Cluster, proxies: Sequence[Kvgate]) -> int:
    """Calls until nothing more is served, and gives the tokens that the callers were told of."""
    draw, num_served = random.Random(1), 0

    async def call(proxy: Kvgate) -> None:
        nonlocal num_served
        num_refusals = 0
        while num_refusals < _MAX_REFUSALS:
            sizes = draw.randint(20, 800), draw.randint(1, 100)
            num_tokens = await complete(cluster, proxy, _TENANT, *sizes)
            num_served += num_tokens
            num_refusals = 0 if num_tokens else num_refusals + 1

    await asyncio.gather(*map(call, list(proxies) * _NUM_CALLERS))
    await asyncio.sleep(2 * SAVE_SECONDS)
    return num_served


async def _reported(proxy: Kvgate) -> int:
    command = (sys.executable, "-m", "kvgate", "usage", "--json", "--config", str(proxy.config))
    (row,) = orjson.loads(await asyncio.to_thread(lambda: subprocess.check_output(command)))
    return int(row["prompt_tokens"] + row["output_tokens"])


async def _holds(budget_tokens: int, *, with_store: bool) -> bool:
    async with open_host() as host:
        cluster = Cluster(
            host,
            {_TENANT: {"tokens_per_day": budget_tokens}},
            num_replicas=1,
            speed=20,
            num_blocks=16_385,
            with_store=with_store,
            state_dir=str(host.folder / "state"),
        )
        await cluster.wait_until_whole()
        proxies = cluster.proxies if with_store else cluster.proxies[:1]
        num_served = await _spend(cluster, proxies)
        for proxy in proxies:
            proxy.child.kill()
            proxy.child.start()
        await cluster.wait_until_whole()
        num_later = await _spend(cluster, proxies)
        num_reported = await _reported(proxies[0])
    ratio = (num_served + num_later) / budget_tokens
    print(
        f"{'Two proxies and a store' if with_store else 'One proxy with state_dir'}: served "
        f"{num_served:,} tokens, and {num_later:,} after kill -9 and a restart: {ratio:.4f}x the "
        f"budget. `kvgate usage` has {num_reported:,}.",
        flush=True,
    )
    return abs(ratio - 1) <= TOLERANCE and num_reported == num_served + num_later


async def measure(budget_tokens: int) -> bool:
    return all([await _holds(budget_tokens, with_store=each) for each in (True, False)])


def main() -> None:
    parser = argparse.ArgumentParser("python -m kvgate_loadtest.soak.budget", description=__doc__)
    parser.add_argument("--tokens", type=int, default=300_000, help="a day (default: 300000)")
    options = parser.parse_args()
    if not 10_000 <= options.tokens <= 100_000_000:
        parser.error("--tokens must be from 10000 to 100000000")
    if not run_command(measure(options.tokens)):
        sys.exit(f"FAILED: the limit is {TOLERANCE:.0%}, and usage must be what the callers saw.")


if __name__ == "__main__":
    main()
