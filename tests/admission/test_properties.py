"""Over any order of events, each request has one outcome and the ledger returns to zero."""

import random

import pytest

from kvgate.admission import (
    Admission,
    PoolSpec,
    Priority,
    QueueLimits,
    Reading,
    Request,
    Sizing,
    Start,
    TenantPolicy,
    Usage,
)
from kvgate.outcome import Refusal
from tests.admission.gate import text

LIMITS = QueueLimits(max_requests=12, max_bytes=5000)
MODEL_OF = {"a": "m", "b": "m", "c": "n"}
MAX_CONCURRENT = 6


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.core = Admission(LIMITS, tenants=self.policies())
        self.now = 0.0
        self.pools, self.waiting, self.running, self.outcomes = set(), {}, {}, {}
        self.prompts = [text(name, 300) for name in range(3)]
        self.num_sent = 0
        for pool in MODEL_OF:
            self.set_pool(pool)

    def policies(self):
        def policy(name, **limits):
            priority, weight = self.rng.choice(list(Priority)), self.rng.uniform(0.5, 3)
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
            num_bytes=rng.randrange(900),
            max_wait_seconds=rng.choice([None, None, 0, 1]),
            pools=rng.choice([None, None, None, frozenset("ac")]),
        )
        request.shadow = request.tenant != "capped" and rng.random() < 0.05
        try:
            self.core.check_room(request.tenant, request.model, request.num_bytes)
            self.core.submit(request, self.now)
            self.waiting[request] = self.now
        except Refusal as refusal:
            self.end(request, refusal.outcome)

    def progress(self):
        for request in self.running:
            if request.stream and self.rng.random() < 0.5:
                self.core.first_output(request, self.now)
                request.num_events += self.rng.randrange(30)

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
            assert bool(charged.prompt_tokens) == (request in self.running)
            self.waiting.pop(request, None)
            self.running.pop(request, None)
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
        elif draw < 0.8:
            self.core.set_share(pool, self.rng.random())
        elif draw < 0.9:
            self.core.forget_cache(pool)
        else:
            self.core.configure(self.policies(), LIMITS)

    def poll(self):
        for decision in self.core.poll(self.now):
            request = decision.request
            del self.waiting[request]
            if isinstance(decision, Start):
                assert decision.pool in self.pools
                assert decision.pool in (request.pools or MODEL_OF)
                assert MODEL_OF[decision.pool] == request.model
                self.running[request] = decision.pool
            else:
                self.end(request, decision.refusal.outcome)

    def check(self):
        models = self.core.status(self.now)
        tenants = [tenant for model in models for tenant in model.tenants]
        assert sum(tenant.num_waiting for tenant in tenants) == len(self.waiting)
        assert sum(tenant.num_running for tenant in tenants) == len(self.running)
        assert all(pool.reserved_tokens >= 0 for model in models for pool in model.pools)
        assert all(self.now - since < 5.001 for since in self.waiting.values())
        assert sum(r.num_sequences for r in self.running if r.tenant == "capped") <= MAX_CONCURRENT
        assert all(pool.foreign_tokens >= 0 for model in models for pool in model.pools)
        assert (self.core.next_poll_at is not None) == bool(self.waiting)
        for model in "mn":
            queue = [request for request in self.waiting if request.model == model]
            assert len(queue) <= LIMITS.max_requests
            assert sum(request.num_bytes for request in queue) <= LIMITS.max_bytes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(30))
def test_each_request_has_one_outcome_and_the_ledger_returns_to_zero(seed):
    world = World(seed)
    events = [world.arrive] * 6 + [world.complete] * 3 + [world.progress, world.cancel, world.fail]
    events += [world.finish_again, world.scrape, world.change_fleet]
    for _ in range(500):
        world.now += world.rng.choice([0, 0, 0.01, 0.2])
        world.rng.choice(events)()
        world.poll()
        world.check()
    while world.waiting or world.running:
        world.now += 0.3
        world.complete()
        world.poll()
    assert len(world.outcomes) == world.num_sent
    assert "ok" in world.outcomes.values()
    for model in world.core.status(world.now):
        assert model.waiting_tokens == 0
        assert not any(model.predicted_wait_seconds.values())
        assert not any(pool.reserved_tokens or pool.num_running for pool in model.pools)
