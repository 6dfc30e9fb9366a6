"""Builds the native core into the wheel. Without a compiler, the wheel is pure Python."""

import runpy
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_CORE = Path("gpuprof_auto/inside/core")


class NativeCore(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(self.root / _CORE / "native/build.py"))["build"]
        self._folder = tempfile.TemporaryDirectory()
        try:
            module = build(self.root / _CORE if version == "editable" else Path(self._folder.name))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"gpuprof-auto will use its pure-Python core: {error}")
            return
        if version != "editable":
            build_data["force_include"][str(module)] = str(_CORE / module.name)
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
