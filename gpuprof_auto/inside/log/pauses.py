"""What stops a process in mid-step: compilation and our own captures. The core logs garbage collection."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from gpuprof_auto.inside import core, torch_api
from gpuprof_auto.inside.core.conditions import NEVER
from gpuprof_auto.inside.core.names import names
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.wrapping.patches import add_scopes
from gpuprof_auto.inside.wrapping.scope import Scope
from gpuprof_auto.rundir.step_log import PAUSES, TORCH_COMPILE, TRITON_COMPILE
from gpuprof_auto.settings.probe_table import Location

_COMPILERS = {
    TORCH_COMPILE: torch_api.COMPILE_FRAME,
    TRITON_COMPILE: Location("triton.compiler.compiler", "compile"),
}


def logged(name: str, journal: Journal) -> core.Entered:
    """For a `with` block."""
    return core.enter((_pause(name, journal),), 0)


def watch_compilers(journal: Journal, at_start_up: Scope, undo: ExitStack) -> None:
    def patch(name: str, module: Any) -> None:
        undo.callback(add_scopes(module, _COMPILERS[name].attribute, _pause(name, journal), at_start_up).undo)

    for name, at in _COMPILERS.items():
        torch_api.when_imported(at.module, partial(patch, name), Guard(journal, f"logging {name}"))


def _pause(name: str, journal: Journal) -> Scope:
    return Scope(Guard(journal, f"logging {name}"), when=NEVER, code=names.code(name), ring=PAUSES)
