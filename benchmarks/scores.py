"""Printing how often an answer was right."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Score:
    case: str
    outcomes: Sequence[bool]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def share(self) -> float:
        return sum(self.outcomes) / len(self.outcomes)

    @property
    def is_met(self) -> bool:
        return (self.at_least or 0) <= self.share <= (1 if self.at_most is None else self.at_most)

    def cells(self) -> list[str]:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = "".join(f"{words} {bound:.0%}" for words, bound in bounds.items() if bound is not None)
        result = f"{sum(self.outcomes)} of {len(self.outcomes)} ({self.share:.1%})"
        return [self.case, result, target + ", missed" * (not self.is_met)]


def print_scores(scores: Sequence[Score]) -> bool:
    """A Markdown table, as docs/benchmarks.md shows it. Says whether every target was met."""
    print("| Case | Result | Target |\n|---|---|---|")
    for score in scores:
        print(f"| {' | '.join(score.cells())} |")
    return all(score.is_met for score in scores)
