"""Printing our figures beside a peer's, measured in the same run."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    case: str
    ours: float
    peer: float | None
    unit: str
    at_least_times_less: float | None = None
    below: float | None = None

    @property
    def is_met(self) -> bool:
        if self.at_least_times_less and self.peer:
            return self.ours * self.at_least_times_less <= self.peer
        return self.below is None or self.ours < self.below

    def cells(self) -> list[str]:
        ours, peer = (
            "" if n is None else f"{n:,.{int(n < 100)}f} {self.unit}" for n in (self.ours, self.peer)
        )
        times = self.peer / self.ours if self.peer else 0
        ratio = f"1/{times:.1f}" if times >= 1 else f"{1 / times:.1f}" if times else ""
        target = f"under {self.below:,g} {self.unit}" if self.below else f"1/{self.at_least_times_less:g}"
        return [self.case, ours, peer, ratio, target + ", missed" * (not self.is_met)]


def print_ratios(peer: str, ratios: Sequence[Ratio]) -> bool:
    """A Markdown table, as docs/benchmarks.md shows it. Says whether every target was met."""
    print(f"| Case | gpuprof | {peer} | Ratio | Target |\n|---|---|---|---|---|")
    for ratio in ratios:
        print(f"| {' | '.join(ratio.cells())} |")
    return all(ratio.is_met for ratio in ratios)
