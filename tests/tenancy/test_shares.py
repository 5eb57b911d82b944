import random

import pytest

from kvgate.tenancy.shares import divide


def test_a_lone_proxy_has_the_whole_pool():
    assert divide({"a": 0}) == divide({"a": 9}) == {"a": 1}


def test_a_busy_proxy_gets_nearly_all_and_an_idle_one_keeps_a_little():
    assert divide({"busy": 3, "idle": 0}) == pytest.approx({"busy": 0.96, "idle": 0.04})


def test_a_longer_queue_wins_nothing_from_a_proxy_that_also_needs_its_half():
    assert divide({"a": 50, "b": 0.6}) == {"a": 0.5, "b": 0.5}


def test_shares_fill_the_pool_and_cover_every_modest_demand():
    rng = random.Random(1)
    for _ in range(500):
        demands = {i: rng.choice([0, 0.3, 5]) * rng.random() for i in range(rng.randint(1, 30))}
        shares = divide(demands)
        assert sum(shares.values()) == pytest.approx(1)
        for proxy, demand in demands.items():
            assert shares[proxy] > min(demand, 1 / len(demands) - 1e-9)
