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
