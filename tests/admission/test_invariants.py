"""Under random traffic: equal tenants get equal service, a class its floor, and the cache holds."""

import random
from collections import Counter

import pytest

from kvgate.admission import Priority, TenantPolicy
from tests.admission.gate import Gate, text

CAPACITY = 8000
MAX_COST = 600 + 2 * 300
NUM_SLOTS = 6


def policy(name, priority=Priority.STANDARD, weight=1.0, **limits):
    return TenantPolicy(name, priority, weight, 10**6, 10**6, **limits)


class Traffic:
    """Each tenant that is switched on stays backlogged. Answers end in any order."""

    def __init__(self, seed, *tenants, forced=False, **spec):
        self.rng = random.Random(seed)
        self.gate = Gate(*tenants, **spec)
        self.forced = forced
        self.unfinished, self.service = Counter(), Counter()

    def step(self, tenants):
        gate, rng = self.gate, self.rng
        for tenant in tenants:
            while self.unfinished[tenant] < 30:
                self.unfinished[tenant] += 1
                prompt, limit = text(rng.random(), rng.randint(20, 600)), rng.randint(1, 300)
                gate.send(prompt, limit, tenant, forced_output=self.forced)
        gate.wait(rng.choice([0, 0.02, 0.2]))
        request = rng.choice(list(gate.started))
        del gate.started[request]
        output_tokens = request.max_tokens if self.forced else rng.randint(1, request.max_tokens)
        gate.end(request, output_tokens)
        self.unfinished[request.tenant] -= 1
        self.service[request.tenant] += request.num_prompt_tokens + 2 * output_tokens


@pytest.mark.parametrize("seed", range(6))
def test_backlogged_tenants_are_served_by_weight_whatever_came_before(seed):
    weights = {name: random.Random(f"{seed}{name}").uniform(1, 3) for name in "abc"}
    tenants = [policy(name, weight=weight) for name, weight in weights.items()]
    capped = policy("capped", weight=50, max_concurrent=1)
    traffic = Traffic(seed, *tenants, capped, capacity=10**5, max_num_seqs=NUM_SLOTS)
    for _ in range(3):
        active = traffic.rng.sample("abc", traffic.rng.randint(1, 2))
        for _ in range(100):
            traffic.step(["capped", *active])
    traffic.service.clear()
    for _ in range(400):
        traffic.step(["capped", *"abc"])
        shares = [traffic.service[name] / weight for name, weight in weights.items()]
        assert max(shares) - min(shares) <= NUM_SLOTS * MAX_COST


@pytest.mark.parametrize("seed", range(4))
def test_a_lower_class_gets_its_floor_and_no_more(seed):
    capped = policy("capped", Priority.BATCH, max_concurrent=1)
    tenants = policy("high"), policy("low", Priority.BATCH), capped
    traffic = Traffic(seed, *tenants, forced=True, capacity=10**5, max_num_seqs=NUM_SLOTS)
    for _ in range(200):
        traffic.step(["high", "capped"])
    traffic.service.clear()
    for _ in range(600):
        traffic.step(["high", "capped", "low"])
        lower = traffic.service["low"] + traffic.service["capped"]
        assert abs(lower - 0.05 * traffic.service["high"]) <= 4 * MAX_COST


@pytest.mark.parametrize("seed", range(4))
def test_answers_of_known_length_never_outgrow_the_cache_or_a_tenants_share(seed):
    tenants = policy("a"), policy("b", Priority.BATCH), policy("shared", max_kv_share=0.2)
    traffic = Traffic(seed, *tenants, forced=True, capacity=CAPACITY)
    fullest = 0
    for _ in range(200):
        traffic.step(["a", "b", "shared"])
        running = list(traffic.gate.started)
        # They decode in step, so the cache is fullest just as one of them ends.
        for end in {request.max_tokens for request in running}:
            held = sum(r.num_prompt_tokens + end for r in running if r.max_tokens >= end)
            fullest = max(fullest, held)
        own = sum(r.num_prompt_tokens + r.max_tokens for r in running if r.tenant == "shared")
        assert own <= 0.2 * CAPACITY
    assert 0.8 * CAPACITY < fullest <= CAPACITY
