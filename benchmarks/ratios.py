"""Printing our figures beside a peer's, measured in the same run."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    case: str
    ours: float
    peer: float | None
    unit: str
    most_ratio: float | None = None
    below: float | None = None

    @property
    def is_met(self) -> bool:
        if self.most_ratio and self.peer:
            return self.ours <= self.most_ratio * self.peer
        return self.below is None or self.ours < self.below

    def cells(self) -> list[str]:
        ours, peer = (
            "" if n is None else f"{n:,.{int(n < 100)}f} {self.unit}" for n in (self.ours, self.peer)
        )
        ratio = f"{self.ours / self.peer:.3g}" if self.peer else ""
        target = f"{self.most_ratio:.3g}" if self.most_ratio else ""
        if self.below:
            target = f"under {self.below:,g} {self.unit}"
        return [self.case, ours, peer, ratio, target + ", missed" * (not self.is_met)]


def print_ratios(peer: str, ratios: Sequence[Ratio]) -> bool:
    """A Markdown table, as docs/benchmarks.md shows it. Says whether every target was met."""
    print(f"| Case | gpuprof | {peer} | Ratio | Target |\n|---|---|---|---|---|")
    for ratio in ratios:
        print(f"| {' | '.join(ratio.cells())} |")
    return all(ratio.is_met for ratio in ratios)
