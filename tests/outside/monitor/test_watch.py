"""A run without a launcher, and the launcher's way out."""

import os
import signal
import subprocess
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path

import psutil
import pytest
import yaml

from gpuprof_auto.outside.files import locked
from gpuprof_auto.rundir.layout import RunDirectory
from tests.support.long_runs import STEADY_LOOP, STEADY_OPTIONS, samples_in
from tests.support.programs import RunFolder, clean_environment, eventually

# As an engine does.
LOADING_PLUG_INS = """
    from importlib.metadata import entry_points
    for entry in entry_points(group="vllm.general_plugins"):
        entry.load()()
"""
ENGINE = "import time\ndef step(): time.sleep(0.001)"


@contextmanager
def started(project, *command, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command, cwd=project.path, env=clean_environment(**variables), text=True, **pipes
    ) as one:
        try:
            yield one
        finally:
            one.kill()


@pytest.fixture
def server(project):
    project.write("engine.py", ENGINE)
    project.write(
        "main.py",
        LOADING_PLUG_INS,
        """
        import select, sys, torch, engine
        while not select.select([sys.stdin], [], [], 0)[0]:
            engine.step()
        """,
    )
    variables = {"GPUPROF_DIR": str(project.path / "run"), "GPUPROF_STEP_FUNCTIONS": "engine:step=decode"}
    return lambda **more: started(project, "python", "main.py", **variables, **more)


def test_both_engines_know_the_plug_in():
    for group in ("vllm.general_plugins", "sglang.srt.plugins"):
        assert entry_points(group=group)["gpuprof"].value == "gpuprof_auto.plug_in:start"


def test_without_a_directory_the_plug_in_loads_nothing(project):
    project.write(
        "main.py",
        LOADING_PLUG_INS,
        "import sys; print(*(m for m in sys.modules if 'gpuprof' in m or 'wrapt' in m))",
    )
    done = project.run("python", "main.py", GPUPROF_CAPTURE="decode:1")
    assert (done.stdout.split(), done.stderr) == (["gpuprof_auto", "gpuprof_auto.plug_in"], "")


def test_a_bad_variable_does_not_stop_the_engine(project):
    project.write("main.py", LOADING_PLUG_INS, "print('served')")
    done = project.run("python", "main.py", GPUPROF_DIR="run", GPUPROF_CAPTURE="nonsense")
    assert done.stdout == "served\n" and "runs unprofiled" in done.stderr and "GPUPROF_CAPTURE" in done.stderr


@pytest.mark.slow
def test_watch_does_the_launchers_work(project, server):
    run, file = RunFolder(project.path / "run"), project.path / "m.prom"
    with started(project, "gpuprof", "watch", "run", "--metrics-file", file) as watch:
        assert "waiting for a run" in watch.stderr.readline()
        with server(GPUPROF_CAPTURE="decode:2") as program:
            eventually(
                lambda: run.trace_names and samples_in(file).get(("step_duration_seconds_count", "decode"))
            )
            assert "already does this work" in run.gpuprof("watch", expect=2).stderr
            assert (program.communicate()[0], program.returncode) == ("", 0)
        assert "summary of" in watch.communicate(timeout=120)[1] and watch.returncode == 0
    steps = run.manifest["ranks"][0]["steps"]["decode"]
    assert samples_in(file)["step_duration_seconds_count", "decode"] == steps
    assert (run.directory / "report.html").exists()


@pytest.mark.slow
def test_a_restarted_server_gets_a_new_run_which_watch_waits_for(project):
    project.write("engine.py", ENGINE)
    steps = "import engine, time\nfor _ in range(5): engine.step()\ntime.sleep(1.5)"
    project.write("worker.py", LOADING_PLUG_INS, "import torch", steps)
    project.write("main.py", LOADING_PLUG_INS, steps, "import os; os.system('python worker.py')")
    variables = {"GPUPROF_DIR": "run", "GPUPROF_STEP_FUNCTIONS": "engine:step", "GPUPROF_CAPTURE": "any:2"}
    project.write("short.py", LOADING_PLUG_INS, steps)
    project.run("python", "short.py", **variables)
    with started(project, "gpuprof", "watch", "run") as watch:
        assert "waiting for a run" in watch.stderr.readline()
        project.run("python", "main.py", **variables)
        watch.communicate(timeout=120)
    first, (second,) = RunFolder(project.path / "run"), project.path.glob("run/2*")
    assert (len(first.step_logs), len(RunFolder(second).manifest["ranks"])) == (1, 2)
    assert RunFolder(second).trace_names[0][:13] == second.name[:13]
    project.run("gpuprof-run", "-o", "run", "--keep-disk=1kB", "true")
    assert not second.exists()


@pytest.mark.slow
def test_watch_tells_of_a_hang_and_the_examples_probe_fails_only_then(project, server):
    example = yaml.safe_load((Path(__file__).parents[3] / "examples/monitoring/kubernetes.yaml").read_text())
    pod, run = example["spec"]["template"]["spec"], RunFolder(project.path / "run")
    probe, sidecar = (
        pod["containers"][0]["livenessProbe"]["exec"]["command"],
        pod["initContainers"][0]["command"],
    )
    project.write(
        "engine.py", "import os, time\ndef step(): time.sleep(999 if os.path.exists('hang') else 0.001)"
    )
    project.run(*probe, GPUPROF_DIR="run")  # there is no run yet
    with server() as program, started(project, *sidecar, GPUPROF_DIR="run") as watch:
        eventually(
            lambda: (run.directory / "run.json").exists() and run.status() and run.status()[0]["step"] > 50
        )
        project.run(*probe, GPUPROF_DIR="run")
        project.write("hang", "")
        eventually(lambda: run.manifest["hangs"])
        assert "rank 0" in project.run(*probe, GPUPROF_DIR="run", expect=1).stdout
        watch.terminate()
        said = watch.communicate(timeout=120)[1]
        assert "Hang since" in said and "the run goes on" in said and program.poll() is None


@pytest.mark.slow
def test_after_sigterm_what_does_not_fit_is_left_to_finish(project):
    project.write("main.py", "import torch", STEADY_LOOP)
    with project.serving(f"{STEADY_OPTIONS} --capture decode:2:start_step=500") as live:
        eventually((live.directory / "run.json").exists)
        with locked(RunDirectory(live.directory).finish_lock):  # as a long conversion does
            eventually(lambda: live.status() and live.status()[0]["step"] > 600)
            live.launcher.terminate()
            live.launcher.wait(120)
            manifest, traces = live.manifest, live.trace_names
        run = live.end()
    assert (run.returncode, manifest["exit_status"], traces) == (-signal.SIGTERM, -signal.SIGTERM, [])
    assert manifest["ranks"][0]["steps"]["decode"] > 600 and (run.directory / "report.html").exists()
    assert f"run gpuprof finish {run.directory} [unfinished]" in run.stderr
    run.gpuprof("finish")
    assert (run.captured(), run.warnings) == ([("complete", [500, 501])], [])
    assert run.manifest["exit_status"] == -signal.SIGTERM


def test_the_timeline_and_the_closing_page_hold_the_end_of_a_long_log(project):
    project.write("main.py", "def step(): pass\nfor _ in range(200_000): step()")
    run = project.profile(STEADY_OPTIONS)
    numbers = [step["args"]["number"] for step in run.timeline.slices("step")]
    assert numbers[-1] == 200_000 and len(numbers) == pytest.approx(100_000, abs=200)
    assert "every step and span since" in run.stderr and "--until gives earlier steps" in run.stderr
    assert run.json("report")["stages"]["decode"]["steps"] == 200_000


def test_the_helper_ends_with_a_launcher_that_is_killed(project):
    project.write("main.py", STEADY_LOOP)
    with project.serving(f"{STEADY_OPTIONS} --metrics-file m.prom") as live:
        eventually((project.path / "m.prom").exists)
        children = psutil.Process(live.launcher.pid).children()
        (helper,) = (
            child for child in children if "gpuprof_auto.outside.monitor.helper_process" in child.cmdline()
        )
        os.kill(live.launcher.pid, signal.SIGKILL)
        eventually(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE)
        assert live.status()[0]["alive"]
