"""The Recorder: the one door between the probes and all that a process records."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from time import monotonic_ns
from typing import Any

from gpuprof_auto.inside import accelerator, core, threads, torch_api
from gpuprof_auto.inside.capture.capturer import Capturer
from gpuprof_auto.inside.capture.graphs import GraphRecorder
from gpuprof_auto.inside.core.conditions import HAS_DEVICE, NO_RANK_YET
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.live.listener import Listener
from gpuprof_auto.inside.live.overruns import OverrunSampler
from gpuprof_auto.inside.live.standstill import StandstillWatch
from gpuprof_auto.inside.live.watcher import Watcher
from gpuprof_auto.inside.log import pauses
from gpuprof_auto.inside.log.engine_settings import describe_settings
from gpuprof_auto.inside.log.model import describe_model
from gpuprof_auto.inside.log.requests import Requests
from gpuprof_auto.inside.log.results import Results
from gpuprof_auto.inside.log.startup import StartupTimer
from gpuprof_auto.inside.log.step_log import StepLog
from gpuprof_auto.inside.log.tally import Tally
from gpuprof_auto.inside.log.waits import READ_EVERY_NS, RunQueue
from gpuprof_auto.inside.spans.layers import LayerSpans
from gpuprof_auto.inside.steps.device_time import DeviceTimer
from gpuprof_auto.inside.steps.expected import ExpectedTimes
from gpuprof_auto.inside.steps.source import Description, InferredStage, StepSource
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import EngineSettings, StepRecord, WorkerReady
from gpuprof_auto.rundir.step_log import CACHE_FULL, DEVICE_STEP, DEVICE_STEPS
from gpuprof_auto.settings.options import Settings

_STEPS_BEFORE_ADVICE = 3
_STEPS_PER_DEVICE_CHECK = 64  # for a GPU, in a process that has none
_MOST_CONTINUED = 1024
_MOST_MODELS = 8
_IDLE_GAP_NS = 50_000_000  # the core tells of every step after such a gap


class Recorder:
    """Its public methods are the events. They are called shielded, and an error switches their caller off.

    The core numbers and logs every step, and passes on only those that `progress` asks for. The step log,
    the capturer and the watcher are told, or read `progress`. None of them calls back.
    """

    def __init__(self, settings: Settings, journal: Journal) -> None:
        self.settings, self.journal = settings, journal
        self.layers = LayerSpans(settings, journal)
        self.startup = StartupTimer(journal)
        self.checks: dict[str, Callable[[], None]] = {}  # that the watcher makes now and then
        self.has_graph_probes = False  # an engine's, which know the model's full graphs from any others
        # The latest step of each thread, task or greenlet.
        self.step: ContextVar[core.Step | None] = ContextVar("gpuprof_step", default=None)
        self._start_process()

    def _start_process(self) -> None:
        """All the state that a forked child begins anew."""
        self.log = StepLog(self.journal, self.settings.step_log_bytes if self.settings.step_log else 0)
        self.progress = core.Progress()
        self._expected, self._expected_on_device = ExpectedTimes(), ExpectedTimes()
        self.capturer = Capturer(self.settings, self.journal, self.layers, self.progress)
        self.graphs = GraphRecorder(self.settings, self.journal, self.layers)
        self._models_noted = 0
        self._run_queue = RunQueue(self.progress, self._expected)
        self._results, self._requests = Results(), Requests()
        self._standstill = StandstillWatch(self.progress)
        self._engine_settings: EngineSettings | None = None
        self._wait: core.Entered | None = None  # of requests, for which no batch runs
        self._maybe_idle_ns = 0
        self._device_guard = Guard(self.journal, "timing steps on the GPU")
        self._lock = threads.RLock()
        self._device: DeviceTimer | None = None
        self._ready: WorkerReady | None = None
        self._tally: Tally | None = None
        self._listener: Listener | None = None
        self._watcher: Watcher | None = None
        self._continued: dict[core.Step, bool] = {}  # those that await their later call, oldest first
        self._is_engine_worker = False
        self._start_counting()
        core.attach_recorder(self.progress, self, self.step, self._expected.ended)
        core.set_condition(NO_RANK_YET, True)
        core.set_condition(HAS_DEVICE, False)

    def rank_is(self, rank: Rank, engine: str) -> None:
        """This process is a worker of an engine. Any other becomes a worker at its first step."""
        if self.journal.admit_engine_worker():
            self.log.reserve_whole()
        self._is_engine_worker = True
        self._become_worker(rank, engine)

    def model_is(self, model: Any, cache_dtype: object = None) -> None:
        if self.layers.add_model(model) and self._models_noted < _MOST_MODELS:
            self._models_noted += 1
            if found := Guard(self.journal, "noting the model's shape").call(
                describe_model, model, cache_dtype
            ):
                self.journal.note(found)

    def settings_are(self, settings: Mapping[str, object]) -> None:
        if (found := describe_settings(settings)) != self._engine_settings:
            self._engine_settings = found
            self.journal.note(found)

    def requests_move(self, events: Iterable[Mapping[str, Any]]) -> None:
        self._requests.log(events)

    def load_is(self, load: Mapping[str, Any] | None) -> None:
        self._requests.log_load(load)

    def graph_capture_begins(self) -> None:
        self._standstill.captures_graph = True

    def graph_capture_ends(self) -> None:
        self._standstill.captures_graph, self._standstill.passed_ns = False, monotonic_ns()

    def graph_building_begins(self) -> bool:
        """Whether `graph_building_ends` is due."""
        rank = self._ready.rank if self._ready else default_rank()
        return not self.capturer.is_recording and self.graphs.call_begins(rank.number)

    def graph_building_ends(self) -> None:
        self.graphs.call_ends()

    def other_profiler_arrives(self) -> None:
        self.graphs.stop_for_other_profiler()
        self.capturer.other_profiler_arrives()

    def other_profiler_leaves(self) -> None:
        self.capturer.other_profiler_leaves()

    def may_be_step(self) -> bool:
        """Not one that builds a graph. An engine's steps are its scheduler's, which nothing compiles."""
        if self._is_engine_worker and not self.progress.is_armed:
            return True
        if self._device is not None or not self.progress.count:
            return accelerator.is_safe_to_profile()
        return torch_api.torch is None or not torch_api.is_compiling_or_in_backward()

    def step_begins(self, step: core.Step, description: Description) -> None:
        """Before its clock starts."""
        if (before := self.step.get()) in self._continued:  # its later call never came
            self._end_continued(before)
        if not step.is_counted:
            self.idle()
            return
        self._end_gap()
        if "drafted" in description:
            self._results.expect(step, description)
        if not self._has_noted_first_step:
            self._note_first_step(step.source, isinstance(description, InferredStage))
        if step.number >= self._next_device_check:
            self._find_device_and_check_stages(step)
        if self.progress.is_armed:
            self.capturer.step_begins(self._record_for_windows(step, description), step.source.idle_follows)
            step.is_captured = self.capturer.is_recording
        self._notice_gap(self.progress.latest, step)
        self._skip_plain_steps(marks_device=self._mark_device(step, is_work_probe=False))

    def first_call_returned(self, step: core.Step) -> None:
        """Its first call has returned, and a later one belongs to it."""
        was_open, step.is_open = step.is_open, False
        if was_open and step.is_counted:
            if len(self._continued) >= _MOST_CONTINUED:
                self._end_continued(next(iter(self._continued)))
            self._continued[step], self.progress.notify_from_step = True, 0
            self._mark_device(step, is_work_probe=False)
            step.stop_clock()

    def last_call_returned(self) -> None:
        """That later call has returned."""
        if (step := self.step.get()) in self._continued:
            step.stop_clock()
            marks_device = self._mark_device(step, is_work_probe=False)
            self._end_continued(step)
            self._skip_plain_steps(marks_device)

    def step_has_ended(self, step: core.Step, was_off_cpu: bool) -> None:
        if self._device is not None:
            if not step.source.is_continued:
                self._mark_device(step, is_work_probe=False)
            self.collect_device_times(step)
        if was_off_cpu:
            self._run_queue.step_was_off_cpu(step)
        if self.progress.is_armed:
            if self._device is None or self._device_guard.is_off:
                self._notice_slowness(step, step.end_ns - step.start_ns, self._expected)
            self.capturer.step_ends(step.source.idle_follows)

    def step_launches_work(self, stream: Any = None) -> None:
        step = self._running_step()
        if step is not None and not (step.source.has_work_probes and step.device_marks):
            self._mark_device(step, is_work_probe=True, stream=stream)

    def step_has_launched_work(self, stream: Any = None) -> None:
        if (step := self._running_step()) is not None:
            self._mark_device(step, is_work_probe=True, stream=stream)

    def step_replays_graph(self) -> None:
        """Any of torch's."""
        if not self.has_graph_probes:
            self.step_replays_full_graph()

    def step_replays_full_graph(self) -> None:
        if (step := self._running_step()) is not None:
            step.graph_replays += 1

    def step_produced(self, result: Mapping[str, Any]) -> None:
        self._results.log(result)

    def idle(self) -> None:
        """There is no work."""
        if (step := self.step.get()) is None or not step.is_open:
            self._end_wait()
            self.progress.is_idle = self._standstill.reports_idleness = True
            core.log_idleness()
            self._pause_between_steps()

    def maybe_idle(self) -> None:
        """There is no work, unless a step follows soon."""
        self._maybe_idle_ns = self._standstill.passed_ns = monotonic_ns()

    def requests_wait(self) -> None:
        """There is work, but no batch can run."""
        if (step := self.step.get()) is None or not step.is_open:
            if self._wait is None:
                self._wait, self.progress.notify_from_step = pauses.logged(CACHE_FULL, self.journal), 0
            self._pause_between_steps()

    def start_over(self) -> None:
        """What was taken for steps so far was something else."""
        self._abandon_step()
        self.capturer.start_over()
        self.log.forget_steps()
        self._expected.clear()
        self._start_counting()

    def collect_device_times(self, ended: core.Step | None = None) -> None:
        if self._device is not None:
            for step, *times_ns, time_ns in self._device_guard.call(self._device.collect, ended) or ():
                step.set_device_time(times_ns[1] - times_ns[0])
                core.log_record(DEVICE_STEPS, DEVICE_STEP.pack(*times_ns, step.start_ns))
                self.progress.device_ns = time_ns
                if self.progress.is_armed:
                    self._notice_slowness(step, time_ns, self._expected_on_device)
                self._expected_on_device.add(step, time_ns)

    def close(self) -> None:
        self.graphs.stop_for_other_profiler()
        self.capturer.close()
        self.layers.close()
        self._close_files_and_watcher()

    def restart_in_child(self) -> None:
        # The child of a recording process has inherited a profiler that it can neither use nor stop.
        self.graphs.disown()
        if was_recording := self.capturer.disown():
            self.settings = replace(self.settings, windows=())
        self._close_files_and_watcher()
        self.journal.restart_in_child()
        self.startup.restart_in_child()
        self._start_process()
        if was_recording:
            self.capturer.disown()  # nor may a live order start one

    def _start_counting(self) -> None:
        core.clear_tally()
        self.progress.latest = None
        self.progress.count = self.progress.notify_from_step = self._next_device_check = 0
        self._has_noted_first_step = self._has_stages = False

    def _close_files_and_watcher(self) -> None:
        self._abandon_step()
        self.log.close()
        self._end_wait()
        if self._watcher is not None:
            self._watcher.is_stopped = True
        if self._tally is not None:
            self._tally.close()

    def _abandon_step(self) -> None:
        self._continued.clear()
        if (step := self.step.get()) is not None:
            step.is_open = False

    def _skip_plain_steps(self, marks_device: bool) -> None:
        are_plain = self._is_engine_worker and not marks_device and not self._continued and self._wait is None
        self.progress.notify_from_step = self._next_device_check if are_plain else 0

    def _pause_between_steps(self) -> None:
        """The loop may now spin for long, which would fill an open piece."""
        self._standstill.passed_ns = monotonic_ns()
        self.collect_device_times()
        if self.progress.is_armed:
            self.capturer.suspend()

    def _end_wait(self) -> None:
        wait, self._wait = self._wait, None
        if wait is not None:
            wait.leave()

    def _end_gap(self) -> None:
        if self._wait is not None:
            self._end_wait()
        if self._maybe_idle_ns and (before := self.progress.latest) is not None:
            self.progress.is_idle |= before.end_ns <= self._maybe_idle_ns < monotonic_ns() - _IDLE_GAP_NS

    def _record_for_windows(self, step: core.Step, description: Description) -> StepRecord:
        """The same on all ranks that share collectives, since one rank's pause holds them all."""
        own, trigger = _record_of(step), self.capturer.trigger
        if not (group := description.get("group")):
            return own
        only_own = {step.stage} & {"prefill", "mixed"} - {group["stage"]}
        if any(window.stage in only_own for window in trigger.open_windows) and trigger.wants(own):
            return own  # or that window could never fire
        sizes = (group.get(size, getattr(step, size) or None) for size in ("batch_size", "tokens"))
        return StepRecord(step.number, group["stage"], *sizes)

    def _running_step(self) -> core.Step | None:
        step = self.step.get()
        return (
            step
            if step is not None and step.is_counted and (step.is_open or step in self._continued)
            else None
        )

    def _end_continued(self, step: core.Step) -> None:
        if self._continued.pop(step, False):  # else another thread has
            core.end_step(step)

    def _mark_device(self, step: core.Step, is_work_probe: bool, stream: Any = None) -> bool:
        """False if that is left to the `device_work` probes, or there is no GPU."""
        if (device := self._device) is None or (step.source.has_work_probes and not is_work_probe):
            return False
        self._device_guard.call(device.mark, step, is_work_probe, stream)
        return True

    def _notice_slowness(self, step: core.Step, duration_ns: int, expected: ExpectedTimes) -> None:
        is_awaited = self.capturer.awaits_slow_step and not step.is_captured
        if is_awaited and self._listener is not None and (expected_ns := expected.of(step)):
            self._listener.release_windows(_record_of(step), duration_ns, expected_ns, self.progress.count)

    def _notice_gap(self, before: core.Step | None, step: core.Step) -> None:
        if before is not None and not before.end_ns:
            if before.is_open and before.thread == step.thread:
                self.journal.warn(
                    "overlapping-steps",
                    "steps overlap on one thread: all are counted, but each one's time includes the others'",
                )
        elif before is None or monotonic_ns() - before.end_ns > READ_EVERY_NS:
            self._run_queue.log_wait(step.thread)  # or it would be put down to this step

    def _find_device_and_check_stages(self, step: core.Step) -> None:
        self._next_device_check = step.number + (
            1 if step.number < _STEPS_PER_DEVICE_CHECK else _STEPS_PER_DEVICE_CHECK
        )
        if self._device is not None:
            self._device.look_again()
        elif self.log.exists and (device := accelerator.module()) is not None:
            self._device, self.progress.notifies_every_end = DeviceTimer(device), True
            core.set_condition(HAS_DEVICE, True)
            if found := Guard(self.journal, "naming the GPU").call(accelerator.identity):
                self.journal.note(found)
        self._has_stages = self._has_stages or step.stage != "other" or step.batch_size == 0
        if step.number == _STEPS_BEFORE_ADVICE and not self._has_stages:
            hopeless = [str(w) for w in self.capturer.trigger.open_windows if w.stage not in ("any", "other")]
            if hopeless:
                advice = f"the steps have no stage, so {', '.join(hopeless)} cannot fire: use --capture any:5"
                self.journal.warn("no-stages", advice)

    def _note_first_step(self, source: StepSource, is_inferred: bool) -> None:
        self.log.create()
        ready = self._become_worker(default_rank(), source.name)
        if (ready := replace(ready, step_source=source.name, stages_inferred=is_inferred)) != self._ready:
            self._ready = ready
            self.journal.note(ready)
        self.startup.first_step_begins()
        self._has_noted_first_step = True

    def _become_worker(self, rank: Rank, step_source: str) -> WorkerReady:
        with self._lock:
            if self._ready is None:
                core.set_condition(NO_RANK_YET, False)
                torch_version = torch_api.torch and str(torch_api.torch.__version__)
                self._ready = WorkerReady(rank, step_source, False, torch_version)
                if self.journal.is_kept():
                    Guard(self.journal, "listening for gpuprof capture", "cannot-write").call(
                        self._start_watcher, rank
                    )
                    self.journal.note(self._ready)
                    if self.settings.ranks is None or rank.number in self.settings.ranks:
                        self.capturer.arm(None, self.settings, self.settings.windows)
            return self._ready

    def _start_watcher(self, rank: Rank) -> None:
        assert self.journal.run is not None
        folder, control = self.journal.folder(), self.journal.run.control
        self._tally = tally = Tally(folder.tally)
        control.touch(0o600)  # the twin pays an exception for each look at a missing file
        self._listener = Listener(self.capturer, self.journal, control, folder.path.name, rank)
        looking = Guard(self.journal, "hang detection")
        duties = {
            "the heartbeat": lambda: tally.beat(looking.call(self._standstill.look)),
            "reading the queue and the KV cache": self._requests.mark_load_due,
            "writing the journal": self.journal.catch_up,
            "checking the step log": self.log.replace_if_lost,
            "ending captures in time": self.capturer.ask_for_tick,
            **self.checks,
        }
        sampler = OverrunSampler(self.progress, self._expected)
        self._watcher = Watcher(self.journal, self._listener, sampler, duties)


def _record_of(step: core.Step) -> StepRecord:
    return StepRecord(step.number, step.stage, step.batch_size, step.tokens)


def default_rank() -> Rank:
    from_launcher = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE")]
    if known := torch_api.distributed_rank():
        number, world_size = known
    elif all(value.isdecimal() for value in from_launcher):
        number, world_size = map(int, from_launcher)
    else:
        return Rank()
    return Rank(number, world_size, tp=number)
