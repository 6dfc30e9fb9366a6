"""Steps of a plain PyTorch script."""

import pytest

from tests.support.snippets import DECODE, TOKEN_LOOP

TRAINING = """
    import torch
    from torch.utils.checkpoint import checkpoint
    scale, loss = torch.nn.LayerNorm(8), torch.nn.MSELoss()
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8))
    for _ in range(6):
        batch = scale(torch.ones(3, 8))
        loss(checkpoint(model, batch, use_reentrant=True), batch).backward()
"""


def test_the_largest_root_is_the_step(project):
    project.write("main.py", TRAINING)
    run = project.profile("--capture any:4")
    assert run.trace_names == ["id-TP-0.trace.json.gz"]
    trace = run.trace()
    assert trace.steps == ["step[OTHER bs=3]"] * 4
    first = trace.slices("user_annotation")[0]
    inside = {
        op["name"] for op in trace.slices("cpu_op") if first["ts"] <= op["ts"] <= first["ts"] + first["dur"]
    }
    assert "aten::relu" in inside and "aten::layer_norm" not in inside
    assert run.manifest["ranks"][0]["steps"] == {"other": 6}


def test_a_window_that_cannot_fire_warns_while_the_program_runs(project):
    project.write("main.py", TRAINING, "import sys; print('the end', file=sys.stderr)")
    during, after = project.profile("--capture decode:5").stderr.split("the end")
    assert "so decode:5 cannot fire: use --capture any:5" in during
    assert "decode:5 never started: no decode step ran, only other ones: use --capture any:5" in after


def test_positional_and_flat_token_ids(project):
    project.write(
        "main.py",
        "import torch; model = torch.nn.Embedding(9, 4)",
        "for shape in [(7,), (1,), (3, 2), (3, 1)]: model(torch.ones(shape, dtype=torch.int32))",
    )
    steps = ["step[EXTEND bs=1 toks=7]", "step[DECODE bs=1]", "step[EXTEND bs=3 toks=6]", "step[DECODE bs=3]"]
    assert project.profile("--capture any:4").trace().steps == steps


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.parametrize("imports", ["import ENGINE, torch", "import torch, ENGINE"])
def test_it_is_removed_once_an_engine_is_imported(project, engine, imports):
    project.write(f"{engine}/__init__.py", "")
    project.write(
        "main.py",
        imports.replace("ENGINE", engine),
        TOKEN_LOOP,
        "generate(); print(torch.nn.Module.__call__ is torch.nn.Module._wrapped_call_impl)",
    )
    run = project.profile("--capture any:1")
    assert (run.stdout, run.captured()) == ("True\n", [("never_fired", [])])


def test_a_step_function_replaces_it(project):
    project.write("main.py", TOKEN_LOOP, "generate(); model(torch.ones(1, 1, dtype=torch.long))")
    run = project.profile("--step-function __main__:generate=decode")
    assert run.manifest["ranks"][0]["steps"] == {"decode": 1}


@pytest.mark.slow
def test_fx_torchscript_export_and_pickling_still_work(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        import copy, pickle
        ids = torch.ones(2, 1, dtype=torch.long)
        model(ids)
        print(torch.fx.symbolic_trace(model).code, torch.export.export(model, (ids,)).graph_module.code)
        for twin in (torch.jit.script(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            print(torch.equal(twin(ids), model(ids)))
        """,
    )
    run = project.profile("--capture decode:3")
    assert run.stdout == project.run("python", "main.py").stdout
    assert (run.trace().steps, run.warnings) == ([DECODE] * 3, [])
