import pytest

from tests.support import transformers_programs
from tests.support.snippets import DECODE, TOKEN_LOOP


@pytest.mark.slow
def test_paths_down_to_the_depth(project, tiny_llama):
    project.write("main.py", transformers_programs.LOAD, "generate(4)")
    spans = project.profile("--capture decode:1 --layers 4", "python", "main.py", tiny_llama).trace().spans
    parts = ("", ".input_layernorm", ".self_attn", ".post_attention_layernorm", ".mlp")
    layers = [f"model.layers.{n}{part}" for n in range(2) for part in parts]
    assert spans == [
        DECODE,
        "model",
        "model.embed_tokens",
        "model.rotary_emb",
        *layers,
        "model.norm",
        "lm_head",
    ]


def test_attached_only_while_a_window_is_open(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        original = torch.nn.Module.__call__

        def step():
            model(torch.ones(1, 1, dtype=torch.long))
            return torch.nn.Module.__call__ is not original

        print([step() for _ in range(4)])
        """,
    )
    run = project.profile("--step-function __main__:step --capture any:2:start_step=2 --layers 1")
    assert run.stdout == "[False, True, True, False]\n"
    assert run.trace().spans == ["step", "step[OTHER]", "embed", "head"] * 2


@pytest.mark.parametrize(
    ("options", "count"), [("--nvtx layers", 3), ("--nvtx all", 0), ("--layers 1 --nvtx user", 0)]
)
def test_the_nvtx_gate_needs_no_window(project, nvtx_listener, options, count):
    project.write("main.py", TOKEN_LOOP, "generate(3)")
    project.profile(options, **nvtx_listener.variables)
    assert [found.name for found in nvtx_listener.ranges() if "step" not in found.name] == [
        "embed",
        "head",
    ] * count


COMPILED = """
    import torch

    graphs = []

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    class Block(torch.nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            if not FULLGRAPH:
                torch._dynamo.graph_break()
            return self[1](x)

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(Block(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(2)))
    options = dict(backend=backend, fullgraph=FULLGRAPH)
    COMPILE

    def step():
        return round(model(torch.ones(2, 4)).sum().item(), 5)

    print([step() for _ in range(6)])
    counters = torch._dynamo.utils.counters
    print(graphs, len(counters["graph_break"]), dict(counters["frames"]))
"""


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize(
    ("compiling", "spans"),
    [
        ("model = torch.compile(model, **options)", []),
        ("for block in model: block.compile(**options)", ["0", "1"]),
    ],
    ids=["whole", "by block"],
)
@pytest.mark.slow
def test_no_new_graph_break_and_no_recompilation(project, compiling, spans, fullgraph):
    project.write("main.py", COMPILED.replace("FULLGRAPH", str(fullgraph)).replace("COMPILE", compiling))
    bare = project.run("python", "main.py").stdout
    # Compiled inside a window, and compiled before one.
    for windows in ("any:1,any:1:start_step=4", "any:1:start_step=3,any:1:start_step=5"):
        run = project.profile(f"--step-function __main__:step --layers 3 --capture {windows}")
        assert (run.stdout, run.warnings) == (bare, [])
        assert [name for name in run.trace("id_2-*").spans if name[0].isdigit()] == spans
