"""Captures on a real GPU."""

import pytest
import torch

from tests.support import transformers_programs
from tests.support.snippets import DECODE, GPU_LOOP

pytestmark = pytest.mark.gpu


def kernels(trace, word):
    return sum(f"{word}_kernel" in name for name in trace.names("kernel"))


@pytest.mark.parametrize("options", ["", "--light", "--activities GPU", "--with-stack --record-shapes"])
def test_a_capture_holds_its_own_kernels_and_no_others(project, options):
    project.write("main.py", GPU_LOOP, "generate(4); generate(4)")
    run = project.profile(f"--step-function __main__:step --capture prefill:2,decode:6 {options}")
    assert [status for status, _ in run.captured()] == ["complete"] * 2 and run.warnings == []
    prefill, decode = run.trace("*-EXTEND"), run.trace("*-DECODE")
    assert [kernels(trace, word) for trace in (prefill, decode) for word in ("sin", "cos")] == [2, 0, 0, 6]
    if options != "--activities GPU":
        assert decode.steps == [DECODE] * 6
        assert bool(decode.names("cpu_op")) == (options != "--light")


def test_twenty_captures_in_a_row_all_have_kernels(project):
    project.write("main.py", GPU_LOOP, "generate(40)")
    run = project.profile("--step-function __main__:step --capture decode:2:repeat=20")
    assert [kernels(run.trace(name.removesuffix(".trace.json.gz")), "cos") for name in run.trace_names] == [
        2
    ] * 20


def test_a_window_that_max_pause_cuts_holds_each_kernel_once(project):
    project.write("main.py", GPU_LOOP, "generate(200)")
    run = project.profile("--step-function __main__:step --capture decode:200:max_pause=0.01:max_pieces=1")
    assert run.captured() == [("complete", list(range(2, 202)))]
    assert run.manifest["captures"][0]["pieces"] > 1 and kernels(run.trace(), "cos") == 200


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_model_on_the_second_gpu_is_captured_without_a_context_on_the_first(project):
    program = GPU_LOOP.replace('"cuda"', '"cuda:1"')
    project.write("main.py", program, "generate(4); print(torch._C._cuda_hasPrimaryContext(0))")
    run = project.profile("--step-function __main__:step --capture decode:3")
    assert (run.stdout, kernels(run.trace(), "cos")) == ("False\n", 3)


def test_graph_capture_is_no_step_and_a_replay_has_its_kernels(project):
    project.write(
        "main.py",
        GPU_LOOP,
        """
        graph, ids = torch.cuda.CUDAGraph(), torch.ones(2, 1, dtype=torch.long)
        weights @ weights  # cuBLAS cannot start during a graph capture
        with torch.cuda.graph(graph):
            step(ids)

        def replay(input_ids):
            graph.replay()

        for _ in range(5):
            replay(ids)
        """,
    )
    run = project.profile("--step-function __main__:step --step-function __main__:replay --capture decode:3")
    assert run.manifest["ranks"][0]["steps"] == {"decode": 5}
    assert kernels(run.trace(), "cos") == 3


def test_transformers_generates_the_same_tokens(project, tiny_llama):
    on_gpu = "model.cuda(); torch.set_default_device('cuda')"
    project.write("main.py", transformers_programs.LOAD, on_gpu, transformers_programs.GENERATE)
    command = ("python", "main.py", tiny_llama)
    run = project.profile("--capture decode:5", *command)
    assert run.stdout == project.run(*command).stdout
    assert run.trace().steps == [DECODE] * 5 and run.trace().names("kernel")


def test_a_capture_does_not_start_cuda_in_a_cpu_program(project):
    program = "import torch; m = torch.nn.ReLU(); m(torch.ones(1)); print(torch.cuda.is_initialized())"
    assert project.profile("--capture any:1", "python", "-c", program).stdout == "False\n"
