"""The trace files that PATH arguments stand for."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.readers.formats import is_merged, looks_like_trace
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import TRACE_SUFFIX

# A file with such a name is taken even if it looks wrong, so that its damage is reported.
_TRACE_NAME = re.compile(r"\.(trace\.json|rpd)(\.gz)?$|\.nsys-rep$")


def find_traces(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for its traces or, if it has none, for its sub-folders'. No file comes twice."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        found = [path]
        if path.is_dir():
            found = list(traces_in(path))
            if not found and not RunDirectory(path).processes.is_dir():
                found = [
                    file for folder in sorted(path.iterdir()) if folder.is_dir() for file in traces_in(folder)
                ]
        if not found:
            raise InputError(f"{path} holds no traces: {_advice(RunDirectory(path))}")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def traces_in(folder: Path) -> Iterator[Path]:
    for file in sorted(folder.iterdir()):
        is_trace = file.is_file() and (_TRACE_NAME.search(file.name) or looks_like_trace(file))
        if is_trace and not _is_in_other_files(file):
            yield file


def _is_in_other_files(file: Path) -> bool:
    run = RunDirectory(file.parent)
    if file.suffix == ".nsys-rep":
        return file.with_suffix(".sqlite").exists()
    if file == run.rpd_database:
        return run.published.exists()
    stem, suffix, more = file.name.partition(TRACE_SUFFIX)
    if more and file.with_name(stem + suffix).is_file():  # a backup
        return True
    is_sglangs_merge = file.name.startswith("merged-") and "-TP-" not in file.name
    return file.name.startswith(".") or file == run.timeline or is_sglangs_merge or is_merged(file)


def _advice(run: RunDirectory) -> str:
    if any(run.processes.glob("*/piece-*")):
        return f"first run gpuprof finish {run.path}"
    return "capture some with --capture" if run.processes.is_dir() else "give a folder that does"
