"""Switching gpuprof on and off in this process."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from gpuprof_auto.inside import preflight, torch_api
from gpuprof_auto.inside.capture.other_profilers import watch_other_profilers
from gpuprof_auto.inside.guard import Fuse, say
from gpuprof_auto.inside.journal import journal
from gpuprof_auto.inside.log import pauses, rings, waits
from gpuprof_auto.inside.patches import call_before
from gpuprof_auto.inside.probes.attach import AttachedTable
from gpuprof_auto.inside.probes.main_script import MainScriptWatcher
from gpuprof_auto.inside.probes.plug_ins import plug_in_tables
from gpuprof_auto.inside.spans.layers import layers
from gpuprof_auto.inside.steps.root_module import RootModuleSteps
from gpuprof_auto.inside.steps.stepper import stepper
from gpuprof_auto.rundir.layout import RunDirectory, create_dated_run, default_parent, timestamp
from gpuprof_auto.settings.engine_tables import built_in_tables
from gpuprof_auto.settings.options import Settings, load_settings
from gpuprof_auto.settings.probe_table import ProbeTable

# Their runners call `forward` directly, which would make every layer look like a root module.
_SERVING_ENGINES = ("sglang", "vllm")

_undo: ExitStack | None = None


def instrument() -> None:
    """Attach the probes and arm the windows that the GPUPROF_ variables ask for, in this process.

    Does nothing if that is already so. Raises ValueError for a bad variable.
    """
    global _undo
    if _undo is not None or (settings := load_settings(os.environ)).disable:
        return
    _undo = ExitStack()
    _start(replace(settings, profile_id=settings.profile_id or timestamp()), _undo)


def uninstrument() -> None:
    """Write any capture in progress and remove the probes."""
    global _undo
    undo, _undo = _undo, None
    if undo is not None:
        undo.close()


def bootstrap() -> None:
    """What sitecustomize calls."""
    instrument()
    if journal.run is not None:
        with suppress(OSError):  # reported with the first record, if this process has one
            journal.run.create()
            journal.run.bootstrap_marker.touch()


def _start(settings: Settings, undo: ExitStack) -> None:
    journal.point_at(_run_directory(settings))
    stepper.configure(settings)
    undo.callback(stepper.configure, Settings())
    undo.callback(lambda: stepper.capturer.close())
    _keep_step_log(settings, undo)
    own = settings.user_tables()
    plug_ins = plug_in_tables()
    # Before any probe wraps a method that it inherits from Module.
    if not any(map(_packages_with_steps, own)):
        _find_steps_by_root_module(plug_ins, undo)
    _span_layers(settings, undo)
    if journal.run is not None:
        _once_torch_is_imported(lambda _: _stand_aside_for_other_profilers(undo), undo)
        if settings.preflight:
            preflight.arm(_SERVING_ENGINES, undo)
    own_attached = []
    for table in built_in_tables() + plug_ins + own:
        attached = AttachedTable(table, settings.nvtx)
        undo.callback(attached.detach)
        attached.watch_imports()
        if table in own:
            own_attached.append(attached)
    if own_attached:
        watcher = MainScriptWatcher(own_attached)
        undo.callback(watcher.stop)
        watcher.start()


def _run_directory(settings: Settings) -> RunDirectory | None:
    if settings.directory is not None:
        return RunDirectory(settings.directory)
    if not settings.windows:
        return None
    run = Fuse("the run directory", "cannot-write").call(create_dated_run, default_parent(os.environ))
    if run is not None:
        say(f"afterwards, get the traces with: gpuprof finish {run.path}")
    return run


def _packages_with_steps(table: ProbeTable) -> set[str]:
    stepping = [probe for probe in table.probes if probe.step or probe.describe]
    return {at.module.partition(".")[0] for probe in stepping for at in probe.at}


def _find_steps_by_root_module(plug_ins: list[ProbeTable], undo: ExitStack) -> None:
    steps = RootModuleSteps()
    undo.callback(steps.switch_off)
    for package in set(_SERVING_ENGINES).union(*map(_packages_with_steps, plug_ins)):
        torch_api.when_imported(package, lambda _: steps.switch_off(), "leaving the steps to the engine")
    _once_torch_is_imported(steps.install, undo)


def _keep_step_log(settings: Settings, undo: ExitStack) -> None:
    def count_graph_replays(torch: Any) -> None:
        undo.callback(call_before(torch.cuda.CUDAGraph, "replay", stepper.count_graph_replay).undo)

    rings.configure(settings.step_log_bytes * settings.step_log)
    undo.callback(rings.configure, 0)
    if rings.is_wanted:
        pauses.watch(undo)
        _once_torch_is_imported(count_graph_replays, undo)
        _once_torch_is_imported(lambda torch: waits.watch_collectives(torch, undo), undo)


def _span_layers(settings: Settings, undo: ExitStack) -> None:
    def watch_compiling(module: Any) -> None:
        undo.callback(call_before(module, torch_api.COMPILE_BEGINS.attribute, layers.before_compiling).undo)

    layers.configure(settings)
    undo.callback(layers.configure, Settings())
    _once_torch_is_imported(lambda _: layers.update(), undo)
    torch_api.when_imported(torch_api.COMPILE_BEGINS.module, watch_compiling, "--layers under torch.compile")


def _stand_aside_for_other_profilers(undo: ExitStack) -> None:
    # Looked up on each call: a forked child has a capturer of its own.
    for patch in watch_other_profilers(
        lambda: stepper.capturer.other_profiler_arrives(), lambda: stepper.capturer.other_profiler_leaves()
    ):
        undo.callback(patch.undo)


def _once_torch_is_imported(hook: Callable[[Any], None], undo: ExitStack) -> None:
    def if_still_instrumented(torch: Any) -> None:
        if _undo is undo and torch_api.torch is not None:
            hook(torch)

    torch_api.when_imported("torch", if_still_instrumented, "support for this torch")
