"""Which ranks the benchmark found slow."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from gpuprof_auto.rundir.records import PreflightMeasured
from gpuprof_auto.settings.options import Settings

THRESHOLD = Settings.preflight_threshold
HOST_TEST, COPY_TEST = "host_cpu", "host_to_device"
COPY_DOUBT = "that copy also measures the link and the host's memory, so check its PCIe link and NUMA binding"


@dataclass(frozen=True)
class RankSpeed:
    rank: int
    host: str
    device: str | None
    uuid: str | None
    slow: bool
    slow_tests: list[str]
    relative_speed: dict[str, float]  # by test; the fastest rank has 1
    rates: dict[str, float]  # operations, bytes or loops a second
    clocks_mhz: dict[str, int]
    throttle_reasons: list[str]
    error: str | None


@dataclass(frozen=True)
class Preflight:
    verdict: str
    threshold: float
    ranks: list[RankSpeed]
    missing_ranks: list[int]
    schema: int = 1

    def sentences(self) -> Iterator[str]:
        for rank in self.ranks:
            who = f"rank {rank.rank} on {rank.host}"
            if rank.error:
                yield f"{who} could not be measured: {rank.error}"
            elif rank.slow:
                speeds = ", ".join(f"{test} {rank.relative_speed[test]:.2f}" for test in rank.slow_tests)
                device = ", ".join(filter(None, [rank.device, rank.uuid, *rank.throttle_reasons]))
                doubt = f"; {COPY_DOUBT}" if rank.slow_tests == [COPY_TEST] and rank.device != "CPU" else ""
                yield f"{who} ({device}) is slow in every round: {speeds} of the fastest{doubt}"
        yield from (f"rank {rank} never arrived" for rank in self.missing_ranks)
        if self.verdict == "healthy":
            yield f"none of the {len(self.ranks)} ranks stayed under {self.threshold:g} of the fastest"
        elif len(self.ranks) == 1 and not self.missing_ranks:
            yield "one rank has nothing to be compared with"


def compare_ranks(measured: Sequence[PreflightMeasured], threshold: float = THRESHOLD) -> Preflight:
    """A rank is slow in a test if even its best round is under the threshold of the fastest's median."""
    measured = _without_shared_devices(measured)
    rounds = _rounds_at_one_size([result for result in measured if not result.error])
    fastest = {test: max(map(median, by_rank.values())) for test, by_rank in rounds.items()}
    ranks = []
    for result in sorted(measured, key=lambda result: result.rank):
        own = {test: by_rank[id(result)] for test, by_rank in rounds.items() if not result.error}
        slow_tests = [test for test, rates in own.items() if max(rates) < threshold * fastest[test]]
        ranks.append(
            RankSpeed(
                rank=result.rank,
                host=result.host,
                device=result.device,
                uuid=result.uuid,
                slow=bool(slow_tests),
                slow_tests=slow_tests,
                relative_speed={test: round(median(rates) / fastest[test], 3) for test, rates in own.items()},
                rates={test: round(median(rates), 1) for test, rates in own.items()},
                clocks_mhz=result.clocks_mhz,
                throttle_reasons=result.throttle_reasons,
                error=result.error,
            )
        )
    world_size = max(result.world_size for result in measured)
    missing = sorted(set(range(world_size)) - {rank.rank for rank in ranks})
    is_whole = len(ranks) > 1 and bool(rounds) and not missing and not any(rank.error for rank in ranks)
    verdict = "slow_rank" if any(r.slow for r in ranks) else "healthy" if is_whole else "not_enough_evidence"
    return Preflight(verdict, threshold, ranks, missing)


def _without_shared_devices(measured: Sequence[PreflightMeasured]) -> list[PreflightMeasured]:
    """Such ranks slowed each other down, and may have left their own GPUs unmeasured."""
    ranks_on = Counter(result.uuid for result in measured if result.uuid)
    advice = "call torch.cuda.set_device first, or run gpuprof preflight on that host"
    return [
        replace(result, error=f"{ranks_on[result.uuid]} ranks ran on the same GPU, {result.uuid}: {advice}")
        if result.uuid and ranks_on[result.uuid] > 1
        else result
        for result in measured
    ]


def _rounds_at_one_size(measured: list[PreflightMeasured]) -> dict[str, dict[int, list[float]]]:
    """By test and result: the largest size that fitted on every rank."""
    found = {}
    if measured:
        for test in measured[0].rates:
            if sizes := set.intersection(*(set(result.rates.get(test, ())) for result in measured)):
                found[test] = {id(result): result.rates[test][max(sizes, key=int)] for result in measured}
    return found
