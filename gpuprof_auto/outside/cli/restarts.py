"""What the commands say about the run directories that they are given."""

from collections.abc import Iterable
from pathlib import Path

from gpuprof_auto.outside.cli.common import say, warn_of
from gpuprof_auto.outside.words import counted
from gpuprof_auto.rundir.layout import RunDirectory

_MOST_NAMED = 5


def follow_live_run(path: Path) -> RunDirectory:
    """For the commands that watch or steer a server."""
    from gpuprof_auto.outside.runs.damage import find_damage
    from gpuprof_auto.outside.runs.processes import read_processes
    from gpuprof_auto.outside.runs.restarts import live_run

    if (run := live_run(first := RunDirectory(path.absolute()))) == first:
        name_newer_runs([path])
    else:
        say(f"following the live run, {run.path}")
    warn_of(find_damage(run, read_processes(run)))
    return run


def name_newer_runs(paths: Iterable[Path]) -> None:
    for path in dict.fromkeys(paths):
        run = RunDirectory(path.parent if path.name == RunDirectory(path).manifest.name else path)
        if newer := [str(other.path) for other in reversed(run.newer_runs())]:
            names = ", ".join(newer[:_MOST_NAMED]) + (", ..." if len(newer) > _MOST_NAMED else "")
            say(f"using the first run in {run.path}, not its {counted(len(newer), 'newer run')}: {names}")
