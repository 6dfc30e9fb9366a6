"""Samples of a real GPU."""

import pytest

from tests.support.snippets import GPU_LOOP

pytestmark = pytest.mark.gpu


def test_a_busy_gpu_is_found_by_its_uuid_and_sampled(project):
    project.write(
        "main.py",
        GPU_LOOP,
        """
        import time
        end_s = time.monotonic() + 10
        while time.monotonic() < end_s:
            generate(5)
        print(torch.cuda.clock_rate())
        """,
    )
    run = project.profile("--step-function __main__:step")
    (gpu,) = run.json("report")["gpus"].values()
    assert gpu["busy_samples"] >= 3 and run.warnings == []
    assert gpu["mean_clock_mhz"] == pytest.approx(int(run.stdout), rel=0.3)
    assert (
        gpu["mean_clock_mhz"] <= gpu["max_clock_mhz"]
        and 10 < gpu["hottest_c"] < 110
        and gpu["most_power_w"] > 10
    )
