"""The run directory, and the variables that lead a program's Python processes to it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import open_private
from gpuprof_auto.outside.launch.preload import preload_variables, rpd_variables
from gpuprof_auto.outside.launch.redact import redact_command
from gpuprof_auto.outside.runs.manifest import Manifest, claim_directory
from gpuprof_auto.rundir.layout import RunDirectory, create_dated_run, default_parent, timestamp
from gpuprof_auto.rundir.records import Warned, encode
from gpuprof_auto.settings.options import OPTIONS, Settings
from gpuprof_auto.settings.search_path import bootstrap_folder, with_bootstrap


class NoRunDirectory(InputError):
    pass


def prepare_run(
    settings: Settings, environ: Mapping[str, str], command: Sequence[str] | None
) -> tuple[RunDirectory, dict[str, str]]:
    """Create the run directory. Returns it with the variables that every worker needs."""
    preloads = preload_variables(settings, environ)  # first: a refusal leaves no directory
    names = [option.variable for option in OPTIONS]
    variables = {name: environ[name] for name in names if environ.get(name, "").strip()}
    # Spelt out, because a worker on another machine inherits no SGLANG_ variable.
    if settings.nvtx and "GPUPROF_NVTX" not in variables:
        variables["GPUPROF_NVTX"] = ",".join(sorted(settings.nvtx))
    variables |= {o.variable: "1" for o in OPTIONS if o.sglang_variable and getattr(settings, o.field)}
    variables["GPUPROF_PROFILE_ID"] = settings.profile_id or timestamp()
    if settings.probe_table:  # the program may change directory
        variables["GPUPROF_PROBES"] = str(Path(variables["GPUPROF_PROBES"]).expanduser().absolute())
    if settings.metrics_file:
        variables["GPUPROF_METRICS_FILE"] = str(settings.metrics_file)
    variables.pop("GPUPROF_DIR", None)

    manifest = Manifest.for_new_run(settings, variables, redact_command(command) if command else None)
    run = _create_directory(settings.directory, environ, manifest)
    if "RPD" in settings.activities:
        preloads |= rpd_variables(run.rpd_database, environ)
    return run, {
        "GPUPROF_DIR": str(run.path),
        **variables,
        **preloads,
        # At any lower level, torch's profiler prints a line as each capture starts and stops.
        "KINETO_LOG_LEVEL": environ.get("KINETO_LOG_LEVEL", "6"),
        "PYTHONPATH": with_bootstrap(environ.get("PYTHONPATH", "")),
    }


def tell_outer_run(environ: Mapping[str, str], inner: RunDirectory) -> None:
    """Under two launchers the inner one has the program, and the outer one's summary should say where."""
    outer = environ.get("GPUPROF_DIR")
    if outer and str(bootstrap_folder()) in environ.get("PYTHONPATH", "").split(os.pathsep):
        warning = Warned("nested-run", f"a second gpuprof-run profiled its program into {inner.path}")
        run = RunDirectory(Path(outer))
        with suppress(OSError), open_private(run.new_process_folder().journal) as journal:
            journal.write(encode(warning))


def _create_directory(chosen: Path | None, environ: Mapping[str, str], manifest: Manifest) -> RunDirectory:
    try:
        if chosen and claim_directory(run := RunDirectory(chosen), manifest):
            return run
        # A folder that already holds a run gets the new one inside it.
        run = create_dated_run(chosen or default_parent(environ))
        claim_directory(run, manifest)
    except OSError as error:
        place = chosen or error.filename or "the working folder"
        raise NoRunDirectory(
            f"cannot create the run directory in {place} ({error.strerror}): choose an --output"
        ) from None
    return run
