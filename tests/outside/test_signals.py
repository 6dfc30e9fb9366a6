"""Signals to gpuprof-run, and those that the program inherits."""

import os
import signal

import psutil
import pytest

from tests.support.launchers import launcher_command, started
from tests.support.programs import eventually

LAST = int(signal.SIGRTMAX)  # of pending signals, the highest comes last
OTHERS = sorted(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, LAST}))
NAME_EACH_SIGNAL = """
    import signal
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    print("ready", flush=True)
    while received := signal.sigtimedwait(signal.valid_signals(), 60):
        print(received.si_signo, flush=True)
"""
WAIT_FOR_INPUT = "import os; print(os.getpid(), flush=True); input(); raise SystemExit(7)"


def heard(launcher):
    """All that the program has had. The launcher passes signals on in order, so no copy can follow."""
    launcher.send_signal(LAST)
    return list(iter(lambda: int(launcher.stdout.readline()), LAST))


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


@pytest.mark.parametrize("in_the_caller", ["--default-signal", "--ignore-signal"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_every_signal_arrives_once(project, send, in_the_caller):
    project.write("main.py", NAME_EACH_SIGNAL)
    with started(project, "env", in_the_caller, *launcher_command(project), "python", "main.py") as launcher:
        assert launcher.stdout.readline() == "ready\n"
        for number in OTHERS:
            send(launcher.pid, number)
            assert heard(launcher) == [number]


def test_real_time_signals_queue_up(project):
    project.write("main.py", NAME_EACH_SIGNAL)
    with started(project, *launcher_command(project), "python", "main.py") as launcher:
        launcher.stdout.readline()
        for send in [os.kill, os.killpg, os.kill] * 40:
            send(launcher.pid, signal.SIGRTMIN)
        assert heard(launcher) == [signal.SIGRTMIN] * 120


def test_the_launchers_own_children_and_broken_pipes_are_no_news_to_the_program(project):
    project.write("main.py", NAME_EACH_SIGNAL)
    with started(project, *launcher_command(project), "python", "main.py") as launcher:
        launcher.stdout.readline()
        (witness,) = (child for child in psutil.Process(launcher.pid).children() if "-IS" in child.cmdline())
        witness.kill()
        eventually(lambda: not witness.is_running())
        launcher.terminate()
        assert heard(launcher) + heard(launcher) == [signal.SIGTERM]


def test_an_alarm_that_the_caller_set_is_the_programs(project):
    project.write("main.py", NAME_EACH_SIGNAL)
    with_alarm = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM})
signal.alarm(1)
os.execvp(sys.argv[1], sys.argv[1:])"""
    with started(project, "python", "-c", with_alarm, *launcher_command(project), "python", "main.py") as run:
        assert [run.stdout.readline(), run.stdout.readline()] == ["ready\n", f"{int(signal.SIGALRM)}\n"]


@pytest.mark.parametrize("options", [[], ["--nsys"]])
@pytest.mark.parametrize(
    "state",
    ["--default-signal", "--ignore-signal=HUP,INT,QUIT,CHLD,TSTP,RTMIN", "--block-signal=TERM,CHLD,USR1"],
)
def test_dispositions_and_mask_are_those_of_a_bare_start(project, options, state):
    show = ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]
    bare = project.run("env", state, *show).stdout
    assert project.run("env", state, *launcher_command(project, *options), *show).stdout == bare


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTSTP, signal.SIGTTIN])
def test_the_caller_sees_the_job_stop_and_go_on(project, send, number):
    with started(project, *launcher_command(project), "python", "-c", WAIT_FOR_INPUT) as launcher:
        program = int(launcher.stdout.readline())
        for _ in range(2):
            send(launcher.pid, number)
            stop = eventually(lambda: os.waitid(os.P_PID, launcher.pid, os.WSTOPPED | os.WNOHANG))
            assert stop.si_status == number and is_stopped(program)
            send(launcher.pid, signal.SIGCONT)
            eventually(lambda: not is_stopped(program))
        launcher.communicate("\n", timeout=120)
    assert launcher.returncode == 7


def test_stops_and_continues_in_quick_turns_leave_nothing_stopped(project):
    with started(project, *launcher_command(project), "python", "-c", WAIT_FOR_INPUT) as launcher:
        launcher.stdout.readline()
        for number in [signal.SIGTSTP, signal.SIGCONT] * 2000:
            os.killpg(launcher.pid, number)
        launcher.communicate("\n", timeout=120)
    assert launcher.returncode == 7


def test_a_program_that_is_stopped_and_continued_alone_still_ends_the_launcher(project):
    with started(project, *launcher_command(project), "python", "-c", WAIT_FOR_INPUT) as launcher:
        os.kill(program := int(launcher.stdout.readline()), signal.SIGSTOP)
        eventually(lambda: is_stopped(program))
        os.kill(program, signal.SIGCONT)
        launcher.communicate("\n", timeout=120)
    assert launcher.returncode == 7


def test_a_stopped_group_goes_on_when_the_launcher_alone_is_continued(project):
    with started(project, *launcher_command(project), "python", "-c", WAIT_FOR_INPUT) as launcher:
        launcher.stdout.readline()
        group = [launcher, *psutil.Process(launcher.pid).children()]
        os.killpg(launcher.pid, signal.SIGSTOP)
        eventually(lambda: all(is_stopped(process.pid) for process in group))
        launcher.send_signal(signal.SIGCONT)
        launcher.communicate("\n", timeout=120)
    assert launcher.returncode == 7


def test_signals_reach_a_program_under_nsys(project):
    project.write("main.py", NAME_EACH_SIGNAL + "        if received.si_signo == signal.SIGTERM: exit(7)")
    with started(project, *launcher_command(project, "--nsys"), "python", "main.py") as launcher:
        launcher.stdout.readline()
        for send, number in [(os.kill, signal.SIGABRT), (os.killpg, signal.SIGINT), (os.kill, signal.SIGPWR)]:
            send(launcher.pid, number)
            assert heard(launcher) == [number]
        launcher.terminate()
        assert launcher.wait(120) == 7
