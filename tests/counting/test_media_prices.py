import itertools
import math
import random

import pytest

from kvgate.api.media_headers import Size
from kvgate.api.medium import Medium
from kvgate.counting import media_curve, media_prices
from kvgate.counting.media_prices import MediaPrices

KEYS = itertools.count()
COSTS = {
    "fixed": lambda size: 258,
    "area": lambda size: 2 + max(64, round(size.width / 32) * round(size.height / 32)),
    "area with a cap": lambda size: min(1280, max(256, size.width * size.height // 784)),
    "tiles": lambda size: 85 + 170 * math.ceil(size.width / 512) * math.ceil(size.height / 512),
    "duration": lambda size: 2 + round(25 * size.length),
    "frames": lambda size: round(min(32, 2 * size.length)) * 196,
    "volume": lambda size: min(12_288, round(size.length * size.width * size.height / 1024)),
}


def medium(width=None, height=None, length=1, kind="image"):
    return Medium(next(KEYS), kind, width and Size(length, width, height or width))


def quoted(prices, *media, namespace="a"):
    return sum(price.tokens for price in prices.quote(namespace, media))


def is_shown(prices, medium, namespace="a"):
    return prices.quote(namespace, [medium])[0].is_shown


def taught(*charges, namespace="a", prices=None):
    prices = prices or MediaPrices()
    for *media, tokens in charges:
        prices.learn(namespace, media, tokens, doubt=0)
    return prices


@pytest.mark.parametrize("most_at_once", [1, 4])
@pytest.mark.parametrize("name", COSTS)
def test_after_a_few_requests_new_sizes_are_within_15_percent(name, most_at_once):
    draw, errors = random.Random(0), []

    def draw_medium():
        width = int(200 * 10 ** draw.random())
        length = 2 * 20 ** draw.random() if name in ("duration", "frames", "volume") else 1
        return medium(width, int(width * draw.choice([0.56, 0.75, 1, 1.41])), length)

    for _ in range(4):
        prices = MediaPrices()
        for turn in range(16):
            media = [draw_medium() for _ in range(draw.randint(1, most_at_once))]
            truth = sum(COSTS[name](each.size) for each in media)
            if turn >= 6:
                errors.append(abs(quoted(prices, *media) / truth - 1))
            prices.learn("a", media, truth, doubt=0)
    assert sum(error <= 0.15 for error in errors) >= 0.85 * len(errors)


def test_one_request_prices_its_size_and_no_distant_one():
    prices = taught((medium(256), medium(256), 132))
    assert (quoted(prices, medium(256)), is_shown(prices, medium(300))) == (66, True)
    assert not is_shown(prices, medium(4000))
    assert not is_shown(prices, medium(256, kind="video"))
    assert is_shown(taught((medium(4000), 15_000), prices=prices), medium(1000))


def test_a_sum_over_unlike_sizes_prices_none_of_them():
    large = medium(4000)
    prices = taught((large, *[medium(32) for _ in range(19)], 16_000))
    assert not is_shown(prices, large)


def test_a_new_kind_takes_what_the_known_ones_leave():
    prices = taught((medium(256), 66), (medium(256), medium(640, kind="video"), 12_066))
    assert quoted(prices, medium(640, kind="video")) == 12_000
    assert quoted(prices, medium(256)) == 66


def test_a_medium_keeps_its_price_until_that_is_clearly_wrong():
    first = medium(640)
    prices = taught((first, 400), (medium(640), 410), (first, 415))
    assert quoted(prices, first) == 400
    assert quoted(taught((first, 800), prices=prices), first) == 800


def test_a_url_is_priced_by_itself_or_else_like_the_last_few():
    small, large = medium(), medium()
    prices = taught((small, 100), (large, 4000))
    assert [quoted(prices, each) for each in (small, large, medium())] == [100, 4000, 4000]
    assert quoted(taught(*[(medium(), 100) for _ in range(9)], prices=prices), medium()) < 115


def test_a_namespace_borrows_prices_but_is_not_misled_for_long():
    secret = medium()
    prices = taught((medium(640), 400), (secret, 77), (medium(), 900))
    assert quoted(prices, medium(640), namespace="b") == 400
    assert quoted(prices, secret, namespace="b") == 900
    assert not is_shown(prices, medium(640), "b")

    taught(*[(medium(640 + n), 1) for n in range(50)], namespace="odd", prices=prices)
    assert quoted(prices, medium(640)) == 400
    taught((medium(640), 400), namespace="b", prices=prices)
    assert quoted(prices, medium(650), namespace="b") == 400


def test_a_doubtful_charge_teaches_only_its_own_namespace_and_only_if_it_is_clear():
    prices = taught((medium(640), 400))
    prices.learn("a", [medium(640)], -300, doubt=1000)
    assert quoted(prices, medium(640)) == 400
    prices.learn("a", [medium(640)], 9000, doubt=1000)
    assert [quoted(prices, medium(640), namespace=name) for name in "ab"] == [9000, 400]


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(media_prices, "_MAX_CURVES", 4)
    monkeypatch.setattr(media_prices, "_MAX_KNOWN_MEDIA", 8)
    monkeypatch.setattr(media_curve, "_MAX_SIZES", 8)
    prices = MediaPrices()
    for n in range(1, 40):
        taught((medium(n), 100), namespace=str(n), prices=prices)
    assert (len(prices._curves), len(prices._known)) == (4, 8)
    assert max(len(curve._charges) for curve in prices._curves.values()) == 8
