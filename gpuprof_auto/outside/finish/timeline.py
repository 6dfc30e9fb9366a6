"""timeline.trace.json.gz: the step log of every process, on one clock."""

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.finish.journals import ProcessLog
from gpuprof_auto.outside.finish.manifest import Overwritten
from gpuprof_auto.outside.requests.as_trace import add_requests
from gpuprof_auto.outside.steps.as_trace import as_trace
from gpuprof_auto.outside.steps.reader import read_step_log, trim
from gpuprof_auto.outside.traces.tracks import FIRST_ADDED_PID, Caption, Tracks
from gpuprof_auto.outside.writer.combine import Combiner
from gpuprof_auto.outside.writer.json_writer import open_writer
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import ProcessStarted, Warned, WorkerReady

_MARGIN_NS = 86_400 * 10**9


def write_timeline(run: RunDirectory, logs: list[ProcessLog]) -> tuple[list[Warned], list[Overwritten]]:
    """Also trims the logs of the processes that have ended. Returns what is unreadable, and what is lost."""
    tracks, problems, overwritten = Tracks(), [], []
    # One reading of a host's wall clock places all its processes, even if that clock has jumped since.
    zero_ns_of_host: dict[str, int] = {}
    with open_writer(run.timeline, tracks) as writer:
        combiner = Combiner(writer, tracks)
        for pid, log in enumerate(sorted(logs, key=_order), FIRST_ADDED_PID):
            has_ended = not log.folder.is_alive()  # asked first, so that nothing is written after the reading
            try:
                step_log = read_step_log(log.folder.step_log)
            except InputError as error:
                problems.append(Warned("no-step-log", str(error)))
                continue
            if step_log.overwritten:
                worker, numbers = log.last(WorkerReady), step_log.steps["number"]
                first_step = int(numbers.min()) if len(numbers) else None
                overwritten.append(
                    Overwritten(worker.rank.number if worker else None, step_log.overwritten, first_step)
                )
            if has_ended and not step_log.header.is_trimmed:
                trim(log.folder.step_log, step_log)
            if not len((trace := add_requests(as_trace(step_log, pid), step_log, pid)).events):
                continue
            zero_ns = zero_ns_of_host.setdefault(log.folder.host, step_log.header.unix_minus_monotonic_ns)
            first_ns = zero_ns + trace.time_range_ns()[0]
            base_ns = writer.header.setdefault(
                "baseTimeNanoseconds", (first_ns - _MARGIN_NS) // 10**9 * 10**9
            )
            tracks.processes[pid] = Caption(_title(log), pid - FIRST_ADDED_PID)
            combiner.add(trace, max(zero_ns - base_ns, zero_ns - first_ns), lambda same: same)
    return problems, overwritten


def _order(log: ProcessLog) -> tuple[bool, int]:
    worker = log.last(WorkerReady)
    return worker is None, worker.rank.number if worker else 0


def _title(log: ProcessLog) -> str:
    worker, process = log.last(WorkerReady), log.last(ProcessStarted)
    where = f"process {process.pid} on {process.host}" if process else log.folder.path.name
    return f"[{worker.rank.label}] {where}" if worker else where
