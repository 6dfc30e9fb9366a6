"""Prometheus text. docs/metrics.md lists the series."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gpuprof_auto.outside.advice import AFTER_STALLS
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.files import appear_by_rename
from gpuprof_auto.outside.hangs.find import present_hang
from gpuprof_auto.outside.hangs.record import read_hangs
from gpuprof_auto.outside.health.answer import Gpus
from gpuprof_auto.outside.health.samples import REASONS, UNKNOWN
from gpuprof_auto.outside.history.store import MINUTES, State
from gpuprof_auto.outside.history.summary import EDGES_NS, StageSums, StallSums, Summary
from gpuprof_auto.outside.period import MINUTE_NS
from gpuprof_auto.outside.requests.parts import PARTS
from gpuprof_auto.rundir.records import PieceWritten, Warned

_CAUSES = sorted({*AFTER_STALLS, "capture"} - {"hang"})
_BUCKETS = [place for place, ns in enumerate(EDGES_NS) if place % 4 == 0 and 1e6 <= ns <= 1e11]
_REASON_LABELS = dict(
    zip(REASONS, ("heat", "power_brake", "hardware", "power_cap", "clock_setting"), strict=True)
)
_FRESH_NS = 5 * MINUTE_NS  # an older gauge would mislead

_Values = Mapping[Any, float]  # by one label, or by a tuple of all


def metrics_text(runs: Sequence[tuple[Sources, State | None]]) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Runs(runs))
    return generate_latest(registry)


def write_metrics(path: Path, text: bytes) -> None:
    with appear_by_rename(path) as temporary:
        temporary.write_bytes(text)
        temporary.chmod(0o644)  # node_exporter is another user


class _Runs(Collector):
    def __init__(self, runs: Sequence[tuple[Sources, State | None]]) -> None:
        self._runs = runs

    def collect(self) -> Iterable[Metric]:
        """Each series names its run, since node_exporter drops one that two files have."""
        families: dict[str, Metric] = {}
        for sources, state in self._runs:
            run = str(sources.runs[0].directory.path.absolute()).encode(errors="replace").decode()
            for family in _of_run(sources, state or State(Summary(0, 0))):
                for sample in family.samples:
                    sample.labels["run"] = run
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        return [family for family in families.values() if family.samples]


def _of_run(sources: Sources, state: State) -> Iterator[Metric]:
    total, minute = state.total, state.unwritten.get(MINUTES.name)
    is_live = any(not process.had_ended for process in sources.processes)
    is_fresh = minute is not None and total.until_ns - minute.until_ns < _FRESH_NS
    yield _step_times(total.stages)
    yield _gauge(
        "hardware_limit_ratio",
        "The least time that the GPU's peak allows, over the time taken, in the latest minute",
        {name: s.least_ns / s.measured_ns for name, s in minute.stages.items() if s.measured_ns}
        if minute and is_fresh
        else {},
        "stage",
    )
    stalls = {cause: total.stalls.get(cause, StallSums()) for cause in _CAUSES}
    yield _counter(
        "stalls", "Steps that took far longer than expected", {c: s.count for c, s in stalls.items()}, "cause"
    )
    yield _counter(
        "stall_seconds", "Time lost to stalls", {c: s.lost_ns / 1e9 for c, s in stalls.items()}, "cause"
    )
    yield _counter("requests", "Requests that have ended", {(): total.requests.count})
    parts_s = {part: total.requests.parts_ns.get(part, 0) / 1e9 for part in PARTS}
    yield _counter("request_seconds", "Where the requests that have ended spent their time", parts_s, "part")
    late = {_rank_of(name): own for name, own in total.lateness.items()}
    yield _counter(
        "rank_lateness_seconds",
        "Time for which a rank's peers waited for it",
        {r: one.late_ns / 1e9 for r, one in late.items()},
        "rank",
    )
    yield _counter(
        "rank_compared_seconds",
        "Time in which a rank was compared with its peers",
        {r: one.compared_ns / 1e9 for r, one in late.items()},
        "rank",
    )
    yield from _hangs(sources)
    yield from _gpus(sources, total, is_live)
    yield from _ourselves(sources, state, is_live)


def _step_times(stages: Mapping[str, StageSums]) -> Metric:
    family = HistogramMetricFamily(
        "gpuprof_step_duration_seconds", "Time of a step, on the host and the GPU.", labels=["stage"]
    )
    for name, stage in stages.items():
        buckets = [
            (str(int(EDGES_NS[last]) / 1e9), sum(n for place, n in stage.histogram.items() if place <= last))
            for last in _BUCKETS
        ]
        family.add_metric([name], [*buckets, ("+Inf", stage.steps)], stage.time_ns / 1e9)
    return family


def _hangs(sources: Sources) -> Iterator[Metric]:
    hang = present_hang(sources, reads_stack=False)
    yield _gauge("hang", "1 while the run hangs", {(): int(hang is not None)})
    yield _gauge(
        "hang_duration_seconds", "How long the present hang has lasted", {(): hang.since_s if hang else 0}
    )
    awaited = {(rank, hang.reason): 1 for rank in [*map(str, hang.waiting_for)] or ["all"]} if hang else {}
    yield _gauge("hang_waiting_for", "1 for each rank that the others wait for", awaited, "rank", "reason")
    yield _counter("hangs", "Hangs that were found", {(): len(read_hangs(sources.runs[0].directory))})


def _gpus(sources: Sources, total: Summary, is_live: bool) -> Iterator[Metric]:
    latest = Gpus(sources).latest() if is_live else {}
    fresh = {_rank_of(name): s for name, s in latest.items() if s.unix_ns > time.time_ns() - _FRESH_NS}
    for name, text, field, factor in (
        ("gpu_clock_hertz", "The clock of a rank's GPU", "clock_mhz", 1e6),
        ("gpu_max_clock_hertz", "The highest clock of a rank's GPU", "max_clock_mhz", 1e6),
        ("gpu_temperature_celsius", "The temperature of a rank's GPU", "temperature_c", 1),
        ("gpu_power_watts", "The power that a rank's GPU draws", "power_w", 1),
    ):
        values = {rank: getattr(sample, field) for rank, sample in fresh.items()}
        yield _gauge(
            name, text, {rank: factor * value for rank, value in values.items() if value != UNKNOWN}, "rank"
        )
    gpus = {_rank_of(name): health for name, health in reversed(total.gpus.items())}  # the first of several
    throttled = {
        (rank, label): own.throttled_samples.get(reason, 0)
        for rank, own in gpus.items()
        for reason, label in _REASON_LABELS.items()
    }
    yield _counter(
        "gpu_throttled_seconds",
        "Time for which a GPU was held under 90% of its highest clock",
        throttled,
        "rank",
        "reason",
    )
    errors = {
        (rank, kind): getattr(own, f"{kind}_errors")
        for rank, own in gpus.items()
        for kind in ("corrected", "uncorrected")
    }
    yield _counter("gpu_memory_errors", "ECC errors during the run", errors, "rank", "kind")


def _ourselves(sources: Sources, state: State, is_live: bool) -> Iterator[Metric]:
    pauses_ns = Counter[str]()
    for rank, process in sources.workers:
        pauses_ns[_rank_of(rank.name)] += sum(piece.pause_ns for piece in process.every(PieceWritten))
    warnings = {warning for process in sources.processes for warning in process.every(Warned)}
    yield _gauge("live", "1 while a process of the run lives", {(): int(is_live)})
    yield _gauge("refresh_timestamp_seconds", "When these figures were written", {(): time.time()})
    yield _counter(
        "capture_pause_seconds",
        "Time for which captures held a rank",
        {r: ns / 1e9 for r, ns in pauses_ns.items()},
        "rank",
    )
    yield _counter(
        "refresh_cpu_seconds", "Processor time spent on the history and these figures", {(): state.cpu_s}
    )
    yield _gauge(
        "capture_bytes", "The size that --max-disk limits", {(): sources.runs[0].directory.size_bytes()}
    )
    yield _counter(
        "lost_steps", "Steps that were overwritten before they were counted", {(): state.total.lost_steps}
    )
    yield _counter(
        "warnings",
        "Our own warnings, such as for a probe that failed",
        Counter(w.name for w in warnings),
        "name",
    )


def _rank_of(name: str) -> str:
    """Its number, after its role if it has one. Without a pid, of which a run may have any number."""
    found = re.fullmatch(r"(\w+ )?rank (\d+)( \(.*\))?", name)
    return f"{found[1] or ''}{found[2]}" if found else name


def _counter(name: str, text: str, values: _Values, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"gpuprof_{name}", f"{text}.", labels=labels), values)


def _gauge(name: str, text: str, values: _Values, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"gpuprof_{name}", f"{text}.", labels=labels), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: _Values) -> Metric:
    for key, value in values.items():
        family.add_metric([key] if isinstance(key, str) else key, value)
    return family
