"""Probing the script itself, whose functions do not exist until its lines have run.

No import hook fires at the right time, so we follow the script's top-level lines with `sys.settrace`,
and stop as soon as no line is left that could define a target.
"""

import dis
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from gpuprof_auto.inside import core
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.probes.attach import MAIN, AttachedTable, find_target
from gpuprof_auto.inside.torch_api import when_imported
from gpuprof_auto.inside.wrapping.patches import Patch, add_scopes
from gpuprof_auto.inside.wrapping.scope import Scope
from gpuprof_auto.settings.probe_table import Location, Probe

_MAIN_NAMES = (MAIN, "__mp_main__")
_TraceFunction = Callable[[FrameType, str, Any], Any]


class _Target(NamedTuple):
    table: AttachedTable
    probe: Probe
    at: Location

    @property
    def stored_names(self) -> list[str]:
        return self.at.attribute.split(".")


class MainScriptWatcher:
    """It also watches while multiprocessing runs the script again in a spawned child."""

    def __init__(self, tables: list[AttachedTable], journal: Journal) -> None:
        self._targets = [_Target(table, probe, at) for table in tables for probe, at in table.targets]
        self._guard = Guard(journal, "probing __main__")
        self._script: FrameType | None = None
        self._pending: dict[_Target, object] = {}  # with what was in its place at the last look
        self._last_lines: dict[str, int] = {}
        self._trace_line = partial(core.shielded, self._on_line)  # what it raises would end the tracing
        self._spawn_patches: list[Patch] = []

    def start(self) -> None:
        when_imported("multiprocessing.spawn", self._watch_spawn, self._guard)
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

    def _watch_spawn(self, spawn: Any) -> None:
        if self._targets:
            scope = Scope(
                self._guard, lambda *args: self._begin_tracing() or None, lambda _: self._end_tracing()
            )
            self._spawn_patches = [add_scopes(spawn, name, scope) for name in ("prepare", "import_main_path")]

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
        self._guard.call(self._find_targets, frame)
        return self._on_line(frame, "line", None)

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> _TraceFunction | None:
        self._guard.call(self._attach_defined, frame, event == "return")
        if self._pending and not self._guard.is_off:
            return self._trace_line
        self._end_tracing()
        return None

    def _find_targets(self, frame: FrameType) -> None:
        spec, file = frame.f_globals.get("__spec__"), frame.f_globals.get("__file__")
        script_names = (MAIN, spec.name if spec else Path(file or "").stem)
        self._pending = {target: None for target in self._targets if target.at.module in script_names}
        self._last_lines = _last_lines(frame.f_code) if self._pending else {}

    def _attach_defined(self, frame: FrameType, script_ended: bool) -> None:
        module = sys.modules[frame.f_globals["__name__"]]
        for target, seen in list(self._pending.items()):
            last_line = max(self._last_lines.get(name, -1) for name in target.stored_names)
            is_final = script_ended or (frame.f_lineno or 0) > last_line
            current = find_target(module, target.at)
            if (callable(current) and current is not seen) or (is_final and seen is None):
                target.table.attach(target.probe, target.at, module)
                self._pending[target] = find_target(module, target.at)
            if is_final:
                del self._pending[target]


def _is_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in _MAIN_NAMES


def _last_lines(code: CodeType) -> dict[str, int]:
    """For each name, the line after which the code can no longer store a function under it."""
    last_lines: dict[str, int] = {}
    line_starts, line, statement_end, before = dict(dis.findlinestarts(code)), 0, 0, ""
    for instruction in dis.get_instructions(code):
        line = line_starts.get(instruction.offset) or line
        if instruction.opname == "PUSH_EXC_INFO":  # handlers are compiled out of the order of their lines
            line = line_starts.get(instruction.offset) or 0
            statement_end = 0
        statement_end = max(statement_end, line)  # a signature spans lines
        if instruction.opname in ("STORE_NAME", "STORE_GLOBAL", "STORE_ATTR"):
            if before not in ("LOAD_CONST", "FOR_ITER"):
                last_lines[instruction.argval] = max(statement_end, last_lines.get(instruction.argval, 0))
            statement_end = 0
        before = instruction.opname
    return last_lines
