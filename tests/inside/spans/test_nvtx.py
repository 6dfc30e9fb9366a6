"""NVTX ranges, as a real tool sees them."""

import pytest

from tests.support.nvtx import COLORS
from tests.support.snippets import DECODE, PREFILL, TOKEN_LOOP

HELPERS = """
    import multiprocessing, os
    import gpuprof_auto as gpuprof

    @gpuprof.scheduler_nvtx_method("scheduler.run_batch")
    def run_batch():
        with gpuprof.forward_nvtx_range("forward", color="green"), gpuprof.operations_nvtx_range("operation"):
            with gpuprof.profile_range("mine"):
                with gpuprof.profile_range("always", color="cyan", nvtx_enabled=True):
                    print(os.getpid())

    if __name__ == "__main__":
        worker = multiprocessing.get_context("spawn").Process(target=run_batch)
        worker.start()
        worker.join()
"""


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {"always": "cyan"}),
        ({"SGLANG_ENABLE_NVTX_SCHEDULER": "1"}, {"always": "cyan", "scheduler.run_batch": "red"}),
        ({"GPUPROF_NVTX": "forward,operations"}, {"always": "cyan", "forward": "green", "operation": "blue"}),
        ({"GPUPROF_NVTX": "user"}, {"always": "cyan", "mine": "blue"}),
        ({"GPUPROF_NVTX": "all", "GPUPROF_DISABLE": "1"}, {}),
    ],
)
def test_each_helper_follows_its_gate_in_a_spawned_worker(project, nvtx_listener, variables, expected):
    project.write("main.py", HELPERS)
    worker = int(project.run("python", "main.py", **variables, **nvtx_listener.variables).stdout)
    seen = {(found.pid, found.name, found.color) for found in nvtx_listener.ranges()}
    assert seen == {(worker, name, COLORS[color]) for name, color in expected.items()}


def test_ranges_need_no_profiler_and_nest(project, nvtx_listener):
    project.write("main.py", TOKEN_LOOP, "generate(2)")
    project.profile("--nvtx forward,user --span __main__:generate", **nvtx_listener.variables)
    nesting = [(found.name, found.parent) for found in nvtx_listener.ranges()]
    assert nesting == [(PREFILL, "generate"), (DECODE, "generate"), ("generate", None)]


def test_endless_names_do_not_fill_nvtxs_string_table(project, nvtx_listener):
    project.write(
        "main.py",
        """
        from gpuprof_auto import profile_range
        for number in range(5000):
            with profile_range(f"request {number}", nvtx_enabled=True):
                pass
        """,
    )
    project.run("python", "main.py", **nvtx_listener.variables)
    names = [found.name for found in nvtx_listener.ranges()]
    assert (len(names), len(set(names)), names[0], names[-1]) == (5000, 4097, "request 0", "request #")


@pytest.mark.slow
def test_a_missing_package_costs_one_warning_for_all_processes(project):
    project.write("hidden/nvtx.py", "raise ImportError('no nvtx here')")
    project.write("main.py", TOKEN_LOOP, "generate()")
    twice = ("sh", "-c", "python main.py; python main.py")
    run = project.profile(
        "--nvtx all --span __main__:generate --capture decode:1", *twice, PYTHONPATH="hidden"
    )
    assert run.stderr.count("gpuprof: warning:") == 1 and run.warnings == ["nvtx-missing"]
    assert run.trace("id-*").steps == [DECODE]


def test_a_bad_colour_costs_that_span_only(project, nvtx_listener):
    project.write("main.py", HELPERS.replace('"green"', '"not a colour"'))
    result = project.run("python", "main.py", GPUPROF_NVTX="forward", **nvtx_listener.variables)
    assert "span forward failed with" in result.stderr
    assert [found.name for found in nvtx_listener.ranges()] == ["always"]
