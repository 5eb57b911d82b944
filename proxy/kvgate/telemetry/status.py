"""A snapshot of the proxy. /status is its JSON, and the gauges are read from it."""

from collections import Counter
from dataclasses import dataclass, field

import orjson

from kvgate.admission.messages import EngineStatus, ModelStatus, Priority
from kvgate.reporting import Report
from kvgate.telemetry.waits import Stage, Waiter, Waiting
from kvgate.tenancy import QuotaStatus


@dataclass(frozen=True)
class EngineView:
    rank: int
    admission: EngineStatus
    # vLLM's own figures. None once they are stale.
    vllm_running: int | None
    vllm_waiting: int | None
    vllm_preemptions: float | None
    vllm_late_first_tokens: float | None


@dataclass(frozen=True)
class UpstreamView:
    name: str
    state: str
    problem: str | None
    model: str | None
    version: str | None
    capacity_source: str | None
    scrape_age_seconds: float
    engines: list[EngineView]
    is_drained: bool = False  # by its settings. It is empty once nothing runs
    num_running: int = 0
    resume_problem: str | None = None  # why it cannot continue answers


@dataclass(frozen=True)
class DrainingView:
    """A replica that has been removed."""

    name: str
    num_running: int


@dataclass(frozen=True)
class ModelView:
    name: str
    window: int | None  # None once its last replica has been removed
    counting: str | None
    aliases: list[str]
    adapters: list[str]
    admission: ModelStatus
    report: Report
    # The work offered lately, over what the replicas that are up can do. None with none up.
    demand_ratio: float | None
    demand_replicas: dict[Priority, float]


@dataclass(frozen=True)
class Totals:
    """Since the process started. The waits are of the last minute, and of those who still wait."""

    outcomes: dict[str, int]
    tokens: dict[str, int]
    wait_p50_seconds: float | None
    wait_p95_seconds: float | None


@dataclass(frozen=True)
class TenantView:
    name: str
    priority: str
    mode: str
    num_waiting: int
    num_running: int
    num_paused: int
    waiting: Waiting
    quota: QuotaStatus
    totals: Totals


@dataclass(frozen=True)
class QuotaWait:
    """Requests that are counted, and wait for quota before they can join their model's queue."""

    tenant: str
    model: str
    num_waiting: int


@dataclass(frozen=True)
class Status:
    ready: bool
    problem: str | None  # why it is not ready
    uptime_seconds: float
    event_loop_lag_seconds: float
    num_connections: int
    memory_bytes: int  # that requests hold, of limits.max_memory_bytes
    draining: list[DrainingView]
    store_up: bool | None  # None without a store
    keeps_usage: bool
    usage_problem: str | None  # why usage cannot be saved
    num_log_lines_dropped: int
    totals: Totals
    models: list[ModelView]
    upstreams: list[UpstreamView]
    tenants: list[TenantView]
    waiting: list[Waiter] = field(default_factory=list)
    num_proxies: int = 1  # that it covers
    role: str | None = None  # with a store: "decider", "follower" or "alone"

    @property
    def held(self) -> list[Waiter]:
        """Those who wait in kvgate."""
        return [waiter for waiter in self.waiting if waiter.stage is not Stage.VLLM]

    @property
    def quota_waits(self) -> list[QuotaWait]:
        counts = Counter((w.tenant, w.model) for w in self.waiting if w.stage is Stage.QUOTA)
        return [QuotaWait(tenant, model, count) for (tenant, model), count in counts.items()]

    def in_brief(self) -> dict[str, object]:
        """Without the tenants, and with a summary of those who wait. Both can be thousands."""
        fields = {name: value for name, value in vars(self).items() if name != "tenants"}
        return fields | {"waiting": Waiting.of(self.held), "quota_waits": self.quota_waits}


def to_json(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS)
