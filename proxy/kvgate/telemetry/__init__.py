"""What kvgate reports: metrics, the request log and the status snapshot."""

from kvgate.telemetry.metrics import Metrics
from kvgate.telemetry.record import Record
from kvgate.telemetry.request_log import RequestLog

__all__ = ["Metrics", "Record", "RequestLog"]
