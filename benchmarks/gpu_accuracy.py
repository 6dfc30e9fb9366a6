"""The report's answers from step logs alone, on the GPU double, against what the double knows.

The arguments, to tune on, are a first seed other than the reported one, and a number of runs.
"""

import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.scores import Score, print_scores
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.history.coverage import select_period
from gpuprof_auto.outside.report.build import Report, build_report
from tests.support.gpu_double.server import LOOPS, Batch, Server
from tests.support.gpu_double.simulated import simulate

REPORTED_SEED, RUNS, STEPS = 3_000_000, 500, 160
CLEAR_STALL, NO_STALL = 2, 1.5  # times the same step without the injected delays

Answers = defaultdict[str, list[bool]]
Injected = dict[int, tuple[str, int]]  # the cause and the rank, by step number


def draw_batches(random: np.random.Generator) -> list[Batch]:
    """The load changes now and then. Some servers speculate, and some also prefill."""
    is_graph, drafts, prefills = random.random() < 0.5, random.choice([0, 3]), random.random() < 0.5
    kernels = np.exp(random.uniform(np.log(4), np.log(30)))
    launches = random.uniform(0.1, 0.5) if is_graph else np.exp(random.uniform(np.log(1.5), np.log(30)))
    schedule = np.exp(random.uniform(np.log(0.2), np.log(8)))
    sizes = np.repeat(random.integers(16, 64, 4), STEPS // 4)
    batches = []
    for number, size in enumerate(sizes.tolist(), 1):
        own = np.array([kernels * (0.8 + size / 200), launches, schedule]) * random.lognormal(0, 0.02, 3)
        batch = Batch(*own, size=size, tokens=size * (1 + drafts), is_graph=is_graph)
        if prefills and number % 20 == 10:
            batch = Batch(8 * own[0] + 2 * launches, max(launches, 2), own[2], "prefill", 1, 2000)
        elif drafts:
            batch.produced = size + random.binomial(size * drafts, 0.5)
        batches.append(batch)
    return batches


def inject(random: np.random.Generator, batches: list[Batch], ranks: int) -> tuple[list[Batch], Injected]:
    batches, injected = list(batches), {}
    for number in (35, 75, 115, 155):
        batch, rank = batches[number - 1], int(random.integers(ranks))
        ms = (batch.kernels + batch.launches + batch.schedule) * np.exp(random.uniform(0.5, 3.5))
        if (place := random.choice(["gc", "schedule", "forward"])) == "gc":
            batches[number - 1] = replace(batch, collects=rank, collection=ms)
        else:
            batches[number - 1] = replace(batch, delays={(rank, place): ms})
        injected[number] = "gc" if place == "gc" else "unknown", rank
    return batches, injected


def report_on(*scenario: object, **keywords: object) -> tuple[Report, list[Server]]:
    with tempfile.TemporaryDirectory() as folder:
        servers = simulate(Path(folder), *scenario, **keywords)
        return build_report(select_period(Sources([Path(folder)])))[0], servers


def judge_figures(report: Report, server: Server, answers: Answers) -> None:
    decodes = [step for step in server.truth() if step[0].stage == "decode"]
    own_ms, cycle_ms, busy_ms = np.array([step[1:] for step in decodes]).T
    tokens = sum(batch.produced or batch.tokens for batch, *_ in decodes)
    stage = report.stages["decode"]
    answers["tokens"].append(abs(stage.tokens_per_s * cycle_ms.sum() / 1e3 / tokens - 1) <= 0.02)
    answers["p50"].append(abs(stage.p50_ms / np.median([server.first_step_ms(), *own_ms]) - 1) <= 0.02)
    if not 0.1 <= (idle := 1 - busy_ms.sum() / cycle_ms.sum()) <= 0.3:
        answers["host_bound"].append((idle > 0.3) == any(f.kind == "host_bound" for f in report.findings))


def judge_stalls(report: Report, slowness: np.ndarray, injected: Injected, answers: Answers) -> None:
    """`slowness` is by step number. A delay that the GPU's backlog hides is no stall."""
    began = [stall for stall in report.stalls if stall.waited_for is None and stall.cause != "prefill"]
    for number in np.flatnonzero(slowness >= CLEAR_STALL).tolist():
        found = [(stall.cause, stall.rank) for stall in began if stall.step == number]
        answers["F1"] += [True] * 2 if found else [False]
        answers["cause"].append(found == [injected.get(number)])
    answers["F1"] += [False for number in {stall.step for stall in began} if slowness[number] < NO_STALL]


def run_once(seed: int, answers: Answers) -> None:
    random = np.random.default_rng(seed)
    loop, ranks, batches = random.choice(LOOPS), random.choice([1, 1, 2, 2, 4, 8]), draw_batches(random)
    speeds = random.uniform(0.99, 1.01, ranks).tolist()
    report, calm = report_on([batches] * ranks, loop, speeds)
    judge_figures(report, calm[0], answers)
    judge_stalls(report, np.ones(STEPS + 1), {}, answers)
    reports, (*_, cycle_ms, busy_ms) = [report], np.array([step[1:] for step in calm[0].truth()]).sum(axis=0)
    is_gpu_bound = busy_ms > 0.9 * cycle_ms  # else a slow GPU may cost nothing

    troubled, injected = inject(random, batches, ranks)
    report, servers = report_on([troubled] * ranks, loop, speeds)
    with_ms, without_ms = (np.array([step[2] for step in own[0].truth()]) for own in (servers, calm))
    judge_stalls(report, np.r_[1, 1, with_ms / without_ms], injected, answers)
    reports.append(report)

    ranks, factor, has_slow_gpu = max(ranks, 2), random.uniform(1.1, 1.5), random.random() < 0.5
    slow_host = [replace(b, launches=b.launches * factor, schedule=b.schedule * factor) for b in batches]
    speeds = [factor if has_slow_gpu else 1, *random.uniform(0.99, 1.01, ranks - 1)]
    work = [batches if has_slow_gpu else slow_host] + [batches] * (ranks - 1)
    report, _ = report_on(work, loop, speeds, are_replicas=random.random() < 0.5)
    named = [(rank.rank, rank.cause) for rank in report.ranks.ranks if rank.slow]
    answers["named"] += [named in ([(0, None)], [(0, "device" if has_slow_gpu else "host")])] * bool(named)
    answers["cleared"].append(has_slow_gpu and report.ranks.verdict == "healthy" and is_gpu_bound)
    drained = [rank for rank, cause in named if cause == "device" and not (has_slow_gpu and rank == 0)]
    drained += [rank for one in reports if one.ranks for rank in one.ranks.ranks if rank.cause == "device"]
    answers["drained"].append(bool(drained))


def scores(answers: Answers) -> list[Score]:
    return [
        Score("Tokens/s within 2%", answers["tokens"], at_least=1),
        Score("Step p50 within 2%", answers["p50"], at_least=1),
        Score("Stalls: F1", answers["F1"], at_least=0.98),
        Score("Stalls: the right cause and rank", answers["cause"], at_least=0.95),
        Score("Host-bound or not", answers["host_bound"], at_least=0.95),
        Score("A rank that the logs call slow is, for that cause", answers["named"], at_least=0.98),
        Score("A slow GPU that costs time is called healthy", answers["cleared"], at_most=0),
        Score("Advice to drain a sound GPU", answers["drained"], at_most=0),
    ]


if __name__ == "__main__":
    first, runs = map(int, sys.argv[1:] or (REPORTED_SEED, RUNS))
    answers: Answers = defaultdict(list)
    for seed in range(first, first + runs):
        known = {question: len(given) for question, given in answers.items()}
        run_once(seed, answers)
        for question, given in answers.items():
            if (question in ("cleared", "drained")) in given[known.get(question, 0) :]:
                print(f"seed {seed} is wrong on {question}", file=sys.stderr)
    sys.exit(not print_scores(scores(answers)))
