"""Targets in the script itself."""

import pytest

from tests.support.snippets import DECODE

SCRIPT = """
    import multiprocessing, sys
    try:
        import no_such_module
    except ImportError:
        pass
    import torch

    class Engine:
        def forward(self):
            return torch.ones(1)

    def step(
        input_ids,
        engine=Engine(),
    ):
        engine.forward()

    def serve():
        assert sys.gettrace() is None
        for _ in range(3):
            step(torch.ones(2, 1, dtype=torch.long))

    if __name__ == "__main__":
        if len(sys.argv) > 1:
            worker = multiprocessing.get_context(sys.argv[1]).Process(target=serve)
            worker.start()
            worker.join()
            sys.exit(worker.exitcode)
        step(torch.ones(2, 1, dtype=torch.long))
        serve()
"""


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("__main__", "app/serve.py"),
        ("serve", "app/serve.py"),
        ("__main__", "-m app.serve"),
        ("app.serve", "-m app.serve spawn"),
        ("__main__", "-m app.serve spawn"),
        ("__main__", "app/serve.py spawn"),
        ("__main__", "app/serve.py fork"),
        ("__main__", "app/serve.py forkserver"),
    ],
)
@pytest.mark.slow
def test_functions_and_methods_of_the_script(project, module, command):
    project.write("app/serve.py", SCRIPT)
    options = f"--capture decode:9 --step-function {module}:step --span {module}:Engine.forward"
    run = project.profile(options, "python", *command.split())
    steps = 3 if command.endswith(("spawn", "fork", "forkserver")) else 4
    assert run.trace().spans == ["step", DECODE, "Engine.forward"] * steps
    assert (run.manifest["probes"]["missing"], run.warnings) == ([], [])


def test_tracing_ends_at_once_for_a_name_that_never_comes(project):
    project.write("main.py", "import sys\nif len(sys.argv) > 5:\n    def rare(): pass\nprint(sys.gettrace())")
    assert project.profile("--span __main__:typo --span __main__:rare").stdout == "None\n"


def test_a_probed_function_can_be_sent_by_value(project):
    project.write(
        "main.py",
        """
        import cloudpickle, subprocess, sys
        def double(x): return 2 * x
        def step(x): return double(x) + 1
        receiver = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(4))"
        subprocess.run([sys.executable, "-c", receiver], input=cloudpickle.dumps(step), check=True)
        """,
    )
    assert project.profile("--span __main__:double --step-function __main__:step").stdout == "9\n"


DEFINED_TWICE = {
    "in a row": "def step(): pass\nstep()\ndef step(): return 1\n",
    "in a branch": "def step(): pass\nstep()\nif step:\n    def step(): return 1\n",
    "in a handler": "def step(): pass\ntry: 1 / (step() or 0)\nexcept Exception:\n    def step(): return 1\n",
    "by assignment": "def step(): pass\nstep()\ndef fast(): return 1\nstep = fast\n",
    "by decoration": "def step(): return 1\nstep()\nstep = (lambda f: lambda: f())(step)\n",
}


@pytest.mark.parametrize("how", DEFINED_TWICE)
def test_a_step_function_that_is_defined_twice(project, how):
    project.write("main.py", DEFINED_TWICE[how], "print([step() for _ in range(4)])")
    run = project.profile("--step-function __main__:step=decode")
    assert (run.stdout, run.warnings) == ("[1, 1, 1, 1]\n", [])
    assert run.manifest["ranks"][0]["steps"] == {"decode": 5}


def test_a_step_function_that_is_replaced_later_is_a_warning(project):
    project.write("app.py", "def step(): pass")
    project.write("main.py", "import app", "app.step()", "app.step = lambda: None", "app.step()")
    assert project.profile("--step-function app:step=decode").warnings == ["probe-replaced"]
