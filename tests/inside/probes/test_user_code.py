"""--span, --step-function, --probes and third-party engines."""

import pytest

from tests.support.programs import RunFolder
from tests.support.snippets import DECODE, PREFILL

LIBRARY = """
    import asyncio, torch

    def function(): torch.ones(1)
    def generator(): yield torch.ones(1)
    async def coroutine(): torch.ones(1)
    def größe(): pass

    class Base:
        def inherited(self): torch.ones(1)

    class Engine(Base):
        def method(self): torch.ones(1)
        @staticmethod
        def static(): torch.ones(1)
        @classmethod
        def of_class(cls): return cls
        @property
        def size(self): return 3

    def step(input_ids):
        engine = Engine()
        function(), list(generator()), asyncio.run(coroutine()), größe()
        engine.method(), engine.static(), engine.inherited(), Base().inherited()
        assert Engine.of_class() is Engine and engine.size == 3

    def main():
        for length in (4, 1, 1, 1):
            step(torch.ones(2, length, dtype=torch.long))
"""
TARGETS = [
    "function",
    "generator",
    "coroutine",
    "Engine.method",
    "Engine.static",
    "Engine.of_class",
    "Engine.inherited",
]


@pytest.fixture
def library(project):
    project.write("lib.py", LIBRARY)
    project.write("main.py", "import lib; lib.main()")


def test_every_kind_of_callable_once_however_often_it_is_named(project, library):
    spans = "".join(f" --span lib:{name}" for name in [*TARGETS, *TARGETS, "step", "größe"])
    run = project.profile(f"--capture prefill:1,decode:2 --step-function lib:step {spans}")
    generator_ends = "generator"
    expected = [*TARGETS, generator_ends, "step", PREFILL, "gr&#246;&#223;e"]
    assert sorted(run.trace("*-EXTEND").spans) == sorted(expected)
    assert run.trace("*-DECODE").steps == [DECODE] * 2
    assert "your code: 9 probes attached, 0 missing" in run.stderr


def test_a_step_function_with_a_stage_of_its_own(project, library):
    run = project.profile("--capture mixed:4 --step-function lib:step=MIXED")
    assert run.trace("*-MIXED").steps == ["step[MIXED bs=2]"] * 4
    assert "inferred" not in run.stderr


def test_a_coroutine_as_a_step(project):
    project.write(
        "main.py",
        """
        import asyncio, torch
        async def step():
            await asyncio.sleep(0.01)
            torch.ones(1)
        async def main():
            for _ in range(4):
                await step()
        asyncio.run(main())
        """,
    )
    trace = project.profile("--capture decode:2 --step-function __main__:step=decode").trace()
    assert (trace.steps, trace.names("cpu_op").count("aten::ones")) == (["step[DECODE]"] * 2, 2)


def test_targets_that_cannot_be_had_are_named_with_the_reason(project, library):
    targets = ["lib:absent", "lib:Engine", "lib:Engine.size", "unused:thing", "__main__:nowhere"]
    stderr = project.profile(" ".join(f"--span {target}" for target in targets)).stderr
    assert "your code: 0 probes attached, 5 missing" in stderr
    assert "missing absent: lib has no absent" in stderr
    assert "missing Engine: lib:Engine cannot be wrapped: TypeError: it is a type" in stderr
    assert "missing Engine.size: lib:Engine.size cannot be wrapped: TypeError: it is a property" in stderr
    assert "missing thing: no profiled process imported unused" in stderr
    assert "missing nowhere: __main__ has no nowhere" in stderr


TABLE = """
    version = 1
    engine = "toy"

    [[probe]]
    name = 'the "step"'
    at = ["old_lib:step", "lib:Moved.step", "lib:step"]
    describe = "hooks:describe"

    [[probe]]
    at = "lib:function"
    label = "hooks:label"

    [[probe]]
    at = "lib:gone"

    [[probe]]
    at = "lib:not_yet"
    since = "3"
"""
HOOKS = """
    calls = 0
    def describe(input_ids):
        global calls
        calls += 1
        return {"stage": "decode", "batch_size": calls, "warmup": calls == 1}
    def label():
        return f"call {calls}"
"""


def test_a_probe_file(project, library):
    project.write("probes.toml", TABLE)
    project.write("hooks.py", HOOKS)
    run = project.profile(
        "--capture decode:2 --probes probes.toml", "sh", "-c", "cd /; python $OLDPWD/main.py"
    )
    assert run.trace().spans == [
        n for bs in (2, 3) for n in ("the 'step'", f"step[DECODE bs={bs}]", f"call {bs}")
    ]
    assert run.captured() == [("complete", [1, 2])]


def install_plug_in(project, table):
    project.write("site/toy-2.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: toy\nVersion: 2.0\n")
    project.write(
        "site/toy-2.0.dist-info/entry_points.txt", "[gpuprof_auto.engines]\ntoy = toy.gpuprof:probes.toml\n"
    )
    project.write("site/toy/__init__.py", "raise SystemExit('the plug-in was imported')")
    project.write("site/toy/gpuprof/probes.toml", table)


def test_an_engine_from_another_package(project, library):
    install_plug_in(project, TABLE)
    project.write("hooks.py", HOOKS)
    run = project.profile("--capture decode:1", PYTHONPATH="site")
    assert run.trace().steps == ["step[DECODE bs=2]"]
    assert "toy 2.0: 2 probes attached, 1 missing\n    missing gone: lib has no gone" in run.stderr


def test_a_broken_plug_in_costs_a_warning(project, library):
    install_plug_in(project, "version = 9")
    run = project.profile("--capture decode:1 --step-function lib:step", PYTHONPATH="site")
    assert (run.warnings, run.trace().steps) == (["plug-in-failed"], [DECODE])


@pytest.mark.parametrize(
    "fault", ["1 / 0", "'text'", "{'stage': 'verify'}", "{'batch_size': input_ids.sum()}"]
)
def test_a_describe_function_that_goes_wrong_costs_its_probe_only(project, library, fault):
    project.write("probes.toml", TABLE)
    project.write(
        "hooks.py", HOOKS.replace("calls += 1", f"calls += 1\n        if calls == 3: return {fault}")
    )
    project.write("main.py", "import lib, torch; lib.main(); print(torch.autograd._profiler_enabled())")
    run = project.profile("--capture decode:9 --probes probes.toml")
    assert (run.stdout, run.captured()) == ("False\n", [("short", [1])])
    assert run.warnings.count("probe-failed") == 1 and 'probe the "step" failed with' in run.stderr


def test_instrument_twice_and_uninstrument(project):
    project.write("lib.py", LIBRARY)
    project.write(
        "main.py",
        """
        import torch, lib
        from gpuprof_auto import instrument, uninstrument

        def state():
            return lib.step, lib.function, dict(vars(lib.Engine)), torch.nn.Module.__call__

        def spans(*calls):
            with torch.profiler.profile() as profile:
                for call in calls:
                    call()
            return [event.name for event in profile.events() if event.is_user_annotation]

        before = state()
        for _ in range(2):
            instrument(), instrument()
            def late(): pass
            copy = lib.function
            print(spans(lib.function, lib.Engine.static, lib.Engine().inherited))
            uninstrument(), uninstrument()
            print(state() == before, spans(lib.function, copy, late))
        """,
    )
    spans = "lib:function, lib:Engine.static, lib:Engine.inherited, __main__:late"
    result = project.run("python", "main.py", GPUPROF_SPANS=spans)
    assert result.stdout == "['function', 'Engine.static', 'Engine.inherited']\nTrue []\n" * 2
    assert not (project.path / "gpuprof-runs").exists()


def test_instrument_captures_without_the_launcher(project, library):
    project.write("main.py", "import gpuprof_auto, lib; gpuprof_auto.instrument(); lib.main()")
    result = project.run("python", "main.py", GPUPROF_CAPTURE="decode:2", GPUPROF_STEP_FUNCTIONS="lib:step")
    (directory,) = (project.path / "gpuprof-runs").iterdir()
    assert f"gpuprof finish {directory}" in result.stderr
    project.run("gpuprof", "finish", directory)
    assert RunFolder(directory).trace().steps == [DECODE] * 2
