"""What crashes a process that drives torch's profiler carelessly."""

from importlib.metadata import version

import pytest

from tests.support.programs import Trace
from tests.support.snippets import DECODE, TOKEN_LOOP

# Freed memory is overwritten and handed back at once, so that a late write to it crashes.
STRICT_MALLOC = {"MALLOC_PERTURB_": "165", "MALLOC_MMAP_THRESHOLD_": "4096"}


@pytest.mark.parametrize("span", ["torch.profiler.record_function", "gpuprof_auto.profile_range"])
def test_no_span_stays_open_into_the_next_capture(project, span):
    project.write(
        "main.py",
        TOKEN_LOOP,
        f"""
        import gpuprof_auto
        for _ in range(30):
            with {span}("outer"):
                model(torch.ones(2, 4, dtype=torch.long))
            with {span}("outer"):
                model(torch.ones(2, 1, dtype=torch.long))
        print("survived")
        """,
    )
    run = project.profile("--capture prefill:30:max_pieces=30,decode:30:max_pieces=30", **STRICT_MALLOC)
    assert run.stdout == "survived\n"
    trace = run.trace("*-DECODE")
    assert trace.steps == [DECODE] * 30
    outer = [event for event in trace.slices("user_annotation") if event["name"] == "outer"]
    assert len(outer) == 29 and all(event["args"].get("finished", True) for event in outer)


def test_no_piece_starts_inside_an_operator_that_the_last_one_recorded(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        class Generate(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x + len(generate(3)))

        print([Generate.apply(torch.zeros(1)).item() for _ in range(3)])
        """,
    )
    run = project.profile("--capture any:4,any:2", **STRICT_MALLOC)
    assert run.stdout == "[3.0, 3.0, 3.0]\n"
    assert run.captured() == [("complete", [1, 2, 3, 4]), ("complete", [7, 8])]


@pytest.mark.slow
def test_a_gloo_send_may_be_awaited_after_the_capture(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        import sys, torch.distributed as dist
        rank = int(sys.argv[1])
        dist.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
        message = torch.ones(4)
        for _ in range(10):
            generate(2)
            work = dist.isend(message, 1) if rank == 0 else dist.recv(message, 0)
            model(torch.ones(2, 1, dtype=torch.long))
            if rank == 0:
                work.wait()
        dist.barrier()
        """,
    )
    both = 'python main.py 1 "$PWD/store" & python main.py 0 "$PWD/store" || { kill $!; exit 1; }; wait $!'
    run = project.profile(
        "--capture decode:2:repeat=10", "sh", "-c", both, GLOO_SOCKET_IFNAME="lo", **STRICT_MALLOC
    )
    assert [status for status, _ in run.captured()] == ["complete"] * 20


def test_we_wait_while_another_profiler_runs_and_it_gets_our_spans(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        with torch.profiler.profile() as theirs:
            generate(3)
        theirs.export_chrome_trace("theirs.json")
        generate(3)
        """,
    )
    run = project.profile("--capture decode:2")
    assert (run.captured(), run.warnings) == ([("complete", [5, 6])], ["other-profiler"])
    assert Trace(project.path / "theirs.json").steps[1:] == [DECODE] * 2


@pytest.mark.slow
def test_we_stand_aside_from_the_warm_up_of_a_profiler_that_starts(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        generate(3)
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
        with torch.profiler.profile(schedule=schedule) as theirs:
            for _ in range(2):
                generate(2)
                theirs.step()
        theirs.export_chrome_trace("theirs.json")
        generate(3)
        """,
    )
    run = project.profile("--capture decode:4", **STRICT_MALLOC)
    assert (run.captured(), set(run.warnings)) == ([("complete", [2, 3, 9, 10])], {"other-profiler"})
    assert Trace(project.path / "theirs.json").names("cpu_op").count("aten::embedding") == 2


PROFILING_THREAD = """
    import threading, time

    def profile():
        with torch.profiler.profile() as theirs:
            torch.ones(2).mul(2)
        print("aten::mul" in [event.name for event in theirs.events()])

    thread = threading.Thread(target=profile)
    decode = lambda: model(torch.ones(2, 1, dtype=torch.long))
    decode()
    thread.start()
"""


def test_a_profiler_on_another_thread_is_held_until_ours_has_stopped(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        PROFILING_THREAD,
        "while thread.is_alive(): decode(); time.sleep(0.05)\ndecode()",
    )
    run = project.profile("--capture decode:9999", **STRICT_MALLOC)
    assert (run.stdout, run.manifest["captures"][0]["pieces"]) == ("True\n", 2)


@pytest.mark.skipif(version("torch").startswith("2.5."), reason="this Kineto cannot be taken over")
@pytest.mark.slow
def test_a_profiler_on_another_thread_wins_if_ours_is_blocked(project):
    project.write("main.py", TOKEN_LOOP, PROFILING_THREAD, "thread.join(); decode(); decode()")
    run = project.profile("--capture decode:2:repeat=2", **STRICT_MALLOC)
    assert (run.stdout, run.captured()) == ("True\n", [("failed", []), ("complete", [2, 3])])
    assert "a torch profiler on another thread took over" in run.stderr


def test_a_window_follows_its_steps_from_thread_to_thread(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        import threading
        for _ in range(3):
            thread = threading.Thread(target=generate, args=(3,))
            thread.start()
            thread.join()
        """,
    )
    run = project.profile("--capture decode:5")
    assert (run.trace().steps, run.warnings) == ([DECODE] * 5, [])


def test_steps_from_many_threads_at_once(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            print(list(pool.map(generate, [40] * 8)))
        """,
    )
    run = project.profile("--capture decode:3:repeat=10")
    assert run.stdout == project.run("python", "main.py").stdout
    assert run.manifest["ranks"][0]["steps"] == {"prefill": 8, "decode": 312}
    captures = [capture for capture in run.manifest["captures"] if capture["file"]]
    assert captures[0]["status"] == "complete"  # a later one may be on a thread that runs out of work
    for capture in captures:
        assert Trace(run.directory / capture["file"]).steps == [DECODE] * len(capture["steps"])


def test_a_child_forked_inside_a_window_records_nothing(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        import os, sys
        generate(3)
        if not os.fork():
            print(len(generate(9)), flush=True)
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        generate(3)
        """,
    )
    run = project.profile("--capture decode:4")
    assert (run.stdout, run.captured()) == ("9\n3\n", [("complete", [2, 3, 5, 6])])


def test_a_child_forked_after_a_capture_exits_as_usual(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        import atexit, ctypes, os, signal, sys
        generate()
        if not os.fork():
            signal.alarm(30)
            atexit.register(print, "atexit", flush=True)
            libc = ctypes.CDLL(None)
            libc.fdopen.restype = ctypes.c_void_p
            libc.fputs(b"buffered in C\\n", ctypes.c_void_p(libc.fdopen(1, b"w")))
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        """,
    )
    lines = project.profile("--capture decode:2").stdout.splitlines()
    assert sorted(lines) == ["3", "atexit", "buffered in C"]


@pytest.mark.parametrize("options", ["", "--span torch.nn:Module.__call__ --step-function __main__:generate"])
@pytest.mark.slow
def test_the_programs_own_profiler_with_stacks(project, options):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        with torch.profiler.profile(with_stack=True) as theirs:
            generate(3)
        theirs.export_chrome_trace("theirs.json")
        """,
    )
    project.profile(options)
    assert Trace(project.path / "theirs.json").names("python_function").count("nn.Module: Linear_0") == 3


def test_an_exception_in_a_step_is_the_programs_own(project):
    project.write("main.py", TOKEN_LOOP, "generate(2); model(torch.full((2, 1), 99))")
    run = project.profile("--capture decode:5", expect=1)
    assert "IndexError: index out of range" in run.stderr
    assert run.trace().steps == [DECODE] * 2


def test_a_run_directory_that_vanishes_costs_the_capture_only(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        import glob, os, shutil
        generate(2)
        for folder in glob.glob(os.environ["GPUPROF_DIR"] + "/processes/*/"):
            shutil.rmtree(folder)
        print(len(generate()), torch.autograd._profiler_enabled())
        """,
    )
    run = project.profile("--capture decode:3")
    assert run.stdout == "8 False\n"
    assert "[capture-failed]" in run.stderr and "Traceback" not in run.stderr


def test_an_error_of_ours_does_not_leave_the_profiler_running(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        from gpuprof_auto.inside.capture.trigger import Trigger
        generate(3)
        print(torch.autograd._profiler_enabled())
        Trigger.continues_with = None
        print(len(generate()), torch.autograd._profiler_enabled())
        """,
    )
    run = project.profile("--capture any:50")
    assert (run.stdout, run.warnings) == ("True\n8 False\n", ["capture-failed"])
