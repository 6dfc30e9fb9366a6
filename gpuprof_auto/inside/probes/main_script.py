"""Probing the script itself, whose functions do not exist until its lines have run.

No import hook fires at the right time, so we follow the script's top-level lines with `sys.settrace`,
and stop as soon as the last target is defined.
"""

import dis
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.inside.patches import Patch
from gpuprof_auto.inside.probes.attach import MAIN, AttachedTable
from gpuprof_auto.inside.spans.wrappers import Args, Kwargs, Scope, wrap
from gpuprof_auto.inside.torch_api import when_imported
from gpuprof_auto.settings.probe_table import Location, Probe

_MAIN_NAMES = (MAIN, "__mp_main__")
_TraceFunction = Callable[[FrameType, str, Any], Any]


class _Target(NamedTuple):
    table: AttachedTable
    probe: Probe
    at: Location

    @property
    def global_name(self) -> str:
        return self.at.attribute.partition(".")[0]


class MainScriptWatcher(Scope):
    """As a scope, it watches while multiprocessing runs the script again in a spawned child."""

    def __init__(self, tables: list[AttachedTable]) -> None:
        self._targets = [_Target(table, probe, at) for table in tables for probe, at in table.targets]
        self._fuse = Fuse("probing __main__")
        self._script: FrameType | None = None
        self._pending: list[_Target] = []
        self._last_stores: dict[str, tuple[int, int]] = {}
        self._spawn_patches: list[Patch] = []

    def start(self) -> None:
        when_imported("multiprocessing.spawn", self._watch_spawn, "probing __main__ in spawned children")
        frame: FrameType | None = sys._getframe()
        while frame is not None and not _is_script(frame):
            frame = frame.f_back
        if self._begin_tracing() and frame is not None:  # the running script has called instrument()
            frame.f_trace = self._follow(frame)

    def stop(self) -> None:
        self._targets = []
        self._end_tracing()
        for patch in self._spawn_patches:
            patch.undo()

    def enter(self, args: Args, kwargs: Kwargs) -> bool | None:
        return self._begin_tracing() or None

    def exit(self, entered: bool) -> None:
        self._end_tracing()

    def _watch_spawn(self, spawn: Any) -> None:
        if self._targets:
            names = ("prepare", "import_main_path")
            self._spawn_patches = [Patch(spawn, name, partial(wrap, scope=self)) for name in names]

    def _begin_tracing(self) -> bool:
        if sys.gettrace() is None:
            sys.settrace(self._on_call)
            return True
        for table, probe, at in self._targets:
            if at.module == MAIN:
                table.fail(probe, at, "a debugger or coverage tool is tracing the script")
        return False

    def _end_tracing(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        if self._script is not None:
            self._script.f_trace = None
            self._script = None

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> _TraceFunction | None:
        return self._follow(frame) if self._script is None and _is_script(frame) else None

    def _follow(self, frame: FrameType) -> _TraceFunction | None:
        self._script = frame
        self._fuse.call(self._find_targets, frame)
        return self._on_line(frame, "line", None)

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> _TraceFunction | None:
        self._fuse.call(self._attach_defined, frame, event == "return")
        if self._pending and not self._fuse.blown:
            return self._on_line
        self._end_tracing()
        return None

    def _find_targets(self, frame: FrameType) -> None:
        spec, file = frame.f_globals.get("__spec__"), frame.f_globals.get("__file__")
        script_names = (MAIN, spec.name if spec else Path(file or "").stem)
        self._pending = [target for target in self._targets if target.at.module in script_names]
        self._last_stores = _last_stores(frame.f_code) if self._pending else {}

    def _attach_defined(self, frame: FrameType, script_ended: bool) -> None:
        for target in list(self._pending):
            # Both must be past: exception handlers are compiled to the end, and a signature spans lines.
            offset, line = self._last_stores.get(target.global_name, (-2, -2))
            is_too_late = script_ended or (frame.f_lasti > offset and (frame.f_lineno or 0) > line)
            if target.global_name in frame.f_globals or is_too_late:
                self._pending.remove(target)
                target.table.attach(target.probe, target.at, sys.modules[frame.f_globals["__name__"]])


def _is_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in _MAIN_NAMES


def _last_stores(code: CodeType) -> dict[str, tuple[int, int]]:
    """The offset and line after which the code can no longer define each global."""
    stores: dict[str, tuple[int, int]] = {}
    line_starts, line = dict(dis.findlinestarts(code)), 0
    for instruction in dis.get_instructions(code):
        line = line_starts.get(instruction.offset) or line
        if instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
            _, earlier_line = stores.get(instruction.argval, (0, 0))
            stores[instruction.argval] = instruction.offset, max(line, earlier_line)
    return stores
