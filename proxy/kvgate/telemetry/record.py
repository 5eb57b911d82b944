"""What is kept of a request."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

from kvgate.outcome import Outcome


@dataclass
class Record:
    """A line of the request log. Its fields are public.

    The ids, `forwarded_for`, `path` and `member` are a client's text, so none may become a label.
    """

    time: datetime
    request_id: str
    trace_id: str | None = None
    conversation_id: str | None = None
    client_address: str | None = None
    forwarded_for: str | None = None
    route: str | None = None
    path: str | None = None  # only if it is not one of kvgate's own routes
    tenant: str | None = None
    member: str | None = None
    key: str | None = None  # its name in the settings
    flex: bool = False  # it ran in the batch class, and not in its tenant's
    model: str | None = None  # the base model
    adapter: str | None = None
    stream: bool = False
    outcome: Outcome | None = None
    status: int | None = None
    upstream: str | None = None
    engine: int | None = None
    attempts: int = 0
    slices: int = 0
    pauses: int = 0  # to make room
    moves: int = 0  # off a replica that has failed or is drained
    recomputed_tokens: int = 0  # for those, and not charged
    paused_ms: float = 0.0  # waiting to go on
    counted_tokens: int | None = None
    lowered_max_tokens: int | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    usage_estimated: bool = False
    predicted_wait_ms: float | None = None
    held_ms: dict[str, float] = field(default_factory=dict)  # by cause
    queue_ms: float | None = None
    first_token_ms: float | None = None
    token_gap_ms: float | None = None  # the mean, of a stream that ran to its end
    longest_gap_ms: float | None = None  # between a stream's events, by vLLM's doing
    duration_ms: float = 0.0
    shadow: bool = False
    would_refuse: Outcome | None = None
    would_wait_for: str | None = None  # one of the causes of `held_ms`
    would_wait_ms: float | None = None  # None also for a wait whose length is unknown


class Recorder(Protocol):
    """Whoever is told of requests as they end."""

    def add(self, record: Record) -> None: ...

    def mismatch(self, model: str) -> None:
        """vLLM's usage has contradicted an exact count."""
