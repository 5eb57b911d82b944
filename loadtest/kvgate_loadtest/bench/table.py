"""The benchmark's figures, as Markdown."""

from collections.abc import Mapping
from enum import StrEnum
from statistics import median


class Case(StrEnum):
    SHORT = "Unseen 1k-token chat"
    LONG = "Unseen 30k-token chat"
    TURN = "New turn of a 30k-token conversation"
    CHUNK = "Streamed chunk"
    LAG = "Worst lag of other streams during a 5 MB prompt"


Rounds = dict[Case, list[float]]  # seconds, one figure for each round


def markdown(columns: Mapping[str, Rounds]) -> str:
    """The first column is the base. A ratio is the median of the ratios within each round."""
    base = next(iter(columns.values()))
    rows = [["CPU time", *columns], ["---"] * (len(columns) + 1)]
    rows += [[case, *(_cell(case, own, base) for own in columns.values())] for case in Case]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(case: Case, own: Rounds, base: Rounds) -> str:
    if case is Case.LAG:
        return f"{max(own[case]) * 1e3:.0f} ms"
    cost = f"{median(own[case]) * 1e6:,.0f} µs"
    ratio = median(ours / theirs for ours, theirs in zip(own[case], base[case], strict=True))
    return cost if own is base else f"{cost} ({ratio:.2f}x)"
