"""Turning a capture's pieces into the files that users open, and checking what those hold."""

import shutil
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import lines_of, make_private, open_private
from gpuprof_auto.outside.finish.ascend import ascend_trace
from gpuprof_auto.outside.runs.decoding import UNDECODABLE
from gpuprof_auto.outside.runs.processes import Process, RecordedCapture
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import snapshot_name, trace_name
from gpuprof_auto.rundir.records import PieceWritten, ProcessStarted, WorkerReady
from gpuprof_auto.settings.windows import Window

if TYPE_CHECKING:  # these load Arrow, which a run without traces can do without
    from gpuprof_auto.outside.finish.pieces import Contents
    from gpuprof_auto.outside.traces.model import Trace


class Published(msgspec.Struct):
    process: str
    pieces: list[int]
    capture_id: str
    file: str | None = None
    other_files: list[str] = []
    problem: str | None = None
    repairs: list[str] = []


class Publisher:
    def __init__(self, run: RunDirectory) -> None:
        self._run = run

    def publish(self, processes: list[Process], run_has_ended: bool) -> list[Published]:
        """Publish the pieces that are not yet in a file. Returns all that has been published in this run."""
        published = self._read_published()
        taken = {(entry.process, piece) for entry in published for piece in entry.pieces}
        for process in processes:
            for window, capture in ((w.window, capture) for w in process.windows() for capture in w.captures):
                pieces = [p for p in capture.pieces if (process.folder.path.name, p.number) not in taken]
                # RPD's database is live until the run ends, and may lack rows.
                if pieces and (
                    run_has_ended
                    or ((capture.ended or process.had_ended) and "RPD" not in pieces[0].activities)
                ):
                    published.append(self._publish(process, window, capture, pieces))
        return published

    def _publish(
        self, process: Process, window: Window, capture: RecordedCapture, pieces: list[PieceWritten]
    ) -> Published:
        worker, process_start, started = (
            process.last(WorkerReady),
            process.last(ProcessStarted),
            capture.started,
        )
        entry = Published(process.folder.path.name, [piece.number for piece in pieces], started.capture_id)
        if worker is None or process_start is None:
            entry.problem = "its journal is damaged"
            return entry
        for attempt in count(1):  # another process may have had the same rank
            entry.capture_id = started.capture_id + (f".{attempt}" if attempt > 1 else "")
            name = trace_name(started.prefix, entry.capture_id, worker.rank, started.stage)
            if not any((self._run.path / file).exists() for file in (name, snapshot_name(name, 1))):
                break
        steps = [asdict(step) for piece in pieces for step in piece.steps]
        header = {
            "host_name": process_start.host,
            "distributedInfo": {"rank": worker.rank.number, "world_size": worker.rank.world_size},
            "gpuprof": {
                "window": str(window),
                "rank": asdict(worker.rank),
                "steps": steps,
            },
        }
        try:
            self._write_rpd_trace(entry, process_start.pid, pieces, name, header)
            self._write_framework_trace(entry, process, pieces, name, header)
            self._move_snapshots(entry, process, pieces, name)
        except (InputError, OSError) as error:  # not recorded, so that `gpuprof finish` tries again
            entry.problem = f"its pieces remain in {process.folder.path}: {error}"
            return entry
        with open_private(self._run.published) as file:
            file.write(msgspec.json.encode(entry) + b"\n")
        for piece in pieces:
            process.folder.piece(piece.number).trace.unlink(missing_ok=True)
            shutil.rmtree(process.folder.piece(piece.number).ascend_folder, ignore_errors=True)
        return entry

    def _write_framework_trace(
        self,
        entry: Published,
        process: Process,
        pieces: list[PieceWritten],
        name: str,
        header: dict[str, Any],
    ) -> None:
        paths: list[Path] = []
        for piece in pieces:
            if "NPU" in piece.activities:
                paths.append(ascend_trace(process.folder.piece(piece.number).ascend_folder))
            elif {"CPU", "GPU"}.intersection(piece.activities):
                paths.append(process.folder.piece(piece.number).trace)
        if paths:
            from gpuprof_auto.outside.finish.pieces import join_pieces

            contents, activities = join_pieces(paths, self._run.path / name, header), pieces[0].activities
            entry.file, entry.repairs = name, entry.repairs + contents.repairs
            if "NPU" not in activities:  # its categories are its own
                entry.problem = entry.problem or _problem(
                    contents, pieces, "GPU" in activities, "CPU" in activities
                )
                if contents.kernels:
                    entry.repairs += _lost_kernels(self._run.path / name)

    def _write_rpd_trace(
        self, entry: Published, pid: int, pieces: list[PieceWritten], name: str, header: dict[str, Any]
    ) -> None:
        if not (pieces := [piece for piece in pieces if "RPD" in piece.activities]):
            return
        from gpuprof_auto.outside.finish.rpd_pieces import write_rpd_capture

        is_alone = "CPU" not in pieces[0].activities
        name = name if is_alone else f"rpd-{name}"
        database = self._rpd_database
        try:
            contents = write_rpd_capture(database, pid, pieces, self._run.path / name, header)
        except InputError as error:
            entry.problem = f"RPD: {error}"
            return
        entry.file, entry.other_files = (name, []) if is_alone else (None, [name])
        entry.problem = _problem(contents, pieces, has_gpu=True, has_spans=False)
        entry.repairs = contents.repairs + (_lost_kernels(self._run.path / name) if contents.kernels else [])

    def _move_snapshots(
        self, entry: Published, process: Process, pieces: list[PieceWritten], name: str
    ) -> None:
        """They are pickles, and are never opened here."""
        for number, piece in enumerate((piece for piece in pieces if "MEM" in piece.activities), 1):
            snapshot = process.folder.piece(piece.number).snapshot
            make_private(snapshot)
            snapshot.rename(self._run.path / snapshot_name(name, number))
            entry.other_files.append(snapshot_name(name, number))

    @cached_property
    def _rpd_database(self) -> "Trace":
        from gpuprof_auto.outside.readers.formats import read_trace

        return read_trace(self._run.rpd_database)

    def _read_published(self) -> list[Published]:
        entries = []
        for line in lines_of(self._run.published):
            with suppress(*UNDECODABLE):  # cut short, so its pieces are still there
                entries.append(msgspec.json.decode(line, type=Published))
        return entries


def _lost_kernels(file: Path) -> list[str]:
    from gpuprof_auto.outside.evidence.losses import check_launches, describe_losses
    from gpuprof_auto.outside.readers.formats import read_trace

    lost = describe_losses(check_launches(read_trace(file)))
    return [lost] if lost else []


def _problem(contents: "Contents", pieces: list[PieceWritten], has_gpu: bool, has_spans: bool) -> str | None:
    steps = sum(len(piece.steps) for piece in pieces)
    if has_gpu and not contents.kernels:
        return "it holds no GPU kernel; is another tracer, such as Nsight Systems, attached?"
    if has_spans and contents.step_spans < steps:
        return f"it holds spans for only {contents.step_spans} of its {steps} steps"
    return None
