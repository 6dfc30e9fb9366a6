"""timeline.trace.json.gz: the step log of every process, or its latest part, on one clock."""

from contextlib import suppress

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.finish.step_trace import as_trace
from gpuprof_auto.outside.period import LAST_UNIX_NS, WHOLE_RUN, Period
from gpuprof_auto.outside.requests.as_trace import add_requests
from gpuprof_auto.outside.runs.manifest import Overwritten
from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.outside.runs.step_log import read_step_log, start_of_latest, trim
from gpuprof_auto.outside.traces.tracks import FIRST_ADDED_PID, Caption, Tracks
from gpuprof_auto.outside.words import as_time
from gpuprof_auto.outside.writer.combine import Combiner
from gpuprof_auto.outside.writer.json_writer import open_writer
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import ProcessStarted, Warned, WorkerReady

_MARGIN_NS = 86_400 * 10**9
_MOST_RECORDS = {"steps": 100_000, "spans": 300_000}  # of all ranks together
_MOST_TRIMMED_BYTES = 128 << 20


def write_timeline(
    run: RunDirectory, processes: list[Process]
) -> tuple[list[Warned], list[Overwritten], str | None]:
    """Also trims the small logs of the processes that have ended.

    Returns what is unreadable, what is lost, and when the timeline begins if it holds only the end.
    """
    tracks, problems, overwritten, period = Tracks(), [], [], _latest_part(processes)
    # One reading of a host's wall clock places all its processes, even if that clock has jumped since.
    zero_ns_of_host: dict[str, int] = {}
    with open_writer(run.timeline, tracks) as writer:
        combiner = Combiner(writer, tracks)
        for pid, process in enumerate(sorted(processes, key=_order), FIRST_ADDED_PID):
            has_ended = (
                not process.folder.is_alive()
            )  # asked first, so that nothing is written after the reading
            try:
                step_log = oldest = read_step_log(process.folder.step_log, period, margin_pages=0)
                if step_log.skipped:
                    oldest = read_step_log(process.folder.step_log, Period(0, 0))
            except InputError as error:
                problems.append(Warned("no-step-log", str(error)))
                continue
            if oldest.overwritten:
                worker, numbers = process.last(WorkerReady), oldest.steps["number"]
                first_step = int(numbers.min()) if len(numbers) else None
                overwritten.append(
                    Overwritten(worker.rank.number if worker else None, oldest.overwritten, first_step)
                )
            used_bytes = sum(region.used for region in step_log.header.regions)
            if (
                has_ended
                and not step_log.header.is_trimmed
                and (period == WHOLE_RUN or used_bytes < _MOST_TRIMMED_BYTES / len(processes))
            ):
                trim(
                    process.folder.step_log,
                    read_step_log(process.folder.step_log) if step_log.skipped else step_log,
                )
            if not len((trace := add_requests(as_trace(step_log, pid), step_log, pid)).events):
                continue
            zero_ns = zero_ns_of_host.setdefault(process.folder.host, step_log.header.unix_minus_monotonic_ns)
            first_ns = zero_ns + trace.time_range_ns()[0]
            base_ns = writer.header.setdefault(
                "baseTimeNanoseconds", (first_ns - _MARGIN_NS) // 10**9 * 10**9
            )
            tracks.processes[pid] = Caption(_title(process), pid - FIRST_ADDED_PID)
            combiner.add(trace, max(zero_ns - base_ns, zero_ns - first_ns), lambda same: same)
    return problems, overwritten, None if period == WHOLE_RUN else as_time(period.since_ns)


def _latest_part(processes: list[Process]) -> Period:
    workers = max(sum(process.last(WorkerReady) is not None for process in processes), 1)
    counts, since_ns = {kind: most // workers for kind, most in _MOST_RECORDS.items()}, 0
    for process in processes:
        with suppress(InputError):  # reading it tells
            since_ns = max(since_ns, start_of_latest(process.folder.step_log, counts, LAST_UNIX_NS))
    return Period(since_ns)


def _order(process: Process) -> tuple[bool, int]:
    worker = process.last(WorkerReady)
    return worker is None, worker.rank.number if worker else 0


def _title(process: Process) -> str:
    worker, started = process.last(WorkerReady), process.last(ProcessStarted)
    where = f"process {started.pid} on {started.host}" if started else process.folder.path.name
    return f"[{worker.rank.label}] {where}" if worker else where
