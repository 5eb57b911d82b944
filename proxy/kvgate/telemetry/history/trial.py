"""A shadow trial's totals, from its beginning: what was observed, and what the checks said."""

from collections import Counter
from dataclasses import dataclass, field

from kvgate.outcome import Outcome
from kvgate.telemetry.harm import Harm
from kvgate.telemetry.record import Record
from kvgate.telemetry.status import Status

_FAILURES = (Outcome.UPSTREAM_ERROR, Outcome.UPSTREAM_TIMEOUT)


@dataclass
class Trial:
    began_at: float
    num_requests: int = 0
    num_streams: int = 0
    num_failed: int = 0  # in vLLM
    num_harmed: int = 0  # failed ones too
    prompt_tokens: int = 0
    harms: Counter[str] = field(default_factory=Counter)
    # The growth of the engines' counters, whoever sent the requests.
    in_vllm: Counter[str] = field(default_factory=Counter)
    would_refuse: Counter[str] = field(default_factory=Counter)  # by outcome
    would_wait_for: Counter[str] = field(default_factory=Counter)  # by cause
    _counters: dict[tuple[str, str], float] = field(default_factory=dict)

    def add(self, record: Record, harms: list[Harm]) -> None:
        self.num_requests += 1
        self.num_streams += record.stream
        self.num_failed += record.outcome in _FAILURES
        self.num_harmed += bool(harms) or record.outcome in _FAILURES
        self.prompt_tokens += record.prompt_tokens
        self.harms.update(harms)
        if record.would_refuse:
            self.would_refuse[record.would_refuse] += 1
        elif record.would_wait_for:
            self.would_wait_for[record.would_wait_for] += 1

    def sample(self, status: Status) -> None:
        counters: dict[tuple[str, str], float | None] = {}
        for model in status.models:
            counters["repeated_tokens", model.name] = model.report.repeated_tokens
            counters["found_tokens", model.name] = model.report.found_tokens
        for engine in (engine for upstream in status.upstreams for engine in upstream.engines):
            counters["preemptions", engine.admission.name] = engine.vllm_preemptions
            counters["late_first_tokens", engine.admission.name] = engine.vllm_late_first_tokens
        before, self._counters = self._counters, {}
        for key, total in counters.items():
            if total is not None:
                self.in_vllm[key[0]] += max(0, round(total - before.get(key, total)))
            if total is not None or key in before:  # a scrape may fail just when vLLM is overrun
                self._counters[key] = before[key] if total is None else total
