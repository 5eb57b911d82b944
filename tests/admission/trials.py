"""The harness with shadow requests and retry headers, sampling the demand as it goes."""

from dataclasses import dataclass, field, replace
from statistics import mean

from kvgate.admission import Priority, Start, TenantPolicy
from kvgate_loadtest.harness.simulation import Setup, _Simulation
from kvgate_loadtest.results import Status
from kvgate_loadtest.workloads import Sizes
from kvgate_loadtest.workloads.draws import Draws

DELAYED_SECONDS = 1.0


@dataclass
class Run:
    results: list = field(default_factory=list)
    statuses: dict = field(default_factory=dict)  # the model's, by the second
    num_would_refuse: int = 0
    num_delayed: int = 0  # really, or in shadow mode by the estimate

    @property
    def num_refused(self):
        return sum(result.status is Status.REFUSED for result in self.results)

    def demand(self, begin, end):
        return mean(sum(self.statuses[at].demand_engines.values()) for at in range(begin, end))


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


def capacity_per_second(setup, guess, prompt, answer, *, shadow=False, seconds=90):
    """The rate at which such chats are served behind a queue that never empties."""
    (policy,) = setup.tenants
    patient = replace(policy, max_wait_seconds=9999, standing_wait_seconds=9999)
    load = [replace(c, patience_seconds=9999) for c in chats(guess, seconds, prompt, answer, 9)]
    setup = replace(setup, tenants=(patient,))
    results = run(load, setup, shadow=shadow, until_seconds=seconds).results
    return sum(r.status is Status.OK and r.ended > seconds / 3 for r in results) / (seconds * 2 / 3)


INTERACTIVE = (TenantPolicy("chat", Priority.INTERACTIVE, max_wait_seconds=4),)
STANDARD = (TenantPolicy("chat"),)
PATIENT = (TenantPolicy("chat", max_wait_seconds=540, patient=True),)
