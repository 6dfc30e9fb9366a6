"""How often `gpuprof ranks` names the right rank and cause, beside ranking by step time.

The arguments are a folder of real inference traces and, to tune on, a first seed other than the reported one.
"""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.scores import Score, print_scores
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.ranks.compare import judge_ranks
from tests.support import simulated_traces
from tests.support.programs import Project
from tests.support.snippets import GLOO_OPTIONS, GLOO_RANKS

REPORTED_SEED = 1_000_000
REAL_CASES, SIMULATED_CASES = 60, 280
GLOO_STEP_MS = 19  # with its collectives
SLOWDOWNS = (0.10, 0.10, 0.15, 0.25, 0.5)


class Outcome(NamedTuple):
    truth: tuple[int, str] | None  # the rank and the cause
    verdict: str
    named: list[tuple[int, str | None]]
    longest_stepper: int


def hear(path: Path, truth: tuple[int, str] | None) -> Outcome:
    verdict, sources = judge_ranks(Sources([path])), Sources([path])
    activities = list(sources.logs()) or [one for _, traced in sources.traces() for one in traced]
    longest = max(activities, key=lambda activity: np.median(activity.steps.cycle_ns))
    shutil.rmtree(path)
    named = [(rank.rank, rank.cause) for rank in verdict.ranks if rank.slow]
    if named != [truth] * bool(truth) or verdict.verdict == "not_enough_evidence":
        print(f"{path.name}: expected {truth}; {' '.join(verdict.sentences)}", file=sys.stderr)
    return Outcome(truth, verdict.verdict, named, longest.rank.number)


def real_case(project: Project, seed: int) -> Outcome:
    random = np.random.default_rng(seed)
    ranks = int(random.integers(2, 5))
    late = int(random.integers(ranks))
    delay_ms = GLOO_STEP_MS * random.choice(SLOWDOWNS) * (seed % 2)
    run = project.profile(GLOO_OPTIONS, "python", "main.py", ranks, 80, late, delay_ms)
    return hear(run.directory, (late, "host") if delay_ms else None)


def simulated_case(folder: Path, kernels: list[simulated_traces.Kernel], seed: int) -> Outcome:
    """Sound GPUs differ by up to 3%, every step jitters, and one step in twenty has a hiccup on some host."""
    random, step_us = np.random.default_rng(seed), simulated_traces.step_us(kernels)
    ranks, steps = shape = int(random.choice([2, 4, 8])), int(random.integers(10, 31))
    gpu_factor = random.uniform(0.985, 1.015, (ranks, 1)) * random.lognormal(0, 0.01, shape)
    schedule_us = 0.03 * step_us * random.lognormal(0, 0.2, shape)
    schedule_us += step_us * random.random(shape) * (random.random(shape) < 0.05 / ranks)
    truth = (int(random.integers(ranks)), str(random.choice(["device", "host"]))) if seed % 2 else None
    slowdown = random.choice(SLOWDOWNS)
    if truth and truth[1] == "device":
        gpu_factor[truth[0]] *= 1 + slowdown
    elif truth:
        schedule_us[truth[0]] += slowdown * step_us
    path = folder / f"seed-{seed}-{ranks}x{steps}"
    return hear(simulated_traces.write_ranks(path, kernels, gpu_factor, schedule_us, seed), truth)


def scores(name: str, outcomes: list[Outcome]) -> Iterator[Score]:
    slowed, healthy = [o for o in outcomes if o.truth], [o for o in outcomes if not o.truth]
    yield Score(f"{name}: the right rank and cause", [o.named == [o.truth] for o in slowed], at_least=0.98)
    yield Score(f"{name}: the right rank by step time", [o.longest_stepper == o.truth[0] for o in slowed])
    yield Score(f"{name}: false alarms", [bool(o.named) for o in healthy], at_most=0.01)
    yield Score(f"{name}: healthy, and called so", [o.verdict == "healthy" for o in healthy])


if __name__ == "__main__":
    first = int(sys.argv[2]) if sys.argv[2:] else REPORTED_SEED
    traces = sorted(Path(sys.argv[1]).glob("*.json.gz"))  # that of a graph's capture has no step to copy
    models = [simulated_traces.kernels_of(path) for path in traces if "-capture" not in path.name]
    with tempfile.TemporaryDirectory() as name:
        (project := Project(Path(name))).write("main.py", GLOO_RANKS)
        simulated = [
            simulated_case(project.path, models[case // 2 % len(models)], first + case)
            for case in range(SIMULATED_CASES)
        ]
        real = [real_case(project, first + case) for case in range(REAL_CASES)]
    sys.exit(not print_scores([*scores("Real gloo ranks", real), *scores("Simulated GPUs", simulated)]))
