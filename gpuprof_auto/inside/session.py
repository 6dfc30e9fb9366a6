"""Switching gpuprof on and off in this process."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gpuprof_auto.inside import core, torch_api
from gpuprof_auto.inside.capture.backends.torch_profiler import let_forked_child_exit
from gpuprof_auto.inside.core.conditions import LOGGING
from gpuprof_auto.inside.core.names import names
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.log import pauses, waits
from gpuprof_auto.inside.own_run import choosing_run
from gpuprof_auto.inside.probes import ray_actors
from gpuprof_auto.inside.probes.attach import AttachedTable
from gpuprof_auto.inside.probes.main_script import MainScriptWatcher
from gpuprof_auto.inside.probes.preflight import PreflightRunner
from gpuprof_auto.inside.probes.root_module import RootModuleSteps
from gpuprof_auto.inside.probes.scopes import Instrumentation
from gpuprof_auto.inside.recorder import Recorder
from gpuprof_auto.inside.signals import SignalHandlers
from gpuprof_auto.inside.stderr import say
from gpuprof_auto.inside.wrapping.patches import call_before
from gpuprof_auto.rundir.layout import RunDirectory, create_dated_run, default_parent, timestamp
from gpuprof_auto.settings.engine_tables import engine_tables, plug_in_entries, read_plug_in
from gpuprof_auto.settings.options import Settings, load_settings
from gpuprof_auto.settings.probe_table import ProbeTable


class Session:
    """Owns the Recorder, and every change that is made to the program."""

    def __init__(self, settings: Settings) -> None:
        self.journal = Journal(_run_directory(settings), settings.max_disk_bytes)
        self._recorder = Recorder(settings, self.journal)
        self._signals = SignalHandlers()
        self._own_tables: list[AttachedTable] = []
        self._undo = ExitStack()
        self._is_closed = False

    def start(self) -> None:
        self._undo.callback(core.uninstall_sigbus)
        self._signals.install(self._undo)
        self._undo.callback(self._recorder.close)
        own, engines = self._recorder.settings.user_tables(), engine_tables(self._plug_in_tables())
        root_steps, preflight = RootModuleSteps(self._recorder), PreflightRunner(self._recorder, engines)
        self._undo.callback(root_steps.switch_off)
        # Before any probe wraps a method that it inherits from Module.
        if not any(table.has_steps for table in own):
            self._find_steps_by_root_module(root_steps, engines)
        self._watch_torch(preflight)
        instrument = partial(Instrumentation, self._recorder, root_steps, preflight)
        for table in engines + own:
            attached = AttachedTable(
                table if table in own else self._wanted_of(table), self.journal, instrument
            )
            self._undo.callback(attached.detach)
            attached.watch_imports()
            if table in own:
                self._own_tables.append(attached)
        if self._own_tables:
            self._recorder.checks["checking the probes"] = self._check_probes
            watcher = MainScriptWatcher(self._own_tables, self.journal)
            self._undo.callback(watcher.stop)
            watcher.start()
        if self._recorder.settings.directory is not None:
            self._follow_into_ray({package for table in engines for package in table.packages})
            self._time_start_up()

    def close(self) -> None:
        self._is_closed = True
        self._undo.close()

    def restart_in_child(self) -> None:
        self._signals.restart_in_child()
        self._recorder.restart_in_child()

    def program_exits(self) -> None:
        self._recorder.collect_device_times()
        self._recorder.log.replace_if_lost()
        self._check_probes()
        self.journal.catch_up()
        # A module that we kept alive would have its globals set to None before its objects' finalizers ran.
        for table in self._own_tables:
            table.detach()

    def _plug_in_tables(self) -> list[ProbeTable]:
        """A broken one costs a warning."""
        guard = partial(Guard, self.journal, warning="plug-in-failed")
        entries = guard("the search for engines").call(plug_in_entries) or ()
        tables = (guard(f"engine {entry.name}").call(read_plug_in, entry) for entry in entries)
        return [table for table in tables if table]

    def _follow_into_ray(self, packages: set[str]) -> None:
        feature, settings = "passing the settings to Ray", self._recorder.settings

        def patch(module: Any) -> None:
            guard = Guard(self.journal, feature)
            self._undo.callback(ray_actors.pass_settings_to_actors(module, settings, packages, guard).undo)

        self._when_imported(ray_actors.MODULE, patch, feature)

    def _time_start_up(self) -> None:
        def stop() -> None:  # a new list, since another thread may be going through this one
            sys.meta_path = [finder for finder in sys.meta_path if finder is not startup]

        startup = self._recorder.startup
        startup.gpuprof_has_started()
        sys.meta_path.insert(0, startup)
        self._undo.callback(stop)

    def _wanted_of(self, table: ProbeTable) -> ProbeTable:
        if self._recorder.settings.requests:
            return table
        return replace(table, probes=tuple(p for p in table.probes if not p.only_follows_requests))

    def _check_probes(self) -> None:
        for table in self._own_tables:
            table.warn_of_replaced_targets()

    def _find_steps_by_root_module(self, steps: RootModuleSteps, engines: list[ProbeTable]) -> None:
        # Their runners may call `forward` directly, which would make every layer look like a root module.
        for table in engines:
            if table.has_steps and not any(probe.engine_loop for probe in table.probes):
                for package in table.packages:
                    self._when_imported(
                        package, lambda _: steps.switch_off(), "leaving the steps to the engine"
                    )
        self._when_torch_is_imported(steps.install)

    def _watch_torch(self, preflight: PreflightRunner) -> None:
        recorder = self._recorder
        self._when_torch_is_imported(lambda _: recorder.layers.update())
        self._when_imported(
            torch_api.COMPILE_BEGINS.module,
            lambda module: self._call_before(
                module, torch_api.COMPILE_BEGINS.attribute, recorder.layers.before_compiling
            ),
            "--layers under torch.compile",
        )
        if core.holds(LOGGING):
            pauses.watch_compilers(self.journal, recorder.startup.compiling(), self._undo)
            self._when_torch_is_imported(lambda torch: waits.watch_collectives(torch, self._undo))
            self._when_torch_is_imported(self._watch_graphs)
        if self.journal.run is not None:
            self._when_torch_is_imported(lambda _: self._stand_aside_for_other_profilers())
        if preflight.is_wanted:
            self._when_torch_is_imported(
                lambda torch: self._call_before(torch.nn.Module, "__init__", preflight.unless_an_engine_will)
            )

    def _watch_graphs(self, torch: Any) -> None:
        self._call_before(torch.cuda.CUDAGraph, "replay", self._recorder.step_replays_graph)
        self._call_before(torch.cuda.CUDAGraph, "capture_begin", self._recorder.graph_capture_begins)
        self._call_before(torch.cuda.CUDAGraph, "capture_end", self._recorder.graph_capture_ends)

    def _stand_aside_for_other_profilers(self) -> None:
        """Two at once crash the process, and the other touches Kineto from its warm-up on."""
        recorder, guard = self._recorder, Guard(self.journal, "noticing other profilers")
        callbacks = dict.fromkeys(torch_api.PROFILER_ARRIVES, recorder.other_profiler_arrives)
        callbacks[torch_api.PROFILER_LEAVES] = recorder.other_profiler_leaves
        for name, callback in callbacks.items():
            self._undo.callback(call_before(torch_api.profiler, name, callback, guard).undo)

    def _call_before(self, target: Any, name: str, callback: Callable[[], object]) -> None:
        self._undo.callback(call_before(target, name, callback, Guard(self.journal, f"watching {name}")).undo)

    def _when_torch_is_imported(self, hook: Callable[[Any], None]) -> None:
        def if_supported(torch: Any) -> None:
            if torch_api.torch is None:
                raise NotImplementedError("it lacks a part of its profiler that we need")
            hook(torch)

        self._when_imported("torch", if_supported, "support for this torch")

    def _when_imported(self, module: str, hook: Callable[[Any], None], feature: str) -> None:
        torch_api.when_imported(
            module, lambda m: None if self._is_closed else hook(m), Guard(self.journal, feature)
        )


_session: Session | None = None


def instrument() -> None:
    """Attach the probes and arm the windows that the GPUPROF_ variables ask for, in this process.

    Does nothing if that is already so. Raises ValueError for a bad variable.
    """
    global _session
    if _session is None and not (settings := load_settings(os.environ)).disable:
        _session = Session(replace(settings, profile_id=settings.profile_id or timestamp()))
        core.shielded(_session.start)


def uninstrument() -> None:
    """Write any capture in progress and remove the probes."""
    global _session
    session, _session = _session, None
    if session is not None:
        core.shielded(session.close)


def bootstrap() -> None:
    """What sitecustomize calls."""
    instrument()
    if _session is not None and (run := _session.journal.run) is not None:
        with suppress(OSError):  # reported with the first record, if this process has one
            run.create()
            run.bootstrap_marker.touch()


def start_as_plug_in() -> None:
    if _session is not None or (settings := load_settings(os.environ)).disable:
        return
    if settings.profile_id or settings.directory is None:  # a launcher or a parent has chosen the run
        bootstrap()
        return
    with choosing_run(RunDirectory(settings.directory)):
        bootstrap()
        if _session is not None:
            _session.journal.folder()


def _run_directory(settings: Settings) -> RunDirectory | None:
    if settings.directory is not None:
        return RunDirectory(settings.directory)
    if not settings.windows:
        return None
    guard = Guard(Journal(), "the run directory", "cannot-write")
    if (run := guard.call(create_dated_run, default_parent(os.environ))) is not None:
        say(f"afterwards, get the traces with: {run.command('finish')}")
    return run


def _after_fork() -> None:
    names.restart_in_child()
    let_forked_child_exit()
    if _session is not None:
        Guard(_session.journal, "fork support").call(_session.restart_in_child)


def _at_exit() -> None:
    if _session is not None:
        Guard(_session.journal, "writing the logs at exit").call(_session.program_exits)


# Python ignores what these two raise, so no signal handler may run in them.
os.register_at_fork(after_in_child=partial(core.shielded, _after_fork))
atexit.register(core.shielded, _at_exit)
