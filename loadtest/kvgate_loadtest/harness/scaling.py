"""Benchmarks of the core itself: time against the queue's length, and memory against traffic."""

import gc
import random
import time
import tracemalloc
from collections import deque
from collections.abc import Iterator

from kvgate.admission import (
    Admission,
    PoolSpec,
    Priority,
    QueueLimits,
    Request,
    TenantPolicy,
    Usage,
)
from kvgate_loadtest.harness.studies import Rows

_TENANTS = [TenantPolicy(name, Priority.BATCH, 1, 1e9, 1e9) for name in "abcd"]


def _cycles(num_waiting: int, num_documents: int) -> Iterator[None]:
    """Each cycle queues one request, ends one and starts one, behind a queue of this length."""
    rng, now = random.Random(0), 0.0
    core = Admission(QueueLimits(max_requests=2 * num_waiting), tenants=_TENANTS)
    core.set_pool("model", "pool", PoolSpec(65_536, max_num_seqs=48))
    running: deque[Request] = deque()
    num_queued = 0
    while True:
        while num_queued < num_waiting:
            document = random.Random(rng.randrange(num_documents)).randbytes(3200)
            prompts = [document + rng.randbytes(800)]
            core.submit(Request(rng.choice("abcd"), "model", prompts, 4096, stream=True), now)
            num_queued += 1
        now += 0.01
        if len(running) >= 32:
            core.finish(running.popleft(), now, Usage(1000, 100))
        for decision in core.poll(now):
            core.first_output(decision.request, now)
            running.append(decision.request)
            num_queued -= 1
        yield


def scaling(_: range) -> Rows:
    """The cost of a decision, and the core's memory."""
    yield "Measure", "Smaller", "Larger", "Ratio"
    queues = {size: _cycles(size, size // 4) for size in (1000, 10_000)}
    seconds = dict.fromkeys(queues, 0.0)
    for round_ in range(11):  # in turns, since machines drift; the first round fills the queues
        for size, cycles in queues.items():
            started = time.process_time()
            for _cycle in zip(range(300), cycles, strict=False):
                pass
            seconds[size] += (time.process_time() - started) / 3000 if round_ else 0
    small, large = (value * 1e6 for value in seconds.values())
    yield "CPU per request, 1,000 and 10,000 waiting", *_compare(small, large, "us")

    queues.clear()
    tracemalloc.start()
    megabytes, cycles = [], _cycles(100, 2**60)
    for count in (10_000, 90_000):
        for _cycle in zip(range(count), cycles, strict=False):
            pass
        gc.collect()
        megabytes.append(tracemalloc.get_traced_memory()[0] / 1e6)
    tracemalloc.stop()
    yield "Memory, 10,000 and 100,000 distinct prompts", *_compare(megabytes[0], megabytes[1], "MB")


def _compare(smaller: float, larger: float, unit: str) -> tuple[str, str, str]:
    return f"{smaller:.3g} {unit}", f"{larger:.3g} {unit}", f"{larger / smaller:.2f}"
