"""Under torch.compile we add no graph, no break, no recompilation and no warning."""

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
    import torch
    from gpuprof_auto import profile_range

    graphs = []

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    def helper(x):
        with profile_range("range"):
            return x.sin()

    class Block(torch.nn.Linear):
        def forward(self, x):
            x = helper(super().forward(x))
            if not FULLGRAPH:
                torch._dynamo.graph_break()
            return x.cos()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList(type(f"Block{n}", (Block,), {})(4, 4) for n in range(3))

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    torch.manual_seed(0)
    model = Model()
    options = dict(backend=backend, fullgraph=FULLGRAPH)
    COMPILE
    print([round(run(torch.ones(2, 4)).sum().item(), 5) for _ in range(6)])
    counters = torch._dynamo.utils.counters
    print(graphs, len(counters["graph_break"]), dict(counters["frames"]))
"""
WAYS = {
    "module": ("run = torch.compile(model, **options)", 2),
    "in place": ("model.compile(**options); run = model", 2),
    "function": ("run = torch.compile(lambda x: model(x), **options)", 0),
}


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_same_graphs_as_a_bare_run(project, nvtx_listener, way, fullgraph):
    line, steps = WAYS[way]
    project.write("main.py", PROGRAM.replace("FULLGRAPH", str(fullgraph)).replace("COMPILE", line))
    options = "--capture any:2:start_step=3 --nvtx all --span __main__:helper --span __main__:Block.forward"
    bare, run = project.run("python", "main.py"), project.profile(options, **nvtx_listener.variables)
    assert run.stdout == bare.stdout
    assert [
        line for line in run.stderr.splitlines() if "Warning" in line or line.startswith(("W", "[W"))
    ] == []
    assert (run.warnings, len(run.captured()[0][1])) == ([], steps)
