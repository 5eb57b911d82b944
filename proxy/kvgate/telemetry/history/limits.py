"""What has limited admission lately. The core's own answer changes with every decision."""

from collections import Counter, deque

from kvgate.admission import Limit
from kvgate.telemetry.status import ModelView, Status

QUOTA = "quota"
INSIDE_VLLM = "inside_vllm"  # we hold nothing back, and vLLM has a queue of its own
NUM_SAMPLES = 10
MIN_SAMPLES = 3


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

    @property
    def by_model(self) -> dict[str, str]:
        return {name: steady.limit for name, steady in self._models.items() if steady.limit}

    @property
    def has_quota_waits(self) -> bool:
        return self._quota.limit is not None

    def sample(self, status: Status) -> set[str]:
        """Gives the limits of this moment."""
        queueing = {u.model for u in status.upstreams if any(e.vllm_waiting for e in u.engines)}
        limits = {model.name: _limit_of(model, model.name in queueing) for model in status.models}
        self._models = {name: self._models.get(name) or _Steady() for name in limits}
        for name, limit in limits.items():
            self._models[name].add(limit)
        self._quota.add(quota := QUOTA if status.quota_waits else None)
        return set(filter(None, [*limits.values(), quota]))


def _limit_of(model: ModelView, vllm_has_queue: bool) -> str | None:
    if model.admission.limit is not Limit.NOTHING:
        return model.admission.limit.value
    engines = model.admission.engines
    is_overrun = any(e.capacity_tokens and e.reserved_tokens > e.capacity_tokens for e in engines)
    return INSIDE_VLLM if vllm_has_queue or is_overrun else None
