"""What an hour of history for 5,000 tenants takes, and what serving it does to a stream.

Run `python -m tests.telemetry.crowd`. It prints the figures of docs/monitoring.md.
"""

import asyncio
import gc
import multiprocessing
import sys
import time
import urllib.request
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from itertools import pairwise

import uvloop

from kvgate.outcome import Outcome
from kvgate.server import admin, reports
from kvgate.telemetry import Record, metrics
from tests.support import behaviours as do
from tests.support.gate import Client, Gate, chat_body, settings_for
from tests.support.mock_vllm import MockVllm

NUM_TENANTS = 5000
TOKEN_SECONDS = 0.02
NUM_TOKENS = 500
OUTCOMES = (Outcome.OK, Outcome.RATE_LIMIT_EXCEEDED, Outcome.WAIT_TOO_LONG, Outcome.CLIENT_CLOSED)
PATHS = (None, "/history?seconds=3600&tenant=t1", "/status", "/metrics")


def megabytes(root):
    seen, found = {id(root)}, [root]
    for each in found:
        for other in gc.get_referents(each):
            if id(other) not in seen and not callable(other):
                seen.add(id(other))
                found.append(other)
    return sum(map(sys.getsizeof, found)) / 1e6


def fill(proxy, skipped, minutes, outcomes):
    """Each minute, every tenant ends one request, from a member with a new name."""
    for minute in minutes:
        for number in range(NUM_TENANTS):
            skipped[0] += 60 / NUM_TENANTS
            record = Record(datetime.now(UTC), "", tenant=f"t{number}", model="m", queue_ms=number)
            record.outcome, record.member = outcomes[minute % len(outcomes)], f"m{minute:063}"
            record.first_token_ms = record.token_gap_ms = record.prompt_tokens = 1 + number
            proxy.metrics.add(record)
            if not number % 250:
                proxy.reports.sample(reports.monotonic())


async def paced(call):
    response = await do._open_stream(call)
    for _ in range(NUM_TOKENS):
        await response.write(do.token_event())
        await asyncio.sleep(TOKEN_SECONDS)
    await response.write_eof(b"data: [DONE]\n\n")
    return response


async def stream_for(pipe):
    """In a process of its own: the upstream, and a client that times its stream."""
    vllm = await MockVllm(behaviour=paced).start()
    pipe.send(vllm.url)
    while port := await asyncio.to_thread(pipe.recv):
        client = Client(port, 0)
        async with await client.open(json=chat_body(stream=True), key="sk-0") as response:
            times = [time.monotonic() async for _ in response.content.iter_any()]
        await client.close()
        pipe.send(sorted(after - before for before, after in pairwise(times)))
    await vllm.kill()


def streamer(pipe):
    uvloop.run(stream_for(pipe))


def reader(url):
    for _ in range(round(NUM_TOKENS * TOKEN_SECONDS)):
        with urllib.request.urlopen(url) as reply:
            while reply.read(1 << 16):
                pass
        time.sleep(1)


async def longest_turn(until):
    """In the event loop's own CPU time, which other processes do not disturb."""
    longest = 0
    while not until.done():
        began = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - began)
    return longest


async def main():
    processes, skipped = multiprocessing.get_context("spawn"), [0.0]
    for module in (admin, reports, metrics):
        module.monotonic = lambda: time.monotonic() + skipped[0]
    pipe, other_end = processes.Pipe()
    processes.Process(target=streamer, args=[other_end], daemon=True).start()
    limits = {"tokens_per_minute": 10**6}
    tenants = {f"t{n}": {"api_keys": [f"sk-{n}"], **limits} for n in range(NUM_TENANTS)}
    async with AsyncExitStack() as stack:
        gate = await Gate.start(stack, settings_for({"url": pipe.recv()}, tenants=tenants))
        await gate.all_up()
        gc.freeze()  # as `kvgate serve` does
        for name, minutes, outcomes in (
            ("an hour", range(61), OUTCOMES),
            ("two hours", range(61, 122), OUTCOMES),
            ("every outcome for every tenant", range(len(Outcome)), list(Outcome)),
        ):
            fill(gate.proxy, skipped, minutes, outcomes)
            print(f"History after {name}: {megabytes(gate.proxy.metrics.history):.0f} MB")
        print("| Read every second | Size | Longest turn | Gap p99 | Longest gap |")
        for path in PATHS:
            size = len((await gate.admin(path)).body) if path else 0
            if path:
                (each := processes.Process(target=reader, args=[gate.admin_url + path])).start()
            pipe.send(gate.proxy.port)
            gaps = asyncio.create_task(asyncio.to_thread(pipe.recv))
            turn, gaps = await longest_turn(gaps), gaps.result()
            times = (f"{1000 * s:.0f} ms" for s in (turn, gaps[len(gaps) * 99 // 100], gaps[-1]))
            print("|", " | ".join([path or "Nothing", f"{size / 1e6:.2f} MB", *times]), "|")
            if path:
                each.kill()
        pipe.send(None)


if __name__ == "__main__":
    uvloop.run(main())
