"""gpuprof ranks, on traces of the GPU double."""

import json
from dataclasses import replace

import numpy as np
import pytest

from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.ranks.comparable import replica_steps
from tests.support import simulated_traces
from tests.support.answers import ranks_of
from tests.support.gpu_double import ROOT
from tests.support.gpu_double.server import ALL_REDUCE, BACKLOG, GEMM, OVERLAP
from tests.support.simulated_traces import LAYERS
from tests.support.traced_jobs import ENDS_OF_REPLAYS, FUSED, LOSSES, REPLAYS, UNKNOWN, Job

QUICK = Job(steps=12, layers=3)

TWO_RANKS = f"""
    import multiprocessing, sys
    from pathlib import Path
    sys.path.append({str(ROOT)!r})

    def serve(rank):
        from tests.support.gpu_double.cuda import Gpu
        from tests.support.gpu_double.in_torch import install
        from tests.support.gpu_double.server import Batch, Server
        from tests.support.gpu_double.timeline import SharedTimeline

        gpu = install(gpu=Gpu(SharedTimeline(2, rank, Path()), rank))
        gpu.starts_early = True
        batches = [Batch(100, is_graph=True)] * 14
        for _ in Server(gpu, batches, slowness=1 + 0.4 * rank, exchange="moe_shuffle_kernel").serve():
            pass

    ranks = [multiprocessing.Process(target=serve, args=[rank]) for rank in range(2)]
    for rank in ranks: rank.start()
    for rank in ranks: rank.join()
"""


def judge(folder):
    return ranks_of(folder)


def slow_ranks(verdict):
    return [(rank.rank, rank.cause) for rank in verdict.ranks if rank.slow]


def edit(folder, rank, change):
    path = folder / f"id-TP-{rank}-DECODE.trace.json"
    document = json.loads(path.read_text())
    for event in document["traceEvents"]:
        change(event)
    path.write_text(json.dumps(document))


@pytest.mark.slow
def test_two_processes_from_the_hooks_to_the_sentence(project):
    project.write("main.py", TWO_RANKS)
    probes = ROOT / "tests/support/gpu_double/probes.toml"
    run = project.profile(f"--probes {probes} --capture decode:10:start_step=3")
    first, second, *_ = run.gpuprof("ranks", expect=1).stdout.splitlines()
    assert first.startswith("Rank 1 on ") and "is slow (device)" in first and "(40%)" in first
    assert second.startswith("Drain that GPU")


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("last_exchange", [ALL_REDUCE, None])
@pytest.mark.parametrize("exchange", [*UNKNOWN, *FUSED])
@pytest.mark.parametrize("cause", ["host", "device"])
def test_a_wait_is_found_whatever_its_name(cause, exchange, last_exchange, noise, tmp_path):
    job = replace(QUICK, cause=cause, exchange=exchange, last_exchange=last_exchange, noise=noise)
    assert slow_ranks(judge(job.write(tmp_path))) == [(1, cause)]


def test_a_wait_with_the_name_of_a_matmul_that_also_runs_convicts_no_gpu(tmp_path):
    job = replace(QUICK, cause="host", exchange=GEMM, last_exchange=ALL_REDUCE)
    assert slow_ranks(judge(job.write(tmp_path))) == [(1, "host")]


@pytest.mark.parametrize("seed", range(10))
def test_jobs_drawn_at_random(seed, tmp_path):
    job = replace(Job.drawn(seed), ranks=3, slow_rank=2, layers=3, slowdown=0.25, loss=None)
    assert slow_ranks(judge(job.write(tmp_path))) == job.truth


@pytest.mark.parametrize("exchange", [ALL_REDUCE, UNKNOWN[0]])
@pytest.mark.parametrize("loss", LOSSES)
def test_lost_kernels_do_not_convict_the_peer(loss, exchange, tmp_path):
    verdict = judge(replace(QUICK, is_graph=True, loss=loss, exchange=exchange, noise=0).write(tmp_path))
    # Between ranks that are exactly alike, nothing shows that a kernel of unknown name is a wait.
    if loss in (REPLAYS, ENDS_OF_REPLAYS) or exchange in UNKNOWN:
        assert verdict.verdict == "not_enough_evidence" and "lost" in verdict.sentences[0]
    else:
        assert verdict.verdict == "healthy"


@pytest.mark.parametrize("kept", [0, 0.7])
def test_losses_that_no_launch_shows_do_not_convict_the_peer(kept, tmp_path):
    random = np.random.default_rng(0)

    def hide(event):
        if event["cat"] == "cuda_runtime" or (event["cat"] == "kernel" and random.random() >= kept):
            event["cat"] = "hidden"

    edit(replace(QUICK, exchange=UNKNOWN[-1]).write(tmp_path), 0, hide)
    assert "do not pair off" in judge(tmp_path).sentences[0]


def test_a_gpu_is_neither_convicted_nor_cleared_on_unknown_kernels(tmp_path):
    for name, known_us in (("some", 900), ("none", 1)):
        kernels = [k._replace(name="mystery") if "attention" in k.name else k for k in LAYERS]
        kernels = [k._replace(us=known_us) if "gemm" in k.name else k for k in kernels]
        factor = np.tile([[1], [1.4]], 12)
        simulated_traces.write_ranks(
            tmp_path / name, kernels, factor, np.full((2, 12), 300), slowed="mystery".__eq__
        )
        verdict = judge(tmp_path / name)
        assert verdict.verdict == "not_enough_evidence" and "known to be compute" in verdict.sentences[0]


def test_a_host_that_fell_behind_once_in_an_overlapped_loop_is_not_slow(tmp_path):
    job = replace(QUICK, steps=20, loop=OVERLAP, launches=12, noise=0, head_start=4)
    verdict = judge(job.write(tmp_path))
    assert slow_ranks(verdict) == [] and "runs behind" in verdict.sentences[0]


def test_a_host_that_is_late_only_after_each_sync_is_named(tmp_path):
    job = replace(QUICK, steps=20, loop=BACKLOG, is_graph=True, launches=0.2, cause="host", slowdown=0.1)
    verdict = judge(job.write(tmp_path))
    assert slow_ranks(verdict) == [(1, "host")] and verdict.ranks[0].pattern == "intermittent"


def test_a_rank_whose_peer_has_no_requests_has_more_load(tmp_path):
    def make_idle(event):
        event["name"] = event["name"].replace("DECODE bs=32", "IDLE bs=0")

    edit(replace(QUICK, cause="device").write(tmp_path), 0, make_idle)
    assert slow_ranks(judge(tmp_path)) == [(1, "load")]


def test_data_parallel_ranks_with_batches_of_unknown_size_convict_no_gpu(tmp_path):
    replace(QUICK, cause="device").write(tmp_path)
    for rank in range(2):
        edit(tmp_path, rank, lambda event: event.update(name=event["name"].replace(" bs=32", "")))
        path = tmp_path / f"id-TP-{rank}-DECODE.trace.json"
        path.rename(tmp_path / f"id-TP-{rank}-DP-{rank}-DECODE.trace.json")
    assert "give no sizes" in judge(tmp_path).sentences[0]


def test_a_replica_is_timed_by_the_known_compute_of_its_whole_steps(tmp_path):
    replace(QUICK, noise=0, cause="host", is_graph=True, loss="scattered").write(tmp_path)
    steps = replica_steps(next(Sources([tmp_path]).traces())[1])
    assert steps.device_ns.tolist() == pytest.approx([0.95 * 8e6 + 10_000] * 11, rel=1e-4)
