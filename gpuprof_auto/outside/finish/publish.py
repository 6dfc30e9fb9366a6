"""Joining a capture's pieces into one compressed trace, and checking what it holds."""

from contextlib import suppress
from dataclasses import asdict
from itertools import count

import msgspec

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.finish.journals import CaptureLog, ProcessLog
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import trace_name
from gpuprof_auto.rundir.records import PieceWritten, ProcessStarted, WorkerReady


class Published(msgspec.Struct, frozen=True):
    process: str
    pieces: list[str]
    capture_id: str
    file: str | None
    problem: str | None
    repairs: list[str] = []


def publish_captures(run: RunDirectory, logs: list[ProcessLog], unfinished_too: bool) -> list[Published]:
    """Publish the pieces that are not yet in a trace. Returns all that has been published in this run."""
    published = _read_published(run)
    taken = {(entry.process, piece) for entry in published for piece in entry.pieces}
    for log in logs:
        for capture in log.captures():
            pieces = [piece for piece in capture.pieces if (log.folder.path.name, piece.file) not in taken]
            if pieces and (capture.ended or unfinished_too):
                published.append(_publish(run, log, capture, pieces))
    return published


def _publish(
    run: RunDirectory, log: ProcessLog, capture: CaptureLog, pieces: list[PieceWritten]
) -> Published:
    from gpuprof_auto.outside.finish.pieces import join_pieces  # loads Arrow, which most runs can do without

    worker, process, started = log.last(WorkerReady), log.last(ProcessStarted), capture.started
    entry = Published(log.folder.path.name, [piece.file for piece in pieces], started.capture_id, None, None)
    if worker is None or process is None:
        return msgspec.structs.replace(entry, problem="its journal is damaged")
    for attempt in count(1):  # another process may have had the same rank
        capture_id = started.capture_id + (f".{attempt}" if attempt > 1 else "")
        name = trace_name(started.prefix, capture_id, worker.rank, started.stage)
        if not (run.path / name).exists():
            break
    steps = [step for piece in pieces for step in piece.steps]
    header = {
        "host_name": process.host,
        "distributedInfo": {"rank": worker.rank.number, "world_size": worker.rank.world_size},
        "gpuprof": {
            "window": worker.windows[started.window],
            "rank": asdict(worker.rank),
            "steps": list(map(asdict, steps)),
        },
    }
    paths = [log.folder.piece(piece.file) for piece in pieces]
    try:
        contents = join_pieces(paths, run.path / name, header)
    except (InputError, OSError) as error:  # not recorded, so that `gpuprof finish` tries again
        return msgspec.structs.replace(entry, problem=f"its pieces remain in {log.folder.path}: {error}")
    problem = None
    if "GPU" in pieces[0].activities and not contents.kernels:
        problem = "it holds no GPU kernel; is another CUPTI tool, such as Nsight Systems, attached?"
    elif "CPU" in pieces[0].activities and contents.step_spans < len(steps):
        problem = f"it holds spans for only {contents.step_spans} of its {len(steps)} steps"
    entry = msgspec.structs.replace(
        entry, capture_id=capture_id, file=name, problem=problem, repairs=contents.repairs
    )
    with run.published.open("ab") as file:
        file.write(msgspec.json.encode(entry) + b"\n")
    for path in paths:
        path.unlink()
    return entry


def _read_published(run: RunDirectory) -> list[Published]:
    entries = []
    for line in run.published.read_bytes().splitlines() if run.published.exists() else ():
        with suppress(msgspec.DecodeError):  # cut short, so its pieces are still there
            entries.append(msgspec.json.decode(line, type=Published))
    return entries
