"""Run directories as releases wrote them. They are never regenerated: every later release must open them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.programs import RunFolder, Trace


@pytest.fixture
def run(tmp_path):
    """Two gloo ranks. Rank 1 spends 4 ms more in `schedule`, and rank 0 collects garbage before step 41."""
    return RunFolder(shutil.copytree(Path(__file__).with_name("run-v1"), tmp_path / "run"))


def test_finishing_it_again_loses_nothing(run):
    manifest, traces = run.manifest, {name: (run.directory / name).read_bytes() for name in run.trace_names}
    spans = run.timeline.spans
    run.timeline.path.unlink()
    run.gpuprof("finish")
    assert {key: run.manifest[key] for key in manifest} == manifest
    assert {name: (run.directory / name).read_bytes() for name in run.trace_names} == traces
    assert run.timeline.spans == spans and len(run.timeline.slices("step")) == 120


def test_every_command_reads_it(run):
    report = run.json("report")
    assert (report["stages"]["decode"]["steps"], report["stages"]["decode"]["p50_ms"]) == (
        54,
        pytest.approx(31.89, abs=0.01),
    )
    assert (0, 41, "gc") in [(stall["rank"], stall["step"], stall["cause"]) for stall in report["stalls"]]
    assert (len(report["traces"]), report["notes"]) == (4, [])
    assert [(rank["rank"], rank["cause"]) for rank in run.json("ranks", expect=1)["ranks"]] == [
        (1, "host"),
        (0, None),
    ]
    assert [(rank["alive"], rank["step"]) for rank in run.status()] == [(False, 60)] * 2
    assert json.loads(run.gpuprof("diff", run.directory, "--json").stdout)["verdict"] == "unchanged"
    run.gpuprof("merge", "-o", merged := run.directory.parent / "all.json")
    assert len(Trace(merged).steps) == 12
