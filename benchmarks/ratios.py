"""Printing our figures beside a peer's, measured in the same run."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    case: str
    ours: float
    peer: float
    unit: str
    at_least_times_less: float | None = None  # the target, if there is one

    @property
    def is_met(self) -> bool:
        return self.ours * (self.at_least_times_less or 0) <= self.peer


def print_ratios(peer: str, ratios: Iterable[Ratio]) -> bool:
    """A Markdown table, as docs/benchmarks.md shows it. Says whether every target was met."""
    print(f"| Case | gpuprof | {peer} | Ratio | Target |\n|---|---|---|---|---|")
    all_met = True
    for ratio in ratios:
        target = f"1/{ratio.at_least_times_less:g}" if ratio.at_least_times_less else ""
        figures = " | ".join(
            f"{value:,.{int(value < 100)}f} {ratio.unit}" for value in (ratio.ours, ratio.peer)
        )
        verdict = "" if ratio.is_met else ", missed"
        print(
            f"| {ratio.case} | {figures} | 1/{ratio.peer / ratio.ours:.1f} | {target}{verdict} |", flush=True
        )
        all_met &= ratio.is_met
    return all_met
