"""sitecustomize, and what it may and may not do to a process."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.snippets import DECODE, TOKEN_LOOP

ROOT = Path(__file__).parent.parent


def test_nothing_heavy_is_imported_before_the_program_does(project):
    project.write(
        "main.py",
        """
        import sys
        from gpuprof_auto import instrument, profile_range
        print([name for name in sys.modules if name.split(".")[0] in ("torch", "numpy", "nvtx", "click")])
        print([m for m in sys.modules if ".outside" in m], [p for p in sys.path if "sitecustomize" in p])
        """,
    )
    assert project.profile("--capture decode:1 --nvtx all --span colorsys:rgb_to_hsv").stdout == "[]\n[] []\n"


def test_an_existing_sitecustomize_still_runs_and_is_the_one_imported(project):
    project.write("theirs/sitecustomize.py", "print('theirs ran'); MARK = 7")
    project.write("main.py", "import sitecustomize; print(sitecustomize.MARK)")
    run = project.profile("", "env", "python", "main.py", PYTHONPATH="theirs")
    assert run.stdout == "theirs ran\n7\n"
    assert "summary of" in run.stderr


def test_an_existing_sitecustomize_that_fails_is_reported_as_without_us(project):
    project.write("theirs/sitecustomize.py", "import no_such_module")
    project.write("main.py", TOKEN_LOOP, "generate()")
    run = project.profile("--capture decode:1", "sh", "-c", "PYTHONPATH=$PYTHONPATH:theirs python main.py")
    assert "No module named 'no_such_module'" in run.stderr
    assert run.trace().steps == [DECODE]


def test_an_interpreter_without_us_runs_after_one_line(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.path / "other"], check=True)
    run = project.profile("", "sh", "-c", "other/bin/python -c 'print(1); exit(3)' 2>warning", expect=3)
    (line,) = (project.path / "warning").read_text().splitlines()
    assert run.stdout == "1\n" and "runs unprofiled: No module named 'gpuprof_auto'" in line


def test_a_bad_variable_in_a_worker_costs_one_line(project):
    run = project.profile("", "sh", "-c", "GPUPROF_CAPTURE=oops python -c 'print(1)'")
    assert run.stdout == "1\n" and "runs unprofiled: bad GPUPROF_CAPTURE 'oops'" in run.stderr


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_children_capture(project, method):
    project.write("lib.py", TOKEN_LOOP)
    project.write(
        "main.py",
        f"""
        import multiprocessing
        def work():
            import lib
            lib.generate(4)
        if __name__ == "__main__":
            worker = multiprocessing.get_context("{method}").Process(target=work)
            worker.start()
            worker.join()
            print(worker.pid)
        """,
    )
    run = project.profile("--capture decode:9")
    assert run.trace().steps == [DECODE] * 3
    assert [worker["pid"] for worker in run.manifest["ranks"]] == [int(run.stdout)]


def test_the_wheel_shadows_no_sitecustomize_and_finds_its_own(project):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", project.path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(project.path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"gpuprof_auto"}
        wheel.extractall(project.path / "site")
    project.write("main.py", TOKEN_LOOP, "import os; generate(); print(os.environ['PYTHONPATH'])")
    run = project.profile("--capture decode:1", PYTHONPATH=str(project.path / "site"))
    assert run.stdout.startswith(f"{project.path}/site/gpuprof_auto/bootstrap:")
    assert run.trace().steps == [DECODE]
