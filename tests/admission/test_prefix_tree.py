import random
from array import array
from collections import Counter, OrderedDict

import pytest

from kvgate.admission.engine.prefix_tree import PrefixTree
from tests.admission.gate import text


def test_a_shared_prefix_is_held_once_and_until_its_last_holder_leaves():
    tree = PrefixTree(16)
    first = tree.acquire("", text("doc", 160) + text("q1", 32), "t")
    second = tree.acquire("", text("doc", 160) + text("q2", 32), "t")
    assert tree.held_tokens == 224
    assert tree.exclusive_tokens(first) == 32
    assert tree.release(first, "t") == 32
    assert tree.release(second, "t") == 192
    assert (tree.held_tokens, tree.idle_tokens) == (0, 224)


def test_a_hit_ends_before_the_last_token():
    tree = PrefixTree(16)
    tree.acquire("", text("a", 64), "t")
    assert tree.match("", text("a", 64)).cached_tokens == 48
    assert tree.match("", text("a", 64) + text("b", 1)).cached_tokens == 64


def test_namespaces_share_nothing():
    tree = PrefixTree(16)
    tree.acquire("salt", text("a", 100), "t")
    assert tree.match("other", text("a", 100)).cached_tokens == 0


class Blocks:
    """vLLM's block pool, one block at a time."""

    def __init__(self, size):
        self.size, self.holders, self.idle = size, Counter(), OrderedDict()

    def keys(self, prompt):
        step = 4 * self.size
        return [prompt[:end] for end in range(step, len(prompt) + 1, step)]

    def acquire(self, prompt):
        for key in self.keys(prompt):
            self.idle.pop(key, None)
            self.holders[key] += 1

    def release(self, prompt):
        for key in reversed(self.keys(prompt)):
            self.holders[key] -= 1
            if not self.holders[key]:
                del self.holders[key]
                self.idle[key] = None

    def match(self, prompt):
        hit = [key for key in self.keys(prompt[:-4]) if key in self.holders or key in self.idle]
        return self.size * len(hit), self.size * sum(key in self.holders for key in hit)


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_a_pool_of_single_blocks(seed):
    rng = random.Random(seed)
    tree, blocks, running = PrefixTree(2), Blocks(2), []
    for _ in range(400):
        prompt = array("I", rng.choices([0, 1], [6, 1], k=rng.randint(1, 24))).tobytes()
        match = tree.match("", prompt)
        assert (match.cached_tokens, match.held_tokens) == blocks.match(prompt)
        if running and rng.random() < 0.55:
            leaf, tenant, prompt = running.pop(rng.randrange(len(running)))
            tree.release(leaf, tenant)
            blocks.release(prompt)
        else:
            tenant = rng.choice("tu")
            running.append((tree.acquire("", prompt, tenant), tenant, prompt))
            blocks.acquire(prompt)
        kept = rng.randint(10, 40)
        tree.evict(2 * kept)
        while len(blocks.idle) > kept:
            blocks.idle.popitem(last=False)
        assert tree.held_tokens == 2 * len(blocks.holders)
        assert tree.idle_tokens == 2 * len(blocks.idle)
        own = {key for _, tenant, p in running if tenant == "t" for key in blocks.keys(p)}
        assert tree.held_by_tenant["t"] == 2 * len(own)
