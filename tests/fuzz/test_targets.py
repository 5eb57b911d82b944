import random

import pytest

from tests.fuzz.targets import SEEDS, seeds_of


@pytest.mark.parametrize("target", SEEDS)
def test_seeds_and_their_mutations_hold(target):
    rng = random.Random(0)
    for seed in seeds_of(target):
        target(seed)
        for _ in range(10):
            start, other = rng.randrange(2, len(seed)), rng.randrange(2, len(seed))
            target(seed[:start] + seed[other : other + 3] + seed[start + rng.randrange(3) :])
