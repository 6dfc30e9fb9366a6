"""Libraries that must be in LD_PRELOAD before the program starts. What it held stays, in its order."""

import ctypes.util
import importlib.util
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import create_private, make_private
from gpuprof_auto.settings.options import Settings

_ROCM_FOLDERS = ("/usr/local/lib", "/opt/rocm/lib")
# In a process of its own, since it imports torch to choose among its builds.
_ASK_MEMORY_SAVER = """
import os, torch_memory_saver
with torch_memory_saver.configure_subprocess():
    print(os.environ["LD_PRELOAD"])
"""


def preload_variables(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """Refuses if a library is not there."""
    held = environ.get("LD_PRELOAD", "").replace(" ", ":").strip(":")
    added = []
    if settings.memory_saver and "torch_memory_saver" not in held:
        added.append(memory_saver_library(environ))
    if "RPD" in settings.activities and "librpd_tracer" not in held:
        added += rpd_libraries(environ)
    return {"LD_PRELOAD": ":".join(filter(None, [held, *added]))} if added else {}


def memory_saver_library(environ: Mapping[str, str]) -> str:
    if importlib.util.find_spec("torch_memory_saver") is None:
        raise InputError("--memory-saver needs its package: pip install torch-memory-saver")
    asked = _run(
        [sys.executable, "-c", _ASK_MEMORY_SAVER], {**environ, "LD_PRELOAD": "", "GPUPROF_DISABLE": "1"}
    )
    if asked.returncode:
        raise InputError(f"torch-memory-saver cannot be preloaded: {_last_line(asked.stderr)}")
    return _loadable(_last_line(asked.stdout), environ)


def rpd_libraries(environ: Mapping[str, str]) -> list[str]:
    if not (tracer := _find_library("rpd_tracer", environ)):
        raise InputError(
            "the RPD activity needs AMD's librpd_tracer.so: build it from https://github.com/ROCm/rocmProfileData"
            " (make; make install), or put its folder in LD_LIBRARY_PATH"
        )
    name = _roctx_for(tracer, environ)
    roctx = name and _find_library(name, environ)
    return [_loadable(library, environ) for library in (roctx, tracer) if library]


def _roctx_for(tracer: str, environ: Mapping[str, str]) -> str | None:
    """Tracers before May 2026 take their markers from a roctx library of ROCm's, which must come first.

    There is one for roctracer and one for rocprofiler-sdk, and neither reaches the other's tracer.
    """
    listing = _loaded_with(tracer, environ)
    path = re.search(r"/\S*librpd_tracer\.so\S*", listing)  # it may have been found by name only
    if path and b"RoctxDataSourceFactory" in Path(path[0]).read_bytes():
        return None
    uses_sdk = "librocprofiler-sdk.so" in listing and "libroctracer64.so" not in listing
    return "rocprofiler-sdk-roctx" if uses_sdk else "roctx64"


def rpd_variables(database: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Tracers before May 2026 also need the tables to exist; their own package makes them."""
    if not database.exists() and importlib.util.find_spec("rocpd") is not None:
        _run([sys.executable, "-m", "rocpd.schema", "--create", str(database)], environ)
    with suppress(OSError):  # or the tracer makes it, with the program's umask
        create_private(database)
    make_private(database)
    return {"RPDT_FILENAME": str(database), "RPDT_AUTOSTART": "0"}


def _find_library(name: str, environ: Mapping[str, str]) -> str | None:
    folders = filter(None, [*environ.get("LD_LIBRARY_PATH", "").split(":"), *_ROCM_FOLDERS])
    paths = (Path(folder, f"lib{name}.so").absolute() for folder in folders)
    return next((str(path) for path in paths if path.is_file()), None) or ctypes.util.find_library(name)


def _loadable(library: str, environ: Mapping[str, str]) -> str:
    """A preloaded library that lacks one of its own stops every program from starting."""
    if re.search("[ :]", library):
        raise InputError(f"LD_PRELOAD cannot hold {library}, whose path has a space or a colon: move it")
    if lacking := re.findall(r"(\S+) => not found", _loaded_with(library, environ)):
        raise InputError(
            f"{library} needs {', '.join(dict.fromkeys(lacking))}: put its folder in LD_LIBRARY_PATH"
        )
    return library


def _loaded_with(library: str, environ: Mapping[str, str]) -> str:
    """As ldd lists it."""
    return _run([sys.executable], {**environ, "LD_PRELOAD": library, "LD_TRACE_LOADED_OBJECTS": "1"}).stdout


def _run(command: list[str], environ: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
