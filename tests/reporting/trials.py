"""The harness with shadow requests and an observer, sampling the demand as it goes.

`python -m tests.reporting.trials` prints the table that docs/monitoring.md sums up.
"""

from dataclasses import dataclass, field, replace
from statistics import mean

from kvgate.admission import Admission, Priority, TenantPolicy
from kvgate.reporting import Reporters
from kvgate_loadtest.harness.engines import GEMMA3
from kvgate_loadtest.harness.simulation import Setup, _Simulation
from kvgate_loadtest.results import Status
from kvgate_loadtest.sim.config import EngineConfig
from kvgate_loadtest.workloads import Sizes
from kvgate_loadtest.workloads.draws import Draws

INTERACTIVE = Setup(tenants=[TenantPolicy("chat", Priority.INTERACTIVE, max_wait_seconds=4)])
STANDARD = Setup(tenants=[TenantPolicy("chat")])
PATIENT = Setup(tenants=[TenantPolicy("chat", max_wait_seconds=540, patient=True)])
FEW_SLOTS = replace(STANDARD, engine=EngineConfig(max_num_seqs=12))


@dataclass
class Run:
    results: list = field(default_factory=list)
    ratios: dict = field(default_factory=dict)  # the demand over the capacity, by the second

    def demand_ratio(self, begin, end):
        return mean(self.ratios[at] for at in range(begin, end))


class _Trial(_Simulation):
    def __init__(self, setup, shadow, until_seconds):
        super().__init__(setup)
        self.found, self._until = Run(), until_seconds
        self._reporters = Reporters()
        observer_for = self._reporters.observer_for
        self._gate = Admission(setup.limits, tenants=setup.tenants, observer_for=observer_for)
        submit = self._gate.submit

        def submit_marked(request, now):
            request.shadow = shadow
            submit(request, now)

        self._gate.submit = submit_marked
        self._clock.after(1, self._sample)

    def _sample(self):
        if self._until and self._clock.now == 1:
            self._num_conversations += 1  # so that the run lasts until then, however few there are
        demand = self._reporters.report("model", self._clock.now).demand_engines
        self.found.ratios[round(self._clock.now)] = sum(demand.values()) / self._setup.num_replicas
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


if __name__ == "__main__":
    for row in demand_table():
        print("|", " | ".join(row), "|", flush=True)
