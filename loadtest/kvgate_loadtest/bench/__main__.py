"""Measures kvgate's CPU time for each request and chunk, beside a bare aiohttp relay."""

import argparse
import asyncio
import gc
import itertools
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path

from kvgate_loadtest.bench.chats import Chats
from kvgate_loadtest.bench.crowd import after_a_crowd
from kvgate_loadtest.bench.measure import CONCURRENCY, Meter
from kvgate_loadtest.bench.scale import scale
from kvgate_loadtest.bench.table import Case, Rounds, markdown
from kvgate_loadtest.bench.targets import start_targets
from kvgate_loadtest.bench.upstream import MockVllm
from kvgate_loadtest.processes import Failed, local_url, open_host, run_command

_SHORT_TOKENS, _LONG_TOKENS, _OVERSIZED_BYTES = 1_000, 30_000, 5_000_000
_NUM_SHORT, _NUM_LONG, _NUM_TURNS, _NUM_STREAMS = 640, 32, 160, CONCURRENCY  # in each round
_ENDLESS_TOKENS = 6_000  # two minutes of a stream
_LAG_ROUNDS = 2

Measurement = Callable[[Meter], Awaitable[float]]


def _round(chats: Chats, *, with_lag: bool) -> Iterator[tuple[Case | None, Measurement]]:
    """Every proxy gets the same requests. A measurement with no case only prepares the next."""
    per_request = Meter.cpu_seconds_per_request
    short = [chats.unseen(_SHORT_TOKENS) for _ in range(_NUM_SHORT)]
    yield Case.SHORT, partial(per_request, chats=short)
    long = [chats.unseen(_LONG_TOKENS) for _ in range(_NUM_LONG)]
    yield Case.LONG, partial(per_request, chats=long)
    conversations = [chats.turns(_LONG_TOKENS) for _ in range(CONCURRENCY)]
    yield None, partial(per_request, chats=[next(turns) for turns in conversations])
    later = [next(turns) for turns in itertools.islice(itertools.cycle(conversations), _NUM_TURNS)]
    yield Case.TURN, partial(per_request, chats=later)
    streams = [chats.unseen(20, num_output_tokens=_ENDLESS_TOKENS) for _ in range(_NUM_STREAMS)]
    yield Case.CHUNK, partial(Meter.cpu_seconds_per_chunk, chats=streams)
    if with_lag:
        others, oversized = streams, chats.oversized(_OVERSIZED_BYTES)
        yield Case.LAG, partial(Meter.worst_lag_seconds, chats=others, oversized=oversized)


async def bench(num_rounds: int, seed: int, router: Path | None) -> str:
    chats = Chats(seed)
    mock = MockVllm(chats)
    gc.freeze()  # a collection here would show as lag there
    async with open_host() as host, mock.serving(port := host.reserve_port()):
        targets = await start_targets(host, local_url(port), router)
        columns: dict[str, Rounds] = {t.name: {case: [] for case in Case} for t in targets}
        mock.num_tokenize_calls = 0
        for index in range(num_rounds + 1):
            print(f"Round {index} of {num_rounds}" if index else "Warming up", file=sys.stderr)
            first = index % len(targets)
            # Counting the text takes seconds, and the mock must answer scrapes meanwhile.
            planned = _round(chats, with_lag=0 < index <= _LAG_ROUNDS)
            for case, measure in await asyncio.to_thread(list, planned):
                for target in targets[first:] + targets[:first]:
                    seconds = await measure(Meter(host.http, target))
                    if index and case:
                        columns[target.name][case].append(seconds)
        for target in targets:
            await target.check_counting()
        if mock.num_tokenize_calls:
            raise Failed(f"{mock.num_tokenize_calls} prompts were counted through /tokenize.")
        print("Many tenants", file=sys.stderr)
        crowd = await after_a_crowd(host, local_url(port), chats, num_rounds)
    return f"{markdown(columns)}\n\n{crowd}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m kvgate_loadtest.bench", description=__doc__)
    studies = "`scale` measures workers and one decider instead (default: cpu)"
    parser.add_argument("study", nargs="?", choices=("cpu", "scale"), default="cpu", help=studies)
    parser.add_argument("--router", type=Path, help="the vllm-router program, to measure it too")
    parser.add_argument("--rounds", type=int, default=5, help="after one to warm up (default: 5)")
    parser.add_argument("--seed", type=int, default=1, help="of the text (default: 1)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.study == "scale":
        print(run_command(scale(options.seed)))
    else:
        print(run_command(bench(options.rounds, options.seed, options.router)))


if __name__ == "__main__":
    main()
