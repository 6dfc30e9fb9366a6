"""The checks. One fails only if it would spoil a run with the given settings."""

import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.doctor.sources import SourceCode
from gpuprof_auto.outside.launch.nsys import find_nsys
from gpuprof_auto.outside.launch.preload import memory_saver_library, rpd_libraries
from gpuprof_auto.outside.words import counted
from gpuprof_auto.rundir.layout import default_parent
from gpuprof_auto.settings.engine_tables import (
    engine_tables,
    installed_version,
    plug_in_entries,
    read_plug_in,
)
from gpuprof_auto.settings.options import Settings
from gpuprof_auto.settings.probe_table import ProbeTable
from gpuprof_auto.settings.rocm import TRACING_ACTIVITIES

Status = Literal["ok", "absent", "unsure", "failed"]

_TORCH_LIMIT_S = 120


@dataclass(frozen=True)
class Check:
    section: Literal["engines", "back ends", "core", "output"]
    name: str
    status: Status
    detail: str


def run_checks(settings: Settings, environ: Mapping[str, str]) -> list[Check]:
    return [*_engines(settings), *_back_ends(settings, environ), _core(environ), _output(settings, environ)]


def _engines(settings: Settings) -> Iterator[Check]:
    plug_ins = []
    for entry in plug_in_entries():
        try:
            plug_ins.append(read_plug_in(entry))
        except (LookupError, ValueError, ImportError) as error:
            yield Check("engines", entry.name, "failed", f"its probe table cannot be read: {error}")
    sources = SourceCode(_read_installed)
    for table in engine_tables(plug_ins):
        if version := installed_version(table):
            yield _probes(table, version, sources)
        else:
            yield Check("engines", table.engine or "", "absent", "not installed")
    yield from (_probes(table, None, sources) for table in settings.user_tables())


def _probes(table: ProbeTable, version: str | None, sources: SourceCode) -> Check:
    expected = [probe for probe in table.probes if probe.expected_in(version)]
    lacking = [probe.name for probe in expected if not any(map(sources.defines, probe.at))]
    found = f"{len(expected) - len(lacking)} of {counted(len(expected), 'probe')} found in the source"
    # An engine's table says where each target is defined; a user's may be inherited or re-exported.
    is_sure = table.engine is not None
    lack = (
        [f"{'missing' if is_sure else 'not seen, so checked only in the run:'} {', '.join(lacking)}"]
        if lacking
        else []
    )
    status: Status = "ok" if not lacking else "failed" if is_sure else "unsure"
    return Check(
        "engines", table.engine or "your code", status, "; ".join(filter(None, [version, found, *lack]))
    )


def _read_installed(path: str) -> bytes | None:
    package = path.partition("/")[0]
    spec = importlib.util.find_spec(package) if package.isidentifier() else None  # imports nothing
    roots = [Path(folder).parent for folder in (spec and spec.submodule_search_locations) or ()]
    files = (root / path for root in [*roots, Path(), *map(Path, sys.path)])
    return next((file.read_bytes() for file in files if file.is_file()), None)


def _back_ends(settings: Settings, environ: Mapping[str, str]) -> Iterator[Check]:
    torch, asked = _ask_torch(environ), settings.activities

    def through_torch(activity: str) -> str:
        if "error" in torch:
            raise InputError(torch["error"])
        if activity not in torch["activities"]:
            raise InputError(
                f"torch cannot do it on {torch['devices']}" if torch["devices"] else "torch sees no GPU"
            )
        return f"torch {torch['version']}" if activity == "CPU" else str(torch["devices"])

    needs: dict[str, tuple[bool, Callable[[], str]]] = {
        "CPU": ("CPU" in asked and bool(settings.windows), lambda: through_torch("CPU")),
        "GPU": (asked == {"GPU"}, lambda: through_torch("GPU")),
        "MEM": ("MEM" in asked, lambda: through_torch("MEM")),
        "CUDA_PROFILER": (
            "CUDA_PROFILER" in asked and not settings.nsys,
            lambda: through_torch("CUDA_PROFILER"),
        ),
        "RPD": ("RPD" in asked, lambda: rpd_libraries(environ)[-1]),
        "NVTX": (bool(settings.nvtx), _find_nvtx),
        "--nsys": (settings.nsys, lambda: find_nsys(environ)),
        "--memory-saver": (settings.memory_saver, lambda: memory_saver_library(environ)),
    }
    for name, (is_needed, describe) in needs.items():
        try:
            yield Check("back ends", name, "ok", describe())
        except InputError as reason:
            yield Check("back ends", name, "failed" if is_needed else "absent", str(reason))
    if hang := torch.get("hang"):
        is_refused = bool(settings.windows and asked & TRACING_ACTIVITIES) and not settings.force
        effect = "--force captures anyway" if settings.force else "captures are refused without --force"
        yield Check("back ends", "ROCm", "failed" if is_refused else "unsure", f"{hang}; {effect}")


def _find_nvtx() -> str:
    if importlib.util.find_spec("nvtx") is None:
        raise InputError("pip install nvtx")
    return "installed"


def _ask_torch(environ: Mapping[str, str]) -> dict[str, Any]:
    if importlib.util.find_spec("torch") is None:
        return {"error": "torch is not installed"}
    command = [sys.executable, "-m", "gpuprof_auto.outside.doctor.ask_torch"]
    try:
        done = subprocess.run(
            command,
            env={**environ, "GPUPROF_DISABLE": "1"},
            capture_output=True,
            text=True,
            timeout=_TORCH_LIMIT_S,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"torch did not answer in {_TORCH_LIMIT_S} s: is the GPU's driver stuck?"}
    last_line = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
    return {"error": f"torch fails: {last_line}"} if done.returncode else dict(json.loads(last_line))


def _core(environ: Mapping[str, str]) -> Check:
    """Asked of a new process, since only the inside half knows whether it loads."""
    ask = "from gpuprof_auto.inside.core import why_not_native as why; print(why or '')"
    variables = {**environ, "GPUPROF_DISABLE": "1"}
    done = subprocess.run([sys.executable, "-c", ask], env=variables, capture_output=True, text=True)
    if done.returncode:
        return Check("core", "native", "failed", done.stderr.strip().rpartition("\n")[2] or "it crashes")
    if why := done.stdout.strip():
        return Check(
            "core",
            "native",
            "absent",
            f"the pure-Python core is slower, and crashes if a step log is cut short; {why}",
        )
    return Check("core", "native", "ok", "in use")


def _output(settings: Settings, environ: Mapping[str, str]) -> Check:
    folder = settings.directory or default_parent(environ)
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"?")
    except OSError as error:
        return Check("output", str(folder), "failed", f"cannot write in {existing}: {error.strerror}")
    return Check(
        "output", str(folder), "ok", f"writable; {shutil.disk_usage(existing).free / 1e9:,.1f} GB free"
    )
