"""OpenTelemetry spans, if the `OTEL_*` variables ask for them. The SDK is an optional extra.

A request's span starts as it arrives, so that vLLM's can be its child. Those of its steps are
made from its record when it ends, which leaves the request path as it is.
"""

import logging
import os
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from kvgate.telemetry.held import COUNTING, CPU, READING
from kvgate.telemetry.record import Record

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_OWN_STEPS = (READING, CPU, COUNTING, "quota")  # every other cause is part of the queue
# From the record's fields. The names are OpenTelemetry's where it has one.
_ATTRIBUTES = {
    "route": "http.route",
    "path": "url.path",
    "status": "http.response.status_code",
    "client_address": "client.address",
    "model": "gen_ai.request.model",
    "conversation_id": "gen_ai.conversation.id",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    **{
        field: f"kvgate.{field}"
        for field in ("request_id", "tenant", "member", "upstream", "cached_tokens")
    },
    **{field: f"kvgate.{field}" for field in ("attempts", "predicted_wait_ms", "shadow")},
    **{field: f"kvgate.{field}" for field in ("pauses", "moves", "recomputed_tokens", "paused_ms")},
}


class Tracer:
    def __init__(self, exporters: "list[SpanExporter]") -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        self.api, self.propagate = trace, propagate
        resource = Resource.create({"service.name": "kvgate"}).merge(
            OTELResourceDetector().detect()
        )
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self.spans = self._provider.get_tracer("kvgate")

    def start(self, record: Record, method: str, headers: Mapping[str, str]) -> "Trace":
        return Trace(self, record, method, headers)

    def close(self) -> None:
        """Blocks until the last spans are sent, or the exporter gives up."""
        self._provider.shutdown()


class Trace:
    """One request's spans."""

    def __init__(
        self, tracer: Tracer, record: Record, method: str, headers: Mapping[str, str]
    ) -> None:
        self._tracer, self._method = tracer, method
        self._began_ns = round(record.time.timestamp() * 1e9)
        self._span = tracer.spans.start_span(
            method,
            tracer.propagate.extract(headers),
            tracer.api.SpanKind.SERVER,
            {"http.request.method": method},
            start_time=self._began_ns,
        )
        self._context = tracer.api.set_span_in_context(self._span)
        if self._span.is_recording():
            record.trace_id = tracer.api.format_trace_id(self._span.get_span_context().trace_id)

    def hand_on(self, headers: dict[str, str]) -> None:
        self._tracer.propagate.inject(headers, self._context)

    def end(self, record: Record) -> None:
        span = self._span
        if not span.is_recording():
            return
        span.update_name(f"{self._method} {record.route}" if record.route else self._method)
        values = {name: getattr(record, field) for field, name in _ATTRIBUTES.items()}
        span.set_attributes({name: value for name, value in values.items() if value is not None})
        span.set_attribute("kvgate.outcome", str(record.outcome))
        if record.outcome is not None and record.outcome.status() >= 500:
            span.set_status(self._tracer.api.StatusCode.ERROR, str(record.outcome))
        at_ms = 0.0
        for name, until_ms, attributes in _steps(record):
            step = self._tracer.spans.start_span(
                name, self._context, attributes=attributes, start_time=self._ns(at_ms)
            )
            step.end(self._ns(at_ms := min(max(at_ms, until_ms), record.duration_ms)))
        span.end(self._ns(record.duration_ms))

    def _ns(self, elapsed_ms: float) -> int:
        return self._began_ns + round(elapsed_ms * 1e6)


def _steps(record: Record) -> list[tuple[str, float, dict[str, Any]]]:
    """Each step's name, when it ended, and its attributes."""
    steps: list[tuple[str, float, dict[str, Any]]] = []
    at_ms, queue_ms = 0.0, dict(record.held_ms)
    for name in _OWN_STEPS:
        if name in queue_ms:
            steps.append((name, at_ms := at_ms + queue_ms.pop(name), {}))
    if queue_ms:
        causes = {f"kvgate.held_ms.{cause}": ms for cause, ms in queue_ms.items()}
        steps.append(("queue", at_ms + sum(queue_ms.values()), causes))
    if record.first_token_ms is not None:
        steps.append(("first token", record.first_token_ms, {}))
    if record.upstream is not None:
        steps.append(("answer", record.duration_ms, {}))
    return steps


def tracer_from_environment() -> Tracer | None:
    """A fault in these variables is logged, and stops nothing but the spans."""
    usual = "otlp" if any(map(os.environ.get, _ENDPOINTS)) else "none"
    names = (os.environ.get("OTEL_TRACES_EXPORTER") or usual).lower().replace(",", " ").split()
    if "none" in names or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    protocol = next(filter(None, map(os.environ.get, _PROTOCOLS)), "").strip()
    otlp = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    installed = entry_points(group="opentelemetry_traces_exporter")
    names = [otlp if name == "otlp" else name for name in names]
    if missing := [name for name in names if name not in installed.names]:
        log.warning(
            "No spans are sent: the exporter %r is not installed. `pip install 'kvgate[otel]'` "
            "brings OTLP over HTTP.",
            missing[0],
        )
        return None
    try:
        return Tracer([installed[name].load()() for name in names])
    except Exception as error:
        log.warning("No spans are sent: %s", error)
        return None
