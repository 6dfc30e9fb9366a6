"""Where the time to the first step went."""

import pytest

from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.outside.startup import read_startup
from gpuprof_auto.rundir import records
from gpuprof_auto.rundir.layout import ProcessFolder
from gpuprof_auto.rundir.names import Rank
from tests.support.programs import eventually

PROBES = """
    version = 1
    probe = [
        { name = "startup.load_weights", at = "engine:load", phase = true },
        { at = "engine:step", step = "decode" },
    ]
"""
ENGINE = """
    import os, sys, time
    def load(): time.sleep(float(os.environ.get("LOAD_S", 0.5))); sys.stdin.read()
    def step(): time.sleep(0.001)
"""


@pytest.fixture
def server(project):
    project.write("outer/__init__.py", "import time\ntime.sleep(0.2)\nimport inner\ntime.sleep(0.2)")
    project.write("inner.py", "import time\ntime.sleep(0.8)")
    project.write("broken.py", "raise ImportError")
    project.write("engine.py", ENGINE)
    project.write("probes.toml", PROBES)
    project.write(
        "main.py",
        """
        import importlib, time, outer, engine
        try:
            importlib.import_module("broken")
        except ImportError as error:
            kept = error
        time.sleep(0.3)
        engine.load()
        time.sleep(0.25)
        for _ in range(30): engine.step()
        """,
    )
    return project


def seconds_of(startup):
    return {part["name"]: part["duration_ms"] / 1e3 for part in startup["parts"]}


@pytest.mark.slow
def test_the_parts_of_a_real_start_add_up_and_diff_compares_them(server):
    old, new = (server.profile("--probes probes.toml", LOAD_S=s) for s in ("0.5", "2"))
    startup = old.json("report")["startup"]
    found = seconds_of(startup)
    least = {"import inner": 0.8, "import outer": 0.4, "load_weights": 0.5, "(unnamed)": 0.3}
    least |= {"waiting for the first request": 0.25, "interpreter": 0.02}
    assert all(found[name] >= 0.97 * s for name, s in least.items()), found
    assert found["import outer"] < found["import inner"] and "import broken" not in found
    assert sum(found.values()) == pytest.approx(startup["total_ms"] / 1e3)
    changes = old.json("diff", new.directory, expect=None)["startup"]
    assert [part["name"] for part in changes[:2]] == ["in all", "load_weights"]
    assert changes[1]["change_ms"] == pytest.approx(1500, abs=400)


def test_status_says_what_the_start_is_doing(server):
    with server.serving("--probes probes.toml") as live:
        eventually((live.directory / "run.json").exists)
        eventually(lambda: "after the launch: in load_weights, for" in live.gpuprof("status").stdout)
        assert live.end().json("status")["startup"] is None


def test_timing_imports_adds_no_frame_to_them(project):
    project.write("old.py", "import warnings\nwarnings.warn('old', stacklevel=2)\nraise KeyError(1)")
    project.write("main.py", "import old")
    bare = project.run("python", "main.py", expect=1).stderr
    assert "main.py:1: UserWarning" in bare and bare in project.profile(expect=1).stderr


def process(tmp_path, start_s, stretches, rank=None, first_step_s=None):
    """`stretches` are a phase or a package, and when it began and ended."""
    entries = [records.ProcessStarted("node", 1, "3", unix_time_ns=(1000 + start_s) * 10**9)]
    entries += [] if rank is None else [records.WorkerReady(Rank(rank, 2, tp=rank), "x", False, None)]
    entries += [records.FirstStep((1000 + first_step_s) * 10**9)] if first_step_s else []
    for number, (name, began_s, ended_s) in enumerate(stretches):
        began_ns, length_ns = (1000 + began_s) * 10**9, (ended_s - began_s) * 10**9
        if name.startswith("startup."):
            entries += [
                records.PhaseBegan(number, name, began_ns, None, {}),
                records.PhaseEnded(number, length_ns, None),
            ]
        elif name == "compilation":
            entries.append(records.TimeSpent(name, began_ns, length_ns))
        else:
            entries.append(records.TimeSpent("imports", began_ns, length_ns, {name: length_ns}))
    return Process(ProcessFolder(tmp_path / "0-node-1"), entries)


def test_the_path_follows_the_rank_that_the_others_wait_for(tmp_path):
    group, weights, warm_up = (f"startup.{name}" for name in ("init_distributed", "load_weights", "warm_up"))
    logs = [
        process(tmp_path, 0, [("fastapi", 0, 5), ("tokenizers", 5, 9), (warm_up, 50, 52)]),
        # Rank 1 imports for longer, and rank 0 loads for longer.
        process(
            tmp_path,
            5,
            [
                ("torch", 5, 10),
                (group, 10, 21),
                (weights, 21, 40),
                (warm_up, 40, 50),
                ("compilation", 42, 49),
            ],
            0,
            60,
        ),
        process(
            tmp_path, 5, [("torch", 5, 20), (group, 20, 21), (weights, 21, 25), (warm_up, 25, 49)], 1, 60
        ),
    ]
    assert {part.name: part.duration_ms / 1e3 for part in read_startup(logs).parts} == {
        "import fastapi": 5,
        "import torch": 15,
        "init_distributed": 1,
        "load_weights": 19,
        "compilation": 7,
        "warm_up": 5,
        "waiting for the first request": 8,
    }
