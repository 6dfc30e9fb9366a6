"""The trace files that PATH arguments stand for."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.readers.archives import file_on_disk, files_in_zip, is_zip
from gpuprof_auto.outside.readers.formats import is_merged, looks_like_trace
from gpuprof_auto.outside.traces.identity import TraceIdentity
from gpuprof_auto.rundir.layout import GRAPH_CAPTURE_FOLDERS, RunDirectory
from gpuprof_auto.rundir.names import TRACE_SUFFIX

MAX_FILES = 20_000  # below one PATH
_MAX_ZIPPED_FILES = 2000

# A file with such a name is taken even if it looks wrong, so that its damage is reported.
_TRACE_NAME = re.compile(r"((^|\.)trace\.json|\.rpd|_results\.db)(\.gz|\.zst|\.zip)?$|\.nsys-rep$")
_SUFFIXES, _DIGITS = re.compile(r"(\.(json|gz|zst|zip))+$"), re.compile(r"\d+")


def find_traces(paths: Iterable[Path]) -> list[Path]:
    """A folder or zip file stands for its traces and those of its sub-folders."""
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
    return _traces_of(sorted(filter(Path.is_file, folder.iterdir())))


def _below(top: Path) -> list[Path]:
    by_folder, seen, count = {}, set(), 0
    for name, folders, files in os.walk(top, followlinks=True):
        folder, count = Path(name), count + len(folders) + len(files)
        if count > MAX_FILES:
            if own := list(traces_in(top)):
                return own
            raise InputError(f"{top} holds over {MAX_FILES:,} files: give the folders that have the traces")
        is_repeat = folder.resolve() in seen
        by_folder[folder] = [] if is_repeat else sorted(filter(Path.is_file, map(folder.joinpath, files)))
        is_last = is_repeat or RunDirectory(folder).exists()
        folders[:] = [] if is_last else sorted(filter(_may_hold_traces, folders))
        seen.add(folder.resolve())
    every = [file for own in by_folder.values() for file in own]
    # Beside loose traces, a zip file or SGLang's merge is most likely a copy of them.
    return (
        _traces_among(by_folder)
        or [file for archive in filter(is_zip, every) for file in _zipped_or_itself(archive)]
        or [file for file in every if _is_sglangs_merge(file) and not is_merged(file)]
    )


def _zipped_or_itself(archive: Path) -> list[Path]:
    """One that is damaged is named when it is read."""
    try:
        files_in_zip(archive)
    except InputError:
        return [archive]
    return _zipped(archive)


def _zipped(archive: Path) -> list[Path]:
    by_folder = defaultdict(list)
    if len(files := files_in_zip(archive)) > _MAX_ZIPPED_FILES:
        raise InputError(f"{archive} holds over {_MAX_ZIPPED_FILES:,} files: unpack it first")
    for file in files:
        if file.name == "journal.jsonl":
            raise InputError(f"{archive} holds a run directory: unpack it first")
        if all(map(_may_hold_traces, file.relative_to(archive).parts[:-1])):
            by_folder[file.parent].append(file)
    return _traces_among(by_folder) or (files if len(files) == 1 else [])


def _traces_among(by_folder: Mapping[Path, list[Path]]) -> list[Path]:
    """Below a folder with traces, only further ranks count. The rest is taken to be of other runs."""
    found: dict[Path, list[Path]] = {}
    for folder in sorted(by_folder):
        above = [file for parent in folder.parents for file in found.get(parent, ())]
        if not all(TraceIdentity.from_name(file).is_front_end for file in above):
            ranks = _ranks_named_by(by_folder[folder])
            if not ranks or ranks & _ranks_named_by(above) or RunDirectory(folder).exists():
                continue
        found[folder] = list(_traces_of(by_folder[folder]))
    traces = [file for own in found.values() for file in own]
    # What is named like the traces is one, however it looks, so that no rank drops out unseen.
    taken = {_without_suffixes(file) for file in traces}
    patterns = {_DIGITS.sub("0", name) for name in taken}
    names = {_without_suffixes(file): file for folder in found for file in by_folder[folder]}
    return traces + [
        file
        for name, file in names.items()
        if name not in taken and _DIGITS.sub("0", name) in patterns and not _is_in_others(file, set())
    ]


def _traces_of(files: list[Path]) -> Iterator[Path]:
    names = {file.name for file in files}
    for file in files:
        if not is_zip(file):
            yield from [file] if _is_a_trace(file, names) else []
        elif _TRACE_NAME.search(file.name) and file.stem not in names:
            yield file


def _ranks_named_by(files: list[Path]) -> set[str]:
    return {identity.label for identity in map(TraceIdentity.from_name, files) if identity.is_rank}


def _without_suffixes(file: Path) -> str:
    return _SUFFIXES.sub("", str(file))


def _is_sglangs_merge(file: Path) -> bool:
    return file.name.startswith("merged-") and "-TP-" not in file.name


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
    return file.name.startswith(".") or file == run.timeline or _is_sglangs_merge(file) or is_merged(file)


def _advice(run: RunDirectory) -> str:
    if any(run.processes.glob("*/piece-*")):
        return f"first run {run.command('finish')}"
    return "capture some with --capture" if run.processes.is_dir() else "give a folder that does"
