"""Ends one of two proxies while requests wait and run, and measures what their callers lose."""

import argparse
import asyncio
import itertools
import signal
import sys
from collections import Counter
from dataclasses import dataclass, field
from time import monotonic

import aiohttp

from kvgate_loadtest.processes import START_SECONDS, Kvgate, open_host, run_command, total, until
from kvgate_loadtest.soak.client import judge_stream
from kvgate_loadtest.soak.cluster import Cluster, key_of
from kvgate_loadtest.soak.faults import exit_status
from kvgate_loadtest.soak.traffic import Call
from kvgate_loadtest.words import filler

MAX_GAP_SECONDS = 3.0
_TENANT = "team"
_NUM_CALLERS = 24  # for each proxy: together, about three times what the cache holds
_PROBE_SECONDS = 1.0  # until a balancer finds a proxy unready
_WATCH_SECONDS = 6.0  # before the signal, and after it


@dataclass
class _Callers:
    """Of one proxy."""

    http: aiohttp.ClientSession
    proxy: Kvgate
    is_sending: bool = True
    started_at: list[float] = field(default_factory=list)
    ends: Counter[str] = field(default_factory=Counter)

    async def call(self, name: int) -> None:
        for turn in itertools.count():
            if not self.is_sending:
                return
            prompt = filler(f"{self.proxy.port} {name} {turn}", 400)
            try:
                self.ends[await self._stream(prompt, 20 + (7 * name + turn) % 40)] += 1
            except aiohttp.ClientError:
                self.ends["cut"] += 1

    def longest_gap_seconds(self, since: float, to: float) -> float:
        times = [since, *(each for each in self.started_at if since < each < to), to]
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    async def _stream(self, prompt: str, num_tokens: int) -> str:
        call = Call(key_of(_TENANT), "/v1/completions", b"", 1, num_tokens)
        body = {"prompt": prompt, "stream": True, "max_tokens": num_tokens, "ignore_eos": True}
        url, headers = self.proxy.url + call.path, {"x-api-key": call.key}
        async with self.http.post(url, json=body, headers=headers) as reply:
            if reply.status != 200:
                return reply.headers["x-kvgate-outcome"]
            first = await reply.content.readany()
            self.started_at.append(monotonic())
            outcome, fault = judge_stream(call, first + await reply.content.read())
        return str(fault or outcome)


async def _holds(role: str, number: signal.Signals) -> bool:
    async with open_host() as host, asyncio.TaskGroup() as group:
        tenants = {_TENANT: {"max_wait_seconds": 20, "standing_wait_seconds": 20}}
        cluster = Cluster(host, tenants, num_replicas=1, speed=1, num_blocks=513)
        await cluster.wait_until_whole()
        decider = await cluster.decider()
        proxies = sorted(cluster.proxies, key=lambda each: (each is decider) != (role == "decider"))
        victim, other = (_Callers(host.http, proxy) for proxy in proxies)
        calls = [group.create_task(c.call(n)) for n in range(_NUM_CALLERS) for c in (victim, other)]
        await asyncio.sleep(_WATCH_SECONDS)
        held: list[float] = []

        async def is_loaded() -> bool:
            metrics = await victim.proxy.metrics()
            held[:] = [total(metrics, f"kvgate_requests_{name}") for name in ("running", "waiting")]
            return all(held)

        await until(is_loaded, START_SECONDS, "requests to run and to wait")
        victim.proxy.child.process.send_signal(number)
        sent_at, is_gentle = monotonic(), number is signal.SIGTERM
        await asyncio.sleep(_PROBE_SECONDS * is_gentle)
        victim.is_sending = False
        await asyncio.sleep(_WATCH_SECONDS)
        usual = other.longest_gap_seconds(sent_at - _WATCH_SECONDS / 2, sent_at)
        gap, other.is_sending = other.longest_gap_seconds(sent_at, monotonic()), False
        await asyncio.wait(calls)
        status = await exit_status(victim.proxy.child)
    print(
        f"{number.name} to the {role}, with {held[0]:g} running and {held[1]:g} waiting. Its "
        f"callers: {dict(victim.ends)}. The other's: {dict(other.ends)}, whose longest gap between "
        f"starts was {gap:.2f} s ({usual:.2f} s before).",
        flush=True,
    )
    is_clean = not is_gentle or (status == 0 and set(victim.ends) == {"ok"})
    return is_clean and set(other.ends) == {"ok"} and gap <= MAX_GAP_SECONDS


async def measure() -> bool:
    cases = itertools.product(("decider", "follower"), (signal.SIGKILL, signal.SIGTERM))
    return all([await _holds(*case) for case in cases])


def main() -> None:
    argparse.ArgumentParser(f"python -m {__package__}.failover", description=__doc__).parse_args()
    if not run_command(measure()):
        sys.exit(f"FAILED: only a killed proxy may fail, and the limit is {MAX_GAP_SECONDS:g} s.")


if __name__ == "__main__":
    main()
