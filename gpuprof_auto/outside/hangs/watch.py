"""The launcher's watch for hangs. It reads heartbeats every second, and step logs only if one looks wrong."""

import time
from collections.abc import Callable

import msgspec

from gpuprof_auto.outside.forks import ask_a_fork
from gpuprof_auto.outside.hangs.record import Hang, save_hang
from gpuprof_auto.outside.runs.heartbeat import Heartbeat
from gpuprof_auto.rundir.layout import ProcessFolder, RunDirectory
from gpuprof_auto.rundir.tally import read_tally, step_count

_LONGEST_ROUND_S = 3
_FIRST_WAIT_S, _LONGEST_WAIT_S = 2, 30  # between two verdicts on the same heartbeats


class HangWatch:
    def __init__(self, run: RunDirectory, announce: Callable[[str], None]) -> None:
        self._run, self._announce = run, announce
        self._open: dict[str, tuple[Hang, dict[ProcessFolder, int]]] = {}  # by group, with the steps so far
        self._ended: set[ProcessFolder] = set()
        self._suspects: dict[ProcessFolder, int] = {}  # and since when
        self._looked_s = self._next_verdict_s = time.monotonic()
        self._wait_s = _FIRST_WAIT_S

    def look(self) -> None:
        was_stopped = time.monotonic() - self._looked_s > _LONGEST_ROUND_S
        if not was_stopped:  # with the program, whose heartbeats are then old
            self._look()
        self._looked_s = time.monotonic()

    def run_has_ended(self) -> None:
        for group in list(self._open):
            self._close(group, has_ended=True)

    def _look(self) -> None:
        now_ns, suspects = time.time_ns(), {}
        for folder in set(self._run.process_folders()) - self._ended:
            heartbeat = Heartbeat.of(folder)
            if folder.local_pid and heartbeat.unix_ns and not folder.is_alive():
                self._ended.add(folder)
            elif heartbeat.may_be_stuck or (folder.local_pid and heartbeat.is_silent(now_ns)):
                suspects[folder] = heartbeat.since_ns
        has_changed = suspects.keys() != self._suspects.keys() or any(
            abs(since_ns - self._suspects[folder]) > 10**9 for folder, since_ns in suspects.items()
        )
        self._suspects = suspects
        if has_changed:
            self._wait_s = _FIRST_WAIT_S
        elif not suspects or time.monotonic() < self._next_verdict_s:
            return
        hangs = msgspec.convert(ask_a_fork(self._judge), list[Hang]) if suspects else []
        for group in self._open.keys() - {hang.group for hang in hangs}:
            self._close(group)
        for hang in (hang for hang in hangs if hang.group not in self._open):
            self._open[hang.group] = hang, {folder: _steps_of(folder) for folder in suspects}
            save_hang(self._run, hang)
            self._announce("\n".join(hang.lines()))
        self._next_verdict_s, self._wait_s = (
            time.monotonic() + self._wait_s,
            min(2 * self._wait_s, _LONGEST_WAIT_S),
        )

    def _judge(self) -> object:
        from gpuprof_auto.outside.evidence.sources import Sources  # loads Arrow
        from gpuprof_auto.outside.hangs.find import judged_hangs

        hangs = judged_hangs(Sources([self._run.path]), known=self._open.keys())
        return msgspec.to_builtins([hang for hang in hangs if hang.ended is None])

    def _close(self, group: str, has_ended: bool = False) -> None:
        if found := self._open.pop(group, None):
            hang, steps = found
            has_gone_on = any(_steps_of(folder) > count for folder, count in steps.items())
            has_ended = has_ended or not all(folder.is_alive() for folder in steps if folder.local_pid)
            save_hang(self._run, hang.until(time.time_ns(), ended_the_run=has_ended and not has_gone_on))


def _steps_of(folder: ProcessFolder) -> int:
    return step_count(read_tally(folder.tally))
