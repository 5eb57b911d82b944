"""Metrics that are read from a snapshot at each scrape, so they cannot drift from the state."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvgate.telemetry.status import Status


class Gauges(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield from _queues(status)
        yield from _demand(status)
        yield from _caches(status)
        yield from _engines(status)
        yield from _pace(status)
        yield from _upstreams(status)
        yield from _process(status)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kvgate_{name}", text, labels=labels)


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"kvgate_{name}", text, labels=labels)


def _queues(status: Status) -> list[Metric]:
    wait = _gauge("predicted_wait_seconds", "Wait predicted for a newcomer.", "model", "priority")
    for model in status.models:
        for priority, seconds in model.admission.predicted_wait_seconds.items():
            wait.add_metric([model.name, priority.value], seconds)
    return [wait]


def _demand(status: Status) -> list[Metric]:
    ratio = _gauge("demand_ratio", "Work offered over the capacity that is up.", "model")
    replicas = _gauge("demand_replicas", "Replicas that the work would fill.", "model", "priority")
    reuse = _counter("shadow_prefix_tokens", "Prompt tokens, in a trial.", "model", "kind")
    for model in status.models:
        if model.demand_ratio is not None:
            ratio.add_metric([model.name], model.demand_ratio)
        for priority, number in model.demand_replicas.items():
            replicas.add_metric([model.name, priority.value], number)
        reuse.add_metric([model.name, "repeated"], model.report.repeated_tokens)
        reuse.add_metric([model.name, "found"], model.report.found_tokens)
    return [ratio, replicas, reuse]


def _engines(status: Status) -> list[Metric]:
    labels = ("upstream", "engine")
    preemptions = _counter("upstream_preemptions", "As vLLM counts them.", *labels)
    late = _counter("upstream_late_first_tokens", "Over 5 s, as vLLM times them.", *labels)
    for upstream in status.upstreams:
        for engine in upstream.engines:
            totals = (preemptions, engine.vllm_preemptions), (late, engine.vllm_late_first_tokens)
            for family, total in totals:
                if total is not None:
                    family.add_metric([upstream.name, str(engine.rank)], total)
    return [preemptions, late]


def _caches(status: Status) -> list[Metric]:
    labels = ("upstream", "engine")
    capacity = _gauge("kv_capacity_tokens", "Size of the KV cache.", *labels)
    reserved = _gauge("kv_reserved_tokens", "KV cache held by this proxy's requests.", *labels)
    observed = _gauge("kv_observed_tokens", "KV cache in use, as vLLM reports it.", *labels)
    for upstream in status.upstreams:
        for engine in upstream.engines:
            for family, tokens in (
                (capacity, engine.admission.capacity_tokens),
                (reserved, engine.admission.reserved_tokens),
                (observed, engine.admission.observed_tokens),
            ):
                if tokens is not None:
                    family.add_metric([upstream.name, str(engine.rank)], tokens)
    return [capacity, reserved, observed]


def _pace(status: Status) -> list[Metric]:
    labels = ("upstream", "engine")
    target = _gauge("token_gap_target_seconds", "The gap that is being protected.", *labels)
    unreachable = _gauge(
        "token_gap_unreachable", "Whether a tenant asks for too small a gap.", *labels
    )
    for upstream in status.upstreams:
        for engine in upstream.engines:
            values, admission = [upstream.name, str(engine.rank)], engine.admission
            unreachable.add_metric(values, admission.token_gap_unreachable)
            if admission.token_gap_seconds is not None:
                target.add_metric(values, admission.token_gap_seconds)
    return [target, unreachable]


def _upstreams(status: Status) -> list[Metric]:
    up = _gauge("upstream_up", "Whether the replica takes requests.", "upstream")
    age = _gauge("upstream_scrape_age_seconds", "Age of the last good scrape.", "upstream")
    resumes = _gauge("upstream_resumes", "Whether it can continue answers.", "upstream")
    for upstream in status.upstreams:
        up.add_metric([upstream.name], upstream.state == "up" and not upstream.is_drained)
        resumes.add_metric([upstream.name], upstream.resume_problem is None)
        age.add_metric([upstream.name], upstream.scrape_age_seconds)
    return [up, age, resumes]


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
    yield GaugeMetricFamily("kvgate_connections", "Open on the main port.", status.num_connections)
    yield GaugeMetricFamily(
        "kvgate_request_memory_bytes", "What requests hold of the budget.", status.memory_bytes
    )
    draining = _gauge("upstream_draining_requests", "On a drained or removed replica.", "upstream")
    leaving = [(each.name, each.num_running) for each in status.draining]
    leaving += [(each.name, each.num_running) for each in status.upstreams if each.is_drained]
    for name in dict(leaving):
        draining.add_metric([name], sum(count for each, count in leaving if each == name))
    yield draining
    if status.keeps_usage:
        text = "Whether the last batch of usage was saved."
        yield GaugeMetricFamily("kvgate_usage_saved", text, status.usage_problem is None)
    if status.role is not None:
        role = _gauge(
            "role", "Whether it decides for the store's proxies, follows, or is alone.", "role"
        )
        role.add_metric([status.role], 1)
        yield role
    if status.store_up is not None:
        yield GaugeMetricFamily(
            "kvgate_store_up", "Whether the shared store answers.", status.store_up
        )
