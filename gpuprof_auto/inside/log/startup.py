"""Where a process's time goes before its first step, apart from the phases that probes mark."""

import importlib
import sys
import time
import weakref
from collections import Counter
from functools import partial
from typing import Any

from gpuprof_auto.inside import threads
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.wrapping.scope import Scope
from gpuprof_auto.procfs import own_start_ns
from gpuprof_auto.rundir.records import FirstStep, TimeSpent

_SHORTEST_NS = 20_000_000
_LONGEST_NS = 10**9  # of one record of imports, so that `status` can tell of them as they go on
_MOST_RECORDS = 1000


class StartupTimer:
    """In `sys.meta_path`, it finds nothing and only times.

    An import ends as importlib lets go of its lock, which a weak reference tells. A wrapper would instead
    add a frame to every import, and so misplace each warning that is meant for the importer.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal, self._guard = journal, Guard(journal, "timing the start-up")
        self._records_left = _MOST_RECORDS
        self.restart_in_child()

    def restart_in_child(self) -> None:
        self._thread = threads.get_ident()
        self._importing: list[tuple[str, weakref.ref[Any]]] = []  # packages, the outermost first
        self._packages_ns: Counter[str] = Counter()
        self._began_ns = self._counted_ns = 0

    def gpuprof_has_started(self) -> None:
        is_late = hasattr(sys.modules.get("__main__"), "__file__")
        self._note("before gpuprof" if is_late else "interpreter", own_start_ns(), time.time_ns())

    def first_step_begins(self) -> None:
        self._note_imports()
        self._records_left = 0
        self._journal.note(FirstStep(time.time_ns()))

    def compiling(self) -> Scope:
        def ends(began_ns: int) -> None:
            self._note("compilation", began_ns, time.time_ns())

        return Scope(self._guard, lambda *args, **kwargs: time.time_ns(), ends)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._records_left:
            self._guard.call(self._import_begins, name)

    def _import_begins(self, name: str) -> None:
        package = name.partition(".")[0]
        if threads.get_ident() != self._thread or (self._importing and self._importing[-1][0] == package):
            return
        # There is none if the program only looks for the module.
        if lock := getattr(importlib, "_bootstrap")._module_locks.get(name):  # noqa: B009
            self._count()
            self._importing.append(
                (package, weakref.ref(lock(), partial(self._guard.call, self._import_ends)))
            )
            if self._counted_ns - self._began_ns > _LONGEST_NS:
                self._note_imports()

    def _import_ends(self, lock: "weakref.ref[Any]") -> None:
        self._count()
        self._importing = [entry for entry in self._importing if entry[1] is not lock]
        if not self._importing and self._counted_ns - self._began_ns >= _SHORTEST_NS:
            self._note_imports()

    def _count(self) -> None:
        now_ns = time.time_ns()
        if self._importing:
            self._packages_ns[self._importing[-1][0]] += now_ns - self._counted_ns
        elif now_ns - self._counted_ns > _SHORTEST_NS:
            self._began_ns, self._packages_ns = now_ns, Counter()
        self._counted_ns = now_ns

    def _note_imports(self) -> None:
        packages_ns = {name: ns for name, ns in self._packages_ns.items() if ns >= _SHORTEST_NS / 4}
        importing = self._importing[0][0] if self._importing else None
        self._note("imports", self._began_ns, self._counted_ns, packages_ns=packages_ns, importing=importing)
        self._began_ns, self._packages_ns = self._counted_ns, Counter()

    def _note(self, what: str, began_ns: int, ended_ns: int, **more: Any) -> None:
        if self._records_left and ended_ns - began_ns >= _SHORTEST_NS:
            self._records_left -= 1
            self._journal.note_once_folder_exists(TimeSpent(what, began_ns, ended_ns - began_ns, **more))
