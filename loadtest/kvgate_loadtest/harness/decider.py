"""How much of one processor core the admission core takes in front of many GPUs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from kvgate.admission import Admission
from kvgate_loadtest.harness.engines import H100
from kvgate_loadtest.harness.simulation import Setup, simulate
from kvgate_loadtest.harness.studies import Options, Rows
from kvgate_loadtest.results import Status
from kvgate_loadtest.workloads import Sizes, build

_NUM_GPUS = (1, 8, 16)
# As multiples of `h100_overload`, for each GPU.
_LOADS = {"Two thirds full": 0.4, "Overloaded": 1.0}
_EVENTS = ("submit", "poll", "first_output", "sliced", "paused", "finish", "observe")


@dataclass
class _Stopwatch:
    cpu_seconds: float = 0.0

    def timing(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.thread_time()
            try:
                return method(*args, **kwargs)
            finally:
                self.cpu_seconds += time.thread_time() - began

        return timed


def decider(_: Options) -> Rows:
    """The share of a processor core that deciding takes, by the number of H100s."""
    yield "Load", "H100s", "Requests a second", "Served", "Share of a core", "CPU per request"
    for name, load in _LOADS.items():
        for count in _NUM_GPUS:
            traffic, watch = build("h100_overload", sizes=Sizes(load=load * count)), _Stopwatch()
            timed: dict[str, Any] = {e: watch.timing(getattr(Admission, e)) for e in _EVENTS}
            with patch.multiple(Admission, **timed):
                results = simulate(traffic, Setup(H100, num_replicas=count)).results
            seconds = max(result.sent for result in results)
            num_served = sum(result.status is Status.OK for result in results)
            yield (
                name,
                str(count),
                f"{len(results) / seconds:,.0f}",
                f"{num_served / len(results):.0%}",
                f"{watch.cpu_seconds / seconds:.1%}",
                f"{watch.cpu_seconds / len(results) * 1e6:,.0f} us",
            )
