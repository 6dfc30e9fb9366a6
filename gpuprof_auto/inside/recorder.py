"""The Recorder: the one door between the probes and all that a process records."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from gpuprof_auto.inside import accelerator, core, threads, torch_api
from gpuprof_auto.inside.capture.capturer import Capturer
from gpuprof_auto.inside.core.conditions import HAS_DEVICE, NO_RANK_YET
from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.live.listener import Listener
from gpuprof_auto.inside.live.overruns import OverrunSampler
from gpuprof_auto.inside.live.watcher import Watcher
from gpuprof_auto.inside.log.step_log import StepLog
from gpuprof_auto.inside.log.tally import Tally
from gpuprof_auto.inside.log.waits import READ_EVERY_NS, SHORTEST_CPU_WAIT_NS, RunQueue
from gpuprof_auto.inside.spans.layers import LayerSpans
from gpuprof_auto.inside.steps.device_time import DeviceTimer
from gpuprof_auto.inside.steps.expected import ExpectedTimes
from gpuprof_auto.inside.steps.step import InferredStage, Progress, StepSource
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import WorkerReady
from gpuprof_auto.settings.options import Settings

_STEPS_BEFORE_ADVICE = 3
_STEPS_PER_LOOK = 64  # for a GPU, in a process that has none


class Recorder:
    """Its public methods are the events. They are called shielded, and their errors blow the caller's fuse.

    The step log, the capturer and the watcher are told, or read `Progress`. None of them calls back.
    """

    def __init__(self, settings: Settings, journal: Journal) -> None:
        self.settings, self.journal = settings, journal
        self.layers = LayerSpans(settings, journal)
        self.checks: dict[str, Callable[[], None]] = {}  # that the watcher makes now and then
        # The latest step of each thread, task or greenlet. Steps do not nest: the outermost one counts.
        self.step: ContextVar[core.Step | None] = ContextVar("gpuprof_step", default=None)
        self._start_process()

    def _start_process(self) -> None:
        """All the state that a forked child begins anew."""
        self.log = StepLog(self.journal, self.settings.step_log_bytes * self.settings.step_log)
        self._progress, self._expected, self._expected_on_device = (
            Progress(),
            ExpectedTimes(),
            ExpectedTimes(),
        )
        self.capturer = Capturer(self.settings, self.journal, self.layers, self._progress)
        self._run_queue = RunQueue(self._expected)
        self._device_fuse = Fuse(self.journal, "timing steps on the GPU")
        self._lock = threads.RLock()
        self._device: DeviceTimer | None = None
        self._ready: WorkerReady | None = None
        self._tally: Tally | None = None
        self._listener: Listener | None = None
        self._watcher: Watcher | None = None
        self._continued: core.Step | None = None
        self._is_engine_worker = self._has_stages = False
        core.clear_tally()
        core.set_condition(NO_RANK_YET, True)
        core.set_condition(HAS_DEVICE, False)

    def rank_is(self, rank: Rank, engine: str) -> None:
        """This process is a worker of an engine. Any other becomes a worker at its first step."""
        self.journal.admit_engine_worker()
        self.log.reserve_whole()
        self._is_engine_worker = True
        self._become_worker(rank, engine)

    def model_is(self, model: Any) -> None:
        self.layers.add_model(model)

    def step_begins(self, source: StepSource, /, *args: Any, **kwargs: Any) -> core.Step | None:
        """Returns None if this call is no step."""
        if (outer := self.step.get()) is not None and outer.is_open:
            return None
        capturer, progress = self.capturer, self._progress
        # An engine's steps are its scheduler's, which nothing compiles.
        if (capturer.is_needed or not self._is_engine_worker) and self._is_building_a_graph():
            return None
        if (description := source.describe(*args, **kwargs)) is None:
            return None
        step = core.Step(description, source.stage, source)
        if self._continued is not None:  # its second call never came
            self._end(self._continued)
        if step.is_real:
            if not progress.count:
                self._meet_first_step(source, isinstance(description, InferredStage))
            progress.count = number = progress.count + 1
            if number < _STEPS_PER_LOOK or not number % _STEPS_PER_LOOK:
                self._look_around(step, number)
            if capturer.is_needed:
                capturer.step_begins(step, number)
            step.begin(number, capturer.is_needed and capturer.is_recording, progress.is_idle)
            before, progress.latest, progress.is_idle = progress.latest, step, False
            if before is None or step.start_ns - before.end_ns > READ_EVERY_NS:
                self._follow_a_gap(before, step)
            if self._device is not None and not self._device.has_work_probes:
                self._device_fuse.call(self._device.mark, step, False)
        else:
            self.idle()
        self.step.set(step)
        return step

    def step_returns(self, step: core.Step) -> None:
        was_open, step.is_open = step.is_open, False
        if was_open and step.is_real:
            try:
                if self._device is not None and not self._device.has_work_probes:
                    self._device_fuse.call(self._device.mark, step, False)
                step.stop_clock()
            finally:
                if step.source.is_continued:
                    self._continued = step
                else:
                    self._end(step)

    def step_ends(self) -> None:
        """The last call of a step that `is_continued` has returned."""
        if (step := self._continued) is not None and step is self.step.get():
            self.step_launches_work(is_work_probe=False)
            step.stop_clock()
            self._end(step)

    def step_launches_work(self, is_work_probe: bool = True) -> None:
        step, device = self._running_step(), self._device
        if step is not None and device is not None and (is_work_probe or not device.has_work_probes):
            self._device_fuse.call(device.mark, step, is_work_probe)

    def step_replays_graph(self) -> None:
        if (step := self._running_step()) is not None:
            step.graph_replays += 1

    def idle(self) -> None:
        """There is no work."""
        if (step := self.step.get()) is None or not step.is_open:
            self._progress.is_idle = True
            core.log_idleness()
            self.collect_device_times()
            if self.capturer.is_needed:
                self.capturer.suspend()

    def start_over(self) -> None:
        """What was taken for steps so far was something else."""
        self._abandon_step()
        self.capturer.start_over()
        core.clear_tally()
        self.log.forget_steps()
        self._expected.clear()
        self._progress.count, self._progress.latest, self._has_stages = 0, None, False

    def collect_device_times(self, ended: core.Step | None = None) -> None:
        if self._device is not None:
            for step, device_ns in self._device_fuse.call(self._device.collect, ended) or ():
                step.set_device_time(device_ns)
                self._progress.device_ns = device_ns
                self._notice_slowness(step, device_ns, self._expected_on_device)
                self._expected_on_device.add(step, device_ns)

    def close(self) -> None:
        self.capturer.close()
        self.layers.close()
        self._let_go()

    def restart_in_child(self) -> None:
        # The child of a recording process has inherited a profiler that it can neither use nor stop.
        if was_recording := self.capturer.disown():
            self.settings = replace(self.settings, windows=())
        self._let_go()
        self.journal.restart_in_child()
        self._start_process()
        if was_recording:
            self.capturer.disown()  # nor may a live request start one

    def _let_go(self) -> None:
        self._abandon_step()
        self.log.close()
        if self._watcher is not None:
            self._watcher.is_stopped = True
        if self._tally is not None:
            self._tally.close()

    def _abandon_step(self) -> None:
        self._continued = None
        if (step := self.step.get()) is not None:
            step.is_open = False

    def _running_step(self) -> core.Step | None:
        step = self.step.get()
        return (
            step if step is not None and step.is_real and (step.is_open or step is self._continued) else None
        )

    def _is_building_a_graph(self) -> bool:
        if self._device is not None or not self._progress.count:
            return not accelerator.is_real_execution()
        return torch_api.torch is not None and torch_api.is_compiling_or_in_backward()

    def _end(self, step: core.Step) -> None:
        step.end()
        self._continued = None
        if abs(step.off_cpu_ns - self._run_queue.off_cpu_ns) >= SHORTEST_CPU_WAIT_NS:
            self._run_queue.step_was_off_cpu(step)
        if self._device is not None:
            self.collect_device_times(step)
        if self.capturer.is_needed:
            self._notice_slowness(step, step.end_ns - step.start_ns, self._expected)
            self.capturer.step_ends(step.source.idle_follows)
        self._expected.ended.append(step)

    def _notice_slowness(self, step: core.Step, duration_ns: int, expected: ExpectedTimes) -> None:
        is_awaited = self.capturer.awaits_slow_step and not step.is_captured
        if is_awaited and self._listener is not None and (expected_ns := expected.of(step)):
            self._listener.tell_of_slow_step(step, duration_ns, expected_ns, self._progress.count)

    def _follow_a_gap(self, before: core.Step | None, step: core.Step) -> None:
        if before is None or before.end_ns:
            self._run_queue.log_wait(step.thread)  # or it would be put down to this step
        elif before.is_open and before.thread == step.thread:
            self.journal.warn(
                "overlapping-steps",
                "steps overlap on one thread: all are counted, but each one's time includes the others'",
            )

    def _look_around(self, step: core.Step, number: int) -> None:
        if self._device is None and self.log.exists and (device := accelerator.module()) is not None:
            self._device = DeviceTimer(device)
            core.set_condition(HAS_DEVICE, True)
        self._has_stages = self._has_stages or step.stage != "other"
        if number == _STEPS_BEFORE_ADVICE and not self._has_stages:
            hopeless = [str(w) for w in self.capturer.trigger.open_windows if w.stage not in ("any", "other")]
            if hopeless:
                advice = f"the steps have no stage, so {', '.join(hopeless)} cannot fire: use --capture any:5"
                self.journal.warn("no-stages", advice)

    def _meet_first_step(self, source: StepSource, is_inferred: bool) -> None:
        self.log.create()
        ready = self._become_worker(default_rank(), source.name)
        if (ready := replace(ready, step_source=source.name, stages_inferred=is_inferred)) != self._ready:
            self._ready = ready
            self.journal.note(ready)

    def _become_worker(self, rank: Rank, step_source: str) -> WorkerReady:
        with self._lock:
            if self._ready is None:
                core.set_condition(NO_RANK_YET, False)
                torch_version = torch_api.torch and str(torch_api.torch.__version__)
                self._ready = WorkerReady(rank, step_source, False, torch_version)
                if self.journal.is_kept():
                    Fuse(self.journal, "live control", "cannot-write").call(self._go_live, rank)
                    self.journal.note(self._ready)
                    if self.settings.ranks is None or rank.number in self.settings.ranks:
                        self.capturer.arm(None, self.settings, self.settings.windows)
            return self._ready

    def _go_live(self, rank: Rank) -> None:
        assert self.journal.run is not None
        folder, control = self.journal.folder(), self.journal.run.control
        self._tally = Tally(folder.tally)
        control.touch(0o600)  # the twin pays an exception for each look at a missing file
        self._listener = Listener(self.capturer, self.journal, control, folder.path.name, rank)
        duties = {
            "the heartbeat": self._tally.beat,
            "checking the step log": self.log.replace_if_lost,
            "ending captures in time": self.capturer.ask_for_tick,
            **self.checks,
        }
        sampler = OverrunSampler(self._progress, self._expected)
        self._watcher = Watcher(self.journal, self._listener, sampler, duties)


def default_rank() -> Rank:
    from_launcher = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE")]
    if known := torch_api.distributed_rank():
        number, world_size = known
    elif all(value.isdecimal() for value in from_launcher):
        number, world_size = map(int, from_launcher)
    else:
        return Rank()
    return Rank(number, world_size, tp=number)
