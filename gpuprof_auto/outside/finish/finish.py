"""The work after a run, which can be repeated, and begun while the run goes on."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import create_private, lines_of, locked, read_file
from gpuprof_auto.outside.finish.graph_captures import publish_graph_captures
from gpuprof_auto.outside.finish.merges import merge_captures
from gpuprof_auto.outside.finish.nsys_reports import collect_nsys_reports
from gpuprof_auto.outside.finish.outcomes import capture_outcomes
from gpuprof_auto.outside.finish.publish import Publisher
from gpuprof_auto.outside.hangs.record import Hang, read_hangs
from gpuprof_auto.outside.runs.damage import find_damage
from gpuprof_auto.outside.runs.decoding import decode_record
from gpuprof_auto.outside.runs.heartbeat import Heartbeat
from gpuprof_auto.outside.runs.manifest import (
    CaptureOutcome,
    Manifest,
    ProbeOutcome,
    Probes,
    RankTotals,
    read_manifest,
    write_manifest,
)
from gpuprof_auto.outside.runs.phases import read_phases
from gpuprof_auto.outside.runs.preflight import read_preflight
from gpuprof_auto.outside.runs.processes import Process, read_processes
from gpuprof_auto.rundir import records
from gpuprof_auto.rundir.layout import RunDirectory


def finish_run(run: RunDirectory, exit_status: int | None = None, ended: bool = True) -> Manifest:
    """Publish the captures and rebuild run.json. Until the run has `ended`, open windows are left alone."""
    read_manifest(run)  # refuses a folder that is not a run, before anything is put in it
    run.create()
    with locked(run.finish_lock):
        return finish_locked_run(run, exit_status, ended)


def finish_locked_run(
    run: RunDirectory, exit_status: int | None = None, ended: bool = True, writes_traces: bool = True
) -> Manifest:
    processes = read_processes(run)
    damage = [records.Warned("damaged-run", problem) for problem in find_damage(run, processes)]
    if damage:
        _keep_manifest(run)
    start = _with_exit_status(run, read_manifest(run), exit_status)
    with _as_warning(run, run.graph_captures, damage):  # first, so that the merges can name their kernels
        publish_graph_captures(run, processes if writes_traces else [])
    published = Publisher(run).publish(processes if writes_traces else [], ended)
    deleted = set(map(os.fsdecode, _lines_or_none(run.deleted)))
    workers = sorted(_workers(processes), key=lambda worker: (worker.role or "", worker.rank))
    captures = [
        msgspec.structs.replace(
            outcome,
            role=ready.rank.role or msgspec.UNSET,
            is_deleted=not deleted.isdisjoint([outcome.file, *outcome.other_files]) or msgspec.UNSET,
        )
        for process in processes
        if (ready := process.last(records.WorkerReady))
        for outcome in capture_outcomes(process, published, ended)
    ]
    if ended and writes_traces and not captures:
        captures = _unarmed_windows(start, workers)
    to_merge = [capture for capture in captures if writes_traces and not capture.is_deleted]
    merges = merge_captures(run, start.recorded_settings(), processes, to_merge, start.merges, ended)
    merges = [merge for merge in merges if merge.file not in deleted]
    warnings = [warning for process in processes for warning in process.every(records.Warned)] + damage
    warnings += (
        w for w in map(decode_record, _lines_or_none(run.monitor_warnings)) if isinstance(w, records.Warned)
    )
    if not writes_traces:
        left = "after SIGTERM there was no time for the timeline, or for the last captures and their merges"
        warnings.append(records.Warned("unfinished", f"{left}: run {run.command('finish')}"))
    overwritten, timeline_since = start.overwritten, start.timeline_since
    if (
        ended
        and writes_traces
        and (with_steps := [process for process in processes if process.has_step_log()])
    ):
        from gpuprof_auto.outside.finish.timeline import write_timeline  # loads Arrow

        with _as_warning(run, run.timeline, warnings):
            unreadable, overwritten, timeline_since = write_timeline(run, with_steps)
            warnings += unreadable
    nsys_reports = collect_nsys_reports(run, warnings) if ended and writes_traces else start.nsys_reports
    started = (found for process in processes for found in process.every(records.ProcessStarted))
    manifest = msgspec.structs.replace(
        start,
        exit_status=run.marked_exit_status() if start.exit_status is None else start.exit_status,
        versions=start.versions | _versions(processes),
        engines={
            found.name: found.version for process in processes for found in process.every(records.EngineFound)
        },
        engine_settings=next(
            (found.values for process in processes for found in process.every(records.EngineSettings)), {}
        ),
        ranks=workers,
        hangs=_hangs(run, processes) if ended else read_hangs(run),
        probes=_probes(processes, start.probes.asked),
        captures=sorted(captures, key=lambda capture: (capture.role or "", capture.rank or 0)),
        merges=merges,
        timeline=run.timeline.name if run.timeline.exists() else None,
        timeline_since=timeline_since,
        overwritten=overwritten,
        why_not_native=next(filter(None, (p.why_not_native for p in started)), None),
        nsys_reports=nsys_reports,
        phases=[phase for process in processes for phase in read_phases(process)],
        preflight=read_preflight(processes, start.recorded_settings().preflight_threshold),
        warnings=list(dict.fromkeys(warnings)),
    )
    with _as_warning(run, run.manifest, manifest.warnings):
        write_manifest(run, manifest)
    return manifest


def _hangs(run: RunDirectory, processes: list[Process]) -> list[Hang]:
    """A run without a launcher may have ended in a hang that nobody saw."""
    if not run.hangs.exists() and not any(Heartbeat.of(process.folder).may_be_stuck for process in processes):
        return []
    from gpuprof_auto.outside.evidence.sources import Sources  # loads Arrow
    from gpuprof_auto.outside.hangs.find import hangs_of

    return hangs_of(Sources([run.path]))


def _lines_or_none(path: Path) -> list[bytes]:
    with suppress(InputError):
        return lines_of(path)
    return []


def _keep_manifest(run: RunDirectory) -> None:
    """It may hold what cannot be rebuilt. An earlier copy holds more, and stays."""
    with suppress(InputError, OSError):
        content = read_file(run.manifest)
        create_private(run.earlier_manifest)
        run.earlier_manifest.write_bytes(content)


def _with_exit_status(run: RunDirectory, manifest: Manifest, exit_status: int | None) -> Manifest:
    """Written before the long work, which may be interrupted."""
    exit_status = run.marked_exit_status() if exit_status is None else exit_status
    if exit_status not in (None, manifest.exit_status):
        manifest = msgspec.structs.replace(manifest, exit_status=exit_status)
        with suppress(OSError):  # the last write reports it
            write_manifest(run, manifest)
    return manifest


@contextmanager
def _as_warning(run: RunDirectory, path: Path, warnings: list[records.Warned]) -> Iterator[None]:
    """On a full disk there is still a summary to give."""
    try:
        yield
    except OSError as error:
        remedy = "make room" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "fix that"
        message = f"cannot write {path.name} ({error.strerror}): {remedy}, then run {run.command('finish')}"
        warnings.append(records.Warned("cannot-write", message))


def _workers(processes: list[Process]) -> Iterator[RankTotals]:
    for process in processes:
        ready, started = process.last(records.WorkerReady), process.last(records.ProcessStarted)
        if ready and started:
            totals = process.totals()
            yield RankTotals(
                rank=ready.rank.number,
                label=ready.rank.label,
                world_size=ready.rank.world_size,
                host=started.host,
                pid=started.pid,
                step_source=ready.step_source,
                stages_inferred=ready.stages_inferred,
                steps={stage: total.steps for stage, total in totals.items()},
                tokens={stage: total.tokens for stage, total in totals.items()},
                step_time_ms={stage: round(total.wall_ns / 1e6, 3) for stage, total in totals.items()},
                role=ready.rank.role or msgspec.UNSET,
            )


def _versions(processes: list[Process]) -> dict[str, str]:
    """Those of a worker, if there was one."""
    for process in processes:
        ready, started = process.last(records.WorkerReady), process.last(records.ProcessStarted)
        if ready and started:
            return {"python": started.python} | ({"torch": ready.torch} if ready.torch else {})
    return {}


def _probes(processes: list[Process], asked: dict[str, list[str]]) -> Probes:
    """A probe that attached in any process is not missing."""
    attached: dict[tuple[str | None, str], dict[str, None]] = {}
    missing: dict[tuple[str | None, str], str] = {}
    for process in processes:
        for found in process.every(records.ProbeAttached):
            attached.setdefault((found.engine, found.name), {})[found.at] = None
        missing |= {(lost.engine, lost.name): lost.reason for lost in process.every(records.ProbeMissing)}
    heard_of = {name for _, name in [*attached, *missing]}
    for name, locations in asked.items():
        if name not in heard_of:
            modules = dict.fromkeys(location.partition(":")[0] for location in locations)
            missing[None, name] = f"no profiled process imported {' or '.join(modules)}"
    return Probes(
        asked,
        [ProbeOutcome(name, engine, tuple(at)) for (engine, name), at in attached.items()],
        [
            ProbeOutcome(key[1], key[0], reason=reason)
            for key, reason in missing.items()
            if key not in attached
        ],
    )


def _unarmed_windows(start: Manifest, workers: list[RankTotals]) -> list[CaptureOutcome]:
    ranks = ", ".join(map(str, sorted({worker.rank for worker in workers})))
    reason = f"--ranks names none of the ranks that ran ({ranks})" if workers else "no step ran"
    windows = start.recorded_settings().windows
    return [
        CaptureOutcome(str(window), "never_fired", reason=reason, stage=window.stage) for window in windows
    ]
