"""The steps of this process: their numbers, their totals, and the captures that they drive."""

import os
import threading
from dataclasses import replace

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.capture.capturer import Capturer
from gpuprof_auto.inside.guard import Fuse, note, warn
from gpuprof_auto.inside.journal import journal
from gpuprof_auto.inside.steps.step import Step
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import StepRecord, WorkerReady
from gpuprof_auto.rundir.tally import Tally
from gpuprof_auto.settings.options import Settings

_STEPS_BEFORE_ADVICE = 3


class _ThreadState(threading.local):
    step: Step | None = None  # steps do not nest: the outermost one counts


class Stepper:
    def __init__(self) -> None:
        self.thread = _ThreadState()
        self.configure(Settings())

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self.nvtx_steps = "forward" in settings.nvtx
        self.capturer = Capturer(settings)
        self._lock = threading.Lock()
        self._ready: WorkerReady | None = None
        self._tally = Tally(None)
        self._count = 0
        self._has_stages = False

    @property
    def is_worker(self) -> bool:
        return self._ready is not None

    def become_worker(self, rank: Rank, step_source: str) -> None:
        """Engines call this before their first step; other programs get torch.distributed's rank."""
        if self._ready is not None:
            return
        captures = self._settings.ranks is None or rank.number in self._settings.ranks
        if not captures:
            self.capturer.close()
        windows = tuple(map(str, self._settings.windows)) if captures else ()
        torch_version = torch_api.torch and str(torch_api.torch.__version__)
        self._ready = WorkerReady(rank, step_source, False, torch_version, windows)
        note(self._ready)
        if journal.run is not None:
            on_disk = Fuse("the step count", "cannot-write").call(lambda: Tally(journal.folder().tally))
            self._tally = on_disk or self._tally

    def begin(self, step: Step, source: str) -> None:
        if step.is_real:
            record = self._count_step(step, source)
            if self.capturer.is_needed:
                self.capturer.step_begins(record, step.engine_reports_idle)
        else:
            self.idle()
        self.thread.step = step

    def end(self, step: Step) -> None:
        if self.thread.step is step:
            self.thread.step = None
            if self.capturer.is_needed and not step.is_continued:
                self.capturer.step_ends(step.engine_reports_idle)

    def finish(self) -> None:
        """The end of a step that `is_continued`."""
        if self.capturer.is_needed and self.thread.step is None:
            self.capturer.step_ends(False)

    def idle(self) -> None:
        """The engine has nothing to run."""
        if self.capturer.is_needed and self.thread.step is None:
            self.capturer.suspend()

    def start_over(self) -> None:
        """What was taken for steps so far was something else."""
        self.thread.step = None
        self.capturer.start_over()
        self._tally.clear()
        self._count, self._has_stages = 0, False

    def restart_in_child(self) -> None:
        # The child of a recording process has inherited a profiler that it can neither use nor stop.
        was_recording = self.capturer.disown()
        self.configure(replace(self._settings, windows=()) if was_recording else self._settings)

    def _count_step(self, step: Step, source: str) -> StepRecord:
        with self._lock:
            if self._ready is None:
                self.become_worker(_default_rank(), source)
            assert self._ready is not None
            if not self._count and (source, step.is_inferred) != (
                self._ready.step_source,
                self._ready.stages_inferred,
            ):
                self._ready = replace(self._ready, step_source=source, stages_inferred=step.is_inferred)
                note(self._ready)
            self._count += 1
            self._tally.add(step.stage, step.batch_size or 0, step.tokens or 0)
            self._has_stages |= step.stage != "other"
            if self._count == _STEPS_BEFORE_ADVICE and not self._has_stages:
                self._advise_on_stageless_steps()
            return StepRecord(self._count, step.stage, step.batch_size, step.tokens)

    def _advise_on_stageless_steps(self) -> None:
        hopeless = [str(w) for w in self.capturer.trigger.open_windows if w.stage not in ("any", "other")]
        if hopeless:
            warn(
                "no-stages",
                f"the steps have no stage, so {', '.join(hopeless)} cannot fire: use --capture any:5",
            )


def _default_rank() -> Rank:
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
