"""status, capture and stop, on programs that keep running."""

import json
import os
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpuprof_auto.outside.finish.publish import Publisher
from gpuprof_auto.outside.runs.processes import read_processes
from gpuprof_auto.rundir.layout import RunDirectory
from tests.support.programs import RunFolder, Trace, clean_environment, eventually

STEPS = "--step-function __main__:step --span __main__:part"
# Files in the working folder steer it.
SERVER = """
    import os, select, sys, time, torch

    def part():
        while os.path.exists("hang"):
            time.sleep(0.01)
        time.sleep(0.01)

    def step(input_ids, rank=0):
        part()
        if os.path.exists(f"spike-{rank}"):
            os.remove(f"spike-{rank}")
            time.sleep(1)
        input_ids.sin()
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(input_ids[0])

    def serve(rank=0):
        while True:
            for length in [4] + [1] * 30:
                step(torch.zeros(2, length, dtype=torch.long), rank)
            if select.select([0], [], [], 0)[0]:
                return
"""
ALONE = "serve(); print('served')"
TWO_RANKS = """
    rank = int(os.fork() == 0)
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    serve(rank)
"""


def steps_by_rank(run, request):
    captures = [c for c in run.manifest["captures"] if c["request"] == request]
    return [[step["number"] for step in capture["steps"]] for capture in captures]


@pytest.mark.slow
def test_status_shows_the_rates_and_where_a_hang_is(project):
    project.write("main.py", SERVER, ALONE)
    with project.serving(f"{STEPS} --capture mixed:3") as run:
        run.wait_for_steps()
        eventually(lambda: run.status()[0]["step"] > 31)
        hang = project.write("hang")
        rank = eventually(
            lambda: (r := run.status()[0])["open_spans"] and r["open_spans"][-1]["age_s"] > 1 and r
        )
        assert [span["name"].split()[0] for span in rank["open_spans"]] == ["step", "step", "part"]
        assert (rank["alive"], rank["armed_windows"]) == (True, ["mixed:3"])
        assert rank["steps_per_s"] > 0 and rank["p50_ms"] >= 10 and rank["stage_mix"]["decode"] > 0.9
        assert f"open: step {rank['step']} (" in run.gpuprof("status").stdout
        hang.unlink()
        with ThreadPoolExecutor() as pool:
            watching = pool.submit(run.gpuprof, "status", "--watch")
            run.end()
        assert ": ended, step" in watching.result().stdout
    assert [(rank["alive"], rank["open_spans"]) for rank in run.status()] == [(False, [])]
    assert "no worker" in run.gpuprof("capture", "decode:1", expect=2).stderr


@pytest.mark.slow
def test_live_captures_take_their_own_options_and_can_be_stopped(project):
    project.write("main.py", SERVER, ALONE)
    with project.serving(STEPS) as run:
        run.wait_for_steps()
        for options in ([], ["--light"]):
            printed = run.gpuprof("capture", "prefill:1,decode:3", "--profile-id=same", *options).stdout
            traces = [Trace(Path(line)) for line in printed.splitlines()]
            assert [len(trace.steps) for trace in traces] == [1, 3]
            assert ("aten::sin" in traces[1].names("cpu_op")) == (not options)
        assert len(run.trace_names) == 4

        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(run.gpuprof, "capture", "any:9999", expect=3)
            eventually(lambda: list(run.directory.glob("processes/*/recording")))
            assert (
                "any:9999 is still waiting for its steps" in run.gpuprof("capture", "any:1", expect=2).stderr
            )
            assert "stopped" in run.gpuprof("stop").stderr
        assert "any:9999 got too few steps: it was stopped" in waiting.result().stderr
        assert Trace(Path(waiting.result().stdout.strip())).steps
        assert "no capture is running or waiting" in run.gpuprof("stop").stderr

        assert "never started" in run.gpuprof("capture", "mixed:1", "--timeout=0.5", expect=3).stderr
        assert "WINDOWS" in run.gpuprof("capture", "decod:5", expect=2).stderr
        for path in (run.directory, run.directory / "processes" / "control.jsonl"):
            assert stat.S_IMODE(path.stat().st_mode) & 0o77 == 0
        ended = run.end()
    assert (ended.returncode, ended.stdout, ended.warnings) == (0, "served\n", [])


def test_garbage_in_the_control_file_is_skipped(project):
    project.write("main.py", SERVER, ALONE)
    with project.serving(STEPS) as run:
        run.wait_for_steps()
        garbage = (
            b'\xff\0[[[\n{"message": "Arm", "id": 1}\n{"message": "Stop", "id": []}\n' + b"[" * 2_000_000
        )
        (run.directory / "processes" / "control.jsonl").write_bytes(garbage)
        assert len(Trace(Path(run.gpuprof("capture", "decode:2").stdout.strip())).steps) == 2
        ended = run.end()
    assert (ended.returncode, ended.warnings) == (0, ["bad-control"])


@pytest.mark.slow
def test_two_ranks_capture_the_same_steps_and_a_frozen_one_is_named(project):
    project.write("main.py", SERVER, TWO_RANKS)
    with project.serving(STEPS, GLOO_SOCKET_IFNAME="lo") as run:
        ranks = run.wait_for_steps(2)
        for name in ("first", "second"):
            files = run.gpuprof("capture", "decode:4", f"--profile-id={name}").stdout.splitlines()
            assert Path(files[-1]).name == f"merged-{name}-DECODE.trace.json.gz"
            assert len(Trace(Path(files[-1])).steps) == 8
            assert steps_by_rank(run, name)[0] == steps_by_rank(run, name)[1]
        assert run.gpuprof("capture", "any:1", "--ranks=1").stdout.endswith("-TP-1.trace.json.gz\n")

        os.kill(ranks[1]["pid"], signal.SIGSTOP)
        assert "rank 1 is stopped by a signal" in run.gpuprof("status").stdout
        assert "rank 1 did not answer" in run.gpuprof("capture", "any:1", "--timeout=0.1", expect=3).stderr
        os.kill(ranks[1]["pid"], signal.SIGCONT)
        eventually(lambda: not any(rank["armed_windows"] for rank in run.status()))


@pytest.mark.parametrize(("ending", "ranks"), [(ALONE, 1), (TWO_RANKS, 2)], ids=["alone", "two ranks"])
@pytest.mark.slow
def test_a_slow_step_fires_its_window_on_the_whole_group(project, ending, ranks):
    project.write("main.py", SERVER, ending)
    with project.serving(f"{STEPS} --capture any:3:slower=40x", GLOO_SOCKET_IFNAME="lo") as run:
        run.wait_for_steps(ranks)
        eventually(lambda: run.status()[0]["step"] > 300)  # so that prefill has an expected time too
        assert run.trace_names == []
        project.write(f"spike-{ranks - 1}")
        eventually(lambda: len(run.manifest["captures"]) == ranks)
        steps = run.step_logs[0].steps
        (slow,) = steps["number"][steps["end_ns"] - steps["start_ns"] > 10**9]
        captured = steps_by_rank(run, None)
        assert captured == [captured[0]] * ranks and len(captured[0]) == 3
        assert slow < captured[0][0] <= slow + (1 if ranks == 1 else 30)


def test_a_bigger_batch_or_a_prefill_is_not_slow(project):
    project.write(
        "main.py",
        """
        import time, torch
        def step(input_ids): time.sleep(input_ids.numel() * 0.004)
        for shape in [(1, 1)] * 20 + [(100, 1), (1, 100)] + [(1, 1)] * 5:
            step(torch.zeros(shape, dtype=torch.long))
        """,
    )
    run = project.profile("--step-function __main__:step --capture any:1:slower=50x")
    assert "never started: no step took 50" in run.stderr


def test_finish_stands_in_for_a_killed_launcher(project):
    project.write("main.py", SERVER, ALONE)
    with project.serving(f"{STEPS} --capture decode:2") as run:
        (rank,) = eventually(lambda: (found := run.wait_for_steps())[0]["step"] > 5 and found)
        os.killpg(run.launcher.pid, signal.SIGKILL)
        eventually(lambda: not run.status()[0]["alive"])
    summaries = [run.gpuprof("finish").stderr for _ in range(2)]
    assert summaries[0] == summaries[1] and len(run.trace().steps) == 2
    assert len(run.timeline.slices("step")) >= rank["step"]


def test_a_process_that_ends_while_its_journal_is_read_keeps_its_capture_whole(project):
    project.write(
        "main.py",
        """
        import sys, torch
        def decode(): pass
        def prefill(): pass
        decode(), prefill(), print(flush=True), sys.stdin.read(), decode(), prefill()
        """,
    )
    options = ["--step-function=__main__:decode=decode,__main__:prefill=prefill", "--capture=decode:2"]
    variables = json.loads(project.run("gpuprof", "env", "--json", "-o", "run", *options).stdout)
    run, pipes = RunDirectory(project.path / "run"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        ["python", "main.py"], cwd=project.path, env=clean_environment(**variables), **pipes
    ) as program:
        program.stdout.readline()
        halfway = read_processes(run)
    Publisher(run).publish(halfway, False)
    RunFolder(run.path).gpuprof("finish")
    assert RunFolder(run.path).captured() == [("complete", [1, 3])]
