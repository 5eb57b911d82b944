"""The harness with shadow requests and retry headers, sampling the demand as it goes.

`python -m tests.admission.trials demand` and `shadow` print the tables of docs/monitoring.md.
"""

import sys
from dataclasses import dataclass, field, replace
from statistics import mean

from kvgate.admission import Priority, Start, TenantPolicy
from kvgate.telemetry.history.trial import DELAYED_SECONDS
from kvgate_loadtest.harness.engines import GEMMA3
from kvgate_loadtest.harness.simulation import Setup, _Simulation
from kvgate_loadtest.results import Status
from kvgate_loadtest.sim.config import EngineConfig
from kvgate_loadtest.workloads import Sizes, build
from kvgate_loadtest.workloads.draws import Draws

INTERACTIVE = Setup(tenants=[TenantPolicy("chat", Priority.INTERACTIVE, max_wait_seconds=4)])
STANDARD = Setup(tenants=[TenantPolicy("chat")])
PATIENT = Setup(tenants=[TenantPolicy("chat", max_wait_seconds=540, patient=True)])
FEW_SLOTS = replace(STANDARD, engine=EngineConfig(max_num_seqs=12))


@dataclass
class Run:
    results: list = field(default_factory=list)
    statuses: dict = field(default_factory=dict)  # the model's, by the second
    num_would_refuse: int = 0
    num_delayed: int = 0  # really, or in shadow mode by the estimate

    @property
    def num_refused(self):
        return sum(result.status is Status.REFUSED for result in self.results)

    def demand_ratio(self, begin, end):
        statuses = (self.statuses[at] for at in range(begin, end))
        return mean(sum(each.demand_engines.values()) / len(each.pools) for each in statuses)


class _Trial(_Simulation):
    def __init__(self, setup, shadow, until_seconds):
        super().__init__(setup)
        self.found, self._until = Run(), until_seconds
        submit, poll = self._gate.submit, self._gate.poll

        def submit_marked(request, now):
            request.shadow = shadow
            request.is_retry = self._attempts[request].retries_left < setup.retries
            submit(request, now)

        def poll_noted(now):
            decisions = poll(now)
            for start in (each for each in decisions if isinstance(each, Start)):
                waited = start.would_wait_seconds + now - self._attempts[start.request].result.sent
                self.found.num_would_refuse += start.would_refuse is not None
                self.found.num_delayed += not start.would_refuse and waited > DELAYED_SECONDS
            return decisions

        self._gate.submit, self._gate.poll = submit_marked, poll_noted
        self._clock.after(1, self._sample)

    def _sample(self):
        if self._until and self._clock.now == 1:
            self._num_conversations += 1  # so that the run lasts until then, however few there are
        (self.found.statuses[round(self._clock.now)],) = self._gate.status(self._clock.now)
        if self._until and self._clock.now >= self._until:
            self._num_conversations = 0
        self._clock.after(1, self._sample)


def run(conversations, setup=None, *, shadow=False, until_seconds=None):
    trial = _Trial(setup or Setup(), shadow, until_seconds)
    trial.found.results = trial.run(conversations).results
    return trial.found


def chats(per_second, seconds, prompt, answer, seed=1):
    return Draws(seed, Sizes()).chats(per_second, (0, seconds), prompt, answer)


def capacity_per_second(setup, guess, prompt, answer, seconds=120):
    """The rate at which such chats are served when they come at the higher rate of `guess`."""
    (policy,) = setup.tenants
    patient = replace(policy, max_wait_seconds=9999, standing_wait_seconds=9999)
    load = [replace(c, patience_seconds=9999) for c in chats(guess, seconds, prompt, answer, 9)]
    setup = replace(setup, tenants=(patient,))
    results = run(load, setup, until_seconds=seconds).results
    return sum(r.status is Status.OK and r.ended > seconds / 3 for r in results) / (seconds * 2 / 3)


def demand_table():
    loads = (0.4, 2, 4)
    yield "Workload", "Capacity", *(f"{load}x" for load in loads)
    for name, setup, guess, *sizes in (
        ("Chats", INTERACTIVE, 10, 900, 130),
        ("The same, with two retries", replace(INTERACTIVE, retries=2), 10, 900, 130),
        ("The same, not streamed, with no settings", replace(PATIENT, stream=False), 10, 900, 130),
        ("The same, without vLLM's metrics", replace(INTERACTIVE, metrics=False), 10, 900, 130),
        ("Long answers: bound by the cache", STANDARD, 3.5, 700, 600),
        ("Long prompts: bound by prefill", INTERACTIVE, 3.5, 4500, 8),
        ("12 slots: bound by sequences", FEW_SLOTS, 6, 200, 130),
        ("Sliding windows", replace(INTERACTIVE, engine=GEMMA3), 5, 2500, 130),
        ("Two replicas", replace(INTERACTIVE, num_replicas=2), 8, 2500, 130),
    ):
        capacity, cells = capacity_per_second(setup, guess, *sizes), []
        for load in loads:
            arrivals = chats(load * capacity, 120, *sizes)
            runs = (run(arrivals, setup, shadow=each, until_seconds=120) for each in (False, True))
            cells.append(" / ".join(f"{each.demand_ratio(30, 120):.1f}" for each in runs))
        yield name, f"{capacity:.1f}/s", *cells


def shadow_table():
    yield "Workload", "Requests", "Refused", "Estimate", "Held over 1 s", "Estimate"
    for name, setup, arrivals in (
        ("`light`", INTERACTIVE, build("light", seed=2)),
        ("Chats at 1.2 times the capacity", INTERACTIVE, chats(7.5, 60, 900, 130, 2)),
        ("Chats at 1.5 times", INTERACTIVE, chats(9.5, 60, 900, 130, 2)),
        ("`overload`", INTERACTIVE, build("overload", seed=2)),
        ("`shifting`", INTERACTIVE, build("shifting", seed=2)),
        ("Long answers", STANDARD, chats(4, 60, 700, 600, 2)),
        ("Long prompts", INTERACTIVE, chats(4.5, 60, 4500, 8, 2)),
        ("12 slots", FEW_SLOTS, chats(6, 60, 200, 130, 2)),
        ("`platform`", Setup(), build("platform", seed=2)),
    ):
        real, trial = run(arrivals, setup), run(arrivals, setup, shadow=True)
        counts = real.num_refused, trial.num_would_refuse, real.num_delayed, trial.num_delayed
        yield name, *map(str, (len(real.results), *counts))


if __name__ == "__main__":
    for row in {"demand": demand_table, "shadow": shadow_table}[sys.argv[1]]():
        print("|", " | ".join(row), "|", flush=True)
