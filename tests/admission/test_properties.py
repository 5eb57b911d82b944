"""Over any order of events, each request has one outcome and the ledger returns to zero."""

import random
from dataclasses import replace

import pytest

from kvgate.admission import (
    Admission,
    PoolSpec,
    Priority,
    QueueLimits,
    Reading,
    Request,
    Sizing,
    Slice,
    Start,
    TenantPolicy,
    Usage,
)
from kvgate.admission.engine import slices, step_cost
from kvgate.outcome import Refusal
from tests.admission.gate import text

LIMITS = QueueLimits(max_requests=12)
MODEL_OF = {"a": "m", "b": "m", "c": "n"}
MAX_CONCURRENT = 6


class World:
    def __init__(self, seed, slices):
        self.slices = slices
        self.rng = random.Random(seed)
        self.core = Admission(LIMITS, tenants=self.policies())
        self.now = 0.0
        self.pools, self.waiting, self.running, self.outcomes = set(), {}, {}, {}
        self.prompts = [text(name, 300) for name in range(3)]
        self.num_sent = 0
        self.fed, self.in_slice = {}, {}  # requests that have had slices, and one in flight
        for pool in MODEL_OF:
            self.set_pool(pool)

    def policies(self):
        def policy(name, **limits):
            priority, weight = self.rng.choice(list(Priority)), self.rng.uniform(0.5, 3)
            limits["max_token_gap_seconds"] = self.rng.choice([None, None, 0, 0.001, 0.2])
            limits["min_share"] = self.rng.choice([0, 0, 0.3])
            return TenantPolicy(
                name, priority, weight, 5, patient=self.rng.random() < 0.4, **limits
            )

        capped = policy("capped", max_concurrent=MAX_CONCURRENT)
        return [policy("plain"), capped, policy("shared", max_kv_share=0.4)]

    def set_pool(self, pool):
        capacity = self.rng.choice([None, 2000, 6000, 6000])
        cap = self.rng.choice([4, None]) if capacity else 4
        blocks = self.rng.choice([16, 16, 64]), cap, self.rng.random() < 0.9
        spec = PoolSpec(capacity, *blocks, self.rng.choice(list(Sizing)))
        self.core.set_pool(MODEL_OF[pool], pool, spec)
        self.pools.add(pool)

    def end(self, request, outcome):
        assert request not in self.outcomes
        self.outcomes[request] = outcome

    def arrive(self):
        rng = self.rng
        self.num_sent += 1
        prompts = [
            rng.choice(self.prompts[-8:])[:6000] + rng.randbytes(4 * rng.choice([0, 1, 40, 900]))
            for _ in range(rng.choice([1, 1, 1, 3]))
        ]
        self.prompts += prompts
        request = Request(
            rng.choice(["plain", "capped", "shared"]),
            rng.choice("mmn"),
            prompts,
            max_tokens=rng.choice([0, 1, 100, 5000]),
            n=rng.choice([1, 1, 1, 3]),
            stream=rng.random() < 0.5,
            forced_output=rng.random() < 0.1,
            cache_namespace=rng.choice(["", "", "salt"]),
            reads_cache=rng.random() < 0.9,
            max_wait_seconds=rng.choice([None, None, 0, 1]),
            pools=rng.choice([None, None, None, frozenset("ac")]),
            exact_ids=rng.random() < 0.9,
            member=rng.choice(["", "", "ann", str(self.num_sent)]),
            member_weight=rng.choice([1, 1, 3]),
        )
        request.shadow = request.tenant != "capped" and rng.random() < 0.05
        try:
            self.core.check_room(request.tenant, request.model, request.member)
            self.core.submit(request, self.now)
            self.waiting[request] = self.now
        except Refusal as refusal:
            self.end(request, refusal.outcome)

    def progress(self):
        for request in self.running:
            if request.stream and self.rng.random() < 0.5:
                self.core.first_output(request, self.now)
                request.num_output_tokens += self.rng.randrange(1, 30)

    def answer_slices(self):
        while self.in_slice:
            request, size = self.in_slice.popitem()
            usage = Usage(size, 1, self.rng.choice([None, 0, size // 2, size - 1]))
            self.core.sliced(request, self.now, usage if self.rng.random() < 0.95 else None)

    def complete(self):
        if self.running:
            request = self.rng.choice(list(self.running))
            del self.running[request]
            output = self.rng.randint(0, request.max_tokens) * request.num_sequences
            self.core.finish(request, self.now, Usage(request.num_prompt_tokens, output))
            self.end(request, "ok")

    def cancel(self):
        if live := [*self.waiting, *self.running]:
            request = self.rng.choice(live)
            charged = self.core.finish(request, self.now)
            assert charged.prompt_tokens or not request.num_output_tokens
            for each in self.waiting, self.running, self.fed, self.in_slice:
                each.pop(request, None)
            self.end(request, "client_closed")

    def finish_again(self):
        if self.outcomes:
            assert (
                self.core.finish(self.rng.choice(list(self.outcomes)), self.now).prompt_tokens == 0
            )

    def fail(self):
        if self.running:
            request = self.rng.choice(list(self.running))
            del self.running[request]
            self.core.requeue(request, self.now, busy=self.rng.random() < 0.5)
            self.waiting[request] = self.now

    def scrape(self):
        rng = self.rng
        for pool in sorted(self.pools):
            values = [rng.random() ** 3, rng.randrange(9), rng.randrange(3)]
            values += [rng.randrange(10), rng.randrange(5000), rng.randrange(5000)]
            reading = Reading(*(value if rng.random() < 0.8 else None for value in values))
            if rng.random() < 0.7:  # counters that rise, so that a step cost is learned
                reading = replace(
                    reading,
                    generation_tokens_total=300 * self.now,
                    gap_seconds_total=4 * self.now + rng.random() / 10,
                    first_tokens_total=self.now,
                    prefix_hits_total=1000 * self.now,
                )
            self.core.observe(pool, reading, self.now)

    def change_fleet(self):
        pool, draw = self.rng.choice("abc"), self.rng.random()
        if pool not in self.pools or draw < 0.2:
            self.set_pool(pool)
        elif draw < 0.35:
            self.core.remove_pool(pool)
            self.pools.remove(pool)
        elif draw < 0.7:
            self.core.set_available(pool, self.rng.random() < 0.7)
        elif draw < 0.9:
            self.core.forget_cache(pool)
        else:
            self.core.configure(self.policies(), LIMITS)

    def poll(self):
        for decision in self.core.poll(self.now):
            request = decision.request
            assert request not in self.in_slice
            if isinstance(decision, Slice):
                assert request in self.waiting
                assert self.fed.get(request, 0) < decision.num_tokens < request.num_prompt_tokens
                self.fed[request] = self.in_slice[request] = decision.num_tokens
                continue
            del self.waiting[request]
            self.fed.pop(request, None)
            if isinstance(decision, Start):
                assert decision.pool in self.pools or self.slices
                assert decision.pool in (request.pools or MODEL_OF)
                assert MODEL_OF[decision.pool] == request.model
                self.running[request] = decision.pool
            else:
                self.end(request, decision.refusal.outcome)

    def check(self):
        models = self.core.status(self.now)
        tenants = [tenant for model in models for tenant in model.tenants]
        schedulers = self.core._schedulers.values()
        queued = {
            r: at
            for r, at in self.waiting.items()
            if any(r in s.waiting.tickets for s in schedulers)
        }
        num_fed = len(self.waiting) - len(queued)
        assert num_fed >= len(self.fed)
        assert self.slices or not num_fed
        assert sum(tenant.num_waiting for tenant in tenants) == len(queued)
        assert sum(tenant.num_running for tenant in tenants) == len(self.running) + num_fed
        assert all(pool.reserved_tokens >= 0 for model in models for pool in model.engines)
        assert all(self.now - since < 5.001 for since in queued.values())
        capped = [r.num_sequences for r in self.running if r.tenant == "capped"]
        assert sum(capped) <= MAX_CONCURRENT or len(capped) == 1  # a long list runs by itself
        assert all(pool.foreign_tokens >= 0 for model in models for pool in model.engines)
        assert (self.core.next_poll_at is not None) == bool(self.waiting)
        for model in "mn":
            queue = [request for request in queued if request.model == model]
            assert len(queue) <= LIMITS.max_requests


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(30))
def test_each_request_has_one_outcome_and_the_ledger_returns_to_zero(seed, monkeypatch):
    world = World(seed, slices=seed % 2)
    monkeypatch.setattr(step_cost, "LONG_SECONDS", 0.002 if world.slices else 1000)
    monkeypatch.setattr(step_cost, "LONG_STEPS", 0)
    for name, value in ("SLICE_SECONDS", 0.002), ("SLICE_STEPS", 0), ("PAUSE_SECONDS", 0.5):
        monkeypatch.setattr(slices, name, value)
    events = [world.arrive] * 6 + [world.complete] * 3 + [world.progress, world.cancel, world.fail]
    events += [world.finish_again, world.scrape, world.change_fleet, world.answer_slices]
    for _ in range(500):
        world.now += world.rng.choice([0, 0, 0.01, 0.2])
        world.rng.choice(events)()
        world.poll()
        world.check()
    while world.waiting or world.running:
        world.now += 0.3
        world.complete()
        world.answer_slices()
        world.poll()
    assert len(world.outcomes) == world.num_sent
    assert "ok" in world.outcomes.values()
    for model in world.core.status(world.now):
        assert model.waiting_tokens == 0
        assert not any(model.predicted_wait_seconds.values())
        assert not any(pool.reserved_tokens or pool.num_running for pool in model.engines)
    for scheduler in world.core._schedulers.values():
        assert not any(map(scheduler.waiting.tree.tenant, scheduler.waiting.queues))
        assert not scheduler.waiting.holds._readings
        assert not scheduler.waiting.holds._front
