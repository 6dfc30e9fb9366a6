"""A step, its record in the log, and the totals of its stage."""

from array import array
from collections.abc import Callable, Mapping
from time import monotonic_ns, thread_time_ns
from typing import Any

from gpuprof_auto.inside.core.twin import rings
from gpuprof_auto.inside.threads import get_ident
from gpuprof_auto.rundir.step_log import STEP, STEP_FIELDS, STEPS, UNKNOWN_COUNT, UNKNOWN_NS, offset_of
from gpuprof_auto.rundir.tally import StageTotals
from gpuprof_auto.settings.windows import STAGES

_END, _CPU, _DEVICE, _CONTEXT, _REPLAYS, _START = (
    offset_of(field, STEP_FIELDS)
    for field in ("end_ns", "cpu_ns", "device_ns", "context", "graph_replays", "start_ns")
)
_ROW = len(StageTotals._fields)
_BAD_SIZE = "describe must give batch_size, tokens and context as plain int"  # int(tensor) would sync

_open_steps: set[int] = set()
_totals = array("q", [0] * _ROW * len(STAGES))
_tally = memoryview(array("q", _totals))  # it only ever gets a copy, since the file may be emptied


class Step:
    """Checks what a `describe` hook gave. The Recorder sets `is_captured`, before the step is logged."""

    number = start_ns = end_ns = graph_replays = _slot = 0
    off_cpu_ns = 0  # the time that its thread has not been running, from an arbitrary start
    is_captured = is_labelled = False
    device_marks: Any = None
    task: Any = None  # stands for its context
    _late_context: Callable[[], int | None] | None = None

    def __init__(self, description: Mapping[str, Any], default_stage: str, source: Any) -> None:
        value_of = description.get
        self.source, self.is_open, self.is_counted = source, True, not value_of("warmup")
        self.thread = get_ident()
        self.stage: str = value_of("stage", default_stage)
        self.batch_size: int | None = value_of("batch_size")
        self.tokens: int | None = value_of("tokens")
        self.context: int | None = value_of("context")
        self.mode: str | None = value_of("mode")
        if callable(self.context):
            self._late_context, self.context = self.context if self.is_counted else None, None
        if self.stage not in STAGES:
            raise ValueError(f"describe gave a stage other than {', '.join(STAGES)}")
        for size in (self.batch_size, self.tokens, self.context):
            if size is not None and not (type(size) is int and 0 <= size < 2**40):
                raise TypeError(_BAD_SIZE)

    def log_start(self, follows_idle: bool) -> None:
        """Writes the record. Then only single fields change, its end last, so a kill tears nothing."""
        stage = STAGES.index(self.stage)
        batch_size, tokens, context, row = self.batch_size, self.tokens, self.context, stage * _ROW
        _open_steps.add(self.number)
        _totals[row] += 1
        if batch_size and batch_size > _totals[row + 1]:
            _totals[row + 1] = batch_size
        if tokens:
            _totals[row + 3] += tokens
            if tokens > _totals[row + 2]:
                _totals[row + 2] = tokens
        _tally[:] = _totals
        self._slot, self._log, self._row = rings.take_slot(STEPS, STEP.size), rings.memory, row
        self._cpu_start_ns, self.start_ns = thread_time_ns(), monotonic_ns()
        rings.set_busy(self.start_ns, is_between_steps=False)
        if self._slot:
            # fmt: off
            STEP.pack_into(
                self._log, self._slot, 0, 0, UNKNOWN_NS, self.number,
                UNKNOWN_COUNT if batch_size is None or batch_size > UNKNOWN_COUNT else batch_size,
                UNKNOWN_COUNT if tokens is None or tokens > UNKNOWN_COUNT else tokens,
                UNKNOWN_COUNT if context is None or context > UNKNOWN_COUNT else context,
                stage, self.is_captured, follows_idle, 0, self.thread, self.start_ns,
            )
            # fmt: on

    def stop_clock(self) -> None:
        """Its call has returned. If another call belongs to it too, this happens again."""
        rings.busy_since_ns = self.end_ns = monotonic_ns()
        self.off_cpu_ns = self.end_ns - thread_time_ns()
        if (ask := self._late_context) is not None:
            self._late_context, context = None, ask()
            if context is not None and not (type(context) is int and 0 <= context < 2**40):
                raise TypeError(_BAD_SIZE)
            self.context = context

    def log_end(self) -> None:
        if record := self._record():
            if self.context is not None:
                record.cast("I")[_CONTEXT // 4] = min(self.context, UNKNOWN_COUNT)
            if self.graph_replays:
                record[_REPLAYS] = min(self.graph_replays, 0xFF)
            words = record.cast("q")
            words[_CPU // 8] = self.end_ns - self.off_cpu_ns - self._cpu_start_ns
            words[_END // 8] = self.end_ns
        _open_steps.discard(self.number)
        rings.set_busy(self.end_ns, is_between_steps=not _open_steps)
        _totals[self._row + 4] += self.end_ns - self.start_ns
        _tally[:] = _totals

    def set_device_time(self, device_ns: int) -> None:
        if record := self._record():
            record.cast("q")[_DEVICE // 8] = device_ns

    def _record(self) -> memoryview | None:
        """None after a fork, or once the ring has come round."""
        if not self._slot or self._log is not rings.memory:
            return None
        record = self._log[self._slot : self._slot + STEP.size]
        return record if record.cast("q")[_START // 8] == self.start_ns else None


def use_tally(memory: memoryview | None) -> None:
    """Keep a copy of the totals there."""
    global _tally
    _tally = memoryview(array("q", _totals)) if memory is None else memory.cast("q")[: len(_totals)]
    _tally[:] = _totals


def clear_tally() -> None:
    _open_steps.clear()
    _tally[:] = _totals[:] = array("q", [0] * len(_totals))
