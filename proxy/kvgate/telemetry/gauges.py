"""Metrics that are read from a snapshot at each scrape, so they cannot drift from the state."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvgate.telemetry.status import Status


class Gauges(Collector):
    def __init__(self, snapshot: Callable[[], Status]) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        status = self._snapshot()
        yield from _queues(status)
        yield from _caches(status)
        yield from _upstreams(status)
        yield from _process(status)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kvgate_{name}", text, labels=labels)


def _queues(status: Status) -> list[Metric]:
    waiting = _gauge("requests_waiting", "Requests in the queue.", "tenant", "model")
    running = _gauge("requests_running", "Requests inside vLLM.", "tenant", "model")
    wait = _gauge("predicted_wait_seconds", "Wait predicted for a newcomer.", "model", "priority")
    for model in status.models:
        active = {tenant.name: tenant for tenant in model.admission.tenants}
        for name in sorted(active.keys() | {tenant.name for tenant in status.tenants}):
            tenant = active.get(name)
            waiting.add_metric([name, model.name], tenant.num_waiting if tenant else 0)
            running.add_metric([name, model.name], tenant.num_running if tenant else 0)
        for priority, seconds in model.admission.predicted_wait_seconds.items():
            wait.add_metric([model.name, priority.value], seconds)
    return [waiting, running, wait]


def _caches(status: Status) -> list[Metric]:
    labels = ("upstream", "engine")
    capacity = _gauge("kv_capacity_tokens", "Size of the KV cache.", *labels)
    reserved = _gauge("kv_reserved_tokens", "KV cache held by this proxy's requests.", *labels)
    observed = _gauge("kv_observed_tokens", "KV cache in use, as vLLM reports it.", *labels)
    for upstream in status.upstreams:
        for engine in upstream.engines:
            for family, tokens in (
                (capacity, engine.pool.capacity_tokens),
                (reserved, engine.pool.reserved_tokens),
                (observed, engine.pool.observed_tokens),
            ):
                if tokens is not None:
                    family.add_metric([upstream.name, str(engine.rank)], tokens)
    return [capacity, reserved, observed]


def _upstreams(status: Status) -> list[Metric]:
    up = _gauge("upstream_up", "Whether the replica takes requests.", "upstream")
    age = _gauge("upstream_scrape_age_seconds", "Age of the last good scrape.", "upstream")
    for upstream in status.upstreams:
        up.add_metric([upstream.name], upstream.state == "up")
        age.add_metric([upstream.name], upstream.scrape_age_seconds)
    return [up, age]


def _process(status: Status) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "kvgate_event_loop_lag_seconds",
        "The event loop's longest recent delay.",
        status.event_loop_lag_seconds,
    )
    yield CounterMetricFamily(
        "kvgate_log_lines_dropped",
        "Request log lines that stdout did not take.",
        status.num_log_lines_dropped,
    )
    if status.store_up is not None:
        yield GaugeMetricFamily(
            "kvgate_store_up", "Whether the shared store answers.", status.store_up
        )
