"""Stalls and their causes: injected into a real program, and simulated where times must be exact."""

import re
import shutil

import numpy as np
import pytest

from gpuprof_auto.rundir.step_log import CAPTURE_STOP
from tests.support.answers import report_of
from tests.support.simulated_logs import SCHEDULE, Log, in_lockstep, jittered, write_ranks
from tests.support.snippets import GLOO_RANKS

STALLING = """
    import gc, os, subprocess, sys, time, torch

    garbage = [[n] for n in range(2_000_000)]
    gc.disable()

    def wait_for_the_tokenizer():
        time.sleep(0.6)

    def beside_rivals():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(4)]
        began = time.thread_time()
        while time.thread_time() - began < 0.1:
            pass
        for rival in rivals:
            rival.kill()

    def step(input_ids, trouble):
        time.sleep(0.01)
        trouble()

    troubles = {
        20: gc.collect,
        30: lambda: torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)),
        40: wait_for_the_tokenizer,
        60: lambda: [torch.ones(1) for _ in range(5000)],  # much for a capture to record and write
        70: beside_rivals,
    }
    torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))  # the first call is mostly imports
    for number in range(1, 81):
        if number == 50:
            gc.collect()
        step(torch.ones(2, 1), troubles.get(number, int))
"""


def stalls_of(run):
    return report_of(run).stalls


def causes_of(run):
    return [(stall.rank, stall.step, stall.cause) for stall in stalls_of(run)]


@pytest.mark.slow
def test_real_stalls_get_their_causes(project):
    project.write("main.py", STALLING)
    run = project.profile("--step-function __main__:step=decode --capture decode:1:start_step=60")
    stalls = {stall["step"]: stall for stall in run.json("report")["stalls"]}
    assert [stalls[step]["cause"] for step in (20, 30, 40, 50, 70)] == [
        "gc",
        "compile",
        "unknown",
        "gc",
        "cpu_starved",
    ]
    assert "capture" in {stalls[step]["cause"] for step in (60, 61) if step in stalls}
    assert "wait_for_the_tokenizer" in stalls[40]["stack"].splitlines()[0]
    assert (stalls[20]["between_steps"], stalls[50]["between_steps"]) == (False, True)
    line = r"\d\d:\d\d:\d\d, step [25]0, rank 0: [\d.]+ m?s against [\d.]+ ms expected; generation-2 GC"
    assert re.search(rf"{line} \(the longest of 2", run.gpuprof("report").stdout)


@pytest.mark.parametrize("seed", range(5))
def test_a_large_step_is_no_stall_and_a_doubled_small_one_is(seed, tmp_path):
    random = np.random.default_rng(seed)
    batch = random.integers(1, 128, 3000)
    context = batch * random.integers(100, 4000, 3000)
    forward = jittered(4 + 0.1 * batch + context / 20_000, 3000, seed)
    doubled = np.sort(random.choice(np.arange(1, 3000), 30, replace=False))
    forward[doubled] *= 2
    Log(forward, columns={"batch_size": batch, "context": context}).write(tmp_path)
    assert causes_of(tmp_path) == [(0, row + 1, "unknown") for row in doubled]


def test_idle_time_and_a_paused_memory_saver_are_no_stalls(tmp_path):
    schedule, follows_idle = np.full(100, 0.5), np.arange(100) == 19
    schedule[[19, 39, 59]] = 500
    asleep = [("memory_saver.pause", 40, 500), ("memory_saver.resume", 40, 10)]
    Log(jittered(10, 100), schedule, columns={"follows_idle": follows_idle}, spans=asleep).write(tmp_path)
    (stall,) = stalls_of(tmp_path)
    assert (stall.step, stall.between_steps, stall.detail) == (60, True, f"cause unknown, in {SCHEDULE}")
    assert (stall.duration_ms, stall.expected_ms) == pytest.approx((510, 10.5), abs=0.5)


@pytest.mark.parametrize(("prefill_batch", "found"), [(1, [(0, 31, "prefill"), (0, 61, "prefill")]), (8, [])])
def test_a_prefill_stalls_only_requests_that_were_already_decoding(prefill_batch, found, tmp_path):
    is_prefill = np.isin(np.arange(1, 101), (30, 60))
    columns = {"batch_size": np.where(is_prefill, prefill_batch, 8), "tokens": np.where(is_prefill, 4000, 8)}
    stage = np.where(is_prefill, "prefill", "decode")
    Log(np.where(is_prefill, 200, 10), stage=stage, columns=columns).write(tmp_path)
    assert causes_of(tmp_path) == found


def test_a_long_mixed_step_is_a_prefill_stall(tmp_path):
    is_mixed = np.arange(1, 41) == 30
    Log(np.where(is_mixed, 90, 10), stage=np.where(is_mixed, "mixed", "decode")).write(tmp_path)
    assert causes_of(tmp_path) == [(0, 30, "prefill")]


@pytest.mark.parametrize("shows_waits", [True, False])
def test_a_rank_that_only_waited_points_to_the_culprit(shows_waits, tmp_path):
    forward, schedule = jittered(10, (3, 100)), jittered(1, (3, 100))
    forward[2, 49] += 400
    schedule[0, 69] += 300
    logs = in_lockstep(forward, schedule, shows_waits=shows_waits)
    logs[2].pauses = [("gc generation 2", 50, 400)]
    assert [(s.step, s.rank, s.cause, s.waited_for) for s in stalls_of(write_ranks(tmp_path, logs))] == [
        (50, 0, "waiting", 2),
        (50, 1, "waiting", 2),
        (50, 2, "gc", None),
        (70, 0, "unknown", None),
        (70, 1, "waiting", 0),
        (70, 2, "waiting", 0),
    ]


def test_a_host_that_waits_for_a_long_gpu_step_has_not_stalled(tmp_path):
    is_large = np.arange(200) % 10 == 0
    device = np.where(is_large, 80.0, 10)
    columns = {"batch_size": np.where(is_large, 200, 8)}
    Log(np.full(200, 0.3), np.roll(device, 1), device=device, columns=columns).write(tmp_path)
    assert causes_of(tmp_path) == []


def test_a_chunked_prompt_is_one_stall_and_a_starved_run_one_condition(real_traces, tmp_path):
    shutil.unpack_archive(real_traces / "runs/sglang-mixed-traffic.tar.gz", tmp_path, filter="data")
    report = report_of(tmp_path / "sglang-mixed-traffic")
    longest = max(report.stalls, key=lambda stall: stall.duration_ms)
    assert (longest.cause, longest.duration_ms) == ("prefill", pytest.approx(3873, rel=0.02))
    assert sum(longest.parts_ms.values()) == pytest.approx(longest.duration_ms - longest.expected_ms, abs=0.1)
    assert [condition.cause for condition in report.conditions] == ["cpu_starved"]
    assert len(report.stalls) < 150


def test_what_delays_most_steps_is_said_once_and_a_far_worse_step_is_still_a_stall(tmp_path):
    forward, collecting = np.full(300, 10.0), range(2, 300, 3)
    forward[np.array(collecting) - 1] += 15
    forward[199] += 900
    pauses = [("gc generation 1", step, forward[step - 1] - 10) for step in collecting]
    report = report_of(Log(forward, pauses=pauses).write(tmp_path))
    assert [(one.cause, one.share_of_steps, round(one.lost_ms)) for one in report.conditions] == [
        ("gc", 0.33, 99 * 15)
    ]
    assert [(stall.step, stall.cause) for stall in report.stalls] == [(200, "gc")]
    assert "33% of the steps" in report.findings[0].sentence


@pytest.mark.slow
def test_a_rank_that_was_stopped_once_is_named_by_every_command(project):
    stop_once = """
        import signal, subprocess
        usual, count = step, iter(range(1, 1000))

        def step_or_stop(input_ids):
            if next(count) == 30 and dist.get_rank() == 1:
                subprocess.Popen(["sh", "-c", f"sleep 4; kill -CONT {os.getpid()}"])
                os.kill(os.getpid(), signal.SIGSTOP)
            usual(input_ids)

        step = step_or_stop
    """
    definitions, start = GLOO_RANKS.split('    os.environ["GLOO')
    project.write("main.py", definitions, stop_once, f'    os.environ["GLOO{start}')
    options = "--step-function __main__:step_or_stop=decode --span __main__:schedule"
    run = project.profile(options, "python", "main.py", "2", "80", "0", "0")
    verdict, report = run.json("ranks", expect=1), run.json("report")
    assert [(r["rank"], r["pattern"]) for r in verdict["ranks"] if r["slow"]] == [(1, "rare")]
    assert "stopped" in verdict["sentences"][0] and "rotates" not in " ".join(verdict["sentences"])
    long = [(s["rank"], s["cause"], s["waited_for"]) for s in report["stalls"] if s["duration_ms"] > 3000]
    assert long == [(0, "waiting", 1), (1, "stopped", None)] and report["ranks"].items() <= verdict.items()


def test_a_rank_that_waits_for_anothers_capture_is_stalled_by_us(tmp_path):
    forward = np.full((2, 100), 10.0)
    forward[1, 49] += 500
    logs = in_lockstep(forward, np.full((2, 100), 0.5))
    logs[1].pauses = [(CAPTURE_STOP, 50, 500)]
    assert causes_of(write_ranks(tmp_path, logs)) == [(0, 50, "capture"), (1, 50, "capture")]
