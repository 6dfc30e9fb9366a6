"""A damaged run gives what can be read, and says what cannot."""

import ast
import json
import os
import shutil

import pytest

from tests.faults.fuzzing import ROOT, RUN
from tests.support.programs import RunFolder

RANK_1 = "processes/18f4ba8abfcbf25d-node0-7672"
# Or root could read the files that are made unreadable.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)


@pytest.fixture
def run(tmp_path):
    """Two ranks of 60 steps each, and four traces."""
    return RunFolder(shutil.copytree(RUN, tmp_path / "run"))


def append(path, content):
    path.write_bytes(path.read_bytes() + content)


def with_key(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


BAD_LINES = b"""{"record": []}
{"record": "WindowsArmed", "request": null, "windows": ["decod:x"], "merge": true}
{"record": "PhaseBegan", "number": 0, "name": "x", "unix_time_ns": 1e99, "free_bytes": 0, "details": {}}
{"record": "PreflightMeasured", "rank": 0, "world_size": 9999999999, "host": "node0"}
"""
HARMLESS = {
    "run.json is damaged (": lambda run: (run / "run.json").write_text('{"x": ' + "[" * 100_000),
    "skipped its ranks": lambda run: with_key(run / "run.json", ranks=[{"rank": "one"}]),
    "skipped its settings": lambda run: with_key(run / "run.json", settings={"GPUPROF_RANKS": "x"}),
    "skipped 4 lines": lambda run: append(run / RANK_1 / "journal.jsonl", BAD_LINES),
    "7672.bak is left out": lambda run: shutil.copytree(run / RANK_1, run / f"{RANK_1}.bak"),
    "7672.2026-01-31 is left out": lambda run: shutil.copytree(run / RANK_1, run / f"{RANK_1}.2026-01-31"),
}


@pytest.mark.parametrize("message", HARMLESS)
def test_damage_that_costs_no_step(run, message):
    HARMLESS[message](run.directory)
    damaged = (run.directory / "run.json").read_bytes()
    status, report, finish = (
        run.gpuprof("status", "--json"),
        run.gpuprof("report", "--json"),
        run.gpuprof("finish"),
    )
    assert all(message in done.stderr for done in (status, report, finish))
    assert [rank["step"] for rank in json.loads(status.stdout)["ranks"]] == [60, 60]
    assert json.loads(report.stdout)["stages"]["decode"]["steps"] == 54
    assert [sum(rank["steps"].values()) for rank in run.manifest["ranks"]] == [60, 60]
    assert run.warnings == ["damaged-run"] and (run.directory / "run.json.old").read_bytes() == damaged


@pytest.mark.parametrize("name", ["journal.jsonl", "tally.bin", "steps.ring"])
@pytest.mark.parametrize("replace", [os.path.exists, os.mkfifo], ids=["gone", "a named pipe"])
def test_one_rank_loses_a_file_and_the_other_is_whole(run, name, replace):
    (path := run.directory / RANK_1 / name).unlink()
    replace(path)
    status = run.gpuprof("status", "--json")
    assert name in status.stderr and json.loads(status.stdout)["ranks"][0]["step"] == 60
    report = run.json("report")
    assert any(name in note for note in report["notes"]) and report["stages"]["decode"]["steps"] == 54


def test_a_backup_of_a_trace_is_not_counted(run):
    for name in (run.trace_names[0], "timeline.trace.json.gz"):
        shutil.copy(run.directory / name, run.directory / f"{name}.bak")
    assert len(run.json("report")["traces"]) == 4


def test_the_run_json_of_another_program_is_left_alone(project):
    project.write("run.json", '{"name": "training"}')
    assert "is not a run directory" in project.run("gpuprof", "finish", ".", expect=2).stderr
    assert [path.read_text() for path in project.path.iterdir()] == ['{"name": "training"}']


def test_an_error_that_nobody_foresaw_is_one_line(project, run):
    project.write("broken/numpy.py", "raise ZeroDivisionError('out of order')")
    done = project.run("gpuprof", "report", run.directory, expect=2, PYTHONPATH="broken")
    assert done.stderr.count("\n") == 1 and "ZeroDivisionError: out of order" in done.stderr


@pytest.mark.slow
def test_no_damage_makes_any_command_raise(project):
    fuzzer = ["python", "-X", "dev", "-m", "tests.faults.damaged_runs", 0, 24]
    outcomes = ast.literal_eval(project.run(*AS_A_USER, *fuzzer, PYTHONPATH=str(ROOT)).stdout)
    assert outcomes["answers"] > 4 * outcomes["refusals"]
