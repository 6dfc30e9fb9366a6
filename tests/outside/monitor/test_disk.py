"""--keep-disk deletes what is ours and old, and nothing else."""

import os

import pytest

from tests.support.long_runs import STEADY_LOOP, STEADY_OPTIONS
from tests.support.programs import RunFolder, eventually

ONE_STEP = "def step(): pass\nstep()"


def run_in(project, options="", size_bytes=3 * 10**6):
    """Returns its folder, which is made to take about so much."""
    project.write("one.py", ONE_STEP)
    done = project.run("gpuprof-run", *STEADY_OPTIONS.split(), *options.split(), "python", "one.py")
    folder = project.path / done.stderr.split("writing to ")[1].split(";")[0]
    (folder / "report.html").write_bytes(os.urandom(size_bytes))
    return folder


def test_the_oldest_runs_give_way_and_the_users_files_stay(project):
    first, second, third = (run_in(project, size_bytes=10**7) for _ in range(3))
    mine = [
        project.write(first / "notes.txt", "mine"),
        project.write("gpuprof-runs/20200101-000000/a.txt", "mine"),
    ]
    run_in(project, "--max-disk 1MB")
    assert all((run / "run.json").exists() for run in (first, second, third))
    last = run_in(project, "--keep-disk 22MB")
    assert [(run / "run.json").exists() for run in (first, second, third, last)] == [False, False, True, True]
    assert (
        list(first.iterdir()) == [first / "notes.txt"]
        and not second.exists()
        and all(f.exists() for f in mine)
    )


@pytest.mark.slow
def test_a_live_run_and_one_in_another_folder_stay(project):
    project.write("main.py", STEADY_LOOP)
    apart = run_in(project, "-o apart")
    with project.serving(STEADY_OPTIONS) as live:
        live.wait_for_steps()
        restart = run_in(project, f"-o {live.directory} --keep-disk 1kB")
        assert restart.parent == live.directory and live.status()[0]["alive"]
        live.end()
    newest = run_in(project, f"-o {live.directory} --keep-disk 1kB")
    assert (apart / "report.html").exists() and not restart.exists() and not live.step_logs
    assert RunFolder(newest).json("report")["stages"]["decode"]["steps"] == 1
    assert run_in(project, f"-o {live.directory}").parent == live.directory


@pytest.mark.slow
def test_the_oldest_captures_give_way_while_the_program_runs(project):
    project.write("main.py", "import torch", STEADY_LOOP)
    with project.serving(f"{STEADY_OPTIONS} --keep-disk 1kB --capture decode:2:repeat=3") as live:
        live.wait_for_steps()
        eventually(lambda: [c.get("is_deleted") for c in live.manifest["captures"]] == [True, True, None])
        run = live.end()
    assert run.trace_names == [run.manifest["captures"][2]["file"]]
    assert "--keep-disk has deleted 2 older traces" in run.stderr and run.warnings == ["keep-disk"]
    assert run.gpuprof("report").stderr == ""


def test_the_users_files_stay_even_in_folders_that_have_our_names(project):
    mine = [
        project.write(f"here/{folder}/mine.json", "mine") for folder in ("history", "graph_capture_profile")
    ]
    first = run_in(project, "-o here --metrics-file m.prom")
    assert (first / "history/state.json").exists()
    run_in(project, "-o here --keep-disk 1MB")
    assert list((first / "history").iterdir()) == mine[:1] and mine[1].exists()


def test_the_summary_lists_no_capture_that_was_deleted_at_the_end(project):
    project.write("main.py", "import torch", ONE_STEP, "for _ in range(9): step()")
    run = project.profile(f"{STEADY_OPTIONS} --keep-disk 1kB --capture decode:2:repeat=3")
    kept = [capture["file"] for capture in run.manifest["captures"] if not capture.get("is_deleted")]
    assert run.trace_names == kept and len(kept) == 1


@pytest.mark.parametrize("size", ["10", "10000", "0GB", "lots"])
def test_a_size_needs_its_unit(project, size):
    assert "bad --keep-disk" in project.profile(f"--keep-disk {size}", "true", expect=2).stderr
