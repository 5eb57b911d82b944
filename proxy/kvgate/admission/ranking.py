"""Items kept in order, so that a decision reads only the first few."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")


class Ranking(Generic[T]):
    """The lowest score comes first. Equal scores keep the order in which they were put."""

    def __init__(self) -> None:
        self._entries: list[tuple[float, int, T]] = []
        self._entry_of: dict[T, tuple[float, int, T]] = {}
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: T) -> bool:
        return item in self._entry_of

    def __iter__(self) -> Iterator[T]:
        return (entry[2] for entry in self._entries)

    @property
    def first(self) -> T:
        return self._entries[0][2]

    @property
    def lowest_score(self) -> float:
        return self._entries[0][0]

    def put(self, item: T, score: float) -> None:
        if (entry := self._entry_of.get(item)) and entry[0] == score:
            return
        self.discard(item)
        entry = self._entry_of[item] = (score, next(self._numbers), item)
        insort(self._entries, entry)

    def discard(self, item: T) -> None:
        if entry := self._entry_of.pop(item, None):
            del self._entries[bisect_left(self._entries, entry)]
