"""A shadow trial, and the same tenants' requests once they are enforced. Its times are the wall's.

Both sides are counted by the same code, so that they can be compared. A request is *good* if its
answer began in time and neither stalled nor failed, whether or not its client read it to the end.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, Field, PrivateAttr

from kvgate.outcome import OVERLOAD, Outcome
from kvgate.settings import Tenant
from kvgate.telemetry.harm import LATE_SECONDS, Harm, late_seconds
from kvgate.telemetry.record import Record
from kvgate.telemetry.status import Status

KEPT_SECONDS = 7 * 86400  # after the switch
MIN_REQUESTS = 50
MIN_HARMED = 3
NOTABLE_HARM = 0.01
NOTABLE_FAILURES = 0.05
NOTABLE_LOSS = 0.1  # of the prompts' tokens
NOTABLE_CHANGE = 0.02  # in the share of good requests
NOTABLE_GAIN = 1.2  # in good requests a minute
_MAX_SAMPLE_SECONDS = 5.0
_REFUSALS = {
    *OVERLOAD,
    Outcome.RATE_LIMIT_EXCEEDED,
    Outcome.BUDGET_EXCEEDED,
    Outcome.REQUEST_TOO_LARGE_FOR_TENANT,
    Outcome.FIELD_NOT_ALLOWED,
}


class Conclusion(StrEnum):
    TOO_EARLY = "too_early"
    FAILING = "failing"
    WORTH_TRYING = "worth_trying"
    COPED = "coped"
    # Once it is enforced.
    BETTER = "better"
    SAME = "same"
    WORSE = "worse"


class Side(BaseModel):
    began_at: float
    busy_seconds: float = 0.0  # with a request running or waiting, so idle time dilutes no rate
    counts: Counter[str] = Field(default_factory=Counter)
    failures: Counter[str] = Field(default_factory=Counter)  # by outcome
    # The growth of the engines' counters, whoever sent the requests.
    in_vllm: Counter[str] = Field(default_factory=Counter)
    num_overdue: int = Field(default=0, exclude=True)  # still waiting, and late already

    def add(self, record: Record, harms: list[Harm], tenant: Tenant | None) -> None:
        assert record.outcome is not None
        counts = self.counts
        counts["requests"] += 1
        counts["prompt_tokens"] += record.prompt_tokens
        counts.update(harms)
        is_slow = (record.first_token_ms or record.queue_ms or 0) > 1000 * LATE_SECONDS
        counts["slow"] += is_slow
        counts["slow_streams"] += is_slow and record.stream
        # On an engine with room, a client that leaves has only changed its mind.
        counts["harmed"] += bool(record.would_wait_for if Harm.GAVE_UP in harms else harms)
        if record.outcome in _REFUSALS:
            counts["refused"] += 1
        elif record.outcome not in (Outcome.OK, Outcome.CLIENT_CLOSED):
            self.failures[record.outcome] += 1
        elif not harms:
            counts["good"] += 1
            if not (record.stream or is_slow):
                is_patient = late_seconds(tenant, flex=record.flex) > LATE_SECONDS
                counts["untimed_patient" if is_patient else "untimed"] += 1

    def figures(self) -> dict[str, float]:
        """kvgate cannot time the first token of a plain request, but vLLM counts the slow ones."""
        counts = self.counts.copy()
        unexplained = max(0, self.in_vllm["late_first_tokens"] - counts["slow_streams"])
        untimed = counts["untimed"] + counts["untimed_patient"]
        slow = min(untimed, unexplained)
        late = slow * counts["untimed"] // max(1, untimed)
        counts.update(slow=slow, late=late, harmed=late, good=-late)
        counts.update(dict.fromkeys(("requests", "slow", "late", "harmed"), self.num_overdue))
        lost = max(0, self.in_vllm["repeated_tokens"] - self.in_vllm["found_tokens"])
        names = ("requests", "good", "harmed", "slow", "refused", *Harm)
        return {name: counts[name] for name in names} | {
            "began_at": self.began_at,
            "busy_seconds": self.busy_seconds,
            "failed": self.failures.total(),
            "preemptions": self.in_vllm["preemptions"],
            "lost_tokens": lost,
            "lost_share": min(1, lost / max(1, counts["prompt_tokens"])),
        }


class Trial(BaseModel):
    """Its JSON is what outlives a restart."""

    version: Literal[1] = 1
    tenants: set[str] = Field(default_factory=set)
    before: Side
    after: Side | None = None  # from when no tenant is in shadow mode any more
    would_refuse: Counter[str] = Field(default_factory=Counter)  # by outcome
    would_wait_for: Counter[str] = Field(default_factory=Counter)  # by cause
    _counters: dict[tuple[str, str], float] = PrivateAttr(default_factory=dict)
    _sampled_at: float = PrivateAttr(default=0.0)

    def add(self, record: Record, harms: list[Harm], tenant: Tenant | None) -> None:
        if record.outcome is Outcome.OK and not record.prompt_tokens:
            return  # such as a list of the models
        if record.shadow:
            self.before.add(record, harms, tenant)
            if record.would_refuse:
                self.would_refuse[record.would_refuse] += 1
            elif record.would_wait_for:
                self.would_wait_for[record.would_wait_for] += 1
        elif self.after and record.tenant in self.tenants:
            self.after.add(record, harms, tenant)

    def sample(self, status: Status, tenants: Mapping[str, Tenant], now: float) -> None:
        side, self.before.num_overdue = self.after or self.before, 0
        side.num_overdue = sum(
            waiter.seconds > late_seconds(tenants.get(waiter.tenant), flex=waiter.flex)
            for waiter in status.waiting
            if waiter.tenant in self.tenants
        )
        lanes = (lane for model in status.models for lane in model.admission.tenants)
        seconds, self._sampled_at = now - self._sampled_at, now
        if 0 < seconds <= _MAX_SAMPLE_SECONDS and any(lane.name in self.tenants for lane in lanes):
            side.busy_seconds += seconds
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
                side.in_vllm[key[0]] += max(0, round(total - before.get(key, total)))
            if total is not None or key in before:  # a scrape may fail just when vLLM is overrun
                self._counters[key] = before[key] if total is None else total

    def view(self) -> dict[str, object]:
        before, after = self.before.figures(), self.after and self.after.figures()
        return {
            "conclusion": _compared(before, after) if after else _concluded(before),
            "before": before,
            "after": after,
            "failures": (self.after or self.before).failures,
            "would_refuse": self.would_refuse,
            "would_wait_for": self.would_wait_for,
            "min_requests": MIN_REQUESTS,
        }


def followed(trial: Trial | None, on_trial: Collection[str], now: float) -> Trial | None:
    """The trial that there is once these tenants are the ones in shadow mode."""
    if on_trial:
        if trial is None or trial.after:
            trial = Trial(before=Side(began_at=now))
        trial.tenants.update(on_trial)
        return trial
    if trial is None or not trial.before.counts["requests"]:
        return None
    trial.after = trial.after or Side(began_at=now)
    return trial if now - trial.after.began_at < KEPT_SECONDS else None


def _concluded(side: dict[str, float]) -> Conclusion:
    """Enforcing cures no failure, so a failure is no evidence for it. Nor has vLLM coped."""
    if side["failed"] >= max(MIN_HARMED, NOTABLE_FAILURES * side["requests"]):
        return Conclusion.FAILING
    if side["requests"] < MIN_REQUESTS:
        return Conclusion.TOO_EARLY
    is_harmed = side["harmed"] >= max(MIN_HARMED, NOTABLE_HARM * side["requests"])
    if is_harmed or side["lost_share"] >= NOTABLE_LOSS:
        return Conclusion.WORTH_TRYING
    return Conclusion.FAILING if side["failed"] else Conclusion.COPED


def _compared(before: dict[str, float], after: dict[str, float]) -> Conclusion:
    if after["requests"] < min(MIN_REQUESTS, max(1, before["requests"])):
        return Conclusion.TOO_EARLY
    old, new = (side["good"] / max(1, side["requests"]) for side in (before, after))
    margin = max(NOTABLE_CHANGE, MIN_HARMED / min(before["requests"], after["requests"]))
    if new >= old + margin:
        return Conclusion.BETTER
    # Clients retry a refusal, which lowers the share although more of them are served. That can be
    # a gain only where the trial fell short; elsewhere a higher rate is just more traffic.
    old_rate, new_rate = (side["good"] / max(1, side["busy_seconds"]) for side in (before, after))
    if _concluded(before) is Conclusion.WORTH_TRYING and new_rate > NOTABLE_GAIN * old_rate:
        return Conclusion.BETTER
    return Conclusion.WORSE if new <= old - margin else Conclusion.SAME
