"""Only its owner can read a run, whatever folder it lies in."""

import os
import shutil
import stat
import struct
from pathlib import Path

import pytest

from tests.support.launchers import STEP, STEPS, launcher_command
from tests.support.programs import RunFolder
from tests.support.snippets import GLOO_OPTIONS, GLOO_RANKS

# In the kernel's form: a version, and then all rights for the owner, the group and the others.
OPEN_TO_ALL = struct.pack("<I" + "HHi" * 3, 2, 0x01, 7, -1, 0x04, 7, -1, 0x20, 7, -1)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def exposed(folder):
    return sorted(path.name for path in folder.iterdir() if mode(path) & 0o077)


@pytest.fixture
def shared(project):
    for name in ("run", "run/processes"):
        (project.path / name).mkdir()
        (project.path / name).chmod(0o775)
    project.write("run/theirs.txt", "").chmod(0o644)
    return project.path / "run"


def with_umask(project, *command):
    return project.run("sh", "-c", 'umask 002; exec "$@"', "sh", *command)


def test_in_a_folder_that_was_there_before(project, shared):
    project.write("main.py", GLOO_RANKS, "print(oct(os.umask(0)))")
    launcher = launcher_command(project, *GLOO_OPTIONS.split(), "--capture=decode:2")
    assert with_umask(project, *launcher, "python", "main.py", 2, 5, -1, 0).stdout == "0o2\n"
    (shared / "store").unlink(missing_ok=True)  # the program's
    assert len(list(shared.glob("*.trace.json.gz"))) == 4 and (shared / "report.html").exists()
    with_umask(project, *launcher, "true")
    with_umask(project, "gpuprof", "finish", "run")
    with_umask(project, "gpuprof", "merge", "run", "-o", "merged.json")
    assert (exposed(shared), mode(shared), mode(project.path / "merged.json")) == (
        ["theirs.txt"],
        0o775,
        0o664,
    )


def test_in_a_folder_whose_default_access_list_overrides_the_umask(project, shared):
    try:
        os.setxattr(shared, "system.posix_acl_default", OPEN_TO_ALL)
    except OSError:
        pytest.skip("this file system has no access lists")
    project.run(*launcher_command(project, STEPS), "python", "-c", STEP + "step()")
    assert (shared / "report.html").exists() and exposed(shared) == ["theirs.txt"]


def test_the_report_of_nsys(project, shared):
    assert with_umask(project, *launcher_command(project, "--nsys"), "sh", "-c", "umask").stdout == "0002\n"
    assert (shared / "nsys.nsys-rep").exists() and exposed(shared) == ["theirs.txt"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_command_under_sudo_leaves_the_run_to_its_owner(tmp_path):
    run = RunFolder(shutil.copytree(Path(__file__).parents[1] / "released/run-v1", tmp_path / "run"))
    for path in run.directory.rglob("*"):
        os.chown(path, 1234, -1)
    run.gpuprof("finish")
    assert (run.directory / "report.html").exists()
    assert {path.stat().st_uid for path in run.directory.rglob("*")} == {1234}
