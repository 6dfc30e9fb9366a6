"""Hangs of real processes. A verdict takes ten seconds, so each test has many at once."""

import json
import os
import signal
import time

import pytest

from tests.support.gpu_double.server import OVERLAP, SYNC, SYNC_IN_STEP
from tests.support.hangs import Case, by_replica, culprits_of, hanging
from tests.support.programs import RunFolder, eventually

HANGS = [
    Case("blocked", ranks=3),
    Case("blocked", culprit=0, place="between"),
    Case("gil", place="late"),
    Case("stopped"),
    Case("dead"),
    Case("collective_mismatch", culprit=0),
    Case("all_stuck"),
    Case("blocked", call="async"),
    Case("blocked", call="functional"),
    Case("blocked", loop=OVERLAP),
    Case("gpu", place="late", loop=SYNC_IN_STEP),
    Case(
        "gpu", place="early", loop=SYNC
    ),  # its peer's GPU waits in the same step, so nothing tells them apart
]
NO_HANGS = [
    Case("idle"),
    Case("long prefill"),
    Case("compilation"),
    Case("weight load", place="between"),
    Case("asleep", place="between"),
    Case("none"),
]


@pytest.mark.slow
def test_each_hang_is_named_once_and_long_work_is_no_hang(project):
    with hanging(project, HANGS + NO_HANGS) as run:
        eventually(lambda: (run.directory / "run.json").exists() and len(run.manifest["hangs"]) >= len(HANGS))
        began = [project.path / f"began-{len(HANGS) + n}" for n in range(1, 5)]
        eventually(lambda: all(file.exists() and time.time() - file.stat().st_mtime > 13 for file in began))
        assert run.gpuprof("status").stdout.startswith("Hang since")
        assert run.json("status", "--check", expect=1)["hang"]["since_s"] >= 10
        os.killpg(run.launcher.pid, signal.SIGKILL)
        told = run.end().stderr
    run.gpuprof("finish")
    hangs = by_replica(run.manifest["hangs"])
    expected = list(zip(culprits_of(HANGS), (case.trouble for case in HANGS), strict=True))
    expected[-1] = [], "gpu"
    assert {n: (hang["waiting_for"], hang["reason"]) for n, hang in hangs.items()} == dict(
        enumerate(expected)
    )
    assert told.count("Hang since") == len(HANGS) and all(hang["ended_the_run"] for hang in hangs.values())
    assert hangs[0]["sentence"].startswith(
        "ranks 0,2 wait in all_reduce for rank 1, which is blocked in Python"
    )
    assert hangs[0]["where"].startswith("step 21 (decode)") and hangs[0]["where"].endswith("wait_for_a_lock")
    assert "hold_the_gil" in hangs[2]["stack"] and "in barrier instead" in hangs[5]["sentence"]
    assert "all stuck at the same place" in hangs[6]["sentence"]
    assert run.json("status", "--check")["hang"] is None


RANK = """
    import os, sys, time

    def step(number):
        for name in (f"{os.environ['RANK']}-{number}", f"{1 - int(os.environ['RANK'])}-{number}"):
            if name[0] == os.environ["RANK"]:
                while number == 30 and name[0] == "1" and not os.path.exists("released"):
                    time.sleep(0.05)
                open(name, "w").close()
            else:
                distributed.all_reduce(name)

    import distributed
    for number in range(int(sys.argv[1])):
        step(number)
        time.sleep(0.01)
"""
COLLECTIVE = """
    import os, time

    def all_reduce(name):
        while not os.path.exists(name):
            time.sleep(0.01)
"""
STEPS = "--step-function __main__:step=decode"


@pytest.mark.slow
def test_a_hang_across_two_folders_while_it_lasts_and_afterwards(project):
    project.write("main.py", RANK)
    project.write("distributed.py", COLLECTIVE)
    command = "python", "main.py", "60"
    with (
        project.serving(STEPS, *command, RANK="0", WORLD_SIZE="2") as first,
        project.serving(STEPS, *command, RANK="1", WORLD_SIZE="2") as second,
    ):
        first.wait_for_steps()
        assert first.gpuprof("status", second.directory, "--check").stdout == "no hang\n"
        eventually(lambda: second.manifest["hangs"])
        hang = first.json("status", second.directory, "--check", expect=1)["hang"]
        assert (hang["waiting_for"], hang["waiting"], hang["reason"]) == ([1], [0], "blocked")
        assert first.json("status")["hang"] is None  # alone, it cannot see whether the other has long work
        assert first.json("report", second.directory)["findings"][0]["sentence"].startswith("Hang since")
        project.write("released")
        ended = first.end(), second.end()
    assert [run.returncode for run in ended] == [0, 0]
    (finding,) = (one for one in first.json("report", second.directory)["findings"] if one["kind"] == "hang")
    assert finding["sentence"].startswith("Hang at") and "rank 1 is blocked in Python" in finding["sentence"]


@pytest.mark.slow
def test_a_run_without_a_launcher_that_was_killed_in_a_hang(project):
    project.write("main.py", RANK)
    project.write("distributed.py", COLLECTIVE)
    run = RunFolder(project.path / "run")
    variables = json.loads(
        project.run("gpuprof", "env", "--json", "-o", run.directory, *STEPS.split()).stdout
    )
    both = "for rank in 0 1; do RANK=$rank timeout -s KILL 14 python main.py 60 & done; wait"
    project.run("sh", "-c", both, WORLD_SIZE="2", **variables)
    assert "until the run ended: rank 0 waits in all_reduce for rank 1" in " ".join(
        run.gpuprof("finish").stderr.split()
    )
    assert [(hang["waiting_for"], hang["reason"]) for hang in run.manifest["hangs"]] == [([1], "blocked")]
