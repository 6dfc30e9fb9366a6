"""Short, seeded runs of the fuzzer."""

import pytest

from tests.faults.fuzzing import ROOT


@pytest.mark.parametrize(
    ("target", "cases"), [("windows", 2000), ("probe_table", 1000), ("step_log", 100), ("trace", 200)]
)
@pytest.mark.slow
def test_a_result_or_a_refusal(project, target, cases):
    done = project.run("python", "-m", "tests.faults.fuzzing", target, 0, cases, PYTHONPATH=str(ROOT))
    assert "results" in done.stdout
