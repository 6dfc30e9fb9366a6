"""The trace files that PATH arguments stand for."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.readers.formats import looks_like_trace
from gpuprof_auto.rundir.layout import RunDirectory

# A file with such a name is taken even if it looks wrong, so that its damage is reported.
_TRACE_NAME = re.compile(r"\.(trace\.json|rpd)(\.gz)?$|\.nsys-rep$")
_MADE_FROM_OTHERS = ("merged-", "timeline.trace.json", ".")


def find_traces(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for its traces or, if it has none, for its sub-folders'. No file comes twice."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        found = [path]
        if path.is_dir():
            found = list(_in_folder(path))
            if not found and not RunDirectory(path).processes.is_dir():
                found = [
                    file
                    for folder in sorted(path.iterdir())
                    if folder.is_dir()
                    for file in _in_folder(folder)
                ]
        if not found:
            hint = (
                "capture some with --capture"
                if RunDirectory(path).manifest.exists()
                else "give a folder that does"
            )
            raise InputError(f"{path} holds no traces: {hint}")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _in_folder(folder: Path) -> Iterator[Path]:
    for file in sorted(folder.iterdir()):
        is_exported = file.suffix == ".nsys-rep" and file.with_suffix(".sqlite").exists()
        is_source = file.is_file() and not file.name.startswith(_MADE_FROM_OTHERS) and not is_exported
        if is_source and (_TRACE_NAME.search(file.name) or looks_like_trace(file)):
            yield file
