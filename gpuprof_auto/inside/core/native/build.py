"""Compiles the native core for the Python that runs this file: python build.py [COMPILER FLAG]..."""

import os
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

_SOURCES = Path(__file__).parent
_FLAGS = "-std=gnu11 -O2 -shared -fPIC -fno-plt -fvisibility=hidden"
_WARNINGS = "-Wall -Wextra -Wno-unused-parameter -Werror"


def build(folder: Path, flags: Sequence[str] = ()) -> Path:
    """Raises OSError without a compiler, and CalledProcessError if it fails."""
    module = folder / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    unfinished = module.with_suffix(f".{os.getpid()}")  # a running program may have the old one mapped
    command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS.split(), *_WARNINGS.split(), *flags]
    command += ["-isystem", sysconfig.get_path("include"), "-o", str(unfinished)]
    subprocess.run([*command, *sorted(_SOURCES.glob("*.c"))], check=True)
    return unfinished.replace(module)


if __name__ == "__main__":
    build(_SOURCES.parent, sys.argv[1:])
