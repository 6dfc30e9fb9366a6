"""Installing as users do, outside the checkout. The git URL gives what is committed."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.launchers import STEP, STEPS
from tests.support.programs import BIN
from tests.support.snippets import DECODE, TOKEN_LOOP

pytestmark = pytest.mark.installs

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-d", folder], cwd=ROOT, check=True)
    return {
        "wheel": list(folder.glob("*.whl")),
        "sdist": list(folder.glob("*.tar.gz")),
        "git": [f"git+{ROOT.as_uri()}"],
        "editable": ["-e", ROOT],
    }


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("source", ["wheel", "sdist", "git", "editable"])
def test_the_answers_need_no_torch_and_the_main_job_runs(project, sources, source, installer):
    project.run(sys.executable, "-m", "venv", "--without-pip", "fresh")
    python = project.path / "fresh/bin/python"
    install = ["pip", "--python", python, "install"]
    if installer == "uv":
        install = ["uv", "pip", "install", "--python", python]
    project.run(BIN / install[0], *install[1:], *sources[source])
    only_fresh = {"PATH": f"{python.parent}:/usr/bin:/bin"}

    assert "No module named 'torch'" in project.run(python, "-c", "import torch", expect=1).stderr
    report = project.run(
        "gpuprof", "report", ROOT / "tests/released/run-v1", "--json", "--html=p", **only_fresh
    )
    assert json.loads(report.stdout)["stages"]["decode"]["steps"] == 54

    (site,) = project.path.glob("fresh/lib/*/site-packages")
    (site / "torch.pth").write_text(sysconfig.get_path("purelib"))  # last on the path, to spare a download
    project.write("main.py", TOKEN_LOOP, "import gpuprof_auto; generate(); print(gpuprof_auto.__file__)")
    run = project.profile("--capture decode:2", **only_fresh)
    assert Path(run.stdout).is_relative_to(ROOT if source == "editable" else site)
    assert run.trace().steps == [DECODE] * 2 and (run.directory / "report.html").exists()
    assert run.manifest["why_not_native"] is None


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_the_twin_runs_and_says_so(project, sources, compiler):
    project.run(sys.executable, "-m", "venv", "--without-pip", "fresh")
    python = project.path / "fresh/bin/python"
    project.run("pip", "--python", python, "install", "--no-cache-dir", *sources["sdist"], CC=compiler)
    only_fresh = {"PATH": f"{python.parent}:/usr/bin:/bin"}
    project.write("main.py", STEP, "step(), step()")
    run = project.profile(STEPS, **only_fresh)
    assert run.step_logs[0].steps["number"].tolist() == [1, 2]
    for said in (run.stderr, project.run("gpuprof", "doctor", expect=None, **only_fresh).stdout):
        assert "pure-Python core" in said and "reinstall with a C compiler" in said
