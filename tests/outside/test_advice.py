"""A suggested command can be pasted, and fits the input."""

import re
import subprocess

import numpy as np

from tests.support.long_runs import STEADY_LOOP, STEADY_OPTIONS
from tests.support.programs import RunFolder, clean_environment, eventually
from tests.support.simulated_logs import Log, in_lockstep, write_ranks


def next_steps(run):
    return " ".join(finding["next_step"] or "" for finding in run.json("report")["findings"])


def stalled(ranks):
    forward = np.full((ranks, 100), 10.0)
    forward[-1, 50] += 500
    return forward


def test_a_live_run_is_asked_for_a_capture(project):
    project.write("main.py", "import torch", STEADY_LOOP.replace("0.001", "0.5 if steps == 50 else 0.001"))
    with project.serving(STEADY_OPTIONS) as live:
        live.wait_for_steps()
        command = eventually(lambda: re.search(r"gpuprof capture \S+ any:3", next_steps(live)))[0]
        subprocess.run(command, shell=True, check=True, env=clean_environment())
        assert len(live.trace_names) == 1


def test_an_ended_run_is_to_be_run_again(tmp_path):
    advice = next_steps(RunFolder(Log(stalled(1)[0]).write(tmp_path / "run")))
    assert "gpuprof-run --capture any:3" in advice and "RUN" not in advice and "gpuprof capture" not in advice


def test_a_path_is_quoted_and_more_folders_are_asked_for_only_if_ranks_are_missing(tmp_path):
    run = RunFolder(write_ranks(tmp_path / "my run", in_lockstep(stalled(3), np.full((3, 100), 0.5))))
    assert "folders" not in next_steps(run)
    (last,) = run.directory.glob("processes/*-1002")
    last.rename(tmp_path / "elsewhere")
    assert f"gpuprof ranks '{run.directory}' (add the folders that hold rank 2)" in next_steps(run)


def test_a_command_is_never_wrapped(tmp_path):
    run = RunFolder(
        write_ranks(tmp_path / ("a long name " * 9), in_lockstep(stalled(2), np.full((2, 100), 0.5)))
    )
    next(run.directory.glob("processes/*-1001")).rename(tmp_path / "elsewhere")
    assert f"gpuprof ranks '{run.directory}'" in run.gpuprof("report").stdout
