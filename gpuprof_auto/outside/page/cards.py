"""The findings in the order of their cost, each with a link to its picture."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass

from gpuprof_auto.outside.page import history, ranks, steps
from gpuprof_auto.outside.page.blocks import Link, in_percent, in_units
from gpuprof_auto.outside.page.work import id_of
from gpuprof_auto.outside.ranks.verdict import HEALTHY, SLOW_RANK
from gpuprof_auto.outside.report.build import Report, Series
from gpuprof_auto.outside.report.finding import Finding
from gpuprof_auto.outside.tables import COMMAND

_FAULTS = ("hang", "gpu_health")  # they come first, whatever they have cost so far
_NO_PROBLEMS = (
    *("healthy", "no_evidence", "gpu_use_unknown", "request_times", "request_in_history"),
    *("time_spent", "limit", "limit_unknown"),
)
_MAJOR_SHARE = 0.1
_SHARE_OF = {"slow_requests": "of requests' time", "lasting_change": "of decode since"}
_PICTURES = {  # the first that the page has
    "hang": ("hangs",),
    "slow_rank": ("lateness", "suspects"),
    "gpu_health": ("gpus",),
    "lateness_in_history": ("history-lateness",),
    "stalls_in_history": ("history-stalls",),
    "request_in_history": ("history-slowest",),
    "slow_requests": ("tails",),
    "request_times": ("tails",),
    "front_end_gc": ("front-end",),
    "condition": ("step-times", "conditions"),
    "host_bound": ("spans-decode", "spans-mixed", "spans-prefill"),
    "out_of_graphs": ("graphs",),
}
_END_OF_SENTENCE = re.compile(r"(?<=[^.]\.) (?=[A-Z\d])")


@dataclass(frozen=True)
class Card:
    weight: str  # major, minor or plain
    headline: str
    evidence: list[str]
    next_step: str | None
    cost: str
    cost_of: str
    cost_share: float | None
    link: Link | None

    @property
    def next_step_parts(self) -> list[str]:
        """Words and commands by turns."""
        return COMMAND.split(self.next_step or "")


def cards_of(report: Report, series: Series, ids: Container[str]) -> list[Card]:
    """`ids` are those of the page's pictures."""
    cards = [
        Card(
            _weight(finding),
            finding.headline,
            _END_OF_SENTENCE.split(finding.sentence),
            finding.next_step,
            *_cost(finding, report),
            finding.cost_share,
            next((link for link in _links(finding, report, series) if link.href[1:] in ids), None),
        )
        for finding in sorted(report.findings, key=_order)
    ]
    if (verdict := report.ranks) and verdict.verdict != SLOW_RANK and "ranks" in ids:
        healthy = "No rank is slow in the latest steps" if report.history else "No rank is slow"
        headline = healthy if verdict.verdict == HEALTHY else "Too little evidence to judge the ranks"
        cards.append(
            Card("plain", headline, verdict.sentences, verdict.next_step, "", "", None, Link("#ranks"))
        )
    return cards


def _is_problem(finding: Finding) -> bool:
    is_gain = finding.kind == "lasting_change" and finding.cost_share is None
    return finding.kind not in _NO_PROBLEMS and not is_gain


def _order(finding: Finding) -> tuple[bool, bool, float]:
    return not _is_problem(finding), finding.kind not in _FAULTS, -(finding.cost_share or 0)


def _weight(finding: Finding) -> str:
    if not _is_problem(finding):
        return "plain"
    return "major" if finding.kind in _FAULTS or (finding.cost_share or 0) >= _MAJOR_SHARE else "minor"


def _cost(finding: Finding, report: Report) -> tuple[str, str]:
    if finding.kind == "hang" and finding.moment:
        return in_units(finding.moment.duration_ms), "without a step"
    if finding.cost_share is None:
        return "", "cost not measured" if _is_problem(finding) else ""
    is_recent = report.history and not finding.is_of_whole_period
    whole = "of the time, by the trace" if finding.stage else "of recent time" if is_recent else "of the time"
    return in_percent(finding.cost_share), _SHARE_OF.get(finding.kind, whole)


def _links(finding: Finding, report: Report, series: Series) -> Iterator[Link]:
    """The best first."""
    if finding.moment and finding.kind != "request_in_history":
        if finding.kind != "lasting_change" and (link := steps.link_to(finding.moment, series)):
            yield link
        if link := history.link_to(
            finding.moment, "stalls" if finding.kind == "stalls_in_history" else "steps"
        ):
            yield link
    if finding.kind == "slow_rank" and report.ranks:
        yield ranks.link_to_slowest(report.ranks, series)
    if finding.stage:
        parts = {"time_spent": ("kinds",), "limit": ("limit",), "limit_unknown": ("limit",)}
        yield from (Link(f"#{id_of(part, finding.stage)}") for part in parts.get(finding.kind, ("gpu",)))
    yield from (Link(f"#{id}") for id in (*_PICTURES.get(finding.kind, ()), "step-times", "stages"))
