"""Traffic as pure data, for the load tester and the virtual-clock harness."""

from kvgate_loadtest.workloads.model import Conversation, Sizes, Span, Turn
from kvgate_loadtest.workloads.synthetic import WORKLOADS, build
from kvgate_loadtest.workloads.trace import TraceError, from_trace

__all__ = [
    "WORKLOADS",
    "Conversation",
    "Sizes",
    "Span",
    "TraceError",
    "Turn",
    "build",
    "from_trace",
]
