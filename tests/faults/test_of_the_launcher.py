"""The launcher's streams and its closing work go wrong. The exit status stays the program's."""

import fcntl
import os
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from tests.support.launchers import STEP, STEPS, launcher_command, started
from tests.support.programs import RunFolder, eventually

STEP_AND_EXIT = STEP + "for _ in range(50): step()\nraise SystemExit(7)"
LIST_DESCRIPTORS = "for fd in $(seq 0 40); do [ -e /proc/$$/fd/$fd ] && open=$open,$fd; done; echo $open > $0"
# One thread holds a lock that forks need, as it might cached_property's, and every fork is a little late.
LAUNCHER_WITH_A_SLOW_THREAD = """
    import os, threading, time
    from gpuprof_auto.outside.cli.run import gpuprof_run
    from gpuprof_auto.outside.monitor import helper
    from gpuprof_auto.outside.runs.processes import Process

    lock, every = threading.Lock(), Process.every

    def hold_the_lock(run):
        with lock:
            open("held", "w").close()
            time.sleep(0.4)

    def need_the_lock(*arguments):
        if not lock.acquire(timeout=5):
            open("deadlocked", "w").close()
            os._exit(1)
        lock.release()
        return every(*arguments)

    helper.local_devices, Process.every = hold_the_lock, need_the_lock
    os.register_at_fork(before=lambda: time.sleep(0.1))
    gpuprof_run()
"""


@contextmanager
def unwritable(kind):
    read_end, write_end = os.pipe()
    with (
        os.fdopen(read_end) as reader,
        os.fdopen(write_end, "w") as pipe,
        os.fdopen(os.open("/dev/full", os.O_WRONLY), "w") as full,
    ):
        if kind == "a broken pipe":
            reader.close()
        elif kind == "a pipe that nobody reads":
            os.write(write_end, bytes(fcntl.fcntl(write_end, fcntl.F_GETPIPE_SZ)))
        yield full if kind == "a full disk" else pipe


def assert_whole(run):
    assert (run.manifest["exit_status"], run.manifest["ranks"][0]["steps"]) == (7, {"decode": 50})
    assert len(run.timeline.slices("step")) == 50 and (run.directory / "report.html").exists()


@pytest.mark.parametrize("kind", ["a full disk", "a broken pipe", "a pipe that nobody reads"])
@pytest.mark.slow
def test_standard_error_cannot_be_written(project, kind):
    command = [*launcher_command(project, STEPS), "python", "-c", STEP_AND_EXIT]
    with unwritable(kind) as stderr, started(project, *command, stderr=stderr) as launcher:
        assert launcher.wait(120) == 7
    assert_whole(RunFolder(project.path / "run"))


def test_a_command_keeps_its_exit_status_when_standard_error_is_full(project):
    project.run("sh", "-c", "gpuprof report absent 2> /dev/full", expect=2)


@pytest.mark.parametrize("closed", ["2>&-", "<&- >&-", "<&- >&- 2>&-"])
def test_closed_streams(project, closed):
    def without_streams(*command, expect):
        project.run("sh", "-c", f'"$@" {closed}', "sh", *command, expect=expect)

    without_streams(*launcher_command(project, STEPS), "python", "-c", STEP_AND_EXIT, expect=7)
    assert_whole(run := RunFolder(project.path / "run"))
    (run.directory / "report.html").unlink()
    for command in (["finish"], ["status", "--watch"], ["report"]):
        without_streams("gpuprof", *command, "run", expect=0)
    assert_whole(run)


@pytest.mark.parametrize("options", [[], ["--nsys"]])
@pytest.mark.parametrize(
    ("streams", "expected"),
    [("", ",0,1,2"), ("<&- 2>&- 7< /dev/null", ",1,7"), ("<&- >&- 2>&- 3> more", ",3")],
)
def test_the_program_has_the_callers_descriptors_and_no_others(project, options, streams, expected):
    program = ["bash", "-c", LIST_DESCRIPTORS, "seen"]
    project.run("sh", "-c", f'"$@" {streams}', "sh", *launcher_command(project, *options), *program)
    assert (project.path / "seen").read_text() == expected + "\n"


def test_a_pipe_that_the_program_closes_is_closed(project):
    read_end, write_end = os.pipe()
    program = ["bash", "-c", f"echo ready >&{write_end}; exec >&- {write_end}>&-; read -t 60 && exit 7"]
    with started(project, *launcher_command(project), *program, pass_fds=[write_end]) as launcher:
        os.close(write_end)
        with os.fdopen(read_end) as readiness:
            assert (readiness.read(), launcher.stdout.read()) == ("ready\n", "")
        print(file=launcher.stdin, flush=True)
        assert launcher.wait(120) == 7


def test_no_fork_inherits_a_lock_that_another_thread_holds(project):
    project.write("launcher.py", LAUNCHER_WITH_A_SLOW_THREAD)
    project.write(
        "main.py",
        STEP,
        """
        import os, time
        for _ in range(50): step()
        for _ in range(2):  # the fork that publishes meets the first round, and the closing one the second
            while not os.path.exists("held"): time.sleep(0.01)
            os.remove("held")
        raise SystemExit(7)
        """,
    )
    project.run("python", "launcher.py", *launcher_command(project, STEPS)[1:], "python", "main.py", expect=7)
    assert not (project.path / "deadlocked").exists()
    assert_whole(RunFolder(project.path / "run"))


@contextmanager
def held_at_the_start_of_its_closing_work(project):
    """Yields the launcher and the fork that waits for the lock, which this holds."""
    command = [
        *launcher_command(project, STEPS),
        "python",
        "-c",
        f"print(flush=True); input()\n{STEP_AND_EXIT}",
    ]
    with started(project, *command, stderr=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        with (path := project.path / "run/processes/finish.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            print(file=launcher.stdin, flush=True)
            yield launcher, eventually(lambda: closing_fork(launcher, path))


def closing_fork(launcher, lock):
    for child in psutil.Process(launcher.pid).children():
        try:  # the fork that publishes meanwhile is nicer
            if str(lock) in [file.path for file in child.open_files()] and child.nice() == os.nice(0):
                return child
        except psutil.Error:
            continue
    return None


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda launcher, fork: launcher.terminate(), "interrupted"),
        (lambda launcher, fork: os.killpg(launcher.pid, signal.SIGINT), "interrupted"),
        (lambda launcher, fork: fork.kill(), "could not finish the run (Killed)"),
    ],
    ids=["SIGTERM", "Ctrl-C", "out of memory"],
)
def test_the_closing_work_is_cut_short_and_repeated(project, harm, message):
    with held_at_the_start_of_its_closing_work(project) as (launcher, fork):
        harm(launcher, fork)
        assert launcher.wait(120) == 7
        assert any(message in line for line in launcher.stderr)
    (run := RunFolder(project.path / "run")).gpuprof("finish")
    assert_whole(run)


def test_the_exit_status_outlives_a_launcher_that_is_killed_as_it_finishes(project):
    with held_at_the_start_of_its_closing_work(project) as (launcher, _):
        os.killpg(launcher.pid, signal.SIGKILL)
    (run := RunFolder(project.path / "run")).gpuprof("finish")
    assert_whole(run)


def test_other_signals_do_not_touch_the_closing_work(project):
    with held_at_the_start_of_its_closing_work(project) as (launcher, fork):
        for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGABRT, signal.SIGSEGV, signal.SIGRTMIN):
            os.killpg(launcher.pid, number)
        fork.kill()
        assert launcher.wait(120) == 7
        assert any("could not finish the run (Killed)" in line for line in launcher.stderr)


def test_a_library_crashes_in_the_closing_work(project):
    project.write("broken/pyarrow.py", "import ctypes; ctypes.string_at(0)")
    run = project.profile(STEPS, "python", "-c", STEP_AND_EXIT, expect=7, PYTHONPATH="broken")
    assert "could not finish the run (Segmentation fault)" in run.stderr and run.manifest["exit_status"] == 7


def test_the_working_folder_is_gone(project):
    done = project.run("sh", "-c", "mkdir gone; cd gone; rmdir ../gone; gpuprof-run sh -c 'exit 7'", expect=7)
    assert "the program ran unprofiled" in done.stderr
