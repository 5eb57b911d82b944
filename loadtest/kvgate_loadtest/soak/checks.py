"""What must be true after a soak. No I/O: each check gives the faults that it finds."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from prometheus_client.samples import Sample

from kvgate.outcome import Outcome
from kvgate_loadtest.processes import total
from kvgate_loadtest.soak.client import CUT_OFF, NO_REPLY, Seen

MAX_GROWTH = 1.10
MIN_REQUESTS_FOR_MEMORY = 50_000  # before that, caches and pools are still filling
_MIN_SERVED_SHARE = 0.1
_KILL_SECONDS = 0.5  # for clients to notice one
_LOG_SECONDS = 2.0  # for a line to get from a worker to the file, on a busy machine
# A shadow request is answered at once, but its line waits until it has had its turn to be counted.
_SHADOW_LOG_SECONDS = 15.0
_PROXY_ZEROS = (
    "kvgate_requests_waiting",
    "kvgate_requests_running",
    "kvgate_kv_reserved_tokens",
    "kvgate_request_memory_bytes",
    "kvgate_kv_observed_tokens",
    "kvgate_log_lines_dropped_total",
    "kvgate_count_mismatches_total",
)


@dataclass
class Evidence:
    """Of one proxy."""

    seen: list[Seen] = field(default_factory=list)
    logged: list[tuple[str, str]] = field(default_factory=list)  # request id, outcome
    metrics: list[Sample] = field(default_factory=list)  # once the traffic has ended
    rss_bytes: list[int] = field(default_factory=list)  # at even steps, since a process last ended
    killed_at: list[float] = field(default_factory=list)  # it, or one of its workers
    num_earlier_lines: int = 0  # of its log, from before its last start
    messages: str = ""
    exit_status: int | None = None

    @property
    def outcomes(self) -> Counter[str]:
        return Counter(outcome for _, outcome in self.logged)

    def may_have_lost_its_line(self, seen: Seen) -> bool:
        return self._met_a_kill(seen, _SHADOW_LOG_SECONDS if seen.is_shadow else _LOG_SECONDS)

    def was_cut_by_a_kill(self, seen: Seen) -> bool:
        return seen.fault in (CUT_OFF, NO_REPLY) and self._met_a_kill(seen, _KILL_SECONDS)

    def _met_a_kill(self, seen: Seen, seconds_after: float) -> bool:
        began_at, ended_at = seen.began_at - _KILL_SECONDS, seen.ended_at + seconds_after
        return any(began_at <= each <= ended_at for each in self.killed_at)

    @property
    def early_and_late_rss(self) -> tuple[float, float]:
        """Medians over the second fifth of its sizes and over the last."""
        fifth = max(len(self.rss_bytes) // 5, 1)
        early = self.rss_bytes[fifth : 2 * fifth] or self.rss_bytes
        return median(early), median(self.rss_bytes[-fifth:])


def problems(evidence: Evidence, *, judge_memory: bool) -> list[str]:
    faults = Counter(
        s.fault for s in evidence.seen if s.fault and not evidence.was_cut_by_a_kill(s)
    )
    found = [f"{count} clients saw {fault}" for fault, count in faults.items()]
    found += [*_one_outcome_each(evidence), *not_at_rest(evidence.metrics), *_health(evidence)]
    early, late = evidence.early_and_late_rss
    if judge_memory and late > MAX_GROWTH * early:
        found.append(f"its memory grew {late / early:.2f}x")
    return found


def not_at_rest(metrics: list[Sample]) -> list[str]:
    for name in _PROXY_ZEROS[:3]:
        total(metrics, name)  # raises if it has been renamed
    left = [sample for sample in metrics if sample.name in _PROXY_ZEROS and sample.value]
    return [f"{sample.name}{sample.labels} ended at {sample.value:g}" for sample in left]


def _one_outcome_each(evidence: Evidence) -> Iterator[str]:
    logged = dict(evidence.logged)
    owed = [
        s for s in evidence.seen if s.request_id in logged or not evidence.may_have_lost_its_line(s)
    ]
    if not len(owed) <= len(logged) == len(evidence.logged) <= len(evidence.seen):
        yield (
            f"{len(evidence.seen)} requests were sent, and the log has "
            f"{len(evidence.logged)} lines for {len(logged)} ids"
        )
    disagreements = Counter(
        (seen.outcome, logged.get(seen.request_id))
        for seen in owed
        if seen.request_id
        and (seen.request_id not in logged or seen.outcome not in (None, logged[seen.request_id]))
    )
    for (theirs, ours), count in disagreements.items():
        yield f"{count} clients saw {theirs or 'a reply'} where the log has {ours or 'nothing'}"
    counted: Counter[str] = Counter()
    for sample in evidence.metrics:
        if sample.name == "kvgate_requests_total":
            counted[sample.labels["outcome"]] += round(sample.value)
    if counted != (since := Counter(o for _, o in evidence.logged[evidence.num_earlier_lines :])):
        yield f"kvgate_requests_total has {dict(counted)}, and the log {dict(since)}"


def _health(evidence: Evidence) -> Iterator[str]:
    outcomes = evidence.outcomes
    if count := outcomes[Outcome.INTERNAL_ERROR]:
        yield f"{count} requests ended in internal_error"
    if outcomes[Outcome.OK] < _MIN_SERVED_SHARE * len(evidence.seen):
        yield f"only {outcomes[Outcome.OK]} requests were served"
    if (start := evidence.messages.find("Traceback")) >= 0:
        yield f"it logged a traceback:\n{evidence.messages[max(start - 200, 0) : start + 3000]}"
    if evidence.exit_status != 0:
        yield f"its exit status after SIGTERM was {evidence.exit_status}"
