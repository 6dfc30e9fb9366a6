"""The program does the unexpected. test_hazards.py has forks, threads and other profilers."""

import pytest

from tests.support.snippets import DECODE, TOKEN_LOOP


@pytest.mark.parametrize("ending", ["os._exit(7)", "os.execvp('sh', ['sh', '-c', 'echo next; exit 7'])"])
def test_it_ends_abruptly_inside_a_window(project, unharmed, ending):
    project.write("main.py", TOKEN_LOOP, "import os; print(generate(3), generate(3), flush=True)", ending)
    run = unharmed("--capture decode:9")
    assert (run.returncode, run.captured()) == (7, [("short", [2, 3])])
    assert "with steps recorded but not yet written" in run.stderr
    assert len(run.timeline.slices("step")) == 6


@pytest.mark.slow
def test_it_execs_itself_inside_a_window(project, unharmed):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        import os, sys
        print(generate(8 if sys.argv[1:] else 2), flush=True)
        sys.argv[1:] or os.execv(sys.executable, [sys.executable, "main.py", "again"])
        """,
    )
    assert unharmed("--capture decode:3").captured() == [("failed", []), ("complete", [2, 3, 4])]


@pytest.mark.slow
def test_it_raises_inside_a_span_and_sees_its_own_frames(project, unharmed):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        def check(tokens):
            raise LookupError(tokens) from OSError("the cause")

        try:
            check(generate(3))
        except LookupError as error:
            print(repr(error), repr(error.__cause__), error.__traceback__.tb_lineno)
        check(generate(3))
        """,
    )
    run = unharmed("--capture any:6 --span __main__:check")
    assert (run.returncode, run.trace().spans.count("check"), run.warnings) == (1, 1, [])


def test_asyncio_tasks_step_in_turns(project, unharmed):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        import asyncio

        async def answer(token):
            ids = torch.full((2, 1), token)
            for _ in range(5):
                await asyncio.sleep(0.001)
                ids = model(ids).argmax(-1, keepdim=True)
            return ids.tolist()

        async def serve():
            print(await asyncio.gather(*map(answer, range(4))))

        asyncio.run(serve())
        """,
    )
    run = unharmed("--capture decode:10 --span __main__:answer")
    assert (run.trace().steps, run.manifest["ranks"][0]["steps"]) == ([DECODE] * 10, {"decode": 20})


@pytest.mark.parametrize("module", ["__main__", "engine"])
def test_its_finalizers_at_exit_find_their_globals(project, unharmed, module):
    code = """
        import os
        def step(): return "stepped"
        class Last:
            def __del__(self, step=step): print(os.sep, step())
        last = Last()
        step()
        """
    project.write("main.py", "import engine")
    project.write("main.py" if module == "__main__" else "engine.py", code)
    assert unharmed(f"--step-function={module}:step").stdout == "/ stepped\n"
