"""The RPD activity, against a double of AMD's tracer."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import tests.support.rpd
from tests.support import perfetto
from tests.support.programs import Trace
from tests.support.snippets import DECODE, TOKEN_LOOP

LAUNCHING = """
    import ctypes, os
    kernel = f"kernel of rank {os.environ.get('RANK', 0)}".encode()
    launch_kernel = ctypes.CDLL(None).launch_kernel
    launch_kernel.restype = None
    model.register_forward_hook(lambda *_: launch_kernel(kernel))
"""


@pytest.fixture
def tracer(project):
    """The variables that find the library and, as with older tracers, the package that makes the tables."""
    source = Path(tests.support.rpd.__file__)
    folder = project.write("rocm/rocpd/tables.py", source.read_text()).parents[1]
    create = "import sqlite3, sys; from .tables import *; create_tables(sqlite3.connect(sys.argv[2]), 2)"
    project.write("rocm/rocpd/schema.py", create)
    library = ["-o", folder / "librpd_tracer.so", source.with_name("rpd_tracer.c"), "-l:libsqlite3.so.0"]
    subprocess.run(["gcc", "-shared", "-fPIC", *library], check=True)
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": search_path}


def test_each_rank_and_stage_gets_its_share_of_the_database_though_killed(project, tracer):
    project.write("main.py", TOKEN_LOOP, LAUNCHING, "generate(3); generate(3); os.kill(os.getpid(), 9)")
    ranks = ("sh", "-c", "for n in 0 1; do RANK=$n WORLD_SIZE=2 python main.py & done; wait")
    options = "--activities rpd --capture prefill:1,decode:4 --span __main__:generate --layers 1"
    run = project.profile(options, *ranks, **tracer)
    assert run.warnings == [] and [status for status, _ in run.captured()] == ["complete"] * 4
    for rank in (0, 1):
        decode = run.trace(f"id-TP-{rank}-DECODE")
        assert decode.steps == [DECODE] * 4 and decode.spans.count("head") == 4
        assert decode.names("kernel") == [f"kernel of rank {rank}"] * 4
        assert decode.names("gpu_user_annotation").count(DECODE) == 4
        assert len(run.trace(f"id-TP-{rank}-EXTEND").names("kernel")) == 1
    assert perfetto.query(
        run.directory / "merged-id-DECODE.trace.json.gz", "select count(*) n from flow"
    ) == [[(8,)]]
    project.run("gpuprof", "merge", run.directory, "-o", "all.json")
    assert (run.directory / "trace.rpd").exists() and len(
        Trace(project.path / "all.json").names("kernel")
    ) == 10


def test_beside_torchs_cpu_trace(project, tracer):
    on_rocm = "torch.version.hip = '6.4.43482'"
    project.write("main.py", TOKEN_LOOP, LAUNCHING, on_rocm, "generate(); print(os.environ['LD_PRELOAD'])")
    run = project.profile("--activities rpd,cpu --capture decode:2", **tracer, LD_PRELOAD="libm.so.6")
    assert run.stdout.startswith("libm.so.6:") and run.stdout.endswith("/librpd_tracer.so\n")
    assert run.warnings == ["two-tracers"]
    assert (
        run.trace("id-*").steps
        == Trace(run.directory / "rpd-id-TP-0-DECODE.trace.json.gz").steps
        == [DECODE] * 2
    )


@pytest.mark.parametrize(
    ("linked", "source", "roctx"),
    [
        ("roctracer64", "", ["libroctx64.so"]),
        ("rocprofiler-sdk", "", ["librocprofiler-sdk-roctx.so"]),
        ("rocprofiler-sdk", "void RoctxDataSourceFactory(void) {}", []),
    ],
)
def test_the_roctx_library_is_the_one_that_reaches_the_tracer(project, linked, source, roctx):
    def build(name, source="", *options):
        project.run("gcc", "-shared", "-o", f"lib{name}.so", project.write("library.c", source), *options)

    for name in (linked, "roctx64", "rocprofiler-sdk-roctx"):
        build(name)
    build("rpd_tracer", source, "-L.", "-Wl,--no-as-needed", f"-l{linked}")
    shown = project.run("gpuprof", "env", "--json", "--activities=RPD", LD_LIBRARY_PATH=str(project.path))
    preloads = json.loads(shown.stdout)["LD_PRELOAD"].split(":")
    assert [Path(path).name for path in preloads] == [*roctx, "librpd_tracer.so"]


@pytest.mark.slow
def test_a_flush_that_hangs_costs_the_captures_only(project, tracer):
    project.write("main.py", TOKEN_LOOP, LAUNCHING, "print(len(generate()))")
    run = project.profile("--activities rpd --capture decode:2:repeat=2", **tracer, RPD_DOUBLE_HANGS="1")
    assert (run.stdout, run.warnings) == ("8\n", ["rpd-flush", "capture-failed"])
    assert "still flushing an earlier capture" in run.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--activities RPD", "build it from https://github.com/ROCm/rocmProfileData"),
        ("--activities RPD,GPU", "GPU and RPD cannot be combined: a GPU's driver serves one tracer"),
        ("--activities gpu,cuda_profiler", "GPU and CUDA_PROFILER cannot be combined"),
        ("--nsys --activities cpu", "--nsys cannot be combined with CPU"),
        ("--memory-saver", "pip install torch-memory-saver"),
    ],
)
def test_what_cannot_work_is_refused_before_the_program_starts(project, options, message):
    assert message in project.profile(options, "touch", "started", expect=2).stderr
    assert list(project.path.iterdir()) == []
