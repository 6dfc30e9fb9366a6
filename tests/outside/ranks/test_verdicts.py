"""gpuprof ranks, on real gloo processes, real traces, and simulations of what needs GPUs."""

import numpy as np
import pytest

from gpuprof_auto.rundir.names import Rank
from tests.support import simulated_traces
from tests.support.answers import ranks_of
from tests.support.programs import RunFolder
from tests.support.simulated_logs import SCHEDULE, Log, in_lockstep, jittered, write_ranks
from tests.support.simulated_traces import LAYERS
from tests.support.snippets import GLOO_OPTIONS, GLOO_RANKS

SHAPE = 4, 200


def judge(*paths):
    return ranks_of(*paths)


def slow_ranks(verdict):
    return [(rank.rank, rank.cause) for rank in verdict.ranks if rank.slow]


@pytest.fixture
def forward():
    return jittered(10, SHAPE, seed=1)


@pytest.fixture
def schedule():
    return jittered(1, SHAPE, seed=2)


@pytest.mark.slow
def test_a_delayed_gloo_rank_is_named_at_the_end_of_the_run_by_logs_and_by_traces(project):
    project.write("main.py", GLOO_RANKS)
    run = project.profile(f"{GLOO_OPTIONS} --capture decode:20", "python", "main.py", 3, 80, 1, 20)
    assert "Rank 1 on " in run.stderr and "is slow (host)" in run.stderr
    first, *others = run.json("ranks", expect=1)["ranks"]
    assert (first["rank"], first["cause"], first["cost_ms_per_step"]) == (1, "host", pytest.approx(20, abs=8))
    assert "schedule" in first["evidence"] and not any(rank["slow"] for rank in others)
    assert slow_ranks(judge(*run.directory.glob("id-TP-*"))) == [(1, "host")]


@pytest.mark.parametrize("shows_waits", [True, False])
def test_a_slow_scheduler_is_found_though_all_steps_take_equally_long(
    shows_waits, forward, schedule, tmp_path
):
    schedule[2] += 1.5
    verdict = judge(write_ranks(tmp_path, in_lockstep(forward, schedule, shows_waits=shows_waits)))
    assert slow_ranks(verdict) == [(2, "host")]
    assert verdict.ranks[0].cost_ms_per_step == pytest.approx(1.5, abs=0.1)
    assert verdict.ranks[0].pattern == "constant" and SCHEDULE in verdict.sentences[0]


def test_healthy_is_said_only_where_the_waits_can_be_seen(forward, schedule, tmp_path):
    seen = write_ranks(tmp_path / "seen", in_lockstep(forward, schedule))
    assert RunFolder(seen).json("ranks")["verdict"] == "healthy"
    hidden = write_ranks(tmp_path / "hidden", in_lockstep(forward, schedule, shows_waits=False))
    assert "--capture any:20" in RunFolder(hidden).gpuprof("ranks", expect=3).stdout


def test_three_steps_are_not_enough(forward, schedule, tmp_path):
    schedule[2] += 5
    verdict = judge(write_ranks(tmp_path, in_lockstep(forward[:, :3], schedule[:, :3])))
    assert (verdict.verdict, verdict.ranks[0].rank) == ("not_enough_evidence", 2)


def test_a_rank_with_more_tokens_is_not_a_slow_machine(forward, schedule, tmp_path):
    forward[1] *= 1.25
    logs = in_lockstep(forward, schedule)
    logs[1].columns = {"batch_size": 11}
    assert slow_ranks(judge(write_ranks(tmp_path, logs))) == [(1, "load")]


def test_a_culprit_that_starts_in_mid_run(forward, schedule, tmp_path):
    schedule[3, 140:] += 2
    (first, *_) = judge(write_ranks(tmp_path, in_lockstep(forward, schedule))).ranks
    assert (first.rank, first.pattern, first.since_step) == (3, "since", pytest.approx(141, abs=2))


@pytest.mark.parametrize("turn", [1, 50])
def test_a_rotating_culprit_names_no_rank(turn, forward, schedule, tmp_path):
    steps = np.arange(SHAPE[1])
    schedule[steps // turn % 4, steps] += 3
    verdict = judge(write_ranks(tmp_path, in_lockstep(forward, schedule)))
    assert slow_ranks(verdict) == []
    assert verdict.rotating_cost_ms_per_step == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize(("pause", "words"), [("gc generation 2", "garbage"), ("cpu.wait", "free core")])
def test_pauses_are_given_as_the_reason(pause, words, forward, schedule, tmp_path):
    forward[0, ::10] += 20
    logs = in_lockstep(forward, schedule)
    logs[0].pauses = [(pause, step, 20) for step in range(1, 200, 10)]
    (first, *_) = judge(write_ranks(tmp_path, logs)).ranks
    assert (first.rank, first.pattern) == (0, "intermittent") and words in first.evidence


def test_pipeline_stages_are_not_compared(forward, schedule, tmp_path):
    logs = in_lockstep(forward[:2], schedule[:2]) + in_lockstep(2 * forward[2:], schedule[2:])
    run = write_ranks(tmp_path, logs, lambda n, size: Rank(n, size, tp=n % 2, pp=n // 2))
    assert judge(run).verdict == "healthy"


@pytest.mark.parametrize(("gpu_factor", "found"), [(1, []), (1.15, [(2, "device")])])
def test_replicas_are_compared_at_the_same_load(gpu_factor, found, tmp_path):
    logs = []
    for replica in range(3):
        batch = np.random.default_rng(replica).integers(1, 12 if replica else 30, 400)
        device = jittered(5 + batch, 400, replica) * (gpu_factor if replica == 2 else 1)
        logs.append(Log(np.full(400, 0.3), device, device=device, columns={"batch_size": batch}))
    assert slow_ranks(judge(write_ranks(tmp_path, logs, lambda n, size: Rank(n, size, tp=0, dp=n)))) == found


@pytest.mark.parametrize(("slowed", "found"), [({2}, [(2, "device")]), ({0, 1, 2}, [])])
def test_replicas_that_slow_down_together_are_not_slow_ranks(slowed, found, tmp_path):
    logs = []
    for replica in range(3):
        device = jittered(10, 400, replica)
        device[300:] *= 1.5 if replica in slowed else 1
        logs.append(Log(np.full(400, 0.3), device, device=device))
    assert slow_ranks(judge(write_ranks(tmp_path, logs, lambda n, size: Rank(n, size, tp=0, dp=n)))) == found


def test_nodes_with_their_own_folders_and_clocks_are_one_job(forward, schedule, tmp_path):
    schedule[3] += 2
    for n, log in enumerate(in_lockstep(forward, schedule)):
        log.write(tmp_path / f"node{n // 2}", Rank(n, 4, tp=n), f"node{n // 2}", 10 ** (12 + n // 2))
    verdict = judge(tmp_path / "node0", tmp_path / "node1")
    assert slow_ranks(verdict) == [(3, "host")] and verdict.ranks[0].host == "node1"
    assert "no step log or trace of ranks 2-3" in judge(tmp_path / "node0").sentences[0]


@pytest.mark.parametrize("cause", ["device", "host", "load", None])
def test_traces_tell_the_gpu_from_the_host_from_the_load(cause, tmp_path):
    gpu_factor, schedule_us = np.ones((4, 12)), jittered(300, (4, 12))
    gpu_factor[1] = {"device": 1.12, "load": 1.4}.get(cause, 1)
    schedule_us[1] += 1200 * (cause == "host")
    simulated_traces.write_ranks(
        tmp_path, LAYERS, gpu_factor, schedule_us, slowed=lambda name: cause != "load" or "attention" in name
    )
    verdict = judge(tmp_path)
    assert (verdict.verdict, slow_ranks(verdict)) == (
        ("slow_rank", [(1, cause)]) if cause else ("healthy", [])
    )


@pytest.mark.parametrize(("lag_ms", "found"), [(0.5, []), (5, [(1, "host")])])
def test_a_lag_counts_once_though_every_collective_of_a_host_bound_step_waits_for_it(lag_ms, found, tmp_path):
    kernels = [kernel._replace(us=10, launch_us=1000 * n) for n, kernel in enumerate(2 * LAYERS)]
    schedule_us = jittered(300, (4, 20))
    schedule_us[1] += 1000 * lag_ms
    verdict = judge(simulated_traces.write_ranks(tmp_path, kernels, np.ones((4, 20)), schedule_us))
    assert (verdict.verdict, slow_ranks(verdict)) == ("slow_rank" if found else "healthy", found)
    assert not found or verdict.ranks[0].cost_ms_per_step == pytest.approx(lag_ms, rel=0.15)


def test_rank_7_is_the_first_suspect_of_one_real_training_step(real_traces):
    verdict = RunFolder(real_traces / "kineto/training-8-ranks").json("ranks", expect=3)
    assert [rank["rank"] for rank in verdict["ranks"]][::7] == [7, 1]


def test_nsight_files_are_judged(real_traces):
    verdict = judge(real_traces / "nsys/two-gpus-before.sqlite")
    assert (verdict.verdict, len(verdict.ranks)) == ("healthy", 2)
