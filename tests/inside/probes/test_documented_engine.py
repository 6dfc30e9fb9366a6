"""The engine that docs/architecture.md works through, as it is printed there."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[3] / "docs" / "architecture.md"
SERVE = """
    import torch
    from types import SimpleNamespace as Batch
    from tiny.engine import Engine

    engine = Engine(1, 2)
    for _ in range(2):
        engine.batches = [Batch(is_new=True, size=2, tokens=9), *[Batch(is_new=False, size=2, tokens=2)] * 3]
        engine.serve()
"""


@pytest.mark.slow
def test_it_works_from_an_option_and_from_the_entry_point(project):
    *files, pyproject = re.findall(r"```\w+\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for name, text in zip(("engine.py", "probes.toml", "hooks.py"), files, strict=True):
        project.write(f"tiny/{name}", text)
    project.write("tiny/__init__.py")
    project.write("main.py", SERVE)
    project.run("gpuprof", "doctor", "--probes", "tiny/probes.toml")
    runs = [project.profile("--probes tiny/probes.toml --capture decode:2")]
    project.write("tiny-1.dist-info/METADATA", "Name: tiny\nVersion: 1")
    project.write("tiny-1.dist-info/entry_points.txt", re.sub(r'project\.entry-points\.|"', "", pyproject))
    runs.append(project.profile("--capture decode:2", PYTHONPATH=str(project.path)))

    for run in runs:
        (rank,) = run.manifest["ranks"]
        assert (rank["label"], rank["steps"], run.warnings) == ("TP-1", {"prefill": 2, "decode": 6}, [])
        assert run.step_logs[0].steps["follows_idle"].tolist() == [0, 0, 0, 0, 1, 0, 0, 0]
        assert run.captured() == [("complete", [2, 3])]
        assert run.trace().spans.count("sample") == 2
