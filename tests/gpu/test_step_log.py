"""Device time on a real GPU."""

import numpy as np
import pytest

from tests.support.snippets import GPU_LOOP

pytestmark = pytest.mark.gpu


def test_device_time_is_that_of_the_kernels_and_costs_no_sync(project):
    project.write(
        "main.py",
        GPU_LOOP,
        """
        ids = torch.ones(2, 1, dtype=torch.long)
        step(ids).sum().item()
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(30):
            step(ids)
        torch.cuda.set_sync_debug_mode("default")
        generate(5)
        """,
    )
    run = project.profile("--step-function __main__:step --capture decode:5:start_step=33")
    kernels_ns = sum(kernel["dur"] for kernel in run.trace().slices("kernel")) * 1000 / 5
    steps = run.step_logs[0].steps[1:31]
    assert np.median(steps["device_ns"]) == pytest.approx(kernels_ns, rel=0.2) and run.warnings == []
    assert np.median(steps["end_ns"] - steps["start_ns"]) < kernels_ns / 2


def test_a_graph_built_inside_a_step_is_unharmed_and_its_replays_are_counted(project):
    project.write(
        "main.py",
        GPU_LOOP,
        """
        graph, ids = torch.cuda.CUDAGraph(), torch.ones(2, 1, dtype=torch.long)
        def run(work): work()
        def build():
            with torch.cuda.graph(graph):
                run(lambda: step(ids))
        for work in (lambda: step(ids), build, graph.replay, graph.replay):
            run(work)
        torch.cuda.synchronize()
        """,
    )
    run = project.profile("--step-function __main__:run")
    steps = run.step_logs[0].steps
    assert steps["graph_replays"].tolist() == [0, 0, 1, 1] and (steps["device_ns"] > 0).all()
