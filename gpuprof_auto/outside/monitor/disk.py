"""--keep-disk: our oldest runs, and then this run's oldest captures, give way. No other file is touched."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import open_private
from gpuprof_auto.outside.runs.heartbeat import Heartbeat
from gpuprof_auto.outside.runs.manifest import Manifest, read_manifest, write_manifest
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import Warned

_SILENT_NS = 600 * 10**9  # some file systems show no locks to other hosts
_OF_HISTORY = ("minutes-????????.jsonl", "hours-????????.jsonl", "gpu-*.bin", "gpu-*.old", "lock")
_OF_GRAPHS = ("graphs-*-rank*.json.gz",)


def make_room(run: RunDirectory, most_bytes: int) -> str | None:
    """Returns what to warn of, if there is still too much."""
    manifests = dict(_our_runs(run))
    sizes = {one: _size_of(_paths_of(one, manifest)) for one, manifest in manifests.items()}
    excess_bytes = sum(sizes.values()) - most_bytes
    for old in list(manifests)[: list(manifests).index(run)]:
        if excess_bytes > 0 and _has_ended(old):
            _delete_run(old, manifests[old])
            excess_bytes -= sizes[old]
    for files in _captures_of(run, manifests[run])[:-1]:
        if excess_bytes > 0:
            excess_bytes -= _size_of(files)
            with open_private(run.deleted) as names:
                names.write(b"".join(os.fsencode(file.name) + b"\n" for file in files))
            _delete(files)
    if excess_bytes > 0:
        return "the live runs' step logs, history and newest capture alone take more than --keep-disk"
    return None


def _our_runs(run: RunDirectory) -> Iterator[tuple[RunDirectory, Manifest]]:
    """Oldest first."""
    for one in run.with_its_restarts():
        with suppress(InputError):
            manifest = read_manifest(one)
            is_own = not one.path.is_symlink() and one.processes.stat().st_uid == os.geteuid()
            if one == run or (is_own and ("gpuprof" in manifest.versions or one.bootstrap_marker.exists())):
                yield one, manifest


def _has_ended(run: RunDirectory) -> bool:
    folders = run.process_folders()
    if run.has_launcher() or any(folder.is_alive() for folder in folders):
        return False
    elsewhere_ns = [Heartbeat.of(folder).unix_ns for folder in folders if folder.local_pid is None]
    has_run = bool(folders) and max(elsewhere_ns, default=0) < time.time_ns() - _SILENT_NS
    return has_run or run.marked_exit_status() is not None


def _delete_run(run: RunDirectory, manifest: Manifest) -> None:
    holds_newer_runs = bool(run.newer_runs())
    _delete([path for path in _paths_of(run, manifest) if not (holds_newer_runs and path == run.processes)])
    if holds_newer_runs:  # it must stay a run, or the next would take its place
        _delete(list(run.processes.iterdir()))
        write_manifest(run, Manifest(warnings=[Warned("keep-disk", "--keep-disk has deleted this run")]))
    for folder in (run.graph_captures, run.history, run.path):
        with suppress(OSError):  # the user keeps other files there
            folder.rmdir()


def _paths_of(run: RunDirectory, manifest: Manifest) -> list[Path]:
    """With run.json last, which names the others."""
    paths = [file for files in _captures_of(run, manifest) for file in files] + _inside(
        run, manifest.nsys_reports
    )
    paths += [run.timeline, run.report, run.rpd_database, run.earlier_manifest, run.history_state]
    for folder, patterns in ((run.history, _OF_HISTORY), (run.graph_captures, _OF_GRAPHS)):
        paths += (file for pattern in patterns for file in folder.glob(pattern))
    return [*paths, run.processes, run.manifest]


def _captures_of(run: RunDirectory, manifest: Manifest) -> list[list[Path]]:
    """The files of each that is left, on all ranks and merged, oldest first."""
    merged = {source: merge.file for merge in manifest.merges for source in merge.sources}
    names: dict[object, list[str | None]] = {}
    for capture in sorted(manifest.captures, key=lambda one: one.started.timestamp() if one.started else 0):
        own = [capture.file, *capture.other_files]
        names.setdefault((capture.id, capture.stage), []).extend(
            [*own, *(merged.get(name or "") for name in own)]
        )
    return [files for own in names.values() if (files := _inside(run, list(filter(None, own))))]


def _inside(run: RunDirectory, names: list[str]) -> list[Path]:
    return [
        run.path / name for name in dict.fromkeys(names) if "/" not in name and (run.path / name).is_file()
    ]


def _size_of(paths: list[Path]) -> int:
    """On the disk, where a step log takes only what is reserved or written."""
    size_bytes = 0
    for path in paths:
        for file in (path, *(path.rglob("*") if path.is_dir() and not path.is_symlink() else ())):
            with suppress(OSError):
                size_bytes += file.lstat().st_blocks * 512
    return size_bytes


def _delete(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
