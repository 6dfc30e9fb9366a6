"""The program's recursion depth, descriptors, threads, tasks, greenlets and children are its own."""

import pytest

from tests.support.launchers import STEP, STEPS

DEEPEST = """
    def fits(depth):
        try:
            {call}
        except RecursionError:
            return False
        return True

    print(max(depth for depth in range(900, 1000) if fits(depth)))
"""

RECURSIONS = {
    "function": ("def part(depth): return depth and 1 + part(depth - 1)", "part(depth)"),
    "generator": ("def part(depth): yield from part(depth - 1) if depth else [0]", "list(part(depth))"),
    "coroutine": (
        "async def part(depth): return depth and await part(depth - 1)\n"
        "async def run(depth): await part(depth)",
        "list(run(depth).__await__())",
    ),
}


@pytest.mark.native
@pytest.mark.parametrize("option", ["--span", "--step-function"])
@pytest.mark.parametrize("kind", RECURSIONS)
def test_a_recursion_goes_as_deep_and_no_deeper(project, option, kind):
    definition, call = RECURSIONS[kind]
    project.write("main.py", definition, DEEPEST.format(call=call))
    run = project.profile(f"{option} __main__:part")
    # The wrapper's own frame needs room before it can give that room back.
    assert int(project.run("python", "main.py").stdout) - int(run.stdout) in (0, 1, 2)
    assert run.warnings == []


def test_it_holds_no_descriptor_of_ours_and_a_fork_closes_none_of_its_own(project, unharmed):
    project.write(
        "main.py",
        STEP,
        """
        import os
        step()
        print(os.listdir("/proc/self/fd"), flush=True)
        os.closerange(3, 256)
        files = [os.open(f"log{n}", os.O_WRONLY | os.O_CREAT) for n in range(10)]
        if os.fork() == 0:
            step()
            paths = [os.readlink(f"/proc/self/fd/{file}") for file in files]
            print(files, list(map(os.path.basename, paths)), flush=True)
            os._exit(0)
        os.wait()
        for _ in range(5000):
            step()
        print([os.fstat(file).st_size for file in files])
        """,
    )
    run = unharmed(STEPS)
    assert sorted(rank["steps"]["decode"] for rank in run.manifest["ranks"]) == [1, 5001]


def test_it_has_no_descriptor_left(project, unharmed):
    project.write(
        "main.py",
        STEP,
        """
        import resource, time
        step()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        print([step() for _ in range(5000)].count(None))
        class SlowToGo:
            def __del__(self, sleep=time.sleep): sleep(0.7)  # our thread wakes as Python exits
        last = SlowToGo()
        """,
    )
    assert unharmed(STEPS).manifest["ranks"][0]["steps"] == {"decode": 5001}


def test_it_sees_only_its_own_threads(project, unharmed):
    project.write(
        "main.py", STEP, "import threading, time; step(); time.sleep(0.2); print(len(threading.enumerate()))"
    )
    assert unharmed(STEPS).stdout == "1\n"


def test_gevent_ends_when_its_greenlets_have_and_each_of_their_steps_counts(project, unharmed):
    project.write(
        "main.py",
        """
        from gevent import monkey; monkey.patch_all()
        import gevent, time
        def step(): time.sleep(0.002)
        for _ in range(4):
            gevent.spawn(lambda: [step() for _ in range(10)])
        print(gevent.wait(timeout=20))
        """,
    )
    run = unharmed(STEPS)
    assert (run.manifest["ranks"][0]["steps"], run.warnings) == ({"decode": 40}, ["overlapping-steps"])


def test_steps_that_overlap_on_an_event_loop_all_count(project, unharmed):
    project.write(
        "main.py",
        """
        import asyncio
        async def step(): await asyncio.sleep(0.002)
        async def client(): return [await step() for _ in range(25)]
        async def main(): print(await asyncio.gather(*(client() for _ in range(4))))
        asyncio.run(main())
        """,
    )
    run = unharmed(STEPS)
    assert (run.manifest["ranks"][0]["steps"], run.warnings) == ({"decode": 100}, ["overlapping-steps"])
    assert (run.step_logs[0].steps["end_ns"] - run.step_logs[0].steps["start_ns"]).min() >= 2e6


@pytest.mark.slow
def test_two_thousand_children_take_little_disk(project, unharmed):
    project.write(
        "main.py",
        STEP,
        """
        import os, subprocess
        def part(): pass
        step()
        for _ in range(2000):
            if os.fork() == 0:
                part()
                os._exit(0)
            os.wait()
        print(step())
        subprocess.run("mkdir -p out; du -sm out > used", shell=True)
        """,
    )
    run = unharmed(f"{STEPS} --span=__main__:part --max-disk=10MB")
    assert int((project.path / "used").read_text().split()[0]) <= 20
    assert run.warnings == ["too-many-processes"] and run.manifest["ranks"][0]["steps"] == {"decode": 2}


def test_workers_that_come_and_go_take_little_disk(project, unharmed):
    project.write("probes.toml", 'version = 1\n[[probe]]\nat = "__main__:work"\nrank = "hooks:rank"')
    project.write("hooks.py", "def rank(): return {}")
    project.write(
        "main.py",
        """
        import os, subprocess
        def work(): pass
        for _ in range(100):
            if os.fork() == 0:
                work()
                os._exit(0)
            os.wait()
        print(subprocess.run("mkdir -p out; du -sm out > used", shell=True).returncode)
        """,
    )
    unharmed("--probes=probes.toml --step-log-size=2MB --max-disk=4MB")
    assert int((project.path / "used").read_text().split()[0]) <= 16


def test_the_log_begins_once_a_descriptor_is_free_and_outlasts_another_shortage(project, unharmed):
    project.write(
        "main.py",
        STEP,
        """
        import resource, time
        def part(): pass
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        for work in (part, step):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            print(len([work() for _ in range(2000)]))
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            time.sleep(0.2)
            step()
        """,
    )
    run = unharmed(f"{STEPS} --span=__main__:part")
    assert (len(run.step_logs[0].steps), run.warnings) == (2002, ["no-step-log"])


def test_a_warning_stays_out_of_the_file_that_took_the_place_of_stderr(project):
    project.write("probes.toml", 'version = 1\n[[probe]]\nat = "__main__:step"\ndescribe = "absent:hook"')
    project.write("main.py", STEP, "import os; os.close(2); data = open('data', 'w'); step()")
    assert project.profile("--probes=probes.toml").warnings == ["probe-failed"]
    assert (project.path / "data").read_text() == ""


def test_a_limit_on_file_size_with_its_signal_at_the_default(project, unharmed):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))"
    project.write(
        "main.py", STEP, f"import resource, signal; signal.signal(signal.SIGXFSZ, 0); {limit}; print(step())"
    )
    assert unharmed(STEPS).warnings == ["no-step-log"]


def test_at_exit_nobody_waits_for_a_lock_that_a_frozen_daemon_thread_holds(project):
    project.write(
        "main.py",
        """
        import _thread, time
        from gpuprof_auto.inside.threads import RLock
        class Last:
            def __del__(self):
                with lock:
                    print("ended")
        lock, last = RLock(), Last()
        _thread.start_new_thread(lock.acquire, ())
        time.sleep(0.2)
        """,
    )
    assert project.run("timeout", "60", "python", "main.py").stdout == "ended\n"


def test_no_record_of_many_threads_is_lost(project):
    project.write(
        "main.py",
        """
        import sys, threading
        def part(): pass
        def step(): [part() for _ in range(1500)]
        sys.setswitchinterval(1e-5)
        threads = [threading.Thread(target=lambda: [step() for _ in range(10)]) for _ in range(8)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        """,
    )
    (log,) = project.profile(f"{STEPS} --span=__main__:part").step_logs
    assert (len(log.steps), len(log.spans), len(log.idle_spans)) == (80, 80 * 1501, 0)


def test_steps_of_a_task_that_was_made_in_a_step_count(project):
    project.write(
        "main.py",
        """
        import asyncio
        async def step(tasks=0):
            await asyncio.gather(*(step() for _ in range(tasks)))
            if tasks:
                await step()
        asyncio.run(step(tasks=5))
        """,
    )
    assert project.profile(STEPS).manifest["ranks"][0]["steps"] == {"decode": 6}


def test_awaited_steps_of_two_calls_overlap_and_each_ends_with_its_own(project):
    project.write(
        "probes.toml",
        """
        version = 1
        [[probe]]
        at = "__main__:launch"
        step = "decode"
        ends_step = "hooks:is_last"
        [[probe]]
        at = "__main__:sample"
        ends_step = "hooks:is_last"
        after = "hooks:doubled"
        """,
    )
    project.write(
        "hooks.py", "def is_last(result): return result == 1\ndef doubled(result): return 2 * result"
    )
    project.write(
        "main.py",
        """
        import asyncio
        async def launch(): await asyncio.sleep(0.001)
        async def sample(): return await asyncio.sleep(0.03, 1)
        async def client(): return [(await launch(), await sample())[1] for _ in range(3)]
        async def main(): print(await asyncio.gather(client(), client()))
        asyncio.run(main())
        """,
    )
    run = project.profile("--probes=probes.toml")
    steps = run.step_logs[0].steps
    assert run.stdout == "[[2, 2, 2], [2, 2, 2]]\n"
    assert len(steps) == 6 and (steps["end_ns"] - steps["start_ns"]).min() >= 30e6


def test_old_style_coroutines_and_unfinished_async_generators(project, unharmed):
    project.write(
        "main.py",
        """
        import asyncio, types
        @types.coroutine
        def pause():
            yield
            return "resumed"
        async def tokens():
            try:
                yield 1
            finally:
                await asyncio.sleep(0.01)
                print("closed")
        async def main(stream): print(await pause(), await anext(stream))
        asyncio.run(main(stream := tokens()))
        """,
    )
    assert unharmed("--span=__main__:pause --span=__main__:tokens").stdout == "resumed 1\nclosed\n"
