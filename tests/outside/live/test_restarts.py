"""A server that is restarted with the same -o."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.launchers import STEP, STEPS, launcher_command, started
from tests.support.programs import RunFolder, Trace, eventually

SERVER = """
import os, select, torch
print(os.getpid(), flush=True)
input()
while not select.select([0], [], [], 0.005)[0]:
    step()
"""


@pytest.fixture
def first(project):
    """Its two ranks ran 60 steps each, and ended."""
    return RunFolder(shutil.copytree(Path(__file__).parents[2] / "released/run-v1", project.path / "run"))


@contextmanager
def restarted(project, *options):
    """Yields the server's pid, and a function that lets it begin to step."""
    with started(
        project, *launcher_command(project, STEPS, *options), "python", "-c", STEP + SERVER
    ) as server:
        yield int(server.stdout.readline()), lambda: print(file=server.stdin, flush=True)
        server.communicate("\n", timeout=120)


def newer_runs(first):
    return sorted(path.parent for path in first.directory.glob("*/run.json"))


def test_status_capture_and_stop_follow_the_live_run(project, first):
    project.run(*launcher_command(project), "true")
    manifest = first.manifest
    with restarted(project, "--capture=prefill:1") as (pid, begin):
        live = newer_runs(first)[-1]
        loading = first.gpuprof("status")
        assert str(live) in loading.stderr and "ended" not in loading.stdout
        begin()
        (rank,) = eventually(lambda: [rank for rank in first.status() if rank["step"]])
        assert (rank["pid"], rank["alive"], rank["armed_windows"]) == (pid, True, ["prefill:1"])
        assert f"stopped; what was recorded is in {live}" in first.gpuprof("stop").stderr
        file = Path(first.gpuprof("capture", "decode:2").stdout.strip())
        assert file.parent == live and len(Trace(file).steps) == 2
    assert first.manifest == manifest
    ended = first.gpuprof("status", "--json")
    assert [rank["step"] for rank in json.loads(ended.stdout)["ranks"]] == [60, 60]
    assert "2 newer runs" in ended.stderr and str(live) in ended.stderr


@pytest.mark.slow
def test_a_first_run_that_is_still_live_keeps_its_folder(project):
    with restarted(project) as (pid, begin), restarted(project) as (_, begin_second):
        run = RunFolder(project.path / "run")
        begin()
        begin_second()
        for folder in (run, *map(RunFolder, newer_runs(run))):
            eventually(lambda folder=folder: [rank for rank in folder.status() if rank["step"]])
        assert [rank["pid"] for rank in run.status()] == [pid]
        assert str(newer_runs(run)[0]) in run.gpuprof("status").stderr


@pytest.mark.slow
def test_the_other_commands_use_the_first_run_and_name_the_newer(project, first):
    commands = [
        ("report", "--json"),
        ("ranks",),
        ("diff", first.directory),
        ("merge", "-o", "all.json"),
        ("finish",),
    ]
    before = [first.gpuprof(*command, expect=None) for command in commands]
    project.run(*launcher_command(project, STEPS), "python", "-c", STEP + "step()")
    (newer,) = newer_runs(first)
    for command, earlier in zip(commands, before, strict=True):
        later = first.gpuprof(*command, expect=earlier.returncode)
        assert later.stdout == earlier.stdout
        assert later.stderr.count(str(newer)) == 1 and "newer" not in earlier.stderr


def test_watching_a_run_that_ended_without_a_worker_ends(project):
    assert "no worker" in project.profile("", "true").gpuprof("status", "--watch").stdout
