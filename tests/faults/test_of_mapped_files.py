"""Someone empties or removes the files that a running program has mapped."""

import signal

import pytest

from tests.support.launchers import STEP, STEPS

SPOIL = """
    import ctypes, faulthandler, mmap, os, pathlib, signal, threading, time

    def spoil(how):
        for path in pathlib.Path("out").glob("run/processes/*/*"):
            if path.name in ("steps.ring", "tally.bin"):
                how(path)

    def empty(path):
        os.truncate(path, 0)

    def serve(seconds=0.0):
        for _ in range(100):
            step()
            time.sleep(seconds / 100)
"""

PREPARATIONS = {
    "nothing": "",
    "faulthandler": "faulthandler.enable()",
    "faulthandler twice": "faulthandler.enable(); serve(); faulthandler.disable(); faulthandler.enable()",
    "a handler in Python": "signal.signal(signal.SIGBUS, lambda *_: print('not its signal'))",
    "a handler in C": "c = ctypes.CDLL(None); c.signal(signal.SIGBUS, c.abort); time.sleep(0.1); serve()",
    "every signal blocked": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
}


@pytest.mark.native
@pytest.mark.parametrize("preparation", PREPARATIONS)
def test_it_outlives_emptied_files_and_the_log_begins_again(project, unharmed, preparation):
    work = "spoil(empty); serve(); time.sleep(1.2); serve(); print('served')"
    project.write("main.py", STEP, SPOIL, "serve()", PREPARATIONS[preparation], work)
    run = unharmed(STEPS)
    assert run.warnings == ["step-log-lost"] and "Fatal Python error" not in run.stderr
    total = run.manifest["ranks"][0]["steps"]["decode"]
    assert total == 300 + 100 * PREPARATIONS[preparation].count("serve")
    assert run.step_logs[0].steps["number"][-100:].tolist() == list(range(total - 99, total + 1))


@pytest.mark.native
def test_files_are_emptied_again_and_again_under_several_threads(project, unharmed):
    project.write(
        "main.py",
        STEP,
        SPOIL,
        """
        threads = [threading.Thread(target=serve, args=(1.5,)) for _ in range(4)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            os.system("truncate -c -s 100 out/run/processes/*/steps.ring out/run/processes/*/tally.bin")
        print("served")
        """,
    )
    assert "step-log-lost" in unharmed(STEPS).warnings


def test_removed_files_come_back(project, unharmed):
    project.write(
        "main.py", STEP, SPOIL, "serve(); spoil(os.unlink); time.sleep(1.2); serve(); print('served')"
    )
    run = unharmed(STEPS)
    assert (run.warnings, run.manifest["ranks"][0]["steps"]) == (["step-log-lost"], {"decode": 200})
    assert run.step_logs[0].steps["number"].tolist() == list(range(101, 201))


@pytest.mark.parametrize("preparation", ["nothing", "faulthandler"])
@pytest.mark.parametrize("cause", ["own.truncate(0); memory[0]", "os.kill(os.getpid(), signal.SIGBUS)"])
def test_its_own_sigbus_still_ends_it(project, unharmed, preparation, cause):
    project.write(
        "main.py",
        STEP,
        SPOIL,
        PREPARATIONS[preparation],
        """
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        own = open("own", "w+b")
        own.truncate(4096)
        memory = mmap.mmap(own.fileno(), 4096)
        print(serve(), flush=True)
        """,
        cause,
    )
    run = unharmed(STEPS)
    assert run.returncode == -signal.SIGBUS
    assert run.stderr.count("Fatal Python error: Bus error") == (preparation == "faulthandler")
