"""The metrics that have a series for each tenant, and their text.

With thousands of tenants these are nearly the whole page. prometheus_client takes seconds to build
and format so many samples, in one piece. So they are plain numbers, written a tenant at a time.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from itertools import accumulate, chain

from kvgate.telemetry.status import Status

_WAIT_BUCKETS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 60, 180, 600)
_GAP_BUCKETS = (0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 1)
_DURATION_BUCKETS = (0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 40, 60, 120, 300, 600, 1800)
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


@cache
def _bounds(buckets: tuple[float, ...]) -> tuple[str, ...]:
    return *(str(float(bound)) for bound in buckets), "+Inf"


class Histogram:
    def __init__(self, buckets: tuple[float, ...]) -> None:
        self._buckets = buckets
        self._counts = [0] * (len(buckets) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._buckets, seconds)] += 1
        self._sum += seconds

    def text(self, name: str, labels: str) -> str:
        if not (total := sum(self._counts)):
            return ""
        buckets = zip(_bounds(self._buckets), accumulate(self._counts), strict=True)
        lines = [f'{name}_bucket{{le="{le}",{labels}}} {count}.0\n' for le, count in buckets]
        ending = f"{name}_count{{{labels}}} {total}.0\n{name}_sum{{{labels}}} {self._sum}\n"
        return "".join(lines) + ending


class Series:
    """One tenant's use of one model."""

    def __init__(self, tenant: str, model: str) -> None:
        self.labels = _labels(tenant, model)
        self.outcomes: Counter[str] = Counter()
        self.tokens: Counter[str] = Counter()
        self.decisions: Counter[str] = Counter()
        self.harms: Counter[str] = Counter()
        self.interruptions: Counter[str] = Counter()
        self.recomputed_tokens = 0
        self.queue_wait = Histogram(_WAIT_BUCKETS)
        self.first_token = Histogram(_WAIT_BUCKETS)
        self.token_gap = Histogram(_GAP_BUCKETS)
        self.duration = Histogram(_DURATION_BUCKETS)


# The third label's values are our own words, which need no escapes.
_COUNTERS: list[tuple[str, str, str, Callable[[Series], Counter[str]]]] = [
    ("requests", "Requests that ended.", "outcome", lambda s: s.outcomes),
    ("requests_harmed", "Requests that suffered, unrefused.", "harm", lambda s: s.harms),
    ("tokens", "Tokens served.", "kind", lambda s: s.tokens),
    (
        "answers_resumed",
        "Times that an answer stopped and went on.",
        "after",
        lambda s: s.interruptions,
    ),
    ("shadow_decisions", "What enforcing would have done.", "decision", lambda s: s.decisions),
]
_HISTOGRAMS: list[tuple[str, str, Callable[[Series], Histogram]]] = [
    ("queue_wait_seconds", "Wait before a request started, or left.", lambda s: s.queue_wait),
    (
        "time_to_first_token_seconds",
        "From a stream's arrival to its first output.",
        lambda s: s.first_token,
    ),
    ("token_gap_seconds", "Each whole stream's mean time between tokens.", lambda s: s.token_gap),
    (
        "request_duration_seconds",
        "From a served request's arrival to its end.",
        lambda s: s.duration,
    ),
]


def series_text(all_series: list[Series]) -> Iterator[str]:
    for name, text, label, tally_of in _COUNTERS:
        yield header(f"{name}_total", text, "counter")
        for series in all_series:
            yield "".join(
                f'kvgate_{name}_total{{{label}="{value}",{series.labels}}} {count}.0\n'
                for value, count in tally_of(series).items()
            )
    yield header("recomputed_tokens_total", "Computed again to continue answers.", "counter")
    for series in all_series:
        if series.interruptions:
            count = series.recomputed_tokens
            yield f"kvgate_recomputed_tokens_total{{{series.labels}}} {count}.0\n"
    for name, text, histogram_of in _HISTOGRAMS:
        yield header(name, text, "histogram")
        for series in all_series:
            yield histogram_of(series).text(f"kvgate_{name}", series.labels)


def queues_text(tenants: Iterable[str], status: Status) -> Iterator[str]:
    """Every tenant has a value, so that an empty queue reads as 0 and not as missing."""
    tenants = list(tenants)
    for_quota = {(each.model, each.tenant): each.num_waiting for each in status.quota_waits}
    waiting, running = Counter(for_quota), Counter[tuple[str, str]]()
    paused = Counter[tuple[str, str]]()
    for model in status.models:
        for each in model.admission.tenants:
            waiting[model.name, each.name] += each.num_waiting - each.num_paused
            paused[model.name, each.name] = each.num_paused
            running[model.name, each.name] = each.num_running
    for name, text, counts, zeros in (
        ("requests_waiting", "Requests that wait for room or for quota.", waiting, tenants),
        ("requests_waiting_for_quota", "Of those, the ones that wait for quota.", for_quota, []),
        ("requests_paused", "Answers that wait to go on.", paused, []),
        ("requests_running", "Requests inside vLLM.", running, tenants),
    ):
        yield header(name, text, "gauge")
        every = ((model.name, tenant) for model in status.models for tenant in zeros)
        for key in chain(counts, (key for key in every if key not in counts)):
            yield f"kvgate_{name}{{{_labels(key[1], key[0])}}} {counts.get(key, 0)}.0\n"


def waits_text(
    tenants: Collection[str], status: Status, overloaded: Collection[str]
) -> Iterator[str]:
    """What the histogram of waits cannot know yet: the waits that are still going on."""
    ages: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for waiter in status.held:
        ages[waiter.tenant, waiter.model].append(waiter.seconds)
    yield header("oldest_wait_seconds", "The longest wait that is still going on.", "gauge")
    every = ((tenant, model.name) for model in status.models for tenant in tenants)
    for key in chain(ages, (key for key in every if key not in ages)):
        seconds = max(ages.get(key, [0.0]))
        yield f"kvgate_oldest_wait_seconds{{{_labels(*key)}}} {seconds:.3f}\n"
    yield header("ongoing_wait_seconds", "Waits so far. It falls as they end.", "histogram")
    for key, times in ages.items():
        histogram = Histogram(_WAIT_BUCKETS)
        for seconds in times:
            histogram.observe(seconds)
        yield histogram.text("kvgate_ongoing_wait_seconds", _labels(*key))
    yield header("overloaded", "Whether the tenant suffers from a lack of capacity.", "gauge")
    for tenant in tenants:
        yield f'kvgate_overloaded{{tenant="{escaped(tenant)}"}} {int(tenant in overloaded)}.0\n'


def header(name: str, text: str, kind: str) -> str:
    return f"# HELP kvgate_{name} {text}\n# TYPE kvgate_{name} {kind}\n"


def _labels(tenant: str, model: str) -> str:
    return f'model="{escaped(model)}",tenant="{escaped(tenant)}"'


def escaped(label_value: str) -> str:
    return label_value.translate(_ESCAPES)
