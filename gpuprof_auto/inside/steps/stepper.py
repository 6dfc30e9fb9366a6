"""The steps of this process: their numbers, their records, and the captures that they drive."""

import atexit
import os
import threading
import time
from dataclasses import replace

from gpuprof_auto.inside import accelerator, torch_api
from gpuprof_auto.inside.capture.capturer import Capturer
from gpuprof_auto.inside.guard import Fuse, note, warn
from gpuprof_auto.inside.journal import journal
from gpuprof_auto.inside.live.listener import Listener
from gpuprof_auto.inside.live.overruns import OverrunSampler
from gpuprof_auto.inside.live.watcher import Watcher
from gpuprof_auto.inside.log import rings
from gpuprof_auto.inside.log.device_time import DeviceTimer
from gpuprof_auto.inside.log.steps import RunningStep
from gpuprof_auto.inside.log.waits import RunQueue
from gpuprof_auto.inside.steps.expected import ExpectedTimes, RunningMedian
from gpuprof_auto.inside.steps.step import Step
from gpuprof_auto.rundir import control
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import StepRecord, WorkerReady
from gpuprof_auto.rundir.tally import Tally
from gpuprof_auto.settings.options import Settings
from gpuprof_auto.settings.windows import Window

_STEPS_BEFORE_ADVICE = 3
_OVERRUN = 1.5  # times the expected time
_STEPS_PER_LOOK = 64  # for a GPU, in a process that has none
_NOTICE_NS = int(5 * control.POLL_S * 1e9)  # for a message to reach the other ranks


class _ThreadState(threading.local):
    step: Step | None = None  # steps do not nest: the outermost one counts
    running: RunningStep | None = None  # a real step, which may outlast its first call

    def __init__(self) -> None:
        self.id = threading.get_native_id()


class Stepper:
    def __init__(self) -> None:
        self._watcher: Watcher | None = None
        self.configure(Settings())

    def configure(self, settings: Settings) -> None:
        if self._watcher is not None:
            self._watcher.is_stopped = True
        self.thread = _ThreadState()
        self._settings = settings
        self.nvtx_steps = "forward" in settings.nvtx
        self.capturer = Capturer(settings)
        self._lock = threading.RLock()
        self._ready: WorkerReady | None = None
        self._listener: Listener | None = None
        self._latest: RunningStep | None = None
        self._tally = Tally(None)
        self._expected, self._expected_on_device = ExpectedTimes(), ExpectedTimes()
        self.device = DeviceTimer(self._device_time_known)
        self._run_queue = RunQueue()
        self._count = self._latest_thread_id = self._latest_device_ns = 0
        self._has_stages = self._has_device = self._is_idle = False

    @property
    def is_worker(self) -> bool:
        return self._ready is not None

    def become_worker(self, rank: Rank, step_source: str) -> None:
        """Engines call this before their first step; other programs get torch.distributed's rank."""
        if self._ready is not None:
            return
        torch_version = torch_api.torch and str(torch_api.torch.__version__)
        self._ready = WorkerReady(rank, step_source, False, torch_version)
        if journal.run is not None:
            Fuse("live control", "cannot-write").call(self._go_live, rank)
        note(self._ready)
        if self._settings.ranks is None or rank.number in self._settings.ranks:
            self.capturer.arm(None, self._settings, self._settings.windows)

    def arm(
        self, request: str, settings: Settings, windows: tuple[Window, ...], before_step: int | None
    ) -> bool:
        """From any thread. False if that step has already begun."""
        with self._lock:
            if before_step is not None and self._count >= before_step:
                return False
            self.capturer.arm(request, settings, windows)
            return True

    def begin(self, step: Step, source: str) -> None:
        thread = self.thread
        if thread.running is not None:  # its second call never came
            self._close(thread.running)
        if not step.is_real:
            self.idle()
            thread.step = step
            return
        with self._lock:
            if not self._count:
                self._meet_first_step(step, source)
            self._count = number = self._count + 1
            self._tally.add(step.stage, step.batch_size or 0, step.tokens or 0)
        if not self._has_device and (number < _STEPS_PER_LOOK or not number % _STEPS_PER_LOOK):
            self._has_device = accelerator.kind() is not None
        if not self._has_stages:
            self._advise_on_stageless_steps(step, number)
        capturer = self.capturer
        if capturer.is_needed:
            capturer.step_begins(
                StepRecord(number, step.stage, step.batch_size, step.tokens), step.engine_reports_idle
            )
        is_captured = capturer.is_needed and capturer.is_recording
        running = RunningStep(step, number, is_captured, self._is_idle, self._expected.of(step))
        thread.step, thread.running = step, running
        self._latest, self._latest_thread_id, self._is_idle = running, thread.id, False
        if self._has_device and not step.marks_device_work:
            self.mark_device()

    def end(self, step: Step) -> None:
        thread = self.thread
        if thread.step is step:
            thread.step = None
            self._end(thread.running, step.engine_reports_idle, is_final=not step.is_continued)

    def finish(self) -> None:
        """The end of a step that `is_continued`."""
        if self.thread.step is None:
            self._end(self.thread.running, engine_reports_idle=False, is_final=True)

    def idle(self) -> None:
        """The engine has nothing to run."""
        if self.thread.step is None:
            self._is_idle = True
            rings.spans_are_idle()
            self.device.collect()
            if self.capturer.is_needed:
                self.capturer.suspend()

    def mark_device(self) -> None:
        if self._has_device and rings.span_slots is not None and (running := self.thread.running):
            self.device.mark(running.device_marks)

    def count_graph_replay(self) -> None:
        if (running := self.thread.running) is not None:
            running.graph_replays += 1

    def is_inside_graph_building(self) -> bool:
        if self._has_device or not self._count:
            return not accelerator.is_real_execution()
        return torch_api.torch is not None and torch_api.is_compiling_or_in_backward()

    def start_over(self) -> None:
        """What was taken for steps so far was something else."""
        self.thread.step = self.thread.running = self._latest = None
        self.capturer.start_over()
        self._tally.clear()
        if rings.span_slots is not None:
            rings.forget_steps(self._count)
        self._expected.clear()
        self._count, self._has_stages = 0, False

    def restart_in_child(self) -> None:
        # The child of a recording process has inherited a profiler that it can neither use nor stop.
        was_recording = self.capturer.disown()
        self.configure(replace(self._settings, windows=()) if was_recording else self._settings)
        if was_recording:
            self.capturer.disown()  # nor may a live request start one

    def _end(self, running: RunningStep | None, engine_reports_idle: bool, is_final: bool) -> None:
        if running is None:
            return
        if self._has_device and not running.step.marks_device_work:
            self.mark_device()
        running.end_ns, running.cpu_ns = rings.now_ns(), time.thread_time_ns() - running.cpu_start_ns
        if is_final:
            self._close(running)
            if self.capturer.is_needed:
                self.capturer.step_ends(engine_reports_idle)

    def _close(self, running: RunningStep) -> None:
        self.thread.running = None
        running.close()
        wall_ns = running.end_ns - running.start_ns
        self._tally.add_time(running.step.stage, wall_ns)
        if 0 < _OVERRUN * running.expected.value_ns < wall_ns - 1e6:
            self._run_queue.log_wait_of(self.thread.id)
        if self.capturer.is_needed:
            self._compare(running, wall_ns, running.expected)
        else:
            running.expected.add(wall_ns)
        if running.device_marks:
            self.device.step_ended(running, running.device_marks)

    def _device_time_known(self, running: RunningStep, device_ns: int) -> None:
        running.set_device_time(device_ns)
        self._latest_device_ns = device_ns
        self._compare(running, device_ns, self._expected_on_device.of(running.step))

    def _compare(self, running: RunningStep, duration_ns: int, expected: RunningMedian) -> None:
        if running.is_captured:  # slow because of us
            return
        if self.capturer.awaits_slow_step and expected.value_ns:
            self._notice_slow_step(running, duration_ns / expected.value_ns, expected.value_ns)
        expected.add(duration_ns)

    def _notice_slow_step(self, running: RunningStep, slowness: float, expected_ns: int) -> None:
        step, listener = running.step, self._listener
        record = StepRecord(running.number, step.stage, step.batch_size, step.tokens)
        for request, window, repeat in self.capturer.windows_fired_by(record, slowness):
            if listener is None or self._ready is None or self._ready.rank.world_size == 1:
                self.capturer.release(control.Release(request, window, repeat, "", 0))
            else:
                start_step = self._count + 2 + _NOTICE_NS // expected_ns
                listener.outbox.append(control.Release(request, window, repeat, listener.group, start_step))

    def _go_live(self, rank: Rank) -> None:
        assert journal.run is not None
        folder, sampler = journal.folder(), OverrunSampler()
        self._tally = Tally(folder.tally)
        process = folder.path.name
        journal.run.control.touch(0o600)  # looking for a missing file costs an exception
        self._listener = Listener(self, journal.run.control, process, control.group_of(rank, process))
        duties = {
            "the heartbeat": self._tally.beat,
            "live control": self._listener.poll,
            "sampling overruns": lambda: sampler.look_at(self._latest, self._is_idle, self._latest_device_ns),
            "watching for CPU starvation": lambda: self._run_queue.log_wait_of(self._latest_thread_id),
        }
        self._watcher = Watcher(duties)

    def _meet_first_step(self, step: Step, source: str) -> None:
        self.become_worker(default_rank(), source)
        assert self._ready is not None
        if (
            ready := replace(self._ready, step_source=source, stages_inferred=step.is_inferred)
        ) != self._ready:
            self._ready = ready
            note(ready)

    def _advise_on_stageless_steps(self, step: Step, number: int) -> None:
        self._has_stages = step.stage != "other"
        if number == _STEPS_BEFORE_ADVICE and not self._has_stages:
            hopeless = [str(w) for w in self.capturer.trigger.open_windows if w.stage not in ("any", "other")]
            if hopeless:
                warn(
                    "no-stages",
                    f"the steps have no stage, so {', '.join(hopeless)} cannot fire: use --capture any:5",
                )


def default_rank() -> Rank:
    from_launcher = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE")]
    if known := torch_api.distributed_rank():
        number, world_size = known
    elif all(value.isdecimal() for value in from_launcher):
        number, world_size = map(int, from_launcher)
    else:
        return Rank()
    return Rank(number, world_size, tp=number)


stepper = Stepper()
os.register_at_fork(after_in_child=lambda: Fuse("fork support").call(stepper.restart_in_child))
atexit.register(lambda: stepper.device.collect())
