"""The real Nsight Systems, which records NVTX without a GPU."""

import os
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.engines.downloads import ENVIRONMENTS
from tests.support.programs import clean_environment
from tests.support.snippets import DECODE, PREFILL, TOKEN_LOOP
from tests.support.traces import converted

pytestmark = pytest.mark.engines

WORKERS = """
    import multiprocessing, os

    def work(rank, barrier):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        model.register_forward_hook(lambda *_: [barrier.wait(), None][1])  # as a collective would
        generate(6)
        barrier.wait()  # nsys waits half a minute for a process that has gone
        print("profiler on:", torch.autograd._profiler_enabled(), flush=True)

    if __name__ == "__main__":
        context = multiprocessing.get_context(METHOD)
        barrier = context.Barrier(2)
        workers = [context.Process(target=work, args=(rank, barrier)) for rank in range(2)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
"""
HELD_UP = """
    import ctypes, multiprocessing, os, time
    from pathlib import Path

    SEIZE, INTERRUPT, DETACH, ANY_THREAD = 0x4206, 0x4207, 17, 0x40000000
    ptrace = ctypes.CDLL(None).ptrace
    is_warm, is_held, collective = (multiprocessing.Barrier(parties) for parties in (3, 3, 2))

    def step():
        collective.wait()

    def work(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        step(), is_warm.wait(), is_held.wait()
        time.sleep(0.3 * rank)  # so that rank 0 starts nsys
        step(), step()

    workers = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(2)]
    [worker.start() for worker in workers]
    is_warm.wait()
    threads = Path(f"/proc/{workers[1].pid}/task").iterdir()
    held = [int(thread.name) for thread in threads if "python" not in (thread / "comm").read_text()]
    for thread in held:
        assert ptrace(SEIZE, thread, 0, 0) == ptrace(INTERRUPT, thread, 0, 0) == 0
        os.waitpid(thread, ANY_THREAD)
    is_held.wait()
    time.sleep(1)
    [ptrace(DETACH, thread, 0, 0) for thread in held]
    [worker.join() for worker in workers]
    print(bool(held))
"""


@pytest.fixture
def with_nsys():
    found = next(ENVIRONMENTS.glob("nsys/*/host/target-*/nsys"), None) or shutil.which("nsys")
    if not found:
        pytest.skip("nsys is not installed")
    return {"PATH": f"{Path(found).parent}:{clean_environment()['PATH']}"}


def ranges(export):
    events = converted(export, output_json=export.parents[1] / "out.json").of("X", "user_annotation")
    return Counter((event["pid"], event["name"]) for event in events if event["name"] != "gpuprof.capture")


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_each_window_gets_a_report_with_its_steps_from_every_worker(project, with_nsys, method):
    project.write("main.py", TOKEN_LOOP, WORKERS.replace("METHOD", repr(method)))
    run = project.profile(
        "--nsys --capture prefill:1,decode:3:start_step=3,decode:1:start_step=6 --layers 1", **with_nsys
    )
    assert (run.stdout, run.trace_names, run.warnings) == ("profiler on: False\n" * 2, [], [])
    assert run.manifest["nsys_reports"] == [
        f"nsys.{n}.{end}" for n in (1, 2, 3) for end in ("nsys-rep", "sqlite")
    ]
    assert "Nsight Systems wrote nsys.1.nsys-rep, nsys.1.sqlite and 4 more\n" in run.stderr
    pids = [worker["pid"] for worker in run.manifest["ranks"]]
    for export, step, count in (
        ("nsys.1.sqlite", PREFILL, 1),
        ("nsys.2.sqlite", DECODE, 3),
        ("nsys.3.sqlite", DECODE, 1),
    ):
        assert ranges(run.directory / export) == {
            (pid, name): count for pid in pids for name in (step, "embed", "head")
        }


def test_a_rank_whose_nsys_threads_get_no_core_is_still_in_the_window(project, with_nsys):
    project.write("main.py", "import torch", HELD_UP)
    run = project.profile("--nsys --step-function __main__:step --capture any:1:start_step=2", **with_nsys)
    recorded = {pid for pid, _ in ranges(run.directory / "nsys.1.sqlite")}
    assert (run.stdout, recorded) == ("True\n", {worker["pid"] for worker in run.manifest["ranks"]})


def test_streams_and_exit_status_are_the_programs_and_the_export_has_no_secret(project, with_nsys):
    project.write("main.py", TOKEN_LOOP, "generate(2); print(input().upper()); raise SystemExit(3)")
    command = ("python", "main.py", "--api-key", "SECRET-ARGUMENT")
    run = project.profile(
        "--nsys", *command, stdin="secret-text", expect=3, TOKEN="SECRET-VARIABLE", **with_nsys
    )
    assert run.stdout == "SECRET-TEXT\n" and "Nsight Systems wrote nsys.nsys-rep, nsys.sqlite" in run.stderr
    assert sorted(name for _, name in ranges(run.directory / "nsys.sqlite")) == [DECODE, PREFILL]
    files = [path for path in run.directory.rglob("*") if path.is_file()]
    assert [
        path.name for path in files if b"SECRET-" in path.read_bytes() and path.suffix != ".nsys-rep"
    ] == []
    assert b"SECRET-TEXT" not in (run.directory / "nsys.nsys-rep").read_bytes()


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_signal_reaches_the_program_and_the_report_is_still_written(project, with_nsys, send, number):
    project.write(
        "main.py", TOKEN_LOOP, "import time; generate(2); print('ready', flush=True); time.sleep(100)"
    )
    with subprocess.Popen(
        ["gpuprof-run", "-o", "run", "--nsys", "python", "main.py"],
        cwd=project.path,
        env=clean_environment(**with_nsys),
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as launcher:
        launcher.stdout.readline()
        send(launcher.pid, number)
    assert launcher.returncode == -number
    # nsys may lose the last range of a process that a signal ends.
    assert PREFILL in [name for _, name in ranges(project.path / "run" / "nsys.sqlite")]


def test_being_under_nsys_already_is_detected(project, with_nsys):
    project.write("main.py", TOKEN_LOOP, "generate(3)")
    (project.path / "own").mkdir()
    nsys = [
        "nsys",
        "profile",
        "-t",
        "nvtx",
        "-s",
        "none",
        "--cpuctxsw=none",
        "--export=sqlite",
        "-o",
        "own/report",
    ]
    launcher = ["gpuprof-run", "-o", "run", "--nsys", "--capture", "decode:1", "python", "main.py"]
    run = project.run(*nsys, *launcher, directory=project.path / "run", **with_nsys)
    assert "already under nsys" in run.stdout + run.stderr
    assert (run.trace_names, run.manifest["nsys_reports"], run.captured()) == ([], [], [("complete", [2])])
    assert sorted(ranges(project.path / "own" / "report.sqlite").values()) == [1, 2]
