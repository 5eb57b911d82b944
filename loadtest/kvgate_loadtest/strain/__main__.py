"""Strains a real proxy on loopback, and prints a table as Markdown."""

import argparse
import gc

from kvgate.cli.process import raise_open_file_limit
from kvgate_loadtest.bench.chats import Chats
from kvgate_loadtest.processes import Failed, run_command
from kvgate_loadtest.strain import capacity
from kvgate_loadtest.strain.clients import CLIENTS
from kvgate_loadtest.strain.harm import measure
from kvgate_loadtest.strain.stage import open_stage


async def clients(chats: Chats, only: list[str]) -> None:
    print("| Client | It got | Memory | CPU each | Longest pause | Others' slowest |")
    print("|---" * 6 + "|")
    unbounded = []
    for name, client in CLIENTS.items():
        if not only or any(words in name for words in only):
            harm = await measure(client, chats)
            cost = f"+{harm.growth_bytes / 1e6:.0f} MB | {harm.cpu_seconds:.2f} s"
            others = f"{harm.pause_seconds:.2f} s | {harm.slowest_seconds:.2f} s"
            print(f"| {name} | {harm.statuses} | {cost} | {others} |", flush=True)
            unbounded += [f"{name}: {harm}"] * (not harm.is_bounded)
    if unbounded:
        raise Failed("Over a bound:\n" + "\n".join(unbounded))


async def streams(chats: Chats, _: list[str]) -> None:
    async with open_stage(chats) as stage:
        print(*await capacity.carry_streams(stage), sep="\n")


async def flood(chats: Chats, _: list[str]) -> None:
    print("| Flood | It got | Interactive requests got |\n|---|---|---|")
    for tenant in ("batch", "chat"):
        async with open_stage(chats) as stage:
            print(*await capacity.outrun_cpu(stage, tenant), flush=True)


def main() -> None:
    studies = {study.__name__: study for study in (clients, streams, flood)}
    parser = argparse.ArgumentParser("python -m kvgate_loadtest.strain", description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("only", nargs="*", help="run the clients whose names hold one of these")
    options = parser.parse_args()
    raise_open_file_limit()
    chats = Chats(seed=1)
    gc.freeze()  # a collection here would show as a pause there
    run_command(studies[options.study](chats, options.only))


if __name__ == "__main__":
    main()
