"""What the proxies on one store tell each other, so that each one's status page shows them all.

/metrics stays each proxy's own, since Prometheus adds those up.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

import msgspec

from kvgate.admission import ModelStatus
from kvgate.fleet.hosts.election import Election
from kvgate.fleet.hosts.mail import News
from kvgate.reporting import Report
from kvgate.telemetry import Metrics, Record
from kvgate.telemetry.waits import Waiter

NEWS_SECONDS = 0.5
_STALE_SECONDS = 2.0
# No page shows these, and they are a client's own text.
_UNTOLD: dict[str, Any] = dict.fromkeys(
    ("trace_id", "conversation_id", "client_address", "forwarded_for", "path")
)

Models = list[tuple[ModelStatus, Report]]


@dataclass(slots=True)
class _Content:
    waiting: list[Waiter]
    models: Models  # from the decider
    records: list[Record] = field(default_factory=list)  # since the last news


class Hosts:
    def __init__(self, election: Election, metrics: Metrics) -> None:
        self._election, self._metrics = election, metrics
        self._untold: list[Record] = []
        self._heard: dict[str, tuple[float, _Content]] = {}
        self._decoder = msgspec.msgpack.Decoder(_Content)
        election.on_news = self._take

    def add(self, record: Record) -> None:
        if self._election.has_company:
            self._untold.append(replace(record, request_id="", **_UNTOLD))

    def count(self, now: float) -> int:
        return 1 + len(self._fresh(now))

    def waiting(self, now: float) -> list[Waiter]:
        """At the others."""
        return [waiter for content in self._fresh(now) for waiter in content.waiting]

    def models(self, now: float) -> Models | None:
        """As the decider sees them, if that is another."""
        told = (content.models for content in self._fresh(now) if content.models)
        return next(told, None) if self._election.role == "follower" else None

    async def run(
        self, waiting: Callable[[float], list[Waiter]], models: Callable[[float], Models]
    ) -> None:
        while True:
            await asyncio.sleep(NEWS_SECONDS)
            records, self._untold, now = self._untold, [], monotonic()
            if self._election.has_company:
                decided = models(now) if self._election.role == "decider" else []
                self._election.tell(
                    msgspec.msgpack.encode(_Content(waiting(now), decided, records))
                )

    def _take(self, news: News) -> None:
        content = self._decoder.decode(news.content)
        while content.records:
            self._metrics.add_to_history(content.records.pop())
        self._heard[news.host] = monotonic(), content

    def _fresh(self, now: float) -> list[_Content]:
        self._heard = {host: e for host, e in self._heard.items() if now - e[0] < _STALE_SECONDS}
        return [content for _, content in self._heard.values()]
