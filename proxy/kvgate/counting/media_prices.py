"""What each medium costs on one model, as learned from the prompt tokens that vLLM reports.

A medium that vLLM has charged for keeps its price, so that the prompts which hold it keep a common
prefix. Any other is priced by its size. Each namespace learns from its own requests, and borrows
what all have shown only for sizes that it has not sent, so odd media mislead nobody else for long.
"""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from typing import TypeVar

from kvgate.api.media_headers import Size
from kvgate.api.medium import Medium
from kvgate.counting.estimate import MEDIA_TOKENS
from kvgate.counting.media_curve import Curve

K = TypeVar("K")
V = TypeVar("V")

_MAX_CURVES = 1024
_MAX_KNOWN_MEDIA = 16_384
_MAX_REMEMBERED_AT_ONCE = 1024
_KEPT_ERROR = 0.08  # a price that is this close is not changed
_EVERYONE = "\0everyone"
_NO_SIZE = Size()


@dataclass(frozen=True, slots=True)
class Price:
    tokens: int
    is_shown: bool  # vLLM has charged this namespace for a medium of this kind and size
    is_known: bool = False  # it has charged for this very medium


class MediaPrices:
    def __init__(self) -> None:
        self._curves: OrderedDict[tuple[str | None, str], Curve] = OrderedDict()
        self._known: OrderedDict[tuple[str | None, int], int] = OrderedDict()

    def quote(self, namespace: str | None, media: list[Medium]) -> list[Price]:
        by_size: dict[tuple[str, Size | None], Price] = {}
        prices = []
        for medium in media:
            if tokens := self._known.get((namespace, medium.key)):
                prices.append(Price(tokens, is_shown=True, is_known=True))
                continue
            if (key := (medium.kind, medium.size)) not in by_size:
                by_size[key] = self._by_size(namespace, medium.kind, medium.size or _NO_SIZE)
            prices.append(by_size[key])
        return prices

    def learn(self, namespace: str | None, media: list[Medium], tokens: int, doubt: int) -> None:
        """vLLM charged `tokens` for these together, give or take `doubt`."""
        prices = self.quote(namespace, media)
        error = abs(sum(price.tokens for price in prices) - tokens)
        if doubt and error <= doubt:
            shares = [float(price.tokens) for price in prices]
        else:
            shares = _shares(prices, max(tokens, len(media)))
        kinds: defaultdict[str, list[tuple[Size | None, float]]] = defaultdict(list)
        for medium, price, share in zip(media, prices, shares, strict=True):
            # A known medium with no size, such as a bare id, says nothing about others.
            if medium.size or not price.is_known:
                kinds[medium.kind].append((medium.size, share))
        for owner in (namespace,) if doubt else (namespace, _EVERYONE):
            for kind, charged in kinds.items():
                self._teach(owner, kind, charged)

        is_close = error <= _KEPT_ERROR * tokens + doubt
        new = {
            m.size or m.key for m, price in zip(media, prices, strict=True) if not price.is_known
        }
        # How a surprising sum divides among media of several sizes is only a guess.
        if is_close or len(new) <= 1:
            for medium, price, share in zip(
                media[:_MAX_REMEMBERED_AT_ONCE], prices, shares, strict=False
            ):
                kept = price.tokens if is_close else max(1, round(share))
                _remember(self._known, (namespace, medium.key), kept, _MAX_KNOWN_MEDIA)

    def _by_size(self, namespace: str | None, kind: str, size: Size) -> Price:
        own, common = self._curves.get((namespace, kind)), self._curves.get((_EVERYONE, kind))
        for curve in (own, common):
            if curve is not None and curve.has_shown(size):
                return Price(max(1, round(curve.tokens(size))), is_shown=curve is own)
        nearest = own or common
        return Price(max(1, round(nearest.tokens(size))) if nearest else MEDIA_TOKENS, False)

    def _teach(
        self, owner: str | None, kind: str, charged: list[tuple[Size | None, float]]
    ) -> None:
        sizes, tokens = [size or _NO_SIZE for size, _ in charged], sum(n for _, n in charged)
        curve = self._curves.get((owner, kind))
        if curve is not None and charged[0][0] is None:
            # The next URL may be like any of the last few. Too high a figure only makes it wait.
            tokens = max(tokens, (tokens + len(sizes) * curve.tokens(_NO_SIZE)) / 2)
        curve = curve or Curve()
        curve.learn(sizes, tokens)
        _remember(self._curves, (owner, kind), curve, _MAX_CURVES)


def _shares(prices: list[Price], tokens: int) -> list[float]:
    """Divides `tokens`. The least certain prices take up the difference, if they can."""
    for is_firm in ([each.is_shown for each in prices], [each.is_known for each in prices]):
        firm = sum(price.tokens for price, stays in zip(prices, is_firm, strict=True) if stays)
        loose = sum(price.tokens for price in prices) - firm
        if loose and tokens - firm >= len(prices):
            scale = (tokens - firm) / loose
            return [
                p.tokens * (1 if stays else scale) for p, stays in zip(prices, is_firm, strict=True)
            ]
    scale = tokens / sum(price.tokens for price in prices)
    return [price.tokens * scale for price in prices]


def _remember(cache: OrderedDict[K, V], key: K, value: V, most: int) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > most:
        cache.popitem(last=False)
