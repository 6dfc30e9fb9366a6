"""One run names the kernels in its graphs and gives its limit: on the double, and on a GPU."""

import pytest

from tests.support.gpu_double import gpu_double
from tests.support.models import MULTIPLIED_WEIGHTS
from tests.support.transformers_programs import LOAD

ON_THE_DOUBLE = """
    from tests.support.gpu_double.cuda import Kernel

    DEVICE = "cpu"

    def operator(name, kernel):
        def launch(*tensors):
            with torch._C._profiler._RecordFunctionFast(name, list(tensors)):
                gpu.launch(Kernel(kernel, 100_000), host_ns=100_000)
            return tensors[0]
        return launch

    mm, silu = operator("aten::mm", "gemm_kernel"), operator("aten::silu", "silu_kernel")

    def capture(run):
        run()
        with gpu.graph() as kernels:
            run()
        return lambda: gpu.replay(kernels)
"""
ON_A_GPU = """
    import torch

    DEVICE, mm, silu = "cuda", torch.mm, torch.nn.functional.silu

    def capture(run):
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        return graph.replay
"""
ENGINE = """
    class Layer(torch.nn.Linear):
        def forward(self, x): return silu(mm(x, self.weight))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(*(Layer(256, 256, device=DEVICE) for _ in range(3)))
        def forward(self, x): return self.layers(x)

    def build_graph(size):
        x = torch.ones(size, 256, device=DEVICE)
        with torch.no_grad():
            return capture(lambda: model(x)), x

    def step(input_ids):
        replay()
        torch.cuda.synchronize()

    model = Model()
    replay, _ = build_graph(8)
    for _ in range(8):
        step(torch.ones(8, 1))
    print("served")
"""
PROBES = """
    version = 1
    probe = [{ at = "__main__:build_graph", span = false, builds_graphs = true }]
"""
OPTIONS = "--probes probes.toml --step-function __main__:step=decode --capture decode:4"


@pytest.fixture
def write_engine(project):
    project.write("probes.toml", PROBES)
    return lambda *device: project.write("main.py", *device, ENGINE)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param([gpu_double(), ON_THE_DOUBLE], id="double"),
        pytest.param([ON_A_GPU], id="gpu", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_one_run_names_the_kernels_in_its_graphs(project, write_engine, device):
    write_engine(*device)
    run = project.profile(f"{OPTIONS} --record-graphs")
    report = run.json("report")
    (trace,), operators = report["traces"], report["work"]["decode"]["operators"]
    assert trace["named_graph_kernels"] == trace["graph_kernels"] >= 4 * 6
    assert {one["name"]: list(one["ms_by_shapes"]) for one in operators} == {
        "aten::mm": ["[8, 256] [256, 256]"],
        "aten::silu": ["[8, 256]"],
    }
    assert (trace["layers"], run.stdout, run.warnings) == (3, "served\n", [])


@pytest.mark.slow
def test_graphs_are_not_recorded_under_the_programs_own_profiler(project, write_engine):
    write_engine(
        gpu_double(),
        ON_THE_DOUBLE,
        "import atexit; (own := torch.profiler.profile()).start(); atexit.register(own.stop)",
    )
    run = project.profile("--probes probes.toml --record-graphs")
    assert (run.stdout, run.warnings) == ("served\n", ["graphs-not-recorded"])
    assert not (run.directory / "graph_capture_profile").exists()


@pytest.mark.slow
def test_a_run_needs_no_flag_for_its_limit(project, tiny_llama):
    project.write("main.py", gpu_double(), LOAD, "generate(4, max_new_tokens=8, min_new_tokens=8)")
    report = project.profile("", "python", "main.py", tiny_llama).json("report")
    (limit,) = (one for one in report["limits"] if one["stage"] == "decode")
    cache = 2 * 8 * (2 * 2 * 128)  # requests, their mean context, and a token's values
    assert (limit["device"], limit["bound"]) == ("NVIDIA H200", "memory")
    assert limit["bytes"] == pytest.approx(4 * (MULTIPLIED_WEIGHTS + cache), rel=0.002)
