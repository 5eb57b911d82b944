"""Waits, of those who have finished waiting and of those who have not.

A record exists only once its request has ended, and under overload the longest waits end last. So
every wait that is reported also takes in the `Waiter`s, each with its wait so far.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from kvgate.telemetry.held import READING
from kvgate.telemetry.record import Record

# Every request takes a moment to be counted, refused or prefilled. Less than this is no wait.
NOTICED_SECONDS = 1.0
_BINS_PER_DOUBLING = 16  # a quantile is then within about 2%


class Stage(StrEnum):
    INTAKE = "intake"  # for the proxy's own memory or CPU
    QUOTA = "quota"
    ROOM = "room"
    VLLM = "vllm"  # a stream that has been sent, and has had no token


@dataclass(frozen=True, slots=True)
class Waiter:
    """A request that has had nothing of its answer. A paused answer is not one."""

    tenant: str
    member: str
    model: str  # empty until its body has been read
    seconds: float  # since it arrived: an age, so that the clocks of processes need not agree
    stage: Stage = Stage.ROOM
    stream: bool = False
    flex: bool = False


@dataclass(frozen=True, slots=True)
class Waiting:
    """Those who wait now."""

    count: int
    median_seconds: float | None
    oldest_seconds: float | None

    @classmethod
    def of(cls, waiters: Iterable[Waiter]) -> "Waiting":
        ages = sorted(waiter.seconds for waiter in waiters)
        return cls(len(ages), ages[len(ages) // 2], ages[-1]) if ages else cls(0, None, None)


def wait_of(record: Record) -> float | None:
    """In seconds, also if it never started. A refusal at once would only make waits look short."""
    if record.queue_ms is not None:
        return record.queue_ms / 1000
    seconds = sum(ms for cause, ms in record.held_ms.items() if cause != READING) / 1000
    return seconds if seconds >= NOTICED_SECONDS and not record.attempts else None


class Quantiles:
    __slots__ = ("counts",)

    def __init__(self, times: Iterable[float] = (), *parts: "Quantiles") -> None:
        self.counts = Counter(map(_bin, times))
        for part in parts:
            self.counts.update(part.counts)

    def add(self, seconds: float) -> None:
        self.counts[_bin(seconds)] += 1

    def seconds(self, share: float) -> float | None:
        left = share * self.counts.total()
        for number in sorted(self.counts):
            if (left := left - self.counts[number]) < 0:
                return round(math.exp2(number / _BINS_PER_DOUBLING), 4)
        return None


def _bin(seconds: float) -> int:
    return round(_BINS_PER_DOUBLING * math.log2(max(seconds, 1e-4)))
