"""The one fair order, by itself."""

import random
from collections import Counter

import pytest

from kvgate.admission.fair_tree import FairTree, Place


def serve(tree, places, count, cost=lambda place: 100):
    """Each place stays backlogged. Gives the cost that each was served."""
    served = Counter()
    for place in places:
        if place not in tree:
            tree.add(place, place)
    for _ in range(count):
        place = next(iter(tree))
        turn = tree.begin(place, cost(place), forecast=500)
        tree.add(spare := object(), place)
        tree.remove(place)
        tree.add(place, place)
        tree.remove(spare)
        tree.end(turn)
        served[place] += cost(place)
    return [served[place] / served.total() for place in places]


def test_tenants_share_by_weight_and_members_divide_their_tenants_share():
    places = [
        Place(0, "a", 3),
        Place(0, "b", member="x"),
        Place(0, "b", member="y", member_weight=4),
    ]
    costs = {"": 50, "x": 300, "y": 100}
    shares = serve(FairTree(), places, 3000, lambda place: costs[place.member])
    assert shares == pytest.approx([0.75, 0.05, 0.2], abs=0.01)


def test_a_lower_class_has_its_floor_beside_a_tenants():
    places = [Place(0, "chat"), Place(2, "owed", floor=0.2), Place(2, "other")]
    assert serve(FairTree(), places, 3000) == pytest.approx([0.752, 0.2, 0.048], abs=0.01)


def test_time_spent_held_earns_nothing():
    tree, places = FairTree(), [Place(0, "a"), Place(0, "b")]
    tree.add(places[1], places[1])
    tree.hold("b", is_held=True)
    assert serve(tree, places, 200) == [1, 0]
    tree.hold("b", is_held=False)
    assert serve(tree, places, 20) == pytest.approx([0.5, 0.5], abs=0.2)


@pytest.mark.parametrize("seed", range(5))
def test_whatever_comes_and_goes_leaves_nothing_behind(seed):
    rng, tree, waiting, turns = random.Random(seed), FairTree(), {}, []
    for number in range(2000):
        place = Place(
            rng.randrange(3), rng.choice("abcd"), 2, rng.choice([0, 0.1]), str(number % 7)
        )
        if (draw := rng.random()) < 0.4:
            tree.add(number, waiting.setdefault(number, place))
        elif draw < 0.7 and waiting:
            item = next(iter(tree))
            turns.append(tree.begin(waiting.pop(item), rng.randrange(99), rng.randrange(99)))
            tree.remove(item)
        elif draw < 0.75:
            tree.move(place)
        elif turns:
            tree.end(turns.pop(rng.randrange(len(turns))), rng.randrange(99))
        assert set(tree) <= set(waiting)
        assert bool(tree.classes) == bool(waiting)
    for item in waiting:
        tree.remove(item)
    for turn in turns:
        tree.end(turn)
    assert not any([len(tree), tree.classes, *map(tree.tenant, "abcd")])
