"""What the program's handlers raise is the program's, wherever in our code the signal lands."""

import pytest

from tests.support.launchers import STEP, STEPS

ALARMS = """
    import gc, signal
    raised = caught = 0

    def on_alarm(*_):
        global raised
        raised += 1
        raise {exception}

    def until_alarm(turn):  # on Python 3.13, a try around a loop misses what is raised as it jumps back
        while raised == turn:
            {work}

    signal.signal(signal.SIGALRM, on_alarm)
    step()
    for turn in range(300):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0002 + turn * 1e-6)
            until_alarm(turn)
        except {exception}:
            caught += 1
    print(raised, caught)
    for _ in range(7):
        last()
"""

PROBES = """
    version = 1

    [[probe]]
    name = "step"
    at = "__main__:step"
    describe = "hooks:describe"
"""


@pytest.mark.parametrize("exception", ["TimeoutError", "KeyboardInterrupt", "SystemExit"])
@pytest.mark.parametrize("work", ["step()", "part()", "gc.collect(0)", "list(pieces())"])
def test_every_exception_arrives_and_no_probe_is_lost(project, unharmed, exception, work):
    functions = "def part(): pass\ndef pieces(): yield 1\ndef last(): pass"
    project.write("main.py", STEP, functions, ALARMS.format(exception=exception, work=work))
    run = unharmed(
        f"{STEPS} --step-function=__main__:last=prefill --span=__main__:part --span=__main__:pieces"
    )
    assert (run.stdout, run.warnings) == ("300 300\n", [])
    assert run.manifest["ranks"][0]["steps"]["prefill"] == 7


def test_a_signal_inside_a_hook_waits_for_the_hook_alone(project):
    project.write("probes.toml", PROBES)
    project.write(
        "hooks.py",
        """
        import signal
        def describe():
            signal.raise_signal(signal.SIGUSR1)
            print("hook ends")
            return {"stage": "decode"}
        """,
    )
    project.write(
        "main.py",
        """
        import signal, time
        def step():
            time.sleep(0)
            print("the step ran on")
        signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
        for _ in range(2):
            try:
                step()
            except ZeroDivisionError:
                print("caught")
        """,
    )
    run = project.profile("--probes probes.toml")
    assert (run.stdout, run.warnings) == ("hook ends\ncaught\n" * 2, [])


def test_sigterm_during_a_full_collection(project, unharmed):
    project.write(
        "main.py",
        STEP,
        """
        import gc, os, signal, subprocess, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        print(step(), flush=True)
        heap = [[] for _ in range(500_000)]
        sender = subprocess.Popen(["sh", "-c", f"sleep 0.2; kill -TERM {os.getpid()}"])
        while sender.poll() is None:
            gc.collect()
        time.sleep(0.2)
        """,
    )
    assert unharmed(STEPS).returncode == 3


def test_the_program_finds_its_own_handlers_and_mask(project, unharmed):
    project.write(
        "main.py",
        STEP,
        """
        import signal
        def handler(*_): pass
        step()
        print(signal.signal(signal.SIGINT, handler) is signal.default_int_handler)
        print(signal.getsignal(signal.SIGINT) is handler, signal.getsignal(signal.SIGBUS))
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        step()
        signal.raise_signal(signal.SIGUSR1)
        print(signal.sigwait({signal.SIGUSR1}), signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        """,
    )
    assert unharmed(STEPS).stdout.startswith("True\nTrue ")


def test_a_second_ctrl_c_does_not_wait_and_what_it_raises_arrives(project):
    project.write("probes.toml", PROBES)
    project.write(
        "hooks.py",
        """
        import signal
        def describe():
            signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)
            print("hook ends")
            return {}
        """,
    )
    project.write(
        "main.py",
        """
        import signal, time
        def step(): time.sleep(0)
        signal.signal(signal.SIGINT, lambda *_: print("handled") or 1 / 0)
        try:
            step()
        except ZeroDivisionError:
            print("caught")
        """,
    )
    run = project.profile("--probes probes.toml")
    assert (run.stdout, run.warnings) == ("handled\nhook ends\ncaught\n", [])


def test_a_handler_that_had_to_wait_can_be_interrupted_in_turn(project):
    project.write("probes.toml", PROBES)
    project.write("hooks.py", "import signal\ndef describe(number): signal.raise_signal(number)")
    project.write(
        "main.py",
        """
        import signal, time
        def step(number): time.sleep(0)
        signal.signal(signal.SIGTERM, lambda *_: (step(signal.SIGUSR1), print("drained")))
        signal.signal(signal.SIGUSR1, lambda *_: print("interrupted"))
        step(signal.SIGTERM)
        """,
    )
    assert project.profile("--probes probes.toml").stdout == "interrupted\ndrained\n"


def test_uninstrument_on_another_thread_gives_the_handlers_back(project):
    project.write(
        "main.py",
        STEP,
        """
        import gpuprof_auto, signal, threading, time
        def caught(): return [line for line in open("/proc/self/status") if "SigCgt" in line][0].split()[1]
        step()
        threading.Thread(target=gpuprof_auto.uninstrument).start()
        time.sleep(0.3), time.sleep(0)
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
        print(int(caught(), 16) >> (signal.SIGBUS - 1) & 1)
        """,
    )
    assert project.profile(STEPS).stdout == "True\n0\n"
