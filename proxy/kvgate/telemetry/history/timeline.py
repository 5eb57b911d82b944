"""The points of the page's charts, over one span of time."""

from collections import Counter, deque
from dataclasses import dataclass, field

import orjson

from kvgate.telemetry.record import Record
from kvgate.telemetry.status import Status
from kvgate.telemetry.waits import Quantiles, Stage


@dataclass(slots=True)
class _Step:
    at: float
    ended: Counter[str] = field(default_factory=Counter)
    first_token: Quantiles = field(default_factory=Quantiles)
    unanswered: Quantiles = field(default_factory=Quantiles)  # streams, at the last sample
    token_gap: Quantiles = field(default_factory=Quantiles)
    num_samples: int = 0
    limits: Counter[str] = field(default_factory=Counter)
    # The highest of each, so that a short peak outlives a long step. Absent if it was not known.
    levels: dict[str, float] = field(default_factory=dict)
    reserved: dict[str, float] = field(default_factory=dict)  # by engine
    observed: dict[str, float] = field(default_factory=dict)

    def to_json(self) -> orjson.Fragment:
        first_token = Quantiles((), self.first_token, self.unanswered)
        point = {
            "at": self.at,
            "ended": self.ended,
            "limits": {name: round(n / self.num_samples, 2) for name, n in self.limits.items()},
            "reserved": self.reserved,
            "observed": self.observed,
            "first_token": [first_token.seconds(share) for share in (0.5, 0.95)],
            "token_gap": [self.token_gap.seconds(share) for share in (0.5, 0.95)],
            **self.levels,
        }
        # A copy, since orjson leaves several kilobytes of spare room in what it returns.
        return orjson.Fragment(orjson.dumps(point, option=orjson.OPT_NON_STR_KEYS) + b" ")


class Timeline:
    """A step is written as JSON when it ends, so that serving an hour costs only a copy."""

    def __init__(self, span_seconds: int, step_seconds: int, now: float) -> None:
        self.step_seconds = step_seconds
        self._ended: deque[orjson.Fragment] = deque(maxlen=span_seconds // step_seconds)
        self._step = _Step(now - now % step_seconds)

    def add(self, record: Record, kind: str, now: float) -> None:
        step = self._step_at(now)
        step.ended[kind] += 1
        if record.first_token_ms is not None:
            step.first_token.add(record.first_token_ms / 1000)
        if record.token_gap_ms is not None:
            step.token_gap.add(record.token_gap_ms / 1000)

    def sample(self, status: Status, limits: set[str], now: float) -> None:
        step = self._step_at(now)
        step.num_samples += 1
        step.limits.update(limits)
        step.unanswered = Quantiles(each.seconds for each in status.waiting if each.stream)
        for name, level in levels_of(status).items():
            _raise(step.levels, name, level)
        for engine in (engine for model in status.models for engine in model.admission.engines):
            _raise(step.reserved, engine.name, engine.reserved_tokens if engine.available else None)
            _raise(step.observed, engine.name, engine.observed_tokens)

    def points(self, now: float) -> list[orjson.Fragment]:
        """Oldest first. The last is still under way."""
        under_way = self._step_at(now).to_json()
        return [*self._ended, under_way]

    def _step_at(self, now: float) -> _Step:
        if now >= self._step.at + self.step_seconds:
            self._ended.append(self._step.to_json())
            self._step = _Step(now - now % self.step_seconds)
        return self._step


def levels_of(status: Status) -> dict[str, float | None]:
    """Over all models. The demand is that of the one that has the most."""
    tenants = [tenant for model in status.models for tenant in model.admission.tenants]
    engines = [engine for upstream in status.upstreams for engine in upstream.engines]
    in_vllm = [engine.vllm_waiting for engine in engines if engine.vllm_waiting is not None]
    ratios = [model.demand_ratio for model in status.models if model.demand_ratio is not None]
    stages = Counter(waiter.stage for waiter in status.waiting)
    return {
        "running": sum(tenant.num_running for tenant in tenants),
        "paused": sum(tenant.num_paused for tenant in tenants),
        "for_room": stages[Stage.ROOM],
        "for_quota": stages[Stage.QUOTA],
        "for_intake": stages[Stage.INTAKE],
        "in_vllm": sum(in_vllm) if in_vllm else None,
        "demand": round(max(ratios), 2) if ratios else None,
    }


def _raise(peaks: dict[str, float], name: str, level: float | None) -> None:
    if level is not None:
        peaks[name] = max(level, peaks.get(name, level))
