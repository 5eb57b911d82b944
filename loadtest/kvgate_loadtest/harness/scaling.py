"""Benchmarks of the core itself: time beside others' requests, and memory against traffic."""

import gc
import itertools
import random
import time
import tracemalloc
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from kvgate.admission import (
    Admission,
    PoolSpec,
    Priority,
    QueueLimits,
    Request,
    TenantPolicy,
    Usage,
)
from kvgate_loadtest.harness.studies import Options, Rows

MAX_NUM_SEQS = 32


@dataclass(frozen=True, slots=True)
class Load:
    num_waiting: int = 1000
    num_documents: int = 250
    num_tenants: int = 5  # that take turns at random
    num_idle_tenants: int = 0  # that sent one request, long ago
    num_held_tenants: int = 0  # that wait at their own `max_concurrent`
    num_replicas: int = 1
    num_members: int = 1  # of each tenant, that take turns at random


def _add_other_tenants(core: Admission, load: Load, rng: random.Random) -> None:
    for number in range(load.num_idle_tenants + load.num_held_tenants):
        is_idle = number < load.num_idle_tenants
        # A held tenant's one running request is on another model.
        first = Request(f"other{number}", "model" if is_idle else "side", [rng.randbytes(400)], 1)
        core.submit(first, 0.0)
        core.first_output(first, 0.0)
        if is_idle:
            core.finish(first, 0.0, Usage(100, 1))
        else:
            core.submit(Request(first.tenant, "model", [rng.randbytes(400)], 1), 0.0)
        core.poll(0.0)


def _cycles(load: Load) -> Iterator[None]:
    """Keeps the queue and the engines full, and yields for each request that starts."""
    rng, now = random.Random(0), 100.0
    names = [f"busy{number}" for number in range(load.num_tenants)]
    tenants = [TenantPolicy(name, Priority.STANDARD, 1, 1e9, 1e9) for name in names]
    tenants += [
        TenantPolicy(f"other{number}", Priority.STANDARD, 1, 1e9, 1e9, max_concurrent=1)
        for number in range(load.num_idle_tenants + load.num_held_tenants)
    ]
    core = Admission(QueueLimits(max_requests=10**6), tenants=tenants)
    core.set_pool("side", "side", PoolSpec(None))
    for number in range(load.num_replicas):
        core.set_pool("model", str(number), PoolSpec(65_536, max_num_seqs=MAX_NUM_SEQS))
    _add_other_tenants(core, load, rng)
    running: deque[Request] = deque()
    num_queued = 0
    while True:
        while num_queued < load.num_waiting:
            document = random.Random(rng.randrange(load.num_documents)).randbytes(3200)
            prompts = [document + rng.randbytes(800)]
            request = Request(rng.choice(names), "model", prompts, 4096, stream=True)
            request.member = str(rng.randrange(load.num_members))
            core.submit(request, now)
            num_queued += 1
        now += 0.01 / load.num_replicas  # each replica serves at the same rate
        starts = core.poll(now)
        for start in starts:
            core.first_output(start.request, now)
            running.append(start.request)
            num_queued -= 1
            yield
        if running and not starts:
            core.finish(running.popleft(), now, Usage(1000, 100))


_PAIRS = {
    "1,000 and 10,000 waiting": (Load(), Load(10_000, 2500)),
    "5 and 5,000 tenants, all sending": (Load(), Load(num_tenants=5000)),
    "5 tenants, and 4,995 more that are idle": (Load(), Load(num_idle_tenants=4995)),
    "5 tenants, and 4,995 more at their own limit": (Load(), Load(num_held_tenants=4995)),
    "10 and 10,000 member names": (Load(num_members=10), Load(num_members=10_000)),
    "8 and 64 replicas": (Load(num_replicas=8), Load(num_replicas=64)),
}


def _microseconds(loads: tuple[Load, Load]) -> list[float]:
    """CPU time for each request, taken in turns since machines drift."""
    runs, seconds = [_cycles(load) for load in loads], [0.0, 0.0]
    for round_ in range(-10, 10):  # the first rounds fill the engines
        for index, cycles in enumerate(runs):
            started = time.process_time()
            deque(itertools.islice(cycles, 300), maxlen=0)
            seconds[index] += time.process_time() - started if round_ >= 0 else 0
    return [each / 3000 * 1e6 for each in seconds]


def scaling(_: Options) -> Rows:
    """The cost of a decision, and the core's memory."""
    yield "Measure", "Smaller", "Larger", "Ratio"
    for name, loads in _PAIRS.items():
        smaller, larger = _microseconds(loads)
        yield f"CPU per request: {name}", *_compare(smaller, larger, "us")

    tracemalloc.start()
    megabytes, cycles = [], _cycles(Load(100, 2**60, num_members=2**60))
    for count in (10_000, 90_000):
        deque(itertools.islice(cycles, count), maxlen=0)
        gc.collect()
        megabytes.append(tracemalloc.get_traced_memory()[0] / 1e6)
    tracemalloc.stop()
    yield (
        "Memory, 10,000 and 100,000 distinct prompts and member names",
        *_compare(megabytes[0], megabytes[1], "MB"),
    )


def _compare(smaller: float, larger: float, unit: str) -> tuple[str, str, str]:
    return f"{smaller:.4g} {unit}", f"{larger:.4g} {unit}", f"{larger / smaller:.2f}"
