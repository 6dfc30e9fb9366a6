"""Arming and ending captures in a live run."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside import progress
from gpuprof_auto.outside.files import lines_of, locked
from gpuprof_auto.outside.runs.manifest import read_manifest
from gpuprof_auto.outside.runs.processes import Process, read_processes
from gpuprof_auto.outside.words import name_ranks
from gpuprof_auto.rundir import control
from gpuprof_auto.rundir.layout import RunDirectory, timestamp
from gpuprof_auto.rundir.records import RequestDeclined, WindowsArmed, WorkerReady
from gpuprof_auto.rundir.tally import step_count
from gpuprof_auto.settings.options import Settings
from gpuprof_auto.settings.windows import Window

_ANSWER_S = 5
_NOTICE_S = 6 * control.POLL_S
_ATTEMPTS = 3
_PROGRESS_S = 0.2


@dataclass(frozen=True)
class Order:
    id: str
    processes: set[str]  # those that have armed it
    silent: list[Process]


def describe_ranks(processes: list[Process]) -> str:
    numbers: dict[str, list[int]] = {}
    for rank in (_worker(process).rank for process in processes):
        numbers.setdefault(f"{rank.role} " if rank.role else "", []).append(rank.number)
    return " and ".join(role + name_ranks(own) for role, own in numbers.items())


def live_workers(run: RunDirectory) -> list[Process]:
    read_manifest(run)
    return [process for process in read_processes(run) if process.last(WorkerReady) and not process.had_ended]


def arm(run: RunDirectory, settings: Settings, variables: dict[str, str]) -> Order:
    """A group starts at one step, far enough ahead for all to hear. If one hears too late, try again."""
    live_workers(run)
    with locked(run.order_lock):
        workers = _chosen_workers(run, settings)
        for attempt in count(1):
            order_id = _new_id(run, settings.profile_id or timestamp())
            start_steps = _start_steps(workers, _NOTICE_S * attempt)
            for windows, processes in _processes_by_windows(workers, settings).items():
                own = variables | {"GPUPROF_PROFILE_ID": order_id, "GPUPROF_CAPTURE": windows}
                own_steps = {process: start_steps[process] for process in processes}
                control.send(run.control, control.Arm(order_id, own, own_steps, attempt == _ATTEMPTS))
            armed, declined, silent = _answers(run, order_id, set(start_steps))
            if not declined and armed:
                return Order(order_id, armed, silent)
            control.send(run.control, control.Stop(order_id))
            if not declined:
                raise InputError(
                    f"{describe_ranks(silent)} did not answer in {_ANSWER_S} s: see {run.command('status')}"
                )
            if not all(record.is_late for record in declined):
                raise InputError(f"the run declined: {declined[0].reason}")
    raise AssertionError


def wait_for(run: RunDirectory, order: Order, steps_wanted: int, timeout_s: float | None) -> None:
    deadline = time.monotonic() + (timeout_s or float("inf"))
    while time.monotonic() < deadline:
        processes = [process for process in live_workers(run) if process.folder.path.name in order.processes]
        if not any(window.order_id == order.id for process in processes for window in process.open_windows()):
            return
        progress.report(
            "steps written", min(process.steps_written(order.id) for process in processes), steps_wanted
        )
        time.sleep(_PROGRESS_S)


def stop(run: RunDirectory, order_id: str | None = None) -> tuple[list[Process], list[Process]]:
    """Returns the workers that had a window open, and those that still have."""

    def busy() -> list[Process]:
        return [
            process
            for process in live_workers(run)
            if any(order_id in (None, w.order_id) for w in process.open_windows())
        ]

    if had_windows := busy():
        control.send(run.control, control.Stop(order_id))
        wait_until(lambda: not busy(), _ANSWER_S)
    return had_windows, busy()


def wait_until(is_so: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_so() and time.monotonic() < deadline:
        time.sleep(control.POLL_S)


def _chosen_workers(run: RunDirectory, settings: Settings) -> list[Process]:
    if not (workers := live_workers(run)):
        raise InputError(f"no worker of {run.path} is alive: it has ended, or has not yet run its first step")
    for process in workers:
        if armed := [window for window in process.open_windows() if window.order_id is not None]:
            windows = ",".join(str(window.window) for window in armed)
            raise InputError(
                f"{windows} is still waiting for its steps: wait for it, or end it with {run.command('stop')}"
            )
    chosen = [
        process
        for process in workers
        if settings.ranks is None or _worker(process).rank.number in settings.ranks
    ]
    if not chosen:
        raise InputError(f"--ranks names none of the live ones, which are {describe_ranks(workers)}")
    return [process for process in chosen if _windows_of(process, chosen, settings)]


def _windows_of(process: Process, workers: list[Process], settings: Settings) -> list[Window]:
    """Beside a decode server, a prefill server is not asked for decode steps; and the other way round."""
    role, roles = _worker(process).rank.role, {_worker(other).rank.role for other in workers}
    return [
        window for window in settings.windows if role in (None, window.stage) or window.stage not in roles
    ]


def _processes_by_windows(workers: list[Process], settings: Settings) -> dict[str, list[str]]:
    processes: dict[str, list[str]] = {}
    for process in workers:
        windows = ",".join(map(str, _windows_of(process, workers, settings)))
        processes.setdefault(windows, []).append(process.folder.path.name)
    return processes


def _start_steps(workers: list[Process], notice_s: float) -> dict[str, int]:
    groups: dict[str, list[Process]] = {}
    for process in workers:
        rank = _worker(process).rank
        groups.setdefault(control.group_of(rank, process.folder.path.name), []).append(process)

    def latest_steps() -> list[int]:
        return [max(step_count(process.totals()) for process in group) for group in groups.values()]

    earlier = latest_steps()
    if any(len(group) > 1 for group in groups.values()):
        time.sleep(notice_s)
    return {
        process.folder.path.name: now + (now - before) + 1 if len(group) > 1 else 0
        for group, before, now in zip(groups.values(), earlier, latest_steps(), strict=True)
        for process in group
    }


def _answers(
    run: RunDirectory, order_id: str, asked: set[str]
) -> tuple[set[str], list[RequestDeclined], list[Process]]:
    """Who has armed it, the refusals, and who is silent."""

    def collect() -> tuple[set[str], list[RequestDeclined], list[Process]]:
        armed, declined, silent = set(), [], []
        for process in read_processes(run):
            refusals = [record for record in process.every(RequestDeclined) if record.request == order_id]
            declined += refusals
            if any(record.request == order_id for record in process.every(WindowsArmed)):
                armed.add(process.folder.path.name)
            elif process.folder.path.name in asked and not refusals:
                silent.append(process)
        return armed, declined, silent

    wait_until(lambda: not collect()[2], _ANSWER_S)
    return collect()


def _new_id(run: RunDirectory, wanted: str) -> str:
    """The same on all ranks, and unlike any in the run."""
    taken = {read_manifest(run).settings.get("GPUPROF_PROFILE_ID")}
    for line in lines_of(run.control):
        with suppress(ValueError):
            taken.add(control.parse(line).id)
    return next(name for n in count(1) if (name := wanted[:58] + (f"+{n}" if n > 1 else "")) not in taken)


def _worker(process: Process) -> WorkerReady:
    worker = process.last(WorkerReady)
    assert worker is not None
    return worker
