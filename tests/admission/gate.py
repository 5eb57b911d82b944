"""The core with a hand-driven clock."""

import random
from dataclasses import replace

from kvgate.admission import (
    Admission,
    Pause,
    PoolSpec,
    Reading,
    Refuse,
    Request,
    Slice,
    Start,
    TenantPolicy,
    Usage,
)
from kvgate.reporting import Reporters


def text(name, num_tokens):
    """Token ids that are equal for equal names."""
    return random.Random(name).randbytes(4 * num_tokens)


class Gate:
    def __init__(self, *tenants, capacity=10_000, pools=("a",), limits=None, **spec):
        self.reporters = Reporters()
        tenants = tenants or [TenantPolicy("t")]
        self.core = Admission(limits, tenants=tenants, observer_for=self.reporters.observer_for)
        for pool in pools:
            self.core.set_pool("m", pool, PoolSpec(capacity, **spec))
        self.now = 0.0
        self.started = {}
        self.refused = {}
        self.slices = []
        self.paused = []  # that have been asked to
        self._reading = Reading(None, 0, 0, 0, 0, 0, 0, 0, 0, 0)
        self._num_sent = 0

    def send(self, prompt, max_tokens=1, tenant="t", model="m", **options):
        """`prompt` is token ids, or the size of a prompt that shares nothing."""
        self._num_sent += 1
        if isinstance(prompt, int):
            prompt = text(self._num_sent, prompt)
        prompts = prompt if isinstance(prompt, list) else [prompt]
        request = Request(tenant, model, prompts, max_tokens, **{"stream": True, **options})
        self.core.submit(request, self.now)
        self.poll()
        return request

    def poll(self):
        """Prefill takes no time here, unless a test sends a plain request."""
        while decisions := self.core.poll(self.now):
            for decision in decisions:
                if isinstance(decision, Refuse):
                    self.refused[decision.request] = decision.refusal
                if isinstance(decision, Pause):
                    self.paused.append(decision.request)
                if isinstance(decision, Slice):
                    self.slices.append(decision)
                if isinstance(decision, Start):
                    self.started[decision.request] = decision
                    if decision.request.stream:
                        self.core.first_output(decision.request, self.now)

    def wait(self, seconds):
        until = self.now + seconds
        while (at := self.core.next_poll_at) is not None and at < until:
            self.now = at
            self.poll()
        self.now = until
        self.poll()

    def end(self, request, output_tokens=1):
        usage = Usage(request.num_prompt_tokens, output_tokens)
        charged = self.core.finish(request, self.now, usage)
        self.poll()
        return charged

    def observe(self, reading, pool="a"):
        self.core.observe(pool, reading, self.now)
        self.poll()

    def decode(self, num_steps, step_seconds, pool="a", hits=0):
        """Time passes, and vLLM reports so many steps of the requests that are running."""
        running = next(each.num_running for each in self.status.engines if each.name == pool)
        self.wait(num_steps * step_seconds)
        last = self._reading
        self._reading = replace(
            last,
            num_running=running,
            generation_tokens_total=last.generation_tokens_total + running * num_steps,
            gap_seconds_total=last.gap_seconds_total + running * num_steps * step_seconds,
            prefix_hits_total=last.prefix_hits_total + hits,
        )
        self.observe(self._reading, pool)

    def learn_steps(self, step_seconds, **options):
        for _ in range(8):
            self.decode(5, step_seconds, **options)

    def teach(self, output_tokens, count=30, **options):
        """Show it answers of this length, and that none of them has a next turn."""
        for _ in range(count):
            self.end(self.send(20, max_tokens=100_000, **options), output_tokens)
        self.wait(60)
        self.started.clear()

    @property
    def status(self):
        return self.core.status(self.now)[0]

    @property
    def report(self):
        return self.reporters.report("m", self.now)

    @property
    def pool(self):
        return self.status.engines[0]
