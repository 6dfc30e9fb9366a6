"""The report on GPUs that run behind their hosts, in the modes that production uses."""

from collections import defaultdict
from dataclasses import replace

import pytest

from benchmarks import gpu_accuracy
from tests.support.answers import report_of
from tests.support.gpu_double import gpu_double
from tests.support.gpu_double.server import LOOPS, OVERLAP, SYNC, Batch
from tests.support.gpu_double.simulated import simulate

PREFILL = Batch(100, stage="prefill", size=1, tokens=2000)
TWO_PROCESSES = """
    from pathlib import Path
    from tests.support.gpu_double.server import Batch, Server
    from tests.support.gpu_double.timeline import SharedTimeline

    rank = int(os.fork() == 0)
    gpu.__init__(SharedTimeline(2, rank, Path()), rank)
    batches = [Batch(30)] * 20 + [Batch(30, delays={(1, "forward"): 800})] + [Batch(30)] * 20
    for _ in Server(gpu, batches, sys.argv[1]).serve():
        pass
    if rank == 0:
        os.wait()
"""


def report_on(run, *scenario, **keywords):
    simulate(run, *scenario, **keywords)
    return report_of(run)


@pytest.mark.parametrize("loop", [SYNC, OVERLAP])
def test_the_rank_that_loses_time_in_its_forward_is_blamed_in_real_processes(project, loop, request):
    project.write("main.py", gpu_double(), TWO_PROCESSES)
    probes = request.config.rootpath / "tests/support/gpu_double/probes.toml"
    stalls = project.profile(f"--probes {probes}", "python", "main.py", loop).json("report")["stalls"]
    long = [(s["step"], s["rank"], s["waited_for"]) for s in stalls if s["duration_ms"] > 600]
    assert long == [(21, 0, 1), (21, 1, None)]


def test_a_prefill_in_an_overlapped_loop_is_not_decode_time(tmp_path):
    report = report_on(tmp_path, [([Batch(10, size=32, tokens=32)] * 25 + [PREFILL]) * 8], OVERLAP)
    assert report.stages["decode"].tokens_per_s == pytest.approx(3200, rel=0.005)
    assert [stall.cause for stall in report.stalls] == ["prefill"] * 7


def test_tokens_are_those_accepted(tmp_path):
    decode = report_on(tmp_path, [[Batch(10, tokens=32, produced=20)] * 50], OVERLAP).stages["decode"]
    assert (decode.tokens_per_s, decode.acceptance_rate) == (pytest.approx(2000, rel=0.005), 0.5)


def test_a_server_that_only_prefills_counts_its_host(tmp_path):
    report = report_on(tmp_path, [[replace(PREFILL, kernels=20, launches=0.1, schedule=20)] * 50], SYNC)
    assert report.stages["prefill"].tokens_per_s == pytest.approx(50_000, rel=0.02)
    assert report.findings[0].sentence.startswith("Prefill is host-bound")


def test_replicas_are_not_drained_for_a_host_that_is_slow_before_its_replay(tmp_path):
    usual, late = ([Batch(10, launches=ms, is_graph=True)] * 100 for ms in (3, 6))
    ranks = report_on(tmp_path, [late, usual, usual], are_replicas=True).ranks.ranks
    assert [(rank.rank, rank.cause) for rank in ranks if rank.slow] == [(0, None)]


def test_a_slow_gpu_that_shows_only_under_load_is_not_called_a_slow_host(tmp_path):
    light, heavy = (Batch(ms, launches=24, schedule=60, size=size) for ms, size in ((17.5, 8), (30, 64)))
    work = [[light] * 120 + [heavy] * 40] * 3
    ranks = report_on(tmp_path, work, SYNC, [1.37, 1, 1], are_replicas=True).ranks.ranks
    assert [(rank.rank, rank.cause) for rank in ranks if rank.slow] == [(0, None)]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_replica_with_a_slow_gpu_is_named(tmp_path, loop):
    ranks = report_on(tmp_path, [[Batch(10)] * 100] * 3, loop, [1, 1.2, 1], are_replicas=True).ranks.ranks
    assert [(rank.rank, rank.cause) for rank in ranks if rank.slow] == [(1, "device")]


def test_scenarios_drawn_at_random():
    answers = defaultdict(list)
    for seed in range(24, 30):
        gpu_accuracy.run_once(seed, answers)
    assert [score.case for score in gpu_accuracy.scores(answers) if not score.is_met] == []


def test_a_replica_with_a_slow_host_is_not_drained_for_the_backlog_after_its_prefills():
    gpu_accuracy.run_once(1_000_062, answers := defaultdict(list))
    assert answers["drained"] == [False]


def test_the_gap_after_every_eighth_steps_sync_is_one_condition(tmp_path):
    batches = [Batch(5, launches=0.2, schedule=5, is_graph=True)] * 160
    batches[80] = replace(batches[80], delays={(0, "schedule"): 20})
    report = report_on(tmp_path, [batches], "backlog")
    assert [stall.step for stall in report.stalls] == [81]
    assert [one.share_of_steps for one in report.conditions] == [pytest.approx(1 / 8, abs=0.015)]
