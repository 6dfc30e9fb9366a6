"""Attaching a table's probes as their modules are imported, and recording how each fared."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import wrapt

from gpuprof_auto.inside.guard import Guard, describe_error
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.probes.scopes import Instrumentation
from gpuprof_auto.inside.torch_api import COMPILED_FROM, when_imported
from gpuprof_auto.inside.wrapping.patches import Patch
from gpuprof_auto.rundir.records import EngineFound, ProbeAttached, ProbeMissing
from gpuprof_auto.settings.engine_tables import installed_version
from gpuprof_auto.settings.probe_table import Location, Probe, ProbeTable

MAIN = "__main__"


class AttachedTable:
    def __init__(
        self, table: ProbeTable, journal: Journal, instrument: Callable[[Probe, str | None], Instrumentation]
    ) -> None:
        self.table, self._journal, self._instrument = table, journal, instrument
        self._instrumentations: dict[Probe, Instrumentation] = {}
        self._patches: list[tuple[Probe, Patch]] = []
        self._attached: dict[tuple[Probe, Location], ModuleType] = {}
        self._failures: dict[tuple[Probe, Location], str] = {}
        self._version: str | None = None
        self._engine_seen = False
        self._detached = False

    @property
    def targets(self) -> list[tuple[Probe, Location]]:
        return [(probe, at) for probe in self.table.probes for at in probe.at]

    def watch_imports(self) -> None:
        modules = {at.module for _, at in self.targets} - {MAIN}
        if self.table.engine:  # so that an engine whose modules have all moved is still noticed
            modules |= {module.partition(".")[0] for module in modules}
        for name in sorted(modules):
            when_imported(name, partial(self._imported, name), Guard(self._journal, f"probing {name}"))

    def attach(self, probe: Probe, at: Location, module: ModuleType) -> None:
        if self._detached:
            return
        try:
            if not self._is_wrapped(probe, wrapt.resolve_path(module, at.attribute)[2]):
                if probe not in self._instrumentations:
                    self._instrumentations[probe] = self._instrument(probe, self.table.engine)
                self._patches.append(
                    (probe, Patch(module, at.attribute, self._instrumentations[probe].decorate))
                )
        except AttributeError:
            self.fail(probe, at, f"{at.module} has no {at.attribute}")
        except Exception as error:
            self.fail(probe, at, f"{at} cannot be wrapped: {describe_error(error)}")
        else:
            if (probe, at) not in self._attached:
                self._journal.note(ProbeAttached(self.table.engine, probe.name, str(at)))
            self._attached[probe, at] = module

    def warn_of_replaced_targets(self) -> None:
        for (probe, at), module in list(self._attached.items()):
            if callable(current := find_target(module, at)) and not self._is_wrapped(probe, current):
                message = (
                    f"{at} was replaced after it had been probed, so calls of the new one may be missing"
                )
                self._journal.warn("probe-replaced", message)

    def fail(self, probe: Probe, at: Location, reason: str) -> None:
        """A probe is missing once all its locations have failed."""
        self._failures.setdefault((probe, at), reason)
        if all((probe, other) in self._failures for other in probe.at) and probe.expected_in(self._version):
            self._journal.note(ProbeMissing(self.table.engine, probe.name, reason))
            if at.module != MAIN:  # most processes of a run have some other __main__
                self._journal.warn("probe-missing", f"probe {probe.name} is missing: {reason}")

    def detach(self) -> None:
        self._detached = True
        self._attached.clear()
        for instrumentation in self._instrumentations.values():
            instrumentation.switch_off()
        while self._patches:
            self._patches.pop()[1].undo()

    def _imported(self, name: str, module: ModuleType) -> None:
        if self._detached:
            return
        if self.table.engine and not self._engine_seen:
            self._engine_seen = True
            self._meet_engine(self.table.engine)
        for probe, at in self.targets:
            if at.module == name:
                self.attach(probe, at, module)

    def _meet_engine(self, engine: str) -> None:
        self._version = installed_version(self.table)
        self._journal.note(EngineFound(engine, self._version))
        for probe, at in self.targets:
            if _is_surely_absent(at.module):  # its import hook will never fire
                self.fail(probe, at, f"there is no module {at.module}")

    def _is_wrapped(self, probe: Probe, current: object) -> bool:
        """Also when the function came here by inheritance or import, from where we had wrapped it."""
        ours = {id(_function_of(patch.wrapper)) for other, patch in self._patches if other.name == probe.name}
        function = _function_of(current)
        if not callable(function):
            return False
        # Inside torch.compile, our wrapper does nothing.
        return id(inspect.unwrap(function, stop=lambda f: id(f) in ours or hasattr(f, COMPILED_FROM))) in ours


def find_target(module: ModuleType, at: Location) -> object:
    """None if it is not there. It runs none of the program's code, so any thread may ask."""
    found: object = module
    for name in at.attribute.split("."):
        found = inspect.getattr_static(found, name, None)
    return _function_of(found)


def _function_of(attribute: object) -> object:
    return attribute.__func__ if isinstance(attribute, staticmethod | classmethod) else attribute


def _is_surely_absent(module: str) -> bool:
    """Looks at files, because asking the import system would import the parent packages."""
    package, *parts = module.split(".")
    roots = getattr(sys.modules.get(package), "__path__", None)
    if not parts or not roots or module in sys.modules:
        return False
    paths = [Path(root, *parts) for root in roots]
    return not any(path.is_dir() or any(path.parent.glob(f"{path.name}.*")) for path in paths)
