"""For which kinds of request one way of counting is believed."""

from dataclasses import dataclass

from kvgate.api import Trait

Traits = frozenset[Trait]

FIRST_PROBATION = 20  # agreeing counts in a row
_LONGEST_PROBATION = 5000


@dataclass(slots=True)
class _Doubt:
    reason: str
    probation: int
    num_agreed: int = 0

    @property
    def stands(self) -> bool:
        return self.num_agreed < self.probation


class Trust:
    """A doubt about some traits covers every request that has them all, and no other.

    Doubts wear off, so that one odd request does not cost everyone the fast path for good. Each
    relapse doubles the probation, so that a real difference is seldom believed.
    """

    def __init__(self) -> None:
        self._doubts: dict[Traits, _Doubt] = {}
        self._ruled_out: dict[Trait, str] = {}

    def believes(self, traits: Traits) -> bool:
        return self.objection(traits) is None

    def may_recover(self, traits: Traits) -> bool:
        return traits.isdisjoint(self._ruled_out)

    def objection(self, traits: Traits) -> str | None:
        for trait, reason in self._ruled_out.items():
            if trait in traits:
                return reason
        for doubted, doubt in self._doubts.items():
            if doubted <= traits and doubt.stands:
                return doubt.reason
        return None

    def exceptions(self) -> list[str]:
        """The kinds of request that are not believed, in words."""
        doubted = (describe(traits) for traits, doubt in self._doubts.items() if doubt.stands)
        return [*self._ruled_out, *doubted]

    def rule_out(self, trait: Trait, reason: str) -> None:
        self._ruled_out.setdefault(trait, reason)

    def reinstate(self) -> None:
        """Nothing is ruled out any more. Doubts stay, since replies have raised them."""
        self._ruled_out = {}

    def doubt(self, traits: Traits, reason: str) -> bool:
        """True the first time that these traits are doubted."""
        is_news = self.believes(traits) and traits not in self._doubts
        for doubted, doubt in self._doubts.items():
            if doubted == traits and not doubt.stands:
                doubt.probation = min(2 * doubt.probation, _LONGEST_PROBATION)
            if doubted == traits or (doubted <= traits and doubt.stands):
                doubt.num_agreed = 0
        if is_news:
            self._doubts[traits] = _Doubt(reason, FIRST_PROBATION)
        return is_news

    def confirm(self, traits: Traits) -> None:
        for doubted, doubt in self._doubts.items():
            if doubted <= traits:
                doubt.num_agreed += 1


def describe(traits: Traits) -> str:
    return " with ".join(trait for trait in Trait if trait in traits)
