"""The trace files that PATH arguments stand for."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.readers.archives import file_on_disk, files_in_zip, is_zip
from gpuprof_auto.outside.readers.formats import is_merged, looks_like_trace
from gpuprof_auto.outside.traces.origin import Origin
from gpuprof_auto.rundir.layout import GRAPH_CAPTURE_FOLDERS, RunDirectory
from gpuprof_auto.rundir.names import TRACE_SUFFIX

MAX_FILES = 20_000  # below one PATH
_MAX_ZIPPED_FILES = 2000

# A file with such a name is taken even if it looks wrong, so that its damage is reported.
_TRACE_NAME = re.compile(r"(\.trace\.json|\.rpd|_results\.db)(\.gz|\.zst|\.zip)?$|\.nsys-rep$")


def find_traces(paths: Iterable[Path]) -> list[Path]:
    """A folder or zip file stands for its traces or, if it has none, for those of its sub-folders."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not file_on_disk(path).exists():
            raise InputError(f"{path} does not exist")
        found = _below(path) if path.is_dir() else _zipped(path) if is_zip(path) else [path]
        if not found:
            raise InputError(f"{path} holds no traces: {_advice(RunDirectory(path))}")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def traces_in(folder: Path) -> Iterator[Path]:
    files = sorted(filter(Path.is_file, folder.iterdir()))
    names = {file.name for file in files}
    for file in files:
        if not is_zip(file):
            yield from [file] if _is_a_trace(file, names) else []
        elif _TRACE_NAME.search(file.name) and file.stem not in names:
            yield file


def _below(top: Path) -> list[Path]:
    found, zips, seen, count = [], [], set(), 0
    for name, folders, files in os.walk(top, followlinks=True):
        folder, count = Path(name), count + len(folders) + len(files)
        if count > MAX_FILES:
            raise InputError(f"{top} holds over {MAX_FILES:,} files: give the folders that have the traces")
        own = [] if folder.resolve() in seen else list(traces_in(folder))
        zips += [folder / file for file in sorted(files) if is_zip(folder / file)]
        found += own
        is_last = _has_ranks(own) or folder.resolve() in seen or RunDirectory(folder).exists()
        folders[:] = [] if is_last else sorted(filter(_may_hold_traces, folders))
        seen.add(folder.resolve())
    # Beside loose traces, a zip file is most likely a copy of them.
    return found or [file for archive in zips for file in _zipped(archive)]


def _zipped(archive: Path) -> list[Path]:
    by_folder = defaultdict(list)
    if len(files := files_in_zip(archive)) > _MAX_ZIPPED_FILES:
        raise InputError(f"{archive} holds over {_MAX_ZIPPED_FILES:,} files: unpack it first")
    for file in files:
        if file.name == "journal.jsonl":
            raise InputError(f"{archive} holds a run directory: unpack it first")
        if all(map(_may_hold_traces, file.relative_to(archive).parts[:-1])):
            by_folder[file.parent].append(file)
    traces = {
        folder: [file for file in own if _is_a_trace(file, {other.name for other in own})]
        for folder, own in by_folder.items()
    }
    full = {folder for folder, own in traces.items() if _has_ranks(own)}
    found = [file for folder, own in traces.items() if full.isdisjoint(folder.parents) for file in own]
    return found or (files if len(files) == 1 else [])


def _has_ranks(traces: list[Path]) -> bool:
    return not all(Origin.from_name(file).is_front_end for file in traces)


def _may_hold_traces(folder_name: str) -> bool:
    return not folder_name.startswith(".") and folder_name not in (*GRAPH_CAPTURE_FOLDERS, "__MACOSX")


def _is_a_trace(file: Path, beside: set[str]) -> bool:
    return bool(_TRACE_NAME.search(file.name) or looks_like_trace(file)) and not _is_in_others(file, beside)


def _is_in_others(file: Path, beside: set[str]) -> bool:
    run = RunDirectory(file.parent)
    if file.suffix == ".nsys-rep":
        return file.with_suffix(".sqlite").name in beside
    if file == run.rpd_database:
        return run.published.exists()
    stem, suffix, more = file.name.partition(TRACE_SUFFIX)
    if more and stem + suffix in beside:  # a backup
        return True
    is_sglangs_merge = file.name.startswith("merged-") and "-TP-" not in file.name
    return file.name.startswith(".") or file == run.timeline or is_sglangs_merge or is_merged(file)


def _advice(run: RunDirectory) -> str:
    if any(run.processes.glob("*/piece-*")):
        return f"first run gpuprof finish {run.path}"
    return "capture some with --capture" if run.processes.is_dir() else "give a folder that does"
