"""torch-memory-saver needs CUDA, so this is a double of 0.0.10. tests/engines checks the real wheel."""

import subprocess

import pytest

from tests.support.gpu_double import gpu_double

PACKAGE = {
    "__init__.py": """
        from .entrypoint import TorchMemorySaver
        from .hooks.mode_preload import configure_subprocess
        torch_memory_saver = TorchMemorySaver()
    """,
    "entrypoint.py": """
        import contextlib, __main__

        class TorchMemorySaver:
            @contextlib.contextmanager
            def region(self, tag="default", enable_cpu_backup=False, enable_disk_backup=False):
                yield
            def pause(self, tag=None):
                __main__.gpu.free_bytes += 3_000_000_000
            def resume(self, tag=None):
                __main__.gpu.free_bytes -= 3_000_000_000
    """,
    "hooks/mode_preload.py": """
        import contextlib, os, pathlib
        from unittest import mock

        @contextlib.contextmanager
        def configure_subprocess():
            library = str(pathlib.Path(__file__).parents[2] / "torch_memory_saver_hook_mode_preload.so")
            preload = ":".join(filter(None, [library, os.getenv("LD_PRELOAD")]))
            with mock.patch.dict(os.environ, LD_PRELOAD=preload):
                yield
    """,
}


@pytest.fixture
def library(project):
    for name, source in PACKAGE.items():
        project.write(f"torch_memory_saver/{name}", source)
    library = project.path / "torch_memory_saver_hook_mode_preload.so"
    subprocess.run(["gcc", "-shared", "-o", library, "-xc", "/dev/null"], check=True)
    return library


def test_regions_pauses_and_resumes_are_spans_and_phases(project, library):
    project.write(
        "main.py",
        gpu_double(),
        """
        from torch_memory_saver import torch_memory_saver as saver

        def step():
            with saver.region(tag="kv", enable_cpu_backup=True), saver.region("weights"):
                gpu.free_bytes -= 3_000_000_000
            saver.pause("kv")
            saver.resume()

        step()
        """,
    )
    run = project.profile("--step-function __main__:step --capture any:1 --activities cpu")
    assert [
        (p["name"], *p["details"].values(), p["freed_bytes"] // 10**9) for p in run.manifest["phases"]
    ] == [
        ("memory_saver.region", "kv", True, -3),
        ("memory_saver.region", "weights", False, -3),
        ("memory_saver.pause", "kv", True, 3),
        ("memory_saver.resume", "all", True, -3),
    ]
    spans = run.trace().spans
    pause = spans.index("memory_saver.pause[tag=kv cpu_backup=True]")
    assert spans[pause + 1] == "free_bytes[before=77000000000 after=80000000000]"
    assert "pause 0.0 s (freed 3.0 GB)" in run.stderr


def test_preloading_keeps_what_was_there_and_happens_once(project, library):
    project.write(
        "main.py",
        """
        import os, torch_memory_saver
        with torch_memory_saver.configure_subprocess():  # as SGLang does for its workers
            print(os.environ["LD_PRELOAD"])
        """,
    )
    variables = {"LD_PRELOAD": "libm.so.6 libdl.so.2", "PYTHONPATH": str(project.path)}
    assert project.profile("--memory-saver", **variables).stdout == f"libm.so.6:libdl.so.2:{library}\n"
    assert project.profile("", **variables).stdout == project.run("python", "main.py", **variables).stdout


def test_a_library_that_would_stop_every_program_is_refused(project, library):
    subprocess.run(["gcc", "-shared", "-o", project.path / "libabsent.so", "-xc", "/dev/null"], check=True)
    needing = ["-Wl,--no-as-needed", f"-L{project.path}", "-labsent"]
    subprocess.run(["gcc", "-shared", "-o", library, "-xc", "/dev/null", *needing], check=True)
    stderr = project.profile("--memory-saver", "true", expect=2, PYTHONPATH=str(project.path)).stderr
    assert "needs libabsent.so: put its folder in LD_LIBRARY_PATH" in stderr
