"""What the samples say of each rank's GPU, and when that is the cause of something."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import msgspec
import numpy as np

from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.health.samples import REASONS, UNKNOWN, Sample, read_records
from gpuprof_auto.outside.period import Period
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import capitalized, counted
from gpuprof_auto.rundir.records import DeviceFound

_SAMPLE = np.dtype([(name, "<i8") for name in Sample._fields])
_SLOWED = 0.9  # of the highest clock, or of the usual one
_FEWEST_SAMPLES, _LEAST_SHARE = 3, 0.02
_USUAL_REASONS = REASONS[3:]  # a sound GPU under load has these
_BETWEEN_SAMPLES_NS = 10**9
_ADVICE = {
    "heat": "Check that GPU's cooling, and drain it meanwhile.",
    "its power cap": "Compare its power limit with its peers'.",
    "a clock setting": "Compare its clock settings with its peers'.",
}


class Health(msgspec.Struct, frozen=True):
    """Of one GPU over some time. A sample is about a second."""

    busy_samples: int
    mean_clock_mhz: float  # while busy
    max_clock_mhz: int
    throttled_samples: dict[str, int]  # by reason
    throttled_clock_mhz: float
    hottest_c: int
    most_power_w: int
    corrected_errors: int  # these two are new ones
    uncorrected_errors: int

    @property
    def throttled(self) -> int:
        return sum(self.throttled_samples.values())

    def __add__(self, other: "Health") -> "Health":
        both, busy, throttled = (
            (self, other),
            self.busy_samples + other.busy_samples,
            self.throttled + other.throttled,
        )
        return Health(
            busy,
            round(sum(one.mean_clock_mhz * one.busy_samples for one in both) / max(busy, 1), 1),
            max(one.max_clock_mhz for one in both),
            dict(Counter(self.throttled_samples) + Counter(other.throttled_samples)),
            round(sum(one.throttled_clock_mhz * one.throttled for one in both) / max(throttled, 1), 1),
            max(one.hottest_c for one in both),
            max(one.most_power_w for one in both),
            sum(one.corrected_errors for one in both),
            sum(one.uncorrected_errors for one in both),
        )


class GpuFault(NamedTuple):
    rank_name: str
    sentence: str
    next_step: str
    headline: str


class Gpus:
    """The samples of each rank's GPU, by the rank's name."""

    def __init__(self, sources: Sources) -> None:
        devices = {
            rank.name: (run.directory, device.uuid)
            for run in sources.runs
            for rank, process in run.workers
            if (device := process.last(DeviceFound))
        }
        found = {name: np.frombuffer(read_records(*device), _SAMPLE) for name, device in devices.items()}
        self._samples = {name: samples for name, samples in found.items() if len(samples)}

    def latest(self) -> dict[str, Sample]:
        return {name: Sample(*samples[-1].tolist()) for name, samples in self._samples.items()}

    def health(self, period: Period) -> dict[str, Health]:
        found = {}
        for name, samples in self._samples.items():
            first, last = np.searchsorted(samples["unix_ns"], period).tolist()
            if first < last:
                found[name] = _health(samples[first:last], samples[max(first - 1, 0)])
        return found

    def dip_within(self, period: Period) -> str | None:
        """The deepest. A GPU that is always throttled explains no single stall."""
        dips = []
        for name, samples in self._samples.items():
            around = period.since_ns - _BETWEEN_SAMPLES_NS // 2, period.until_ns + _BETWEEN_SAMPLES_NS // 2
            near = samples[slice(*np.searchsorted(samples["unix_ns"], around))]
            if len(near := near[_is_throttled(near)]):
                lowest = Sample(*near[near["clock_mhz"].argmin()].tolist())
                share = lowest.clock_mhz / np.median(samples["clock_mhz"][_is_busy(samples)])
                if share < _SLOWED:
                    dips.append((share, f"{name} ran at {describe_clock(lowest)}"))
        return min(dips)[1] if dips else None


def describe_clock(sample: Sample) -> str:
    is_throttled = _is_throttled(np.array([tuple(sample)], _SAMPLE))[0]
    reason = f", throttled by {_reason_of(sample.reasons)}" if is_throttled else ""
    return f"{sample.clock_mhz:,} MHz of {sample.max_clock_mhz:,}{reason}"


def find_faults(health: Mapping[str, Health], ranks: Sequence[JobRank]) -> Iterator[GpuFault]:
    """A GPU's peers are those that run the same steps, and so the same load."""
    group_of = {rank.name: (rank.job, rank.group, rank.pp) for rank in ranks}
    for name, own in health.items():
        title = capitalized(name)
        if own.uncorrected_errors:
            errors = counted(own.uncorrected_errors, "uncorrected memory error")
            yield GpuFault(
                name,
                f"{title}'s GPU had {errors}.",
                "Drain that GPU: its results may be wrong.",
                f"Memory errors on the GPU of {name}",
            )
        if own.throttled < max(_FEWEST_SAMPLES, _LEAST_SHARE * own.busy_samples):
            continue
        reason = max(own.throttled_samples, key=own.throttled_samples.__getitem__)
        peers = (
            one
            for other, one in health.items()
            if other != name and group_of.get(other) == group_of.get(name)
        )
        peers_mhz = [one.mean_clock_mhz for one in peers if one.busy_samples]
        if reason in _USUAL_REASONS and own.mean_clock_mhz >= _SLOWED * median(peers_mhz or [0]):
            continue
        heat = f" ({own.hottest_c} °C)" if reason == REASONS[0] and own.hottest_c != UNKNOWN else ""
        yield GpuFault(
            name,
            f"{title} ran at {own.throttled_clock_mhz:,.0f} MHz of {own.max_clock_mhz:,}, throttled by"
            f" {reason}{heat}, for {own.throttled / own.busy_samples:.0%} of its busy time.",
            _ADVICE.get(reason, "Check that GPU's power supply and cooling, and drain it meanwhile."),
            f"Throttling by {reason} slows the GPU of {name}",
        )


def _health(samples: Column, before: Column) -> Health:
    busy, throttled = samples[_is_busy(samples)], samples[_is_throttled(samples)]

    def new_errors(field: str) -> int:
        counts = np.r_[before[field], samples[field]]
        return int(np.diff(counts[counts != UNKNOWN]).clip(min=0).sum())

    return Health(
        len(busy),
        round(float(busy["clock_mhz"].sum() / max(len(busy), 1)), 1),
        int(samples["max_clock_mhz"].max()),
        dict(Counter(map(_reason_of, throttled["reasons"].tolist()))),
        round(float(throttled["clock_mhz"].sum() / max(len(throttled), 1)), 1),
        int(samples["temperature_c"].max()),
        int(samples["power_w"].max()),
        new_errors("corrected_errors"),
        new_errors("uncorrected_errors"),
    )


def _is_throttled(samples: Column) -> Column:
    is_slow = (samples["clock_mhz"] > 0) & (samples["clock_mhz"] < _SLOWED * samples["max_clock_mhz"])
    return np.asarray(is_slow & (samples["reasons"] % (1 << len(REASONS)) != 0))


def _is_busy(samples: Column) -> Column:
    """An idle GPU lowers its clock, and gives no reason."""
    return np.asarray(
        (3 * samples["clock_mhz"] > samples["max_clock_mhz"].clip(min=0)) | _is_throttled(samples)
    )


def _reason_of(reasons: int) -> str:
    return next(name for bit, name in enumerate(REASONS) if reasons >> bit & 1)
