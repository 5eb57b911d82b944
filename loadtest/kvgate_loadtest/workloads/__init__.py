"""Traffic as pure data, for the load tester and the virtual-clock harness."""

from kvgate_loadtest.workloads.draws import closed_loop
from kvgate_loadtest.workloads.model import Conversation, Sizes, Span, Turn
from kvgate_loadtest.workloads.recorded import from_recording
from kvgate_loadtest.workloads.shape import Shape, shape_of
from kvgate_loadtest.workloads.synthetic import RIG_WORKLOADS, WORKLOADS, build
from kvgate_loadtest.workloads.trace import from_trace

__all__ = [
    "RIG_WORKLOADS",
    "WORKLOADS",
    "Conversation",
    "Shape",
    "Sizes",
    "Span",
    "Turn",
    "build",
    "closed_loop",
    "from_recording",
    "from_trace",
    "shape_of",
]
