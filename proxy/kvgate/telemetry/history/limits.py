"""What has limited admission lately. The core's own answer changes with every decision."""

import math
from collections import Counter, deque

from kvgate.admission import Limit
from kvgate.telemetry.history.tally import MINUTE_SECONDS
from kvgate.telemetry.status import ModelView, Status
from kvgate.telemetry.waits import Stage

QUOTA = "quota"
INSIDE_VLLM = "inside_vllm"  # we hold nothing back, and vLLM has a queue of its own
NUM_SAMPLES = 10
MIN_SAMPLES = 3
FULL_DEMAND = 0.9
LONG_QUEUE = 8


class _Steady:
    """A limit is named after a few samples, kept until none shows it, and not lightly replaced."""

    def __init__(self) -> None:
        self.limit: str | None = None
        self._samples: deque[str | None] = deque(maxlen=NUM_SAMPLES)

    def add(self, limit: str | None) -> None:
        self._samples.append(limit)
        counts = Counter(filter(None, self._samples))
        if not counts:
            self.limit = None
        elif self.limit or counts.total() >= MIN_SAMPLES:
            ((commonest, count),) = counts.most_common(1)
            if count > 2 * counts[self.limit or ""]:
                self.limit = commonest


class Limits:
    def __init__(self) -> None:
        self._models: dict[str, _Steady] = {}
        self._quota = _Steady()
        self._last_full = "", -math.inf

    @property
    def by_model(self) -> dict[str, str]:
        return {name: steady.limit for name, steady in self._models.items() if steady.limit}

    @property
    def has_quota_waits(self) -> bool:
        return self._quota.limit is not None

    def lately(self, now: float) -> str | None:
        """What the engines were last short of, if that was within a minute."""
        limit, at = self._last_full
        return limit if now - at < MINUTE_SECONDS else None

    def sample(self, status: Status, now: float) -> set[str]:
        """Gives the limits of this moment."""
        limits = {model.name: _limit_of(model, status) for model in status.models}
        self._models = {name: self._models.get(name) or _Steady() for name in limits}
        for name, limit in limits.items():
            self._models[name].add(limit)
            if limit and (named := self._models[name].limit) and named != Limit.TENANT:
                self._last_full = named, now
        self._quota.add(quota := QUOTA if status.quota_waits else None)
        return set(filter(None, [*limits.values(), quota]))


def _limit_of(model: ModelView, status: Status) -> str | None:
    if model.admission.limit is not Limit.NOTHING:
        return model.admission.limit.value
    engines = model.admission.engines
    is_overrun = any(e.capacity_tokens and e.reserved_tokens > e.capacity_tokens for e in engines)
    return INSIDE_VLLM if is_overrun or _has_queue_inside(model, status) else None


def _has_queue_inside(model: ModelView, status: Status) -> bool:
    """vLLM counts every request as waiting until its next step, so its count alone says little."""
    engines = [e for each in status.upstreams if each.model == model.name for e in each.engines]
    num_waiting = sum(engine.vllm_waiting or 0 for engine in engines)
    return num_waiting > 0 and (
        num_waiting >= max(LONG_QUEUE, sum(engine.vllm_running or 0 for engine in engines))
        or (model.demand_ratio or 0) >= FULL_DEMAND
        or any(w.stage is Stage.VLLM and w.model == model.name for w in status.waiting)
    )
